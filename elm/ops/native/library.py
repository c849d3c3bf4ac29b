"""Build the kernels into the cache, and hand them to XLA. So the wheel stays pure, and they match jaxlib."""

import ctypes
import hashlib
import os
import platform
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax

from elm.console import notice, warn
from elm.errors import ElmError
from elm.files import cache_directory
from elm.parallel.hardware import cpu_count, cpu_features

_FOLDER = Path(__file__).parent
_KERNELS = ("matmul", "input_gradient", "weight_gradient", "attention_forward", "attention_backward", "paged_attention")
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden", "-DNDEBUG")
_FORMS = {
    "native": ["-march=native" if platform.machine() == "x86_64" else "-mcpu=native"],
    "avx512": ["-march=skylake-avx512"],
    "avx2": ["-march=haswell"],
    "portable": [],
}


def available(device_platform: str) -> bool:
    return device_platform == "cpu" and _form() != "none" and _load(_form())


def kernel(name: str, results: Any, **options: Any) -> Callable[..., Any]:
    return jax.ffi.ffi_call(f"elm_{name}_{_form()}", results, **options)


def _form() -> str:
    form = os.environ.get("ELM_KERNELS", "native")
    if form not in (*_FORMS, "none"):
        raise ElmError(f"ELM_KERNELS is {form!r}, and must be one of {', '.join(_FORMS)} or none.")
    return form


@cache
def _load(form: str) -> bool:
    try:
        library = ctypes.CDLL(str(_build(form)))
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip().splitlines()[-1]
        warn(f"The CPU kernels could not be built, so elm uses XLA, which is slower. They need a C++ compiler: {cause}")
        return False
    library.elm_start(cpu_count())
    for name in _KERNELS:
        jax.ffi.register_ffi_target(f"elm_{name}_{form}", jax.ffi.pycapsule(library[f"elm_{name}"]), platform="cpu")
    return True


def _build(form: str) -> Path:
    command = [os.environ.get("CXX", "c++"), *_FLAGS, *_FORMS[form]]
    sources = [path.read_text() for path in sorted(_FOLDER.iterdir()) if path.suffix in (".h", ".cc")]
    key = hashlib.sha256(repr((command, sources, jax.__version__, sorted(cpu_features()))).encode()).hexdigest()
    path = cache_directory("kernels") / f"{key[:24]}.so"
    if not path.exists():
        notice("Compiling the CPU kernels. This happens once.")
        draft = path.with_suffix(f".{os.getpid()}")
        command += ["-I", jax.ffi.include_dir(), str(_FOLDER / "handlers.cc"), "-o", str(draft)]
        subprocess.run(command, check=True, capture_output=True, text=True)
        draft.replace(path)
    return path
