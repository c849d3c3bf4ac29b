"""Grouped products in NumPy, for the kernels' tests."""

import jax
import jax.numpy as jnp
import numpy as np

from elm.ops.matmul.stored import Indexed
from elm.ops.moe.groups import Groups, Tiling


def check_kernels(kernels, tile, outputs, inputs, *options):
    """On the second layer of a stack, with an empty group, and a last tile that must not be read."""
    random, sizes = np.random.default_rng(0), np.array([2 * tile, 0, tile], np.int32)
    shapes = (4 * tile, inputs), (4 * tile, outputs), (6, outputs, inputs)
    x, dy, stack = (random.normal(size=shape).astype(jnp.bfloat16) for shape in shapes)
    x[3 * tile :] = dy[3 * tile :] = np.nan

    @jax.jit
    def run(x, dy, stack, groups):
        weights = Indexed(stack.reshape(2, 3, outputs, inputs), jnp.int32(1))
        y = kernels.product(x, weights, groups, False, *options)
        dx = kernels.product(dy, weights, groups, True, *options)
        return y[: 3 * tile], dx[: 3 * tile], kernels.weight_gradient(dy, x, groups, *options)

    found = run(x, dy, stack, Groups(sizes, Tiling(tile, 3, 3 * tile)))
    xs, dys = (np.split(np.float32(rows), sizes.cumsum())[:3] for rows in (x, dy))
    weights = np.float32(stack[3:])
    expected = (
        np.concatenate([rows @ weight.T for rows, weight in zip(xs, weights, strict=True)]),
        np.concatenate([rows @ weight for rows, weight in zip(dys, weights, strict=True)]),
        np.stack([a.T @ b for a, b in zip(dys, xs, strict=True)]),
    )
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), wanted, atol=5e-3 * np.abs(wanted).max())
