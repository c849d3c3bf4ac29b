import pytest

from elm.ops.attention.triton import TritonTiles
from tests.flash_cases import CASES, check_flash, flash_programs
from tests.lowering import lowered_for


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_triton_form_equals_the_definition_in_interpret_mode(case):
    check_flash(TritonTiles("highest", interpret=True), case, "float32", 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_triton_form_lowers_for_cuda(case):
    """The interpreter takes ways of indexing that Triton refuses."""
    kernel, _ = flash_programs(TritonTiles("default"), case, "bfloat16")
    assert lowered_for("cuda", "NVIDIA H100 80GB HBM3", kernel).count("stablehlo.custom_call") == 3
