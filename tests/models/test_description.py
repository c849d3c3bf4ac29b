import json

import pytest

import elm
from elm.hub import Repository
from elm.models.description import describe
from elm.ops.rope import Llama3Rope, Rope

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def architecture(folder, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return describe(Repository(str(folder))).architecture


def test_omitted_keys_take_the_familys_defaults(tmp_path):
    found = architecture(tmp_path)
    assert (found.hidden_size, found.kv_heads, found.norm_eps, found.tied_head) == (4096, 32, 1e-6, False)
    assert found.layers[0].rope == Rope(128, 10000.0)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "llama3", **LLAMA3}},
    ],
)
def test_every_spelling_of_rope_is_read(tmp_path, spelling):
    assert architecture(tmp_path, **spelling).layers[0].rope == Llama3Rope(128, 5e5, **LLAMA3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rope_scaling": {"type": "wobbly"}}, "wobbly"),
        ({"model_type": "vit"}, "vit.*llama"),
        ({"hidden_act": "mish"}, "mish"),
    ],
)
def test_what_elm_cannot_compute_is_refused(tmp_path, config, message):
    with pytest.raises(elm.CheckpointError, match=message):
        architecture(tmp_path, **config)
