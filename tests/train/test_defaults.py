"""What a run does where its config is silent, and that it goes on doing so."""

import json
import os
import signal
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import elm
from elm.builders.mesh import start_backend
from elm.builders.training import resolve_training
from elm.config import TrainerConfig
from elm.errors import ConfigError
from elm.models.base import trained_axes
from elm.train.optimizer import build_optimizer
from tests.checkpoints import write_llama
from tests.families import write_config
from tests.judged import PAIRS, REPLIES, train_plan
from tests.tiny_configs import COMMON, DECODERS
from tests.tokenizer import write_tokenizer
from tests.training_runs import logged, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("gpt_oss"))
    config = COMMON | DECODERS["gpt_oss"] | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"router_aux_loss_coef": 0.9}))
    return folder


def planned(model, out, *overrides):
    config = elm.load_config(str(model), f"trainer.save_directory={out}", *overrides)
    start_backend(config.sharding)
    return resolve_training(config, dry_run=True)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ([], 2e-5),
        (["trainer=lora"], 2e-4),
        (["trainer.trainer_type=dpo"], 1e-6),
        (["trainer=lora", "trainer.trainer_type=dpo"], 1e-5),
        (["trainer={trainer_type: grpo, rewards: [{length: 1}]}"], 1e-6),
        (["model.from_scratch=true"], 3e-4),
    ],
)
def test_the_rate_suits_the_objective_and_is_printed(llama, tmp_path, capsys, settings, rate):
    assert planned(llama, tmp_path, *settings).config.trainer.learning_rate == rate
    assert f"Chose trainer.learning_rate={rate:g}." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "weight"),
    [
        ("trainer.seed=42", 0.001),
        ("trainer.router_aux_loss_coef=0.5", 0.5),
        ("model.config_overrides.router_aux_loss_coef=0.2", 0.2),
    ],
)
def test_the_router_loss_has_the_trainers_weight_and_stays_out_of_eval_loss(tmp_path, setting, weight):
    folder = write_config(tmp_path / "moe", "mixtral", router_aux_loss_coef=0.9)
    run = train_plan(folder, REPLIES, tmp_path, "packing: false", "model.from_scratch=true", setting, eval_rows=REPLIES)
    run.build().train()
    (loss,), (aux_loss,) = logged(tmp_path), logged(tmp_path, "aux_loss")
    # An even load gives 2, for the two experts of each token.
    assert 2 < aux_loss < 3
    assert loss - logged(tmp_path, "eval_loss")[0] == pytest.approx(weight * aux_loss, abs=1e-5)


def test_a_model_with_no_router_loss_refuses_a_weight(llama, tmp_path):
    with pytest.raises(ConfigError, match="no load-balancing loss"):
        planned(llama, tmp_path, "trainer.router_aux_loss_coef=0.01")


def test_the_biases_of_experts_take_neither_decay_nor_muon(gpt_oss, tmp_path):
    model = planned(gpt_oss, tmp_path, "model.from_scratch=true").model.abstract()
    axes = {name: own for name, own in trained_axes(model, TrainerConfig()).items() if "up_experts" in name}
    random = np.random.default_rng(0)
    weights = {name: jnp.ones((4, 8, 8)[: len(own)]) for name, own in axes.items()}
    gradients = {name: jnp.float32(random.normal(size=weight.shape)) for name, weight in weights.items()}
    optimizer = build_optimizer(TrainerConfig(optimizer="muon", weight_decay=0.5), axes)
    updates, _ = optimizer.update(gradients, optimizer.init(weights), weights)
    assert {name.rpartition(".")[2] for name in updates} == {"bias", "weight"}
    for name, update in updates.items():
        # Adam's first step has one size for all elements, and decay would add the same to each.
        is_adams = np.allclose(update * np.sign(gradients[name]), -np.abs(update).mean(), rtol=1e-3)
        assert is_adams == name.endswith("bias")


def test_the_default_reference_is_held_in_the_type_of_the_arithmetic(llama, tmp_path):
    run = train_plan(llama, PAIRS, tmp_path, "trainer_type: dpo", "loader.dtype=bf16")
    reference = run.auxiliary.models["reference_model"].abstract()
    assert (run.model.loader.param_dtype, reference.head.weight.get_value().dtype) == ("fp32", jnp.bfloat16)
    run.build().train()
    assert logged(tmp_path) == pytest.approx([np.log(2)], abs=0.02)


def test_logged_metrics_are_means_of_the_interval_across_a_resume(llama, chats, tmp_path, monkeypatch):
    each = train(llama, chats, tmp_path / "each", "trainer.max_training_steps=7")
    settings = "trainer.max_training_steps=7", "trainer.log_steps=4"
    monkeypatch.setattr(
        "elm.train.monitor.Monitor.show", lambda _, step, *__: step == 2 and os.kill(os.getpid(), signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        train(llama, chats, tmp_path / "means", *settings)
    means = train(llama, chats, tmp_path / "means", *settings)
    for name in ("loss", "grad_norm"):
        values = logged(each, name)
        assert logged(means, name) == pytest.approx([np.mean(values[:4]), np.mean(values[4:])], rel=1e-6)
    assert logged(means, "learning_rate") == logged(each, "learning_rate")[3::3]


def test_a_run_records_the_commit_of_a_hub_data_set_and_resumes_with_it(llama, tmp_path, monkeypatch):
    import datasets

    head = ["a" * 40]

    def load_dataset(path, name, split, revision):
        return datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": revision}] * 4))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr("huggingface_hub.resolve_revision", lambda *_, **__: SimpleNamespace(resolved=head[0]))
    train(llama, "org/set", tmp_path, "trainer.max_training_steps=1")
    assert elm.load_config(tmp_path / "config.yaml").data.train.revision == "a" * 40
    head[0] = "b" * 40
    assert (
        elm.build_trainer(elm.load_config(tmp_path / "config.yaml", "trainer.max_training_steps=2")).train().step == 2
    )
    assert elm.build_trainer(run_config(llama, "org/set", tmp_path)).train().step == 4
    with pytest.raises(ConfigError, match=r"content of data\.train has changed"):
        train(llama, "unused", tmp_path, "data.train={path: org/set, revision: v2}")


def test_wandb_gets_the_mode_and_the_entity_of_the_config(llama, chats, tmp_path, monkeypatch):
    import wandb

    started, init = {}, wandb.init
    monkeypatch.setattr(
        wandb, "init", lambda **options: init(**(started.update(options) or options) | {"mode": "disabled"})
    )
    own = {"project": "mine", "entity": "team", "name": "first", "mode": "offline"}
    train(llama, chats, tmp_path, "trainer.use_wandb=true", *(f"trainer.wandb.{key}={own[key]}" for key in own))
    assert {key: started[key] for key in own} == own


@pytest.mark.parametrize("start", ["model.adapter={}/adapter", "model.name_or_path={}/checkpoints/4"])
def test_the_default_reference_has_the_adapter_that_the_run_began_with(llama, chats, tmp_path, start):
    first = train(llama, chats, tmp_path / "sft", "trainer.lora={rank: 2}")
    train_plan(
        llama, PAIRS, tmp_path / "dpo", "trainer_type: dpo, lora: {rank: 2}", start.format(first)
    ).build().train()
    assert logged(tmp_path / "dpo", "chosen_reward") == pytest.approx([0], abs=1e-5)
    assert logged(tmp_path / "dpo") == pytest.approx([np.log(2)], abs=1e-5)


def test_one_long_row_does_not_multiply_the_tokens_of_a_step(tmp_path):
    model = write_llama(tmp_path / "model", max_position_embeddings=8192)
    rows = [{"prompt": "Count.", "completion": "1" * size} for size in (4000, *[200] * 100)]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    chosen, given = (
        planned(model, tmp_path / "run", f"data.train={data}", *more).config.trainer
        for more in ([], ["trainer.total_batch_size=8"])
    )
    assert (chosen.max_length, chosen.total_batch_size, given.total_batch_size) == (4096, 2, 8)


def test_a_letter_that_the_vocabulary_uses_for_a_byte_is_not_added(llama, chats, tmp_path):
    with pytest.raises(ConfigError, match="uses for raw bytes"):
        planned(llama, tmp_path, f"data.train={chats}", "model.added_tokens=['é']")


@pytest.mark.slow
def test_a_run_whose_rewards_are_all_none_saves_no_model(llama, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, **_): return [None for _ in completions]")
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}\n')
    grpo = "trainer_type: grpo, num_generations: 2, max_completion_length: 2, "
    grpo += f"rewards: [{{function: '{tmp_path}/mine.py:f'}}]"
    with pytest.raises(elm.TrainingError, match="None for every answer"):
        train(llama, data, tmp_path / "run", f"trainer={{{grpo}}}", "trainer.max_training_steps=1")
    assert not (tmp_path / "run/model").exists()
