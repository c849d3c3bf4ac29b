import jax
import numpy as np
import pytest

import elm
from elm.builders.model import resolve_model
from elm.layers.inputs import Inputs
from elm.models.base import weights_of
from elm.models.quantizer import size_of
from tests.families import random_model, write_config
from tests.tiny_configs import NEWER
from tests.training_runs import IDS


@pytest.mark.parametrize("family", NEWER)
@pytest.mark.slow
def test_a_packed_example_is_as_it_would_be_alone(tmp_path, one_device, family):
    # The same example after two different ones, and after padding.
    ids = np.array([np.r_[first, IDS[0, 10:]] for first in (*IDS[:, :10], IDS[0, :10])])
    segment_ids = np.array([np.repeat([before, 2], [10, 14]) for before in (1, 1, 0)])
    inputs = Inputs(ids, np.tile(np.r_[:10, :14], (3, 1)), segment_ids)
    hidden = jax.jit(lambda model: model.forward(inputs).hidden)(random_model(write_config(tmp_path, family)))
    assert np.abs(hidden[0, :10] - hidden[1, :10]).max() > 0.1
    np.testing.assert_allclose(hidden[1:, 10:], np.stack([hidden[0, 10:]] * 2), atol=1e-5)


def test_a_deep_hybrid_is_no_longer_a_program_than_a_shallow_one(tmp_path, one_device):
    def lines(layers):
        folder = write_config(tmp_path / str(layers), "qwen3_5_text", num_hidden_layers=layers, layer_types=None)
        gradient = jax.grad(lambda model: model(IDS).logits.sum())
        return jax.jit(gradient).lower(random_model(folder)).as_text().count("\n")

    assert lines(48) == lines(8)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.slow
def test_a_frozen_bf16_base_is_not_copied(tmp_path, one_device, remat):
    sizes = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 8, "layer_types": None}
    config = elm.load_config(str(write_config(tmp_path, "qwen3_5_text", **sizes)), "loader.dtype=bf16")
    inputs = Inputs(IDS[:1, :2], np.arange(2)[None], np.ones((1, 2), int))

    def loss(table, model):
        model = jax.tree.map(lambda leaf: leaf, model)
        model.embedding.weight.set_value(table)
        return model.forward(inputs, remat=remat).hidden.sum()

    model = resolve_model(config).abstract()
    compiled = jax.jit(jax.grad(loss)).lower(model.embedding.weight.get_value(), model).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.25 * size_of(model)


@pytest.mark.slow
def test_uneven_stages_after_a_dense_layer_give_the_same_gradients_from_a_share_of_the_weights(tmp_path, devices):
    folder, ids = write_config(tmp_path, "deepseek_v3"), np.tile(IDS, (2, 1))
    step = jax.jit(jax.value_and_grad(lambda model: (model(ids).logits[..., 7] ** 2).mean()))
    devices(1)
    expected = jax.tree.leaves(step(random_model(folder)))
    devices(2)
    model = random_model(folder, "sharding={axis_names: [pp], axis_dims: [2]}")
    assert [section.repeats for section in model.layers.sections] == [1, 3]
    matrices = [weight for name, weight in weights_of(model).items() if name.startswith("layers.")]
    assert {weight.size // weight.addressable_shards[0].data.size for weight in matrices} == {2}
    for found, wanted in zip(jax.tree.leaves(step(model)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())
