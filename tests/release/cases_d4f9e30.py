"""The runs, the sweep and the exports in `d4f9e30.tar.xz`. It is unpacked over `fixtures.tar.xz`, for its bases."""

from pathlib import Path

import numpy as np

import elm
from elm.report import read_metrics
from tests.release.cases import LAST_STEP

ARCHIVE = Path(__file__).with_name("d4f9e30.tar.xz")

_LORA = "trainer.lora={rank: 2, alpha: 4}"
_DROPOUT = "trainer.lora={rank: 2, alpha: 4, dropout: 0.3}"
_INT4 = "quantization={dtype: int4, block_size: 32}"
_FINISHED = "d4f9e30/finished"
_NAMED = ("trainer.max_length=64", "trainer.learning_rate=1e-2")
_BEST = ("data.eval=0.25", "trainer.keep_best=eval_loss", "trainer.evaluation_steps=1")
_GRPO = ("trainer.trainer_type=grpo", "trainer.num_generations=2", "trainer.max_completion_length=8")
_REWARDS = "trainer.rewards=[{regex: '^[^a-m]*$'}, {length: 4}]"

# Each case is a base model, a data file and overrides.
RUNS = {
    # This rate overshoots, so the best step is not the last.
    "lora_dropout_best": ("wide_llama", "chats", _DROPOUT, *_NAMED, *_BEST, "trainer.learning_rate=0.2"),
    "adam_8bit": ("square_llama", "chats", *_NAMED, "trainer.optimizer=adamw_8bit"),
    "experts": ("gpt_oss", "chats", *_NAMED),
    "experts_muon": ("gpt_oss", "chats", *_NAMED, "trainer.optimizer=muon"),
    "hybrid": ("hybrid", "chats", *_NAMED),
    "vision": ("vision", "images", _LORA, *_NAMED),
    "grpo": ("llama", "prompts", *_NAMED, *_GRPO, _REWARDS, "trainer.total_batch_size=4", "trainer.beta=0.1"),
    # These name no length and no rate. Their data have long rows, and digits that tokenizer.json splits.
    "unnamed_lora": ("digits", "steps", _LORA, "data.eval=0.25"),
    "unnamed_dpo": ("digits", "long_pairs", "trainer.trainer_type=dpo", "data.eval=0.25"),
    "documents": ("llama", "documents", *_NAMED, "data.eval=0.25"),
    # These began on what is now refused or done otherwise: bad replies, a bare reference, and weights rounded twice.
    "false_labels": ("llama", "rated", *_NAMED),
    "dpo_on_adapter": (
        "wide_llama",
        "pairs",
        _LORA,
        *_NAMED,
        "trainer.trainer_type=dpo",
        f"model.adapter={_FINISHED}/lora/adapter",
    ),
    "qlora_on_qlora": ("wide_llama", "chats", _LORA, *_NAMED, _INT4, f"model.name_or_path={_FINISHED}/qlora/model"),
}
FINISHED_RUNS = {
    "lora": ("wide_llama", "chats", _LORA, *_NAMED),
    "qlora": ("wide_llama", "chats", _LORA, *_NAMED, _INT4),
    "from_scratch": ("llama", "chats", *_NAMED, "model.from_scratch=true"),
}
SWEEP = ("llama", "chats", _LORA, "trainer.max_length=64", "data.eval=0.25")
SWEPT = "trainer.learning_rate=0.001,0.01"
EXPORTS = {
    "int4": ("wide_llama", _INT4),
    "mxfp4": ("wide_llama", "quantization.dtype=mxfp4"),
}


def settings_of(case, folder):
    base, data, *overrides = case
    trainer = {"total_batch_size": 2, "max_training_steps": LAST_STEP, "log_steps": 1, "weight_decay": 0.1}
    config = {
        "model": {"name_or_path": f"bases/{base}"},
        "loader": {"dtype": "fp32"},
        "data": {"train": f"data/{data}.jsonl"},
        "trainer": trainer | {"save_directory": folder},
    }
    return config, overrides


def run_config(case, folder):
    config, overrides = settings_of(case, folder)
    return elm.load_config(config, *overrides)


def logged(folder, name):
    return np.array([line[name] for line in read_metrics(Path(folder, "metrics.jsonl")) if name in line])
