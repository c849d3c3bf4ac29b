"""What a step does only on accelerators, run on CPU devices that stand in for them."""

import jax
import numpy as np
import optax
import pytest

import elm
from elm.config import TrainerConfig
from elm.parallel.hardware import Hardware, assuming
from elm.train.optimizer import build_optimizer, offloaded_optimizer
from tests.training_runs import logged, run_config, train

CARD = Hardware("gpu", 10**10)
PLAIN = "loader.attention=vanilla", "trainer.total_batch_size=4", "trainer.max_length=64"


@pytest.mark.slow
def test_exchange_in_bf16_with_offload_follows_one_cpu_and_resumes_without_it(llama, chats, tmp_path, devices):
    settings = *PLAIN, "loader.dtype=bf16", "trainer.gradient_checkpointing=true", "trainer.scheduler=constant"
    devices(1)
    alone = train(llama, chats, tmp_path / "alone", *settings)
    devices(4)
    with assuming(CARD):
        offloaded = "sharding.axis_dims=[1,2,1,2,1]", "trainer.offload=[activations,optimizer]"
        train(llama, chats, tmp_path / "split", *settings, *offloaded, "trainer.max_training_steps=2")
    devices(1)
    split = train(llama, chats, tmp_path / "split", *settings)
    np.testing.assert_allclose(logged(split), logged(alone), rtol=1e-2)
    np.testing.assert_allclose(logged(split, "grad_norm"), logged(alone, "grad_norm"), rtol=4e-2)


@pytest.mark.parametrize("name", ["adamw", "lion", "adafactor", "muon"])
def test_an_offloaded_optimizer_takes_the_same_steps(name):
    config = TrainerConfig(optimizer=name, weight_decay=0.1)
    axes = {"table": ("vocab", "embed"), "matrix": ("mlp", "embed"), "norm": (None,)}
    random = np.random.default_rng(0)
    shapes = {"table": (8, 4), "matrix": (2, 6, 4), "norm": (2, 4)}
    weights, gradients = ({name: random.normal(size=shapes[name]).astype("f4") for name in axes} for _ in range(2))

    def two_steps(optimizer):
        _, state = optimizer.update(gradients, optimizer.init(weights), weights)
        return optimizer.update(optax.tree.scale(-0.3, gradients), state, weights)

    found, expected = (
        jax.jit(lambda b=build: two_steps(b(config, axes)))() for build in (offloaded_optimizer, build_optimizer)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_offload_says_where_it_cannot_work(llama, chats, tmp_path, capsys):
    config = run_config(llama, chats, tmp_path, "trainer.offload=[optimizer]")
    elm.build_trainer(config)
    assert "trainer.offload has no effect on a CPU" in capsys.readouterr().err
    with assuming(CARD), pytest.raises(elm.ConfigError, match=r"trainer\.offload .* fp16"):
        elm.build_trainer(elm.load_config(config, "loader.dtype=fp16"))
