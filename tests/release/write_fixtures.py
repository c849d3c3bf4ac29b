"""Write `fixtures.tar.xz`: what a release stores, and the losses and logits that it goes on to give.

Run it on a released commit, never to make a failing test pass. The archive is from version 0.1.0, commit b5e4294,
whose private names this script uses. Copy this folder into a checkout of that commit, and there run:

    JAX_PLATFORMS=cpu python -m tests.release.write_fixtures
"""

import json
import shutil
import signal
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

import elm
from elm.builders.export import export_hf
from tests.release.cases import ARCHIVE, EXPORTS, FRESH_RUNS, RUNS, STOPPED_STEP, logits_of, losses_of, run_config
from tests.tokenizer import write_tokenizer

VOCAB_SIZE = 264
COMMON = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
SMALL |= {"num_hidden_layers": 4, "max_position_embeddings": 128, "tie_word_embeddings": True}
EXPERTS = SMALL | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "moe_intermediate_size": 16}
EXPERTS |= {"num_experts": 3, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
LLAMA = SMALL | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
GEMMA2 = SMALL | {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "sliding_window": 4}
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": 32, "n_inner": 64, "n_layer": 2}
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "d_model": 16, "d_kv": 8, "d_ff": 16}
BASES = {
    "llama": LLAMA | {"num_hidden_layers": 2, "tie_word_embeddings": False},
    "wide_llama": LLAMA | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16},
    "dense_first": EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [0]},
    "alternating": EXPERTS | {"decoder_sparse_step": 2},
    "gemma2": GEMMA2 | {"query_pre_attn_scalar": 8},
    "gpt2": GPT2 | {"n_head": 2, "n_positions": 16},
    "t5": T5 | {"num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
}


def write_base(name, config):
    """An export from scratch gives the tensors' names and shapes. No norm or bias keeps its trivial value."""
    draft, folder = Path("drafts", name), Path("bases", name)
    write_tokenizer(draft, VOCAB_SIZE)
    (draft / "config.json").write_text(json.dumps(COMMON | config))
    export_hf(elm.load_config(str(draft), "loader.dtype=fp32", "model.from_scratch=true"), draft / "export")
    random, tensors = np.random.default_rng(0), {}
    for key, start in sorted(load_file(draft / "export/model.safetensors").items()):
        values = start * (start.ndim == 1) + random.normal(0, 0.2, start.shape)
        tensors[key] = values.astype(ml_dtypes.bfloat16).astype(np.float32)  # Rounded values compress to half.
    write_tokenizer(folder, VOCAB_SIZE)
    shutil.copy(draft / "config.json", folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_data():
    counts = np.random.default_rng(0).integers(1, 9, 24).tolist()
    texts = [(f"Count to {count}.", " ".join(map(str, range(1, count + 1))), count) for count in counts]
    files = {
        "chats": [{"prompt": prompt, "completion": reply} for prompt, reply, _ in texts],
        "pairs": [{"prompt": prompt, "chosen": reply, "rejected": "no"} for prompt, reply, _ in texts],
        "labels": [{"text": reply, "label": ("a", "b", "c")[count % 3]} for _, reply, count in texts],
    }
    Path("data").mkdir()
    for name, rows in files.items():
        Path("data", f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_stopped_run(case, folder):
    def interrupt(_, step, *__):
        if step == STOPPED_STEP:
            signal.raise_signal(signal.SIGINT)

    with patch("elm.train.monitor.Monitor.show", interrupt), suppress(KeyboardInterrupt):
        elm.build_trainer(run_config(case, folder)).train()
    for file in (Path(folder, "config.yaml"), *Path(folder).rglob("commit_success.txt")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


def finish_run(case, folder, key):
    elm.build_trainer(run_config(case, folder)).train()
    return {f"{key}/losses": losses_of(folder), f"{key}/logits": logits_of(f"{folder}/model")}


def without_owner(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def write_fixtures():
    expected = {}
    write_data()
    for name, config in BASES.items():
        write_base(name, config)
    for name, case in RUNS.items():
        write_stopped_run(case, f"stopped/{name}")
        shutil.copytree(f"stopped/{name}", f"resumed/{name}")
        expected |= finish_run(case, f"resumed/{name}", f"stopped/{name}")
    for name, case in FRESH_RUNS.items():
        expected |= finish_run(case, f"fresh/{name}", f"fresh/{name}")
    for name, (base, *overrides) in EXPORTS.items():
        export_hf(elm.load_config(f"bases/{base}", "loader.dtype=fp32", *overrides), Path("exports", name))
        expected[f"exports/{name}/logits"] = logits_of(f"exports/{name}")
    np.savez("expected.npz", **expected)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("bases", "data", "stopped", "exports", "expected.npz"):
            archive.add(name, filter=without_owner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_fixtures()
