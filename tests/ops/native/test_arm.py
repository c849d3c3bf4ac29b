"""The NEON forms under qemu. `ELM_ARM_TOOLS` is a conda prefix with gxx_impl_linux-aarch64 and qemu-execve-aarch64."""

import os
import subprocess
from pathlib import Path

import jax
import pytest

from elm.ops.native import library

TOOLS = Path(os.environ.get("ELM_ARM_TOOLS", ""), "bin")
COMPILE = [TOOLS / "aarch64-conda-linux-gnu-g++", "-std=c++17", "-I", library._FOLDER]
pytestmark = pytest.mark.skipif("ELM_ARM_TOOLS" not in os.environ, reason="ELM_ARM_TOOLS is not set")


@pytest.mark.parametrize(("processor", "has_dot"), [("cortex-a72", False), ("neoverse-n1", True)])
@pytest.mark.exhaustive_except("neoverse-n1-True")
def test_float_and_integer_products_equal_plain_loops(tmp_path, processor, has_dot):
    source, program = Path(__file__).with_name("self_check.cc"), tmp_path / "check"
    subprocess.run([*COMPILE, "-O3", f"-mcpu={processor}", "-pthread", "-static", source, "-o", program], check=True)
    assert subprocess.check_output([TOOLS / "qemu-execve-aarch64", "-cpu", processor, program], text=True) == "1 1"
    code = subprocess.check_output([TOOLS / "aarch64-conda-linux-gnu-objdump", "-d", program], text=True)
    assert ("\tsdot\t" in code) == has_dot


def test_every_kernel_compiles():
    check = [*COMPILE, "-fsyntax-only", "-I", jax.ffi.include_dir(), library._FOLDER / "handlers.cc"]
    assert subprocess.run(check).returncode == 0
