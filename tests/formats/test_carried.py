import json

import numpy as np
import pytest

from elm.formats.hf.export import export_model
from tests.checkpoints import write_llama
from tests.formats.test_importers import VARIANTS
from tests.packed_checkpoints import write_pair
from tests.training_runs import model_of, tensors

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its second layer drafts tokens."""
    folder = write_llama(tmp_path_factory.mktemp("original"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}))
    return folder


@pytest.mark.parametrize("variant", ["gptq", "awq", "fp8", "nf4-double", "w4a16-asymmetric", "w8a8"])
def test_a_packed_drafting_layer_is_exported_as_the_values_that_it_stands_for(original, variant, tmp_path):
    packed, plain = write_pair(original, tmp_path, VARIANTS[variant])
    export_model(model_of(packed), None, tmp_path / "out")
    found = tensors(tmp_path / "out")
    for name, expected in tensors(plain).items():
        np.testing.assert_allclose(found.pop(name), expected, rtol=1e-6, err_msg=name)
    # GPTQ's tools give every layer a bias of zeros.
    assert not any(value.any() for value in found.values())


def test_a_head_that_cannot_be_unpacked_is_left_out_with_a_warning(original, tmp_path, capsys):
    codes = {"model.layers.1.mlp.experts.down_proj": np.ones((2, 4, 4), np.int8)}
    packed, _ = write_pair(original, tmp_path, VARIANTS["fp8"], lambda stored: stored.update(codes))
    export_model(model_of(packed), None, tmp_path / "out")
    assert [name for name in tensors(tmp_path / "out") if ".layers.1." in name] == []
    assert "packs layers.1 in a way that elm cannot unpack" in " ".join(capsys.readouterr().err.split())
