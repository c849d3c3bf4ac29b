"""`tests/peers/test_dropout.py` checks where each rate applies."""

import jax
import numpy as np
import pytest

import elm
from elm.layers.dropout import Dropout
from elm.layers.inputs import Inputs
from elm.train.learner import dropout_keys
from tests.families import write_config
from tests.training_runs import IDS, model_of, trainable_plan

ON = "trainer.dropout=true"


def test_each_site_layer_row_and_step_has_draws_of_its_own(tmp_path):
    plan, trainer = trainable_plan(write_config(tmp_path, "t5", dropout_rate=0.25), ON)
    runtime, draws = plan.abstract().runtime, []
    for step, layer, site, cross in [
        (0, 0, "output", 0),
        (1, 0, "output", 0),
        (0, 1, "output", 0),
        (0, 0, "attention", 0),
        (0, 0, "attention", 1),
    ]:
        inputs = Inputs(IDS, IDS, IDS, **dropout_keys(trainer, {"input_ids": IDS}, step))
        draws.extend(np.asarray(Dropout(runtime, inputs, layer).scales(site, (10_000,), cross=cross)))
    assert np.unique(draws).tolist() == [0, pytest.approx(4 / 3)]
    np.testing.assert_allclose(np.mean(draws, 1), 1, atol=0.03)
    assert len(np.unique(draws, axis=0)) == 10


def test_the_draws_do_not_follow_the_mesh_and_need_keys(llama, devices):
    def hidden(count, *more):
        devices(count)
        plan, trainer = trainable_plan(llama, ON, "model.config_overrides.attention_dropout=0.5", *more)
        model = plan.build()
        inputs = model.as_inputs(IDS, None)._replace(**dropout_keys(trainer, {"input_ids": IDS}, 0))
        return model, jax.jit(lambda model: model.forward(inputs).hidden)(model)

    _, sharded = hidden(8, "sharding.axis_dims=[1,2,1,2,2]")
    model, alone = hidden(1)
    np.testing.assert_allclose(sharded, alone, atol=1e-4)
    plain = model_of(llama)(IDS).logits
    assert np.abs(model.vocabulary_head()(alone) - plain).max() > 0.1
    np.testing.assert_allclose(model(IDS).logits, plain, atol=1e-4)


def test_a_rate_that_cannot_apply_is_named(tmp_path, capsys):
    with pytest.raises(elm.ConfigError, match=r"cannot apply router_jitter_noise=0\.1"):
        trainable_plan(write_config(tmp_path, "mixtral", router_jitter_noise=0.1), ON)
    with pytest.raises(elm.ConfigError, match="cannot be flash"):
        trainable_plan(write_config(tmp_path, "bert"), ON, "loader.attention=flash")
    trainable_plan(write_config(tmp_path, "mixtral"), ON)
    assert "trainer.dropout has no effect" in capsys.readouterr().err
