import jax
import jax.numpy as jnp
import pytest

from elm.parallel.hardware import Hardware, assuming


def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    """By JAX's description of it. Slices that overrun, overlap or differ in size between the ends give NaN."""
    devices = jax.lax.axis_size(axis_name)
    operands = jax.lax.all_gather(operand, axis_name)
    sources, sizes, targets = (
        jax.lax.all_to_all(part, axis_name, 0, 0, tiled=True) for part in (input_offsets, send_sizes, output_offsets)
    )
    within = jnp.arange(len(output))[:, None] - targets
    covers = (within >= 0) & (within < sizes)
    piece = covers.argmax(1)
    rows = operands[piece // (len(sizes) // devices), (covers * (sources + within)).sum(1)]
    fits = (sources >= 0) & (sources + sizes <= len(operand)) & (targets >= 0) & (targets + sizes <= len(output))
    valid = (fits & (sizes == recv_sizes)).all() & (covers.sum(1) <= 1).all()
    return jnp.where(valid, jnp.where(covers.any(1, keepdims=True), rows, output), jnp.nan)


@pytest.fixture
def as_gpus(monkeypatch):
    """CPU devices take a GPU's path, without its kernels."""
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_all_to_all)
    with assuming(Hardware("gpu", 2**30)):
        yield
