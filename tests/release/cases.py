"""The runs and packed exports in `fixtures.tar.xz`. Paths are relative to the folder that it is unpacked in."""

import json
from pathlib import Path

import numpy as np

import elm

ARCHIVE = Path(__file__).with_name("fixtures.tar.xz")
STOPPED_STEP, LAST_STEP = 2, 5
PROBE = np.array([[5, 77, 130, 41, 258, 9, 200, 64]])

_LORA = "trainer.lora={rank: 2, alpha: 4}"
_NF4 = "quantization={dtype: nf4, block_size: 32}"
_MIDDLE_LAYERS = r"quantization.pattern='layers\.[12]\.'"

# Each case is a base model, a data file and overrides.
RUNS = {
    "full": ("llama", "chats"),
    "bf16": ("llama", "chats", "loader.param_dtype=bf16"),
    "lora": ("wide_llama", "chats", _LORA),
    "qlora": ("wide_llama", "chats", _LORA, _NF4),
    "qlora_some_layers": ("wide_llama", "chats", _LORA, _NF4, _MIDDLE_LAYERS),
    "experts_dense_first": ("dense_first", "chats"),
    "experts_alternating": ("alternating", "chats"),
    "experts_alternating_lora": ("alternating", "chats", _LORA),
    "sliding_adafactor": ("gemma2", "chats", "trainer.optimizer=adafactor"),
    "sliding_lora_muon": ("gemma2", "chats", _LORA, "trainer.optimizer=muon"),
    "dpo": ("llama", "pairs", "trainer.trainer_type=dpo"),
    "classifier": ("llama", "labels", "trainer.trainer_type=classification"),
    "t5": ("t5", "chats"),
}
# These draw weights from the seed, and are run from step 0.
FRESH_RUNS = {name: RUNS[name] for name in ("experts_alternating_lora", "sliding_lora_muon", "classifier")}
FRESH_RUNS["from_scratch"] = ("alternating", "chats", "model.from_scratch=true")
# A new run does not take this weight from `config.json`, as the release did.
ROUTER_WEIGHT = "trainer.router_aux_loss_coef=0.1"

# Each case is a base model and overrides.
EXPORTS = {
    **{dtype: ("wide_llama", _NF4, f"quantization.dtype={dtype}") for dtype in ("int8", "nf4", "ternary", "binary")},
    "some_layers": ("wide_llama", _NF4, _MIDDLE_LAYERS),
    "experts": ("alternating", "quantization={dtype: int8, block_size: 16}"),
    "gpt2": ("gpt2", _NF4),
}


def run_config(case, folder):
    base, data, *overrides = case
    trainer = {"max_length": 64, "total_batch_size": 2, "max_training_steps": LAST_STEP, "log_steps": 1}
    trainer |= {"learning_rate": 1e-2, "weight_decay": 0.1, "save_directory": folder}
    config = {
        "model": {"name_or_path": f"bases/{base}"},
        "loader": {"dtype": "fp32"},
        "data": {"train": f"data/{data}.jsonl"},
        "trainer": trainer,
    }
    return elm.load_config(config, *overrides)


def losses_of(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return np.array([json.loads(line)["loss"] for line in lines])


def logits_of(folder):
    model = elm.build_model(elm.load_config(folder, "loader.dtype=fp32"))
    decoder_inputs = {"decoder_input_ids": PROBE[:, ::-1]} if model.task == "seq2seq" else {}
    return np.asarray(model(PROBE, **decoder_inputs).logits)


def distance(actual, desired):
    assert actual.shape == desired.shape
    return np.linalg.norm(actual - desired) / np.linalg.norm(desired)
