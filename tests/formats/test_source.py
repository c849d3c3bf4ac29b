import json

import pytest

from elm.errors import CheckpointError
from elm.formats.peft.folder import PeftAdapter
from elm.formats.source import open_safetensors
from elm.hub import Repository


@pytest.mark.parametrize(
    ("index", "cause"),
    [([], "no weight_map"), ({"weight_map": None}, "no weight_map"), ({"weight_map": {"a": "one"}}, "lacks one")],
)
def test_a_faulty_index_is_named(tmp_path, index, cause):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=cause):
        open_safetensors(Repository(str(tmp_path)))


def test_a_pickled_adapter_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(CheckpointError, match="only pickled weights"):
        _ = PeftAdapter(str(tmp_path)).weights
