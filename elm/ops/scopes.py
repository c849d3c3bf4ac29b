"""Names that reach the compiled program, for profiles and for `elm plan` to count what XLA cannot see."""

from contextlib import AbstractContextManager

import jax


def kernel_scope(name: str) -> AbstractContextManager[object]:
    """Around the back end that was chosen for an operation."""
    return jax.named_scope(f"kernel={name}")


def flops_scope(flops: float) -> AbstractContextManager[object]:
    """Around one call of a kernel that is opaque to XLA."""
    return jax.named_scope(f"flops={round(flops)}")


def trips_scope(trips: float) -> AbstractContextManager[object]:
    """Directly around a loop whose bounds are data. `trips` is how often it runs on a full batch."""
    return jax.named_scope(f"trips={trips:.2f}")


def stand_in_scope(name: str) -> AbstractContextManager[object]:
    """Around a call that takes the place of a kernel which cannot be compiled without its hardware."""
    return jax.named_scope(f"stand_in={name}")
