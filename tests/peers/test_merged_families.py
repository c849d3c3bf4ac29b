"""`elm merge` on every family and wrapper. transformers loads the inputs and the result."""

import re

import numpy as np
import pytest
import torch

import elm
from elm.merging.methods import METHODS
from tests.peers import wrappers
from tests.peers.families import reload, write_checkpoint
from tests.peers.wrappers import WRAPPERS, add_tensors, edit_config, write_wrapper
from tests.tiny_configs import DECODERS, ENCODERS, HEADLESS, SEQ2SEQ
from tests.training_runs import tensors

TASKS = dict.fromkeys(DECODERS, "causal-lm") | dict.fromkeys(ENCODERS, "sequence-classification")
TASKS |= dict.fromkeys(SEQ2SEQ, "seq2seq") | dict.fromkeys(HEADLESS, "embedding")


def write(folder, name):
    return write_wrapper(folder, name) if name in WRAPPERS else write_checkpoint(folder, name, TASKS[name])


def load(folder, name):
    return wrappers.reload(folder) if name in WRAPPERS else reload(folder, TASKS[name])


def write_pair(folder, name):
    """A model in the published layout, and one with other weights in transformers' own."""
    model = write(folder / "published", name)
    first = {key: value.clone() for key, value in model.state_dict().items()}
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "current", save_original_format=False)
    return first, model.state_dict()


def linear(*folders):
    models = [{"model": str(folder), "parameters": {"weight": 1}} for folder in folders]
    return {"merge_method": "linear", "models": models}


def stacked(folder, *ranges):
    slices = [{"sources": [{"model": str(folder), "layer_range": list(each)}]} for each in ranges]
    return {"merge_method": "passthrough", "slices": slices}


@pytest.mark.parametrize("name", [*TASKS, *WRAPPERS])
def test_inputs_in_two_layouts_merge_into_the_first_ones(name, tmp_path):
    first, second = write_pair(tmp_path, name)
    expected = {key: (first[key] + second[key]) / 2 for key in first}
    for donor, other in ("published", "current"), ("current", "published"):
        out = elm.merge(linear(tmp_path / donor, tmp_path / other), tmp_path / f"as_{donor}")
        assert tensors(out).keys() == tensors(tmp_path / donor).keys()
        torch.testing.assert_close(load(out, name).state_dict(), expected)


def layers_of(model):
    return next(
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not re.search("vis|audio", name)
    )


@pytest.mark.parametrize(
    "name", [name for name in (*DECODERS, *WRAPPERS) if name not in ("gemma4_text", "gemma4-whole")]
)
def test_a_repeated_layer_keeps_its_kind(name, tmp_path):
    """The first layer comes twice, which shifts any pattern."""
    peer = write(tmp_path / "model", name)
    before = layers_of(peer)
    merged = load(elm.merge(stacked(tmp_path / "model", (0, 1), (0, len(before))), tmp_path / "out"), name)
    order = [0, *range(len(before))]
    for layer, source in zip(layers_of(merged), order, strict=True):
        torch.testing.assert_close(layer.state_dict(), before[source].state_dict())
    configs = [model.config.get_text_config() for model in (peer, merged)]
    for key in ("layer_types", "no_rope_layers", "layer_rope_theta"):
        if kinds := getattr(configs[0], key, None):
            assert getattr(configs[1], key) == [kinds[source] for source in order]


@pytest.mark.parametrize(
    ("name", "ranges", "message"),
    [
        ("deepseek_v3", [(1, 2), (0, 1)], r"slices puts layer 0 of .* at 1"),
        ("gemma4_text", [(0, 2), (0, 8)], "its own part of one embedding matrix"),
    ],
)
def test_an_order_that_no_config_describes_is_refused(name, ranges, message, tmp_path):
    write(tmp_path / "model", name)
    with pytest.raises(elm.ConfigError, match=message):
        elm.merge(stacked(tmp_path / "model", *ranges), tmp_path / "out")


def test_a_drafting_layer_stays_last_and_need_not_be_in_every_model(tmp_path, capsys):
    write_pair(tmp_path, "glm4_moe")
    folder, values = tmp_path / "published", np.arange(4, dtype=np.float32)
    edit_config(folder, num_nextn_predict_layers=1)
    add_tensors(folder, {"model.layers.2.enorm.weight": values})
    deeper = tensors(elm.merge(stacked(folder, (0, 2), (1, 2)), tmp_path / "deeper"))
    np.testing.assert_array_equal(deeper["model.layers.3.enorm.weight"], values)
    mixed = tensors(elm.merge(linear(folder, tmp_path / "current"), tmp_path / "mixed"))
    np.testing.assert_array_equal(mixed["model.layers.2.enorm.weight"], values)
    assert "unmerged" in capsys.readouterr().err


def test_a_text_model_merges_into_its_wrapper_and_unties_its_head(tmp_path, capsys):
    wrapper = write(tmp_path / "wrapper", "qwen3_5")
    text = write(tmp_path / "text", "qwen3_5_text")
    merged = load(elm.merge(linear(tmp_path / "wrapper", tmp_path / "text"), tmp_path / "out"), "qwen3_5")
    torch.testing.assert_close(merged.lm_head.weight, (wrapper.lm_head.weight + text.lm_head.weight) / 2)
    torch.testing.assert_close(merged.model.visual.state_dict(), wrapper.model.visual.state_dict())
    alone = load(elm.merge(linear(tmp_path / "text", tmp_path / "wrapper"), tmp_path / "alone"), "qwen3_5_text")
    torch.testing.assert_close(alone.model.state_dict(), merged.model.language_model.state_dict())
    assert "has no towers" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("name", ["gemma4_text", "nemotron_h", "mistral3"])
def test_every_token_table_grows_with_the_vocabulary(name, tmp_path):
    write(tmp_path / "model", name)
    recipe = linear(tmp_path / "model") | {"tokenizer": {"source": "base", "pad_to_multiple_of": 128}}
    assert load(elm.merge(recipe, tmp_path / "out"), name).get_input_embeddings().num_embeddings == 384


def test_every_method_takes_fused_experts_and_a_towers_scalars(tmp_path):
    for seed in range(3):
        write_wrapper(tmp_path / str(seed), "gemma4", seed)
    shapes = {key: value.shape for key, value in tensors(tmp_path / "0").items()}
    for name, method in METHODS.items():
        has_base = method.base == "required"
        count = method.most or 2
        parameters = {key: 0.5 for key in ("weight", "density", "t") if key in (*method.per_model, *method.shared)}
        recipe = {"merge_method": name, "models": [{"model": str(tmp_path / str(at))} for at in range(count)]}
        recipe |= {"parameters": parameters} | ({"base_model": str(tmp_path / "2")} if has_base else {})
        merged = tensors(elm.merge(recipe, tmp_path / name))
        assert {key: value.shape for key, value in merged.items()} == shapes
        assert not any(np.isnan(value).any() for value in merged.values()), name
