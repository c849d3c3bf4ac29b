import jax
import jax.numpy as jnp
import numpy as np
import pytest

from elm.layers.block import in_chunks
from elm.layers.ffn.mlp import MlpSpec
from elm.layers.lora import Lora, with_lora_dropout
from tests.families import random_model, write_config

IDS = np.random.default_rng(0).integers(3, 320, (2, 26))


@pytest.mark.slow
def test_chunks_give_the_loss_and_gradients_of_the_whole(tmp_path, devices, monkeypatch):
    devices(2)
    model = random_model(write_config(tmp_path, "mixtral"), "sharding.axis_dims=[1,1,1,1,2]")

    def loss(model):
        output = model.forward(model.as_inputs(IDS, IDS * 0 + (np.arange(26) < 23)), remat=True)
        return jnp.sin(output.hidden[:, :23]).mean() + output.balance_loss

    whole = jax.jit(jax.value_and_grad(loss))(model)
    monkeypatch.setattr("elm.layers.block.CHUNK_TOKENS", 7)
    chunked = jax.jit(jax.value_and_grad(lambda model: loss(model))).lower(model)
    assert "tensor<4x2x7x32xf32>" in chunked.as_text()
    for found, expected in zip(*map(jax.tree.leaves, (chunked.compile()(model), whole)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.usefixtures("one_device")
def test_each_chunk_draws_its_own_dropout(tmp_path, monkeypatch):
    monkeypatch.setattr("elm.layers.block.CHUNK_TOKENS", 4)
    runtime = random_model(write_config(tmp_path, "mixtral")).runtime
    mlp = MlpSpec(hidden_size=32, size=32, activation="relu", form="plain").build(runtime, 0)
    mlp.in_proj.lora = Lora(mlp.in_proj.weight, 32, 1)
    mlp.in_proj.lora.dropout = 0.5
    mlp = jax.tree.map(lambda leaf: jnp.eye(32), mlp)
    ones = np.ones((1, 8), np.int32)
    masked = with_lora_dropout(mlp, np.ones((1, 2), np.uint32), jnp.int32(0))
    output, _ = in_chunks(masked, runtime, jnp.ones((1, 8, 32)), ones)
    assert set(np.unique(output)) == {1, 3}
    assert len(np.unique(output[0], axis=0)) == 8
