"""Build the kernels on first use and register them with XLA. The wheel stays pure Python, and they match jaxlib."""

import ctypes
import os
import platform
import shlex
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax

from elm.console import notice, warn
from elm.errors import ElmError
from elm.files import atomic_file, cache_directory, checksum
from elm.parallel.hardware import cpu_features
from elm.process import cpu_count

_FOLDER = Path(__file__).parent
_KERNELS = (
    *("matmul", "input_gradient", "weight_gradient", "multi_lora"),
    *("attention_forward", "attention_backward", "paged_attention"),
    *("recurrent_forward", "recurrent_backward", "recurrent_slots"),
)
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden", "-DNDEBUG")
_FORMS = {
    "native": ["-march=native" if platform.machine() == "x86_64" else "-mcpu=native"],
    "avx512": ["-march=skylake-avx512"],
    "avx2": ["-march=haswell"],
    "portable": [],
}
_REQUIRED_FEATURES = {"avx512": {"avx512bw", "avx512dq", "avx512vl"}, "avx2": {"avx2", "fma"}}


def available(device_platform: str) -> bool:
    return device_platform == "cpu" and _form() != "none" and _load(_form()) is not None


def has_integer_products() -> bool:
    return _integers_are_right(_form())


def kernel(name: str, results: Any, **options: Any) -> Callable[..., Any]:
    return jax.ffi.ffi_call(f"elm_{name}_{_form()}", results, **options)


def _form() -> str:
    form = os.environ.get("ELM_KERNELS") or "native"
    if form not in (*_FORMS, "none"):
        raise ElmError(f"ELM_KERNELS is {form!r}, but must be one of {', '.join(_FORMS)} or none.")
    return form


@cache
def _load(form: str) -> ctypes.CDLL | None:
    try:
        _check_processor(form)
        library = ctypes.CDLL(str(_build(form)))
        library.elm_start(cpu_count())
        if not library.elm_products_are_right(False):
            raise ElmError("They gave wrong products on this processor.")
    except (OSError, ElmError) as error:
        warn(f"elm uses XLA in place of its CPU kernels, which is slower. {error}")
        return None
    for name in _KERNELS:
        jax.ffi.register_ffi_target(f"elm_{name}_{form}", jax.ffi.pycapsule(library[f"elm_{name}"]), platform="cpu")
    return library


@cache
def _integers_are_right(form: str) -> bool:
    library = _load(form)
    if not (right := library is not None and bool(library.elm_products_are_right(True))):
        warn("elm keeps activations exact, which is slower. Its integer products were wrong on this processor.")
    return right


def _check_processor(form: str) -> None:
    """An instruction that the processor lacks would end the process. Only Linux lists the features."""
    features = cpu_features()
    if features and (missing := _REQUIRED_FEATURES.get(form, set()) - features):
        raise ElmError(f"ELM_KERNELS is {form}, but this processor lacks {', '.join(sorted(missing))}.")


def _shell_words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise ElmError(f"{variable} cannot be split into words: {error}.") from error


def _build(form: str) -> Path:
    compiler = os.environ.get("CXX", "").strip()
    # As for make, it may be a command of several words, such as `ccache g++`.
    program = [compiler] if Path(compiler).is_file() else _shell_words("CXX") or ["c++"]
    command = [*program, *_FLAGS, *_FORMS[form], *_shell_words("ELM_CXXFLAGS")]
    sources = [path.read_text() for path in sorted(_FOLDER.iterdir()) if path.suffix in (".h", ".cc")]
    key = checksum([command, sources, jax.__version__, sorted(cpu_features())])
    path = cache_directory("kernels") / f"{key[:24]}.so"
    # Loading a library that is cut short would end the process, so each has its checksum beside it.
    if path.exists() and _checksum_file(path, path).exists():
        return path
    notice("Compiling the CPU kernels. This happens once.")
    with atomic_file(path, shared=True) as draft:
        draft.touch()  # This reports an unwritable cache before the compiler runs.
        _compile([*command, "-I", jax.ffi.include_dir(), str(_FOLDER / "handlers.cc"), "-o", str(draft)])
        _checksum_file(path, draft).touch()
    return path


def _checksum_file(path: Path, content: Path) -> Path:
    """Name an empty file after the checksum, so that processes that build at once cannot mix theirs up."""
    return path.with_suffix(f".sha256-{checksum(content.read_bytes())}")


def _compile(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", "").strip() or str(error)).splitlines()
        cause = next((line for line in lines if "error:" in line), lines[-1])
        raise ElmError(f"They need a C++ compiler, and could not be built: {cause}") from error
