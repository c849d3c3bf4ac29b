"""A config of each tool, converted and trained, beside TRL's trainer with the settings that the config means."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from elm.cli import main
from tests.training_runs import logged

pytestmark = pytest.mark.usefixtures("one_device")
ROWS = [
    {"instruction": f"count to {n}", "input": "in words" * (n % 2), "output": "one more " * (1 + n % 5)}
    for n in range(12)
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/rows.json").write_text(json.dumps(ROWS))


def converted_losses(text, *flags):
    Path("theirs.yaml").write_text(text)
    assert main(["init", "--from", "theirs.yaml", "--strict", *flags]) == 0
    assert main(["train", "elm.yaml"]) == 0
    return logged(Path("out"))


def assert_trl_gives(losses, model, rows, arguments):
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
    )
    trainer.train()
    expected = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert len(expected) >= 6 and expected[-1] < expected[0] - 0.1
    np.testing.assert_allclose(losses, expected, atol=2e-4)


def settings(**given):
    same = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "gradient_checkpointing": False}
    return trl.SFTConfig("trl", train_sampling_strategy="sequential", **same, **given)


def test_axolotl_on_two_devices(llama):
    text = f"""
base_model: {llama}
datasets: [{{path: data/rows.json, type: alpaca}}]
output_dir: out
micro_batch_size: 1
gradient_accumulation_steps: 2
num_epochs: 2
learning_rate: 3e-3
warmup_steps: 1
weight_decay: 0.1
curriculum_sampling: true
bf16: false
logging_steps: 1
"""

    def prompt(row):
        task = "Below is an instruction that describes a task"
        task += ", paired with an input that provides further context" if row["input"] else ""
        given = f"### Input:\n{row['input']}\n\n" if row["input"] else ""
        request = "Write a response that appropriately completes the request."
        return f"{task}. {request}\n\n### Instruction:\n{row['instruction']}\n\n{given}### Response:\n"

    rows = [{"prompt": prompt(row), "completion": row["output"]} for row in ROWS]
    batch = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "max_length": 512,
    }
    rate = {"learning_rate": 3e-3, "lr_scheduler_type": "cosine", "warmup_steps": 2, "weight_decay": 0.1}
    assert_trl_gives(converted_losses(text, "--devices", "2"), llama, rows, settings(**batch, **rate))


def test_llama_factory_with_its_defaults(llama):
    Path("data/dataset_info.json").write_text('{"mine": {"file_name": "rows.json"}}')
    text = f"""
model_name_or_path: {llama}
finetuning_type: full
dataset: mine
template: chatml
max_samples: 10
output_dir: out
learning_rate: 3.0e-3
disable_shuffling: true
logging_steps: 1
"""
    asked = ["\n".join(filter(None, [row["instruction"], row["input"]])) for row in ROWS[:10]]
    rows = [
        {"prompt": f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", "completion": row["output"]}
        for question, row in zip(asked, ROWS, strict=False)
    ]
    assert_trl_gives(converted_losses(text), llama, rows, settings(learning_rate=3e-3))


def test_trl_reading_the_same_file(llama):
    """Its default is to train on all of a conversation."""
    rows = [
        {"messages": [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["output"]}]}
        for row in ROWS
    ]
    Path("chats").mkdir()
    Path("chats/train.json").write_text(json.dumps(rows))
    text = f"""
model_name_or_path: {llama}
dataset_name: chats
output_dir: out
learning_rate: 3.0e-3
max_length: 48
train_sampling_strategy: sequential
use_cpu: true
bf16: false
logging_steps: 1
save_strategy: "no"
"""
    losses = converted_losses(text)
    parser = trl.TrlParser((trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig))
    _, arguments, _ = parser.parse_args_and_config(["--config", "theirs.yaml", "--output_dir", "trl"])
    assert_trl_gives(losses, llama, rows, arguments)
