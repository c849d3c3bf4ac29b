import jax
import jax.numpy as jnp
import pytest

from elm.ops.attention import flash
from elm.ops.attention.spec import CallSpec, Mask
from elm.ops.attention.tiles_triton import TritonTiles
from tests.flash_cases import CASES, SEGMENTS, check_flash


@pytest.mark.parametrize("case", CASES)
def test_the_triton_form_equals_the_definition_in_interpret_mode(case):
    check_flash(TritonTiles("highest", interpret=True), case, "float32", 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_triton_form_lowers_for_cuda(case):
    """The interpreter takes ways of indexing that Triton refuses."""
    heads, kv_heads, size, value_size, scoring, _ = CASES[case]
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": size}
    spec = CallSpec(platform="gpu", dtype=jnp.dtype(jnp.bfloat16), precision="default", scoring=scoring, **sizes)
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
    qkv = (jax.ShapeDtypeStruct((*SEGMENTS.shape, *shape), spec.dtype) for shape in shapes)

    def total(*qkv):
        return flash.attend(TritonTiles("default"), spec, *qkv, Mask(scoring.spans(SEGMENTS), SEGMENTS))[0].sum()

    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        lowered = jax.jit(jax.grad(total, (0, 1, 2))).trace(*qkv).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("stablehlo.custom_call") == 3
