"""The most that this machine can do: the rate of a large matrix product, and of reading memory."""

import time
from collections.abc import Callable
from typing import Any


def fastest(run: Callable[[], Any], repeats: int = 20) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)


def measure_ceilings(size: int = 2048) -> dict[str, float]:
    """FLOP/s in each dtype, and bytes a second. XLA's and NumPy's kernels set them, and not elm's."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    multiply = jax.jit(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32))

    def product_rate(dtype: Any) -> float:
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        return 2 * size**3 / fastest(lambda: multiply(matrix, matrix).block_until_ready())

    table, peak = jnp.ones((64 * size, 1024), jnp.int32), jax.jit(lambda table: table.max(1))
    bandwidth = table.nbytes / fastest(lambda: peak(table).block_until_ready())
    if jax.default_backend() == "cpu":
        # BLAS streams a matrix past a vector faster than XLA reads it.
        matrix, vector = np.asarray(table).astype(np.float32), np.ones(1024, np.float32)
        bandwidth = max(bandwidth, matrix.nbytes / fastest(lambda: matrix @ vector))
    return {"fp32": product_rate(jnp.float32), "bf16": product_rate(jnp.bfloat16), "memory": bandwidth}
