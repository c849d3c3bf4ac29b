import jax
import numpy as np
import pytest

import elm
from elm.train.learner import Learner
from elm.train.objectives.sft import Sft
from tests.families import write_config
from tests.training_runs import logged, run_config, train

BATCH = "trainer.total_batch_size=3"


@pytest.fixture(scope="module")
def alone(llama, chats, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        return train(llama, chats, tmp_path_factory.mktemp("alone"), BATCH)


@pytest.mark.parametrize(("dims", "ways"), [("[1,8,1,1,1]", 8), ("[2,4,1,1,1]", 4), ("[1,4,1,2,1]", 8)])
@pytest.mark.exhaustive_except("[1,4,1,2,1]-8")
def test_a_mesh_gives_the_single_device_losses_and_each_device_holds_its_share(
    alone, llama, chats, tmp_path, dims, ways
):
    config = run_config(llama, chats, tmp_path, BATCH, f"sharding.axis_dims={dims}")
    trainer = elm.build_trainer(config)
    trainer.train()
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(logged(tmp_path, name), logged(alone, name), rtol=1e-4)
    learner = Learner(trainer.model, Sft(), config.trainer)
    learner.start()
    large = [leaf for leaf in jax.tree.leaves(learner.state) if leaf.size > 128]
    assert len(large) == 3 * 9
    assert {leaf.size // leaf.addressable_shards[0].data.size for leaf in large} == {ways}


@pytest.mark.slow
def test_the_balance_loss_is_the_same_however_a_platform_would_cut_the_step(chats, tmp_path, devices, monkeypatch):
    folder = write_config(tmp_path / "moe", "mixtral")
    settings = BATCH, "trainer.gradient_accumulation_steps=2", "model.from_scratch=true", "trainer.max_length=64"

    def loss(count, tokens):
        devices(count)
        monkeypatch.setattr("elm.train.microbatches._CPU_MICROBATCH_TOKENS", tokens)
        config = run_config(folder, chats, tmp_path / "run", *settings, "trainer.packing=false")
        trainer = elm.build_trainer(config)
        return trainer._evaluator(trainer._datasets.train).metrics["eval_aux_loss"]

    # Uncut on one device, the microbatches are the two batches that transformers would run.
    assert loss(2, 64) == pytest.approx(loss(1, 1024), rel=1e-6)


def test_weights_can_be_left_whole(llama):
    model = elm.build_model(elm.load_config(str(llama), "sharding.auto_shard_model=false"))
    assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(model))
