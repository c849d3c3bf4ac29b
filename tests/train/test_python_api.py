"""Callbacks, a loss of one's own, and what a run reports."""

import json
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import elm
from tests.encoders import write_bert
from tests.judged import PAIRS, learnable
from tests.training_runs import logged, run_config, train

pytestmark = pytest.mark.usefixtures("one_device")
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def test_callbacks_see_each_step_and_may_end_the_run(llama, chats, tmp_path):
    seen = {}
    config = run_config(llama, chats, tmp_path, "data.eval=0.2", "trainer.log_steps=10")
    result = elm.build_trainer(config, callbacks=[seen.setdefault, lambda step, _: step == 3]).train()
    assert list(seen) == [1, 2, 3]
    assert (result.step, result.eval_loss) == (3, logged(tmp_path, "eval_loss")[1])
    assert result.loss == pytest.approx(sum(metrics["loss"] for metrics in seen.values()) / 3)
    assert (tmp_path / "model/model.safetensors").exists()
    with pytest.raises(elm.ConfigError, match="list of functions"):
        elm.build_trainer(config, callbacks=[object()])


def test_a_run_that_failed_before_its_first_checkpoint_restarts_from_the_base(llama, chats, tmp_path, no_read_back):
    losses = []

    def fail_once(step, metrics):
        losses.append(metrics["loss"])
        if len(losses) == 1:
            raise ZeroDivisionError

    config = run_config(llama, chats, tmp_path, "trainer.max_training_steps=1")
    trainer = elm.build_trainer(config, callbacks=[fail_once])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.train()
    assert losses[1] == losses[0]


def test_a_loss_of_ones_own_takes_the_place_of_the_cross_entropy(llama, chats, tmp_path):
    plain = train(llama, chats, tmp_path / "plain", "trainer.clip_grad=null")
    config = run_config(llama, chats, out := tmp_path / "own", "trainer.clip_grad=null")
    elm.build_trainer(config, objective=lambda logits, labels: 2 * cross_entropy(logits, labels)).train()
    for name in ("loss", "grad_norm"):  # Adam takes the same steps at any scale.
        np.testing.assert_allclose(logged(out, name), 2 * np.array(logged(plain, name)), rtol=1e-3)
    for other in (None, cross_entropy):
        with pytest.raises(elm.ConfigError, match="the content of objective has changed"):
            elm.build_trainer(config, objective=other)


@pytest.mark.slow
def test_for_pairs_it_is_given_both_rewards(llama, chats, tmp_path):
    config = run_config(llama, chats, tmp_path, "trainer.trainer_type=dpo", "trainer.lora.rank=2")
    trainer = elm.build_trainer(
        config, PAIRS, PAIRS, objective=lambda chosen, rejected: jnp.maximum(0, 1 - chosen + rejected)
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(1)
    trainer.train()
    assert logged(tmp_path, "eval_margin")[1] > 0


@pytest.mark.parametrize(
    ("objective", "setting", "message"),
    [
        (lambda logits, labels: cross_entropy(logits, labels).mean(), "seed=0", r"each of its 5 items, but gave \(\)"),
        (lambda logits, labels: np.asarray(logits), "seed=0", "failed under jax.jit"),
        (cross_entropy, "trainer_type=orpo", "of no other"),
        ("sft", "seed=0", "must be a function"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(llama, chats, tmp_path, objective, setting, message):
    with pytest.raises(elm.ConfigError, match=message):
        elm.build_trainer(run_config(llama, chats, tmp_path, f"trainer.{setting}"), objective=objective)


def test_the_report_has_a_classifiers_confusion_matrix(chats, tmp_path):
    rows = [{"text": row[side], "label": f"<{side}>"} for row in learnable(8, 0) for side in ("chosen", "rejected")]
    config = run_config(write_bert(tmp_path / "bert"), chats, tmp_path, "trainer.trainer_type=classification")
    trainer = elm.build_trainer(config, rows, rows[:11], objective=lambda *pair: 3 * cross_entropy(*pair))
    trainer.train()
    assert logged(tmp_path, "eval_loss")[0] == pytest.approx(3 * np.log(2), rel=0.3)
    found = elm.build_engine(config, trainer.model).classify([row["text"] for row in rows[:11]])
    pairs = [(row["label"], each.label) for row, each in zip(rows, found, strict=False)]
    labels = "<chosen>", "<rejected>"
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'transparent\)">(\d+)', page) == [str(pairs.count((a, b))) for a in labels for b in labels]
    assert "<chosen>" not in page


@pytest.mark.slow
def test_the_report_has_answers_from_before_and_after_a_resumed_run(llama, chats, tmp_path):
    for steps in (1, 4):
        train(llama, chats, tmp_path, "trainer.sample_generations=1", f"trainer.max_training_steps={steps}")
    (sample,) = json.loads((tmp_path / "samples.json").read_text())
    prompt = elm.build_trainer(tmp_path / "config.yaml")._datasets.train.sample_prompts(1)
    for key, model in (("before", llama), ("output", tmp_path / "model")):
        engine = elm.build_engine(elm.load_config(str(model), "loader.dtype=fp32", "inference.max_model_len=256"))
        assert (
            sample[key] == engine.generate(prompt, elm.SamplingParams(max_tokens=48, temperature=0))[0].outputs[0].text
        )
    assert sample["before"] != sample["output"]
    assert "Before training" in (tmp_path / "report.html").read_text()
