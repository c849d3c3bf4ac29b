"""The engines that people choose for speed on a CPU, each loaded from files in its own format."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL

THREADS = len(os.sched_getaffinity(0))
# OpenVINO reports its use to Intel, except in CI.
os.environ["CI"] = "true"
# Held to AVX2, OpenVINO would still choose bf16 and VNNI by the processor's features, and then find no kernel.
_WITH_AVX2 = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
OPENVINO = _WITH_AVX2 if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2" else {}


def model_file(model: str, name: str) -> Path:
    return Path(os.environ.get("ELM_BENCH_FILES", "runs/benchmark-models"), Path(model).name, name)


def gguf_file(model: str, kind: str) -> Path:
    return model_file(model, f"{kind}.gguf")


def prepare_random(folder: Path, family: str, sizes: dict[str, Any]) -> None:
    """Save random weights with the default model's tokenizer, for a family that has no small published model."""
    import torch
    import transformers

    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _export(model: str, target: Path, *arguments: str) -> Path:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "elm", "export", model, *arguments, "--out", target], check=True)
    return target


def prepare_elm(model: str, dtype: str = "int4") -> Path:
    return _export(model, model_file(model, f"elm-{dtype}"), f"quantization={dtype}")


def prepare_gguf(model: str, kind: str) -> Path:
    """elm exports bf16, and llama.cpp's own quantizer makes the others from that."""
    import llama_cpp

    source = _export(model, gguf_file(model, "BF16"), "--format", "gguf", "--gguf-type", "bf16")
    if not (target := gguf_file(model, kind)).exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings))
    return target


def prepare_openvino(model: str, dtype: str = "int4", *options: str) -> Path:
    """The converter pins an older transformers, so `make bench` gives it an environment of its own."""
    if not (target := model_file(model, f"openvino-{dtype}")).exists():
        converter = Path(os.environ.get("ELM_OPENVINO", ".venv-openvino"), "bin/optimum-cli")
        command = [converter, "export", "openvino", "--model", model, "--weight-format", dtype, *options, target]
        subprocess.run(command, check=True)
    return target


def load_llama(model: str, kind: str, **options: Any) -> Any:
    import llama_cpp

    options = {"n_ctx": 4096, "flash_attn": True, "n_threads": THREADS, "n_threads_batch": THREADS} | options
    return llama_cpp.Llama(str(gguf_file(model, kind)), verbose=False, **options)


def load_openvino(model: str, dtype: str = "int4", **properties: Any) -> Any:
    import openvino_genai

    return openvino_genai.LLMPipeline(model_file(model, f"openvino-{dtype}"), "CPU", **OPENVINO, **properties)
