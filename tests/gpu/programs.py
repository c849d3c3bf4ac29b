"""Compile one function for the assumed card."""

import jax

from elm.config import ShardingConfig
from elm.parallel.hardware import assuming
from elm.parallel.mesh import Layout, build_mesh
from elm.plan.devices import gpus


def call_on(card, function, *arguments):
    jax.devices()  # This loads the CUDA plugin.
    with assuming(gpus(card, 1)):
        return function(*arguments)


def compiled(function, *inputs):
    """`function` gets the layout, and then the `inputs`, which may be only shapes."""
    layout = Layout(build_mesh(ShardingConfig()))
    with layout.compiling():
        jitted = jax.jit(lambda *inputs: function(layout, *inputs), in_shardings=layout.sharding((), ()))
        return jitted.lower(*inputs).compile()
