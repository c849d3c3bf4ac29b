import jax
import numpy as np
import optax
import pytest

import elm
from elm.train.adam_8bit import scale_by_adam_8bit
from elm.train.learner import Learner
from elm.train.objectives.sft import Sft
from tests.training_runs import logged, run_config, train


@pytest.mark.slow
def test_it_follows_adam_while_gradients_of_very_different_sizes_shrink():
    random = np.random.default_rng(0)
    sizes = 10 ** random.uniform(-3, 0, (32, 64)) * 10 ** random.uniform(-4, 2, (32, 1))
    sizes[0], sizes[:, 0] = 0, 0
    # A second moment that is rounded to the nearest code would stay where it was.
    gradients = (random.normal(0.3, 1, (3000, 32, 64)) * sizes * np.geomspace(1, 0.1, 3000)[:, None, None]).astype("f")

    def last_direction(optimizer):
        def step(state, gradient):
            return optimizer.update({"w": gradient}, state)[::-1]

        return np.asarray(jax.lax.scan(step, optimizer.init({"w": gradients[0]}), gradients)[1]["w"][-1])

    ours = last_direction(scale_by_adam_8bit(0.9, 0.999, 1e-12, {"w": ("mlp", "embed")}))
    exact = last_direction(optax.scale_by_adam(0.9, 0.999, 1e-12))
    assert not ours[sizes == 0].any()
    assert np.linalg.norm(ours - exact) < 0.25 * np.linalg.norm(exact)
    assert np.vdot(ours, exact) / np.vdot(exact, exact) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("lora", ["null", "{rank: 4}"])
def test_its_moments_take_little_more_than_two_bytes(one_device, llama, chats, tmp_path, lora):
    config = run_config(llama, chats, tmp_path, "trainer.optimizer=adamw_8bit", f"trainer.lora={lora}")
    state = Learner(elm.build_trainer(config).model, Sft(), config.trainer).abstract
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.optimizer))
    assert 2 < held / sum(weight.size for weight in state.weights.values()) < 2.2


@pytest.mark.slow
def test_it_shards_and_resumes_on_another_mesh(llama, chats, tmp_path, devices):
    settings = "trainer={optimizer: adamw_8bit, scheduler: constant, total_batch_size: 4, max_training_steps: 6}"
    config = run_config(llama, chats, tmp_path / "moved", settings, "sharding.axis_dims=[1,4,1,2,1]")
    trainer = elm.build_trainer(elm.load_config(config, "trainer.max_training_steps=3"))
    state = Learner(trainer.model, Sft(), config.trainer).abstract
    assert all(code.sharding == state.weights[name].sharding for name, code in state.optimizer[0].nu.items())
    trainer.train()
    devices(1)
    runs = [logged(train(llama, chats, tmp_path / name, settings)) for name in ("moved", "alone")]
    np.testing.assert_allclose(*runs, rtol=1e-3)
