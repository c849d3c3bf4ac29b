"""Each loss against its paper's formula in NumPy, and each objective learning. tests/peers compares gradients."""

import json
import re

import jax
import numpy as np
import pytest

import elm
from elm.errors import ConfigError, DataError
from elm.train.auxiliary import SampledAnswer, inputs_of
from tests.checkpoints import write_llama
from tests.families import write_config
from tests.judged import PAIRS, REPLIES, VERDICTS, auxiliary_of, encoded, learnable, train_plan
from tests.reference import llama_logits, log_softmax
from tests.tokenizer import TEMPLATE, write_tokenizer
from tests.training_runs import assert_same_tensors, logged

pytestmark = pytest.mark.usefixtures("one_device")
GRPO = "trainer_type: grpo, num_generations: 4, max_completion_length: 8"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other"), seed=1)


def tables(model, prompt, reply, temperature=1):
    return log_softmax(llama_logits(model, prompt + reply)[len(prompt) - 1 : -1] / temperature)


def log_probs(model, prompt, reply):
    return tables(model, prompt, reply)[range(len(reply)), reply]


def sides(model, reduce):
    return np.array(
        [[reduce(log_probs(model, *x)) for x in encoded(model, PAIRS, side)] for side in ("chosen", "rejected")]
    )


def softplus(x):
    return np.logaddexp(0, x)


def dpo(model, other):
    margin = 0.2 * np.subtract(*(sides(model, np.sum) - sides(other, np.sum)))
    return np.mean(0.9 * softplus(-margin) + 0.1 * softplus(margin))


def ipo(model, other):
    return np.mean((np.subtract(*(sides(model, np.mean) - sides(other, np.mean))) - 1 / (2 * 0.1)) ** 2)


def simpo(model, _):
    return np.mean(softplus(0.5 - 2 * np.subtract(*sides(model, np.mean))))


def orpo(model, _):
    chances = np.exp(sides(model, np.mean))
    newline = encoded(model, PAIRS, "chosen")[0][0][-1:]
    whole = [prompt + reply + newline for prompt, reply in encoded(model, PAIRS, "chosen")]
    nll = -np.concatenate([log_probs(model, ids[:1], ids[1:]) for ids in whole]).mean()
    return nll + 0.1 * np.mean(softplus(-np.subtract(*np.log(chances / (1 - chances)))))


def kto(model, other):
    def gains(pairs):
        return np.array([np.sum(log_probs(model, *pair) - log_probs(other, *pair)) for pair in pairs])

    prompts, replies = zip(*encoded(model, VERDICTS, "completion"), strict=True)
    kl = max(0, gains(zip(prompts, replies[-1:] + replies[:-1], strict=True)).mean())
    value = 1 / (1 + np.exp(-0.1 * (gains(zip(prompts, replies, strict=True)) - kl)))
    return np.mean(np.where([row["label"] for row in VERDICTS], 1 - value, 2 * value))


def distillation(model, other):
    losses = []
    for pair in encoded(model, VERDICTS, "completion"):
        student, teacher = tables(model, *pair, 2), tables(other, *pair, 2)
        losses += list(0.75 * 4 * (np.exp(teacher) * (teacher - student)).sum(-1) - 0.25 * log_probs(model, *pair))
    return np.mean(losses)


@pytest.mark.parametrize(
    ("formula", "settings", "companion", "rows"),
    [
        (dpo, "trainer_type: dpo, beta: 0.2, label_smoothing: 0.1", "reference_model", PAIRS),
        (ipo, "trainer_type: dpo, loss_type: ipo, packing: false", "reference_model", PAIRS),
        (simpo, "trainer_type: dpo, loss_type: simpo, beta: 2", None, PAIRS),
        (orpo, "trainer_type: orpo", None, PAIRS),
        (kto, "trainer_type: kto, undesirable_weight: 2", "reference_model", VERDICTS),
        (distillation, "trainer_type: distillation, temperature: 2, alpha: 0.75", "teacher_model", REPLIES),
    ],
)
@pytest.mark.slow
@pytest.mark.exhaustive_except("dpo-trainer_type:", "kto-trainer_type:", "distillation-trainer_type:")
def test_an_accumulated_loss_is_the_formulas(llama, other, tmp_path, formula, settings, companion, rows):
    overrides = [f"{companion}.name_or_path={other}"] if companion else []
    cut = "trainer={total_batch_size: 2, gradient_accumulation_steps: 2}"
    result = train_plan(llama, rows, tmp_path, settings, cut, *overrides).build().train()
    assert result.loss == pytest.approx(formula(llama, other), rel=2e-5)


@pytest.mark.slow
def test_dpo_learns_with_the_bare_base_as_its_reference(llama, tmp_path):
    settings = "trainer_type: dpo, lora: {rank: 4}, max_training_steps: 10"
    run = train_plan(llama, learnable(40, 0), tmp_path, settings, eval_rows=learnable(20, 1))
    assert not run.auxiliary.models
    run.build().train()
    assert logged(tmp_path)[0] == pytest.approx(np.log(2), abs=1e-5)
    assert logged(tmp_path, "eval_accuracy")[-1] > 0.9


@pytest.mark.slow
def test_a_reward_model_learns_from_several_rejected_and_then_rewards_grpo(llama, tmp_path):
    rows = [row | {"rejected": [row["rejected"], "ZZ"][: 1 + at % 2]} for at, row in enumerate(learnable(40, 0))]
    settings = "trainer_type: reward, lora: {rank: 4}, max_training_steps: 20"
    # As in Llama 3, the last token is EOS, which also pads.
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))
    train_plan(
        llama, rows, tmp_path, settings, f"model.chat_template={template}", eval_rows=learnable(20, 1)
    ).build().train()
    assert logged(tmp_path, "eval_accuracy")[-1] > 0.9
    assert json.loads((tmp_path / "model/config.json").read_text())["pad_token_id"] == 0
    assert elm.build_tokenizer(str(tmp_path / "model")).pad_token == "<|endoftext|>"

    run = train_plan(llama, rows, tmp_path / "grpo", GRPO, f"reward_model.name_or_path={tmp_path / 'model'}")
    run.build()
    (reward,) = auxiliary_of(run, None).rewards.parts
    good, bad = reward.score([{"prompt": "??!!.."}] * 2, [SampledAnswer([], "012340"), SampledAnswer([], "VWXYZV")])
    assert good > bad


@pytest.mark.slow
def test_a_seq2seq_loss_is_the_targets_mean_and_falls(tmp_path):
    folder, settings = write_config(tmp_path / "t5", "t5", initializer_factor=1.0), "max_training_steps: 12"
    trainer = train_plan(
        folder, VERDICTS, tmp_path / "run", settings, "model.from_scratch=true", "data.on_false_label=train"
    ).build()
    encode, scores = elm.build_tokenizer(str(folder)).encode, []
    for row in VERDICTS:
        source, target = encode(row["prompt"]), encode(row["completion"])
        padded = [np.pad([ids], [(0, 0), (0, 32 - len(ids))]) for ids in (source, [0, *target[:-1]])]
        logits = trainer.model(padded[0], padded[0] > 0, decoder_input_ids=padded[1]).logits
        scores += list(log_softmax(np.asarray(logits[0], float))[range(len(target)), target])
    trainer.train()
    assert logged(tmp_path / "run")[0] == pytest.approx(-np.mean(scores), rel=1e-4)
    assert logged(tmp_path / "run")[-1] < -0.8 * np.mean(scores)


@pytest.mark.slow
def test_the_balance_loss_of_experts_is_added(tmp_path):
    folder, settings = write_config(tmp_path, "mixtral"), "router_aux_loss_coef: 0.5"
    run = train_plan(folder, REPLIES, tmp_path / "run", settings, "model.from_scratch=true")
    batch = run.inputs.datasets.train[0]

    @jax.jit
    def parts(model):
        output, terms = model.forward(inputs_of(batch)), run.objective.with_aux_loss(model, batch, run.config.trainer)
        return terms.loss, output.balance_loss, model.vocabulary_head()(output.hidden)

    loss, balance, logits = jax.device_get(parts(run.model.build()))
    scores = np.take_along_axis(log_softmax(logits[:, :-1].astype(float)), batch["input_ids"][:, 1:, None], -1)
    assert balance > 0.1
    expected = 0.5 * balance - scores[batch["trained"][:, 1:]].mean()
    assert loss / batch["trained"].sum() == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_classifier_learns_its_labels_and_reports_macro_f1(tmp_path):
    def labelled(pairs):
        return [{"text": row[side], "label": side} for row in pairs for side in ("chosen", "rejected")]

    held = labelled(learnable(6, 1))
    held[0]["label"] = "rejected"
    settings = "trainer_type: classification, max_training_steps: 40"
    bert, rows = write_config(tmp_path / "bert", "bert", initializer_range=0.1), labelled(learnable(40, 0))
    run = train_plan(
        bert, [*rows, rows[0] | {"text": "01234" * 40}], tmp_path, settings, "model.from_scratch=true", eval_rows=held
    )
    run.build().train()
    assert (run.config.trainer.max_length, run.inputs.datasets.train.summary.cut) == (64, 1)
    assert logged(tmp_path, "eval_accuracy")[1:] == pytest.approx([11 / 12])
    assert logged(tmp_path, "eval_f1")[1:] == pytest.approx([(10 / 11 + 12 / 13) / 2])
    assert json.loads((tmp_path / "model/config.json").read_text())["id2label"] == {"0": "chosen", "1": "rejected"}
    again = train_plan(tmp_path / "model", [{"text": "a", "label": 1}], tmp_path / "again", "seed: 0")
    assert (again.config.trainer.trainer_type, again.model.description.labels) == (
        "classification",
        ("chosen", "rejected"),
    )
    held[0]["label"] = "unseen"
    with pytest.raises(ConfigError, match=r'labels was \["chosen", "rejected"\]'):
        train_plan(bert, rows, tmp_path, settings, "model.from_scratch=true", eval_rows=held).build()


@pytest.mark.slow
def test_distillation_from_a_quantized_teacher_on_another_mesh_lowers_the_held_out_kl(
    devices, llama, other, chats, tmp_path
):
    devices(2)
    teacher = (
        f"teacher_model={{name_or_path: {other}, quantization: {{dtype: int8}}, sharding: {{axis_dims: [1,1,1,2,1]}}}}"
    )
    settings = "trainer_type: distillation, max_training_steps: 12, evaluation_steps: 3, sample_generations: 2"
    train_plan(llama, None, tmp_path, settings, teacher, f"data={{train: {chats}, eval: 0.25}}").build().train()
    first, *_, last = logged(tmp_path, "eval_loss")
    assert last < 0.7 * first
    assert [sample["prompt"].count("Count to") for sample in json.loads((tmp_path / "samples.json").read_text())] == [
        1,
        1,
    ]


@pytest.mark.slow
def test_grpo_raises_its_reward_and_resumes_exactly(llama, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def low(prompts, completions, completion_ids, chosen, **_):\n"
        "    assert len(prompts) == len(completions) == len(chosen) == 16\n"
        "    return [sum(token < 160 for token in ids) / len(ids) for ids in completion_ids]\n"
    )
    settings = f"{GRPO}, total_batch_size: 16, beta: 0.01, scheduler: constant, learning_rate: 0.01, num_iterations: 2"
    rewards = f"trainer.rewards=[{{function: '{tmp_path}/mine.py:low'}}]"
    for name, steps in [("whole", 16), ("parts", 5), ("parts", 16)]:  # Step 6 reuses the answers of step 5.
        plan = train_plan(llama, PAIRS, tmp_path / name, settings, rewards, f"trainer.max_training_steps={steps}")
        plan.build().train()
    earned, kl = (logged(tmp_path / "whole", name) for name in ("reward", "kl"))
    assert np.mean(earned[-3:]) > np.mean(earned[:3]) + 0.1
    assert abs(kl[0]) < 1e-3 < kl[-1]
    assert_same_tensors(tmp_path / "whole/model", tmp_path / "parts/model")
    (tmp_path / "mine.py").write_text("def low(**_): ...")
    with pytest.raises(ConfigError, match=r"the content of trainer\.rewards has changed"):
        train_plan(llama, PAIRS, tmp_path / "parts", settings, rewards).build()


@pytest.mark.parametrize(
    ("settings", "override", "message"),
    [
        ("beta: 0.1", "", "beta has no use in sft"),
        ("trainer_type: dpo, loss_type: ipo, label_smoothing: 0.1", "", "label_smoothing has no use in dpo with ipo"),
        ("trainer_type: kto, total_batch_size: 1", "", "2 or more"),
        ("trainer_type: grpo", "", "multiple of num_generations"),
        ("trainer_type: orpo", "reference_model.name_or_path=a/b", "reference_model has no use in orpo"),
        ("trainer_type: distillation", "", "teacher_model.name_or_path is not set"),
        ("trainer_type: distillation", "teacher_model.name_or_path=WIDE", "a vocabulary of 384 tokens"),
        ("trainer_type: dpo", "reference_model.name_or_path=SHORT", "numbers 20 tokens differently"),
        ("trainer_type: reward", "model.task=causal-lm", "does not train a model for causal-lm"),
        ("trainer_type: classification", "", "but no label"),
        ("lora: {target_modules: []}", "", "target_modules is empty"),
        (GRPO, "", "trainer.rewards is empty"),
        (GRPO, "reward_model.name_or_path=WIDE", "a classifier with one label"),
        (GRPO, "trainer.rewards=[{exact_answer: answer}]", "but no answer"),
        (GRPO, "trainer.rewards=[{function: 'absent.py:f'}]", "cannot be imported"),
        (GRPO, "trainer.rewards=[{regex: '('}]", "not a regular expression"),
    ],
)
def test_a_mistake_is_named_before_weights_load(llama, tmp_path, settings, override, message):
    wide, short = write_llama(tmp_path / "wide", vocab_size=384), write_tokenizer(write_llama(tmp_path / "short"), 300)
    override = override.replace("WIDE", str(wide)).replace("SHORT", str(short))
    with pytest.raises((ConfigError, DataError), match=re.escape(message)):
        train_plan(llama, PAIRS, tmp_path / "run", settings, *filter(None, [override])).build()
