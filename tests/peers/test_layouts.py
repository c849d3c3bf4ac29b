"""The tensors of published checkpoints, and those that transformers writes today."""

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from elm.formats.hf.export import export_model
from tests.peers.families import reload, write_checkpoint
from tests.peers.wrappers import add_tensors, edit_config
from tests.tiny_configs import DECODERS
from tests.tokenizer import write_tokenizer
from tests.training_runs import assert_same_tensors, model_of, tensors

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")


def weights(model):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(model)]


@pytest.mark.parametrize("name", DECODERS)
def test_both_layouts_give_the_same_weights_and_are_kept(name, tmp_path):
    published, current = tmp_path / "published", tmp_path / "current"
    write_checkpoint(published, name, "causal-lm").save_pretrained(current, save_original_format=False)
    if tensors(published).keys() == tensors(current).keys():
        pytest.skip("transformers has one layout for it")
    write_tokenizer(current)
    models = {folder: model_of(folder) for folder in (published, current)}
    np.testing.assert_equal(weights(models[current]), weights(models[published]))
    export_model(models[current], None, tmp_path / "out")
    found, expected = (reload(folder, "causal-lm").state_dict() for folder in (tmp_path / "out", current))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if name != "gpt_neox":  # Its head takes the published name.
        assert_same_tensors(tmp_path / "out", current)


@pytest.mark.parametrize(("name", "transposed"), [("llama4_text", True), ("mistral4", False)])
def test_experts_that_a_packing_tool_took_apart_are_read_and_exported_fused(name, transposed, tmp_path):
    folder = tmp_path / "model"
    write_checkpoint(folder, name, "causal-lm")
    fused, apart = tensors(folder), {}
    for key, value in fused.items():
        path, _, leaf = key.rpartition(".")
        if not path.endswith(".experts"):
            apart[key] = value
            continue
        leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for expert, matrix in enumerate(value):
            for own, part in zip(leaves, np.split(matrix.T if transposed else matrix, len(leaves)), strict=True):
                apart[f"{path}.{expert}.{own}.weight"] = part.copy()
    save_file(apart, folder / "model.safetensors")
    export_model(model_of(folder), None, tmp_path / "out")
    np.testing.assert_equal(tensors(tmp_path / "out"), fused)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("qwen3_next", "mtp.layers.0.mlp.gate.weight"),
        ("ernie4_5_moe", "model.mtp_block.0.input_layernorm.weight"),
        ("gemma4_text", "model.layers.7.self_attn.k_proj.weight"),
    ],
)
def test_an_export_carries_what_other_tools_need(name, extra, tmp_path):
    folder = tmp_path / "model"
    write_checkpoint(folder, name, "causal-lm")
    add_tensors(folder, {extra: np.arange(6, dtype=np.float16).reshape(2, 3)})
    export_model(model_of(folder), None, tmp_path / "out")
    assert_same_tensors(tmp_path / "out", folder)


def test_a_drafting_layer_follows_the_last_layer_that_an_override_leaves(tmp_path):
    folder, values = tmp_path / "model", np.arange(4, dtype=np.float32)
    write_checkpoint(folder, "glm4_moe", "causal-lm")
    edit_config(folder, num_nextn_predict_layers=1)
    add_tensors(folder, {"model.layers.2.enorm.weight": values})
    export_model(model_of(folder, "model.config_overrides.num_hidden_layers=1"), None, tmp_path / "out")
    found = load_file(tmp_path / "out" / "model.safetensors")
    assert [name for name in found if ".layers." in name and ".layers.0." not in name] == [
        "model.layers.1.enorm.weight"
    ]
    np.testing.assert_array_equal(found["model.layers.1.enorm.weight"], values)
