"""These tests compile for GPUs that are not here, which takes the `cuda` extra. Nothing runs."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import jax.numpy as jnp
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental.pallas import mosaic_gpu as plgpu

import elm
from elm.ops.matmul import unpacking
from elm.ops.warpgroup import Warpgroup
from elm.parallel.hardware import assuming
from elm.plan import preflight as compiled
from elm.plan.devices import gpus
from elm.plan.preflight import preflight
from tests.gpu.programs import call_on


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """From `config.json`, a count of H100s, and overrides to `elm plan`'s facts, with the step's `hlo`."""
    count_work, programs = compiled.count_work, []
    monkeypatch.setattr(compiled, "count_work", lambda hlo, count: programs.append(hlo) or count_work(hlo, count))

    def run(checkpoint, count, *overrides, overlap=False):
        if not overlap:
            monkeypatch.setattr("elm.parallel.compilation._OVERLAP", {})  # It unrolls loops, and so compiles slowly.
        (tmp_path / "config.json").write_text(json.dumps(checkpoint))
        config = elm.load_config(str(tmp_path), "loader.dtype=bf16", *overrides)
        programs.clear()
        with assuming(gpus("h100", count)):
            facts = preflight(config)
            estimate = preflight(config, compiled=False)["bytes_per_device"]
        assert facts["method"] == "compiled"
        return facts | {"hlo": programs[0], "work": count_work(programs[0], count), "estimate": estimate}

    return run


@pytest.fixture
def interpret_as(monkeypatch):
    """Run elm's kernels in Mosaic GPU's interpreter, for a compute capability.

    The interpreter lacks Ampere's `mma` and inline code, so their definitions in the PTX manual stand in.
    """

    def permute_bytes(*operands):
        low, high, selector = (jnp.asarray(operand, jnp.uint32) for operand in operands)
        result = 0
        for place in range(4):
            nibble = selector >> 4 * place
            byte = jnp.where(nibble & 4, high, low) >> 8 * (nibble & 3) & 255
            result |= jnp.where(nibble & 8, 255 * (byte >> 7), byte) << 8 * place
        return result

    def interpret(capability):
        monkeypatch.setattr(Warpgroup, "of_card", lambda: Warpgroup(capability, InterpretGPUParams(detect_races=True)))

    monkeypatch.setattr(plgpu, "mma", lambda total, a, b: total + jnp.dot(a, b, preferred_element_type=jnp.float32))
    monkeypatch.setattr(unpacking, "permute_bytes", permute_bytes)
    monkeypatch.setattr(unpacking, "as_words", lambda codes: codes.view(jnp.uint32))
    return interpret


@pytest.fixture
def on_card():
    """Call a function in a new process that assumes a card, since Mosaic GPU compiles for one kind in a process."""

    def call(card, function, *arguments):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(call_on, card, function, *arguments).result()

    return call
