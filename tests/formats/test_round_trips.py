"""Quantizing as weights load, with a CPU device that stands for an accelerator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.builders import calibration
from elm.formats import load
from elm.parallel.hardware import Hardware, assuming
from elm.quant.format import SIXTEENTHS
from elm.quant.packed import scheme_named
from tests.checkpoints import write_llama
from tests.training_runs import model_of

GPU = Hardware("gpu", 2**36)


def record(monkeypatch, events, **modules):
    """Append a function's name to `events` at each call."""
    for name, module in modules.items():
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=function, n=name, **k: events.append(n) or f(*a, **k))


@pytest.mark.parametrize("dtype", ["nf4", "int4"])
def test_an_accelerator_packs_each_tensor_in_one_trip_to_the_same_codes(one_device, tmp_path, monkeypatch, dtype):
    llama = write_llama(tmp_path, intermediate_size=2048)
    settings = f"quantization={{dtype: {dtype}, pattern: mlp}}", "trainer=lora", "loader.param_dtype=bf16"
    monkeypatch.setattr(load, "_PIECE_VALUES", 2**15)  # XLA sums far smaller pieces in another order.
    record(monkeypatch, events := [], pack=load)
    expected = model_of(llama, *settings)
    assert len(events) == 2 * 3 * 4
    events.clear()
    record(monkeypatch, events, device_get=jax)
    with assuming(GPU):
        model = model_of(llama, *settings)
    # The second layer's piece is under way before the host waits for the first.
    assert events == 3 * ["pack", "pack", "device_get", "device_get"]
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_at_most_two_pieces_are_on_the_device(monkeypatch):
    record(monkeypatch, events := [], device_get=jax)
    results = load.fetched(events.append("made") or jnp.full(1, number) for number in range(4))
    assert np.concatenate(list(results)).tolist() == [0, 1, 2, 3]
    assert events == ["made", *["made", "device_get"] * 3, "device_get"]


def test_an_accelerator_fits_a_matrix_in_one_trip_to_the_same_codes(monkeypatch):
    random = np.random.default_rng(0)
    weight, inputs = (jnp.asarray(random.normal(size=(rows, 128)), jnp.float32) for rows in (2048, 32))
    scheme = scheme_named("int4", 32, SIXTEENTHS)
    record(monkeypatch, events := [], pack_with_sketch=calibration, to_host=calibration)
    expected = calibration._fitted(weight, inputs, scheme)
    assert events.count("pack_with_sketch") == 4
    events.clear()
    with assuming(GPU):
        packed = calibration._fitted(weight, inputs, scheme)
    assert events == ["pack_with_sketch"]
    jax.tree.map(np.testing.assert_array_equal, packed, expected)
