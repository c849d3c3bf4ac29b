"""Write `d4f9e30.tar.xz`: what that commit stores, and the losses and logits that it goes on to give.

Run it on that commit, never to make a failing test pass. Copy this folder into a checkout of it, and there run:

    JAX_PLATFORMS=cpu PYTHONPATH=$PWD python -m tests.release.write_d4f9e30
"""

import json
import shutil
import signal
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

import elm
from elm.builders.export import export_hf
from elm.cli import main
from tests.pictures import data_url, noise, write_vision_model
from tests.release import cases
from tests.release.cases import STOPPED_STEP, logits_of
from tests.release.cases_d4f9e30 import (
    ARCHIVE,
    EXPORTS,
    FINISHED_RUNS,
    RUNS,
    SWEEP,
    SWEPT,
    logged,
    run_config,
    settings_of,
)
from tests.release.write_fixtures import LLAMA, SMALL, without_owner, write_base

GPT_OSS = SMALL | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "num_hidden_layers": 2}
GPT_OSS |= {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 4}
GPT_OSS |= {"router_aux_loss_coef": 0.9, "output_router_logits": False}
HYBRID = SMALL | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 2}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
BASES = {
    "gpt_oss": GPT_OSS,
    "hybrid": HYBRID,
    # 8-bit Adam keeps the moments of small tensors in fp32.
    "square_llama": LLAMA | {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1},
    "digits": LLAMA | {"num_hidden_layers": 1, "max_position_embeddings": 2048},
}


def split_digits(folder):
    """As SmolLM2: the file splits digits off first, and the class that the config names does not."""
    stored = json.loads((folder / "tokenizer.json").read_text())["model"]
    vocabulary = {token: index for token, index in stored["vocab"].items() if index < 263} | {"ĊĊ": 263}
    merges = [tuple(pair) for pair in stored["merges"][:-1]] + [("Ċ", "Ċ")]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model = models.BPE(vocabulary, merges)
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "GPT2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_data():
    counts = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 150, 170]
    steps = [(f"List {count}.", "Steps:" + "".join(f"\n\n{n}. Go" for n in range(count))) for count in counts]
    asked = [{"type": "image"}, {"type": "text", "text": "What?"}]
    files = {
        "steps": [{"prompt": prompt, "completion": reply} for prompt, reply in steps],
        "long_pairs": [{"prompt": prompt, "chosen": reply, "rejected": "no"} for prompt, reply in steps],
        "rated": [{"prompt": ask, "completion": reply, "label": len(reply) > 30} for ask, reply in steps[:8]],
        "prompts": [{"prompt": prompt} for prompt, _ in steps],
        "documents": [{"text": f"Page {page}. " + "word " * 10 * page} for page in range(1, 9)],
        "images": [
            {
                "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": f"Noise {seed}."}],
                "images": [data_url(noise(8, 8, seed))],
            }
            for seed in range(6)
        ],
    }
    for name, rows in files.items():
        Path("data", f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [f"data/{name}.jsonl" for name in files]


def write_stopped_run(case, folder):
    def interrupt(step, _):
        if step == STOPPED_STEP:
            signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        elm.build_trainer(run_config(case, folder), callbacks=[interrupt]).train()


def finish_run(case, folder, key):
    result = elm.build_trainer(run_config(case, folder)).train()
    figures = {f"{key}/{name}": logged(folder, name) for name in ("loss", "eval_loss", "reward")}
    return figures | {f"{key}/logits": logits_of(f"{folder}/model"), f"{key}/best_step": result.best_step or 0}


def without_paths(folder):
    for pattern in ("config.yaml", "sweep.json", ".sweep/*.json"):
        for file in Path(folder).rglob(pattern):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for file in Path(folder).rglob("multirun.yaml"):  # Hydra's record of the installation.
        file.unlink()


def write_fixtures():
    with tarfile.open(cases.ARCHIVE) as archive:
        archive.extractall(members=[one for one in archive if one.name.startswith(("bases", "data"))], filter="data")
    expected, data = {}, write_data()
    for name, config in BASES.items():
        write_base(name, config)
    split_digits(Path("bases/digits"))
    write_vision_model(Path("bases/vision"))
    for name, case in FINISHED_RUNS.items():
        expected |= finish_run(case, folder := f"d4f9e30/finished/{name}", folder)
    for name, case in RUNS.items():
        write_stopped_run(case, folder := f"d4f9e30/stopped/{name}")
        shutil.copytree(folder, f"resumed/{name}")
        expected |= finish_run(case, f"resumed/{name}", folder)
    for name, (base, *overrides) in EXPORTS.items():
        folder = f"d4f9e30/exports/{name}"
        export_hf(elm.load_config(f"bases/{base}", "loader.dtype=fp32", *overrides), Path(folder))
        expected[f"{folder}/logits"] = logits_of(folder)
    config, overrides = settings_of(SWEEP, "d4f9e30/sweep")
    Path("sweep.json").write_text(json.dumps(config))
    assert main(["train", "sweep.json", *overrides, "-m", SWEPT]) == 0
    without_paths("d4f9e30")
    np.savez("d4f9e30/expected.npz", **expected)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in (*(f"bases/{base}" for base in (*BASES, "vision")), *data, "d4f9e30"):
            archive.add(name, filter=without_owner)


if __name__ == "__main__":
    # Files with checksums hold this path, and cannot be cleaned of it.
    with tempfile.TemporaryDirectory(prefix="elm-") as scratch, chdir(scratch):
        write_fixtures()
