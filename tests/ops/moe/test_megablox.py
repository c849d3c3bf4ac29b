import jax

from elm.ops.moe import megablox
from elm.ops.moe.groups import Groups, Tiling
from tests.lowering import lowered_for
from tests.ops.moe.grouped import check_kernels


def test_the_kernels_equal_numpy_when_interpreted():
    check_kernels(megablox, 32, 128, 1088, None, True)


def test_the_kernels_lower_for_a_tpu():
    def products(x, stack, sizes):
        groups = Groups(sizes, Tiling(128, 4, 512))
        y = megablox.product(x, stack, groups, False, None)
        return megablox.product(y, stack, groups, True, None), megablox.weight_gradient(y, x, groups, None)

    shapes = ((1024, 2880), "bfloat16"), ((4, 768, 2880), "bfloat16"), ((4,), "int32")
    inputs = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
    assert lowered_for("tpu", "TPU v5", products, *inputs).count("tpu_custom_call") == 3
