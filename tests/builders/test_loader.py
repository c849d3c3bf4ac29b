import json

import numpy as np
import pytest

import elm
from elm.builders.model import resolve_model
from elm.builders.training import resolve_training
from elm.parallel.hardware import assuming
from elm.plan.devices import gpus
from tests.checkpoints import LLAMA
from tests.training_runs import IDS, logged, model_of, run_config, train


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [
        ([], True),
        (["loader.dtype=bf16"], True),
        (["loader.dtype=fp32"], False),
        (["quantization.activations=exact"], False),
        (["loader.dtype=fp32", "quantization.activations=int8"], True),
    ],
)
def test_activations_are_rounded_unless_fp32_or_exact_is_asked_for(one_device, llama, settings, rounds):
    config = elm.load_config(str(llama), "quantization=int4", *settings)
    assert resolve_model(config).abstract().runtime.int8_activations == rounds


def test_rounded_activations_move_the_logits_a_little(one_device, llama):
    exact, rounded = (
        model_of(llama, f"quantization={{dtype: int4, rounding: nearest, activations: {way}}}")(IDS).logits
        for way in ("exact", "int8")
    )
    assert 1e-4 < np.abs(rounded - exact).max() / np.abs(exact).max() < 0.05


@pytest.mark.slow
def test_training_and_its_teacher_are_exact_unless_asked(one_device, llama, chats, tmp_path):
    teacher = f"teacher_model={{name_or_path: {llama}, quantization: {{dtype: int8}}, loader: {{dtype: bf16}}}}"
    settings = "quantization=int4", "trainer.lora.rank=4", "loader.dtype=auto"
    config = run_config(llama, chats, tmp_path / "unused", *settings, teacher, "trainer.trainer_type=distillation")
    plan = resolve_training(config)
    assert not plan.model.int8_activations and not plan.auxiliary.models["teacher_model"].int8_activations
    exact, rounded = (
        logged(train(llama, chats, tmp_path / way, *settings, f"quantization.activations={way}"))
        for way in ("auto", "int8")
    )
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)


def test_the_key_alone_packs_nothing_and_says_so(one_device, llama, capsys):
    model_of(llama, "quantization.activations=int8")
    assert "has no effect" in capsys.readouterr().err


def test_a_companion_with_a_position_bias_does_not_inherit_flash_attention(one_device, llama, chats, tmp_path):
    scorer = {"model_type": "mpnet", "architectures": ["MPNetForSequenceClassification"], "id2label": {0: "score"}}
    (tmp_path / "config.json").write_text(json.dumps(scorer))
    settings = "trainer={trainer_type: grpo, num_generations: 2, max_completion_length: 8}", "data.train=null"
    config = run_config(llama, chats, tmp_path / "run", *settings, f"reward_model.name_or_path={tmp_path}")
    plan = resolve_training(config, dry_run=True)
    assert (plan.model.loader.attention, plan.auxiliary.models["reward_model"].loader.attention) == (
        "flash",
        "vanilla",
    )


def test_all_hosts_recompute_if_one_is_short_of_memory(one_device, llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("elm.parallel.hosts.from_all_hosts", lambda own: np.stack([own, np.ones_like(own)]))
    plan = resolve_training(run_config(llama, chats, tmp_path, "data.train=null"), dry_run=True)
    assert plan.config.trainer.gradient_checkpointing is True


@pytest.mark.parametrize(
    ("card", "family", "settings", "training", "inference"),
    [
        ("t4", "llama", [], ("fp16", "fp32"), "fp16"),
        ("t4", "llama", ["trainer=lora"], ("fp16", "fp16"), "fp16"),
        ("t4", "llama", ["trainer.offload=[optimizer]"], ("fp32", "fp32"), "fp16"),
        ("t4", "gemma3_text", [], ("fp32", "fp32"), "fp32"),
        ("24gb", "gemma3_text", [], ("bf16", "fp32"), "bf16"),
    ],
)
def test_a_card_without_bf16_takes_fp16_where_it_can(one_device, tmp_path, card, family, settings, training, inference):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"model_type": family, "architectures": None}))
    config = elm.load_config(str(tmp_path), *settings)
    with assuming(gpus(card, 0)):
        trained, served = resolve_training(config, dry_run=True).model.loader, resolve_model(config).loader
    assert (trained.dtype, trained.param_dtype) == training
    assert (served.dtype, served.param_dtype) == (inference, inference)


def test_a_run_that_began_in_fp32_resumes_in_fp32_on_a_t4(one_device, llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr("elm.parallel.hardware.cpu_features", frozenset)
    train(llama, chats, tmp_path, "loader.dtype=auto", "trainer.max_training_steps=1")
    with assuming(gpus("t4", 0)):
        plan = resolve_training(run_config(llama, chats, tmp_path, "loader.dtype=auto"), dry_run=True)
    assert plan.model.loader.dtype == "fp32"
