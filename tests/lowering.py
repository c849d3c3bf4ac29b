"""Programs for accelerators that are not here."""

import jax


def lowered_for(platform, kind, function, *inputs):
    """The StableHLO text. Pallas asks which `kind` of device it lowers for."""
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()
