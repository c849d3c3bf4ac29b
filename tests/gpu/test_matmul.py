"""The fused product with a packed weight, compiled for an H100."""

import jax
import jax.numpy as jnp
import pytest

from elm.config import ShardingConfig
from elm.ops.matmul.pallas import matmul
from elm.ops.matmul.stored import Indexed
from elm.parallel.hardware import assuming
from elm.parallel.mesh import Layout, build_mesh
from elm.plan.devices import gpus
from elm.quant.packed import abstract_packed, scheme_named


@pytest.mark.parametrize("name", ["int4", "nf4"])
def test_decoding_neither_copies_nor_unpacks_its_layer(name):
    stack = abstract_packed((32, 14336, 4096), scheme_named(name, 64))
    inputs = jax.ShapeDtypeStruct((4, 4096), jnp.bfloat16), stack, jax.ShapeDtypeStruct((), jnp.int32)

    def product(x, stack, layer):
        return matmul(x, [Indexed(stack, layer)], "default", "gpu")

    with assuming(gpus("h100", 1)):
        layout = Layout(build_mesh(ShardingConfig()))
        with layout.compiling():
            program = jax.jit(product, in_shardings=layout.sharding((), ())).lower(*inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < stack.codes.size / 32 / 4
