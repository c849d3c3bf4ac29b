import pytest

from elm.ops.attention.tiles_triton import TritonTiles
from tests.flash_cases import CASES, check_flash


@pytest.mark.parametrize("case", CASES)
def test_the_triton_form_equals_the_definition_in_interpret_mode(case):
    check_flash(TritonTiles("highest", interpret=True), case, "float32", 1e-5)
