"""Losses and gradients beside TRL's trainers, which are given the same weights and token ids."""

import os
from dataclasses import replace
from pathlib import Path

import datasets
import jax
import numpy as np
import pytest
import torch
import transformers
import trl
from trl.experimental import cpo, orpo

from elm.checkpoint.tensors import model_tensors
from elm.train.companions import Answer
from elm.train.objectives.base import Stage
from elm.train.state import weights_of, with_weights
from tests.checkpoints import write_llama
from tests.judged import PAIRS, VERDICTS, companions_of, encoded, train_plan
from tests.runs import logged

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other"), seed=1)


def peer(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def peer_trainer(trainer, config, model, rows, out, settings, **parts):
    arguments = config(
        str(out / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=4,
        **settings,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    data = datasets.Dataset.from_list(rows)
    return trainer(model=model, args=arguments, train_dataset=data, processing_class=tokenizer, **parts)


def first_step(run, companions=lambda built: built, scale=1):
    """The loss, and its gradients by Hugging Face name. The weights are scaled once the batch is prepared."""
    model, objective = run.build().model, run.objective
    stage = Stage(model, companions(companions_of(run, model)), run.config.trainer)
    batch = objective.prepare(stage, run.inputs.datasets.train, 0).batch | objective.constants(stage)

    def loss(weights, batch):
        return objective(with_weights(model, weights), batch, False).loss / objective.weight(batch)

    value, gradients = jax.jit(jax.value_and_grad(loss))(jax.tree.map(lambda x: x * scale, weights_of(model)), batch)
    return float(value), dict(model_tensors(with_weights(model, gradients)))


def assert_alike(ours, loss, model):
    loss.backward()
    assert ours[0] == pytest.approx(loss.item(), abs=1e-4, rel=1e-5)
    for name, weight in model.named_parameters():
        scale = weight.grad.abs().max().item()
        assert scale > 0
        np.testing.assert_allclose(ours[1][name], weight.grad, atol=1e-4 * scale, err_msg=name)


def loss_of(trainer, examples):
    trainer.model.train()
    return trainer.compute_loss(trainer.model, trainer.data_collator(examples))


def pair_ids(model):
    chosen, rejected = (encoded(model, PAIRS, side) for side in ("chosen", "rejected"))
    return [(prompt, good, bad) for (prompt, good), (_, bad) in zip(chosen, rejected, strict=True)]


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
def test_dpo(llama, other, tmp_path, loss_type):
    run = train_plan(
        llama, PAIRS, tmp_path, f"trainer_type: dpo, loss_type: {loss_type}", f"reference_model.name_or_path={other}"
    )
    trainer = peer_trainer(
        trl.DPOTrainer, trl.DPOConfig, peer(llama), PAIRS, tmp_path, {"loss_type": [loss_type]}, ref_model=peer(other)
    )
    examples = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), ids, strict=True)) for ids in pair_ids(llama)]
    assert_alike(first_step(run), loss_of(trainer, examples), trainer.model)


@pytest.mark.parametrize(
    ("ours", "classes", "settings"),
    [
        ("trainer_type: orpo", (orpo.ORPOTrainer, orpo.ORPOConfig), {}),
        (
            "trainer_type: dpo, loss_type: simpo, label_smoothing: 0.1",
            (cpo.CPOTrainer, cpo.CPOConfig),
            {"loss_type": "simpo", "cpo_alpha": 0.0, "label_smoothing": 0.1},
        ),
    ],
)
def test_losses_with_no_reference(llama, tmp_path, ours, classes, settings):
    trainer, examples = peer_trainer(*classes, peer(llama), PAIRS, tmp_path, settings), []
    for prompt, *replies in pair_ids(llama):
        examples.append({})
        for side, reply in zip(("chosen", "rejected"), replies, strict=True):
            ids = prompt + reply + prompt[-1:]  # The template ends with a newline.
            arrays = {
                "input_ids": ids,
                "attention_mask": [1] * len(ids),
                "labels": [-100] * len(prompt) + reply + [-100],
            }
            examples[-1] |= {f"{side}_{name}": array for name, array in arrays.items()}
    assert_alike(first_step(train_plan(llama, PAIRS, tmp_path, ours)), loss_of(trainer, examples), trainer.model)


@pytest.mark.parametrize("swapped", [False, True], ids=["one way", "the other way, so that one KL is above 0"])
def test_kto(llama, other, tmp_path, swapped):
    policy, reference = (other, llama) if swapped else (llama, other)
    run = train_plan(
        policy,
        VERDICTS,
        tmp_path,
        "trainer_type: kto, desirable_weight: 1.5",
        f"reference_model.name_or_path={reference}",
    )
    trainer = peer_trainer(
        trl.KTOTrainer,
        trl.KTOConfig,
        peer(policy),
        VERDICTS,
        tmp_path,
        {"desirable_weight": 1.5},
        ref_model=peer(reference),
    )
    ids = encoded(llama, VERDICTS, "completion")
    examples = [
        {
            "prompt_ids": prompt,
            "completion_ids": reply,
            "KL_completion_ids": ids[at - 1][1],
            "label": VERDICTS[at]["label"],
        }
        for at, (prompt, reply) in enumerate(ids)
    ]
    assert_alike(first_step(run), loss_of(trainer, examples), trainer.model)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_iterations": 2, "epsilon_high": 0.28, "mask_truncated_completions": True},
        {"num_iterations": 2, "loss_type": "grpo", "scale_rewards": "batch", "mask_truncated_completions": True},
        {"num_iterations": 2, "loss_type": "dr_grpo", "scale_rewards": "none"},
        {"num_iterations": 2, "loss_type": "gspo", "epsilon": 0.01},
    ],
)
def test_grpo(llama, other, tmp_path, changes):
    """TRL scores and weighs the same answers. Where they are reused, the weights have moved since they were drawn."""
    settings = {"beta": 0.05, "temperature": 0.8, "num_generations": 2, "max_completion_length": 40} | changes
    ours = "trainer_type: grpo, rewards: [{length: 1}], " + ", ".join(f"{k}: {v}" for k, v in settings.items())
    run = train_plan(llama, PAIRS, tmp_path, ours, f"reference_model.name_or_path={other}")
    prompts = [encoded(llama, PAIRS, "chosen")[at][0] for at in (0, 0, 1, 1)]
    replies = [reply for _, reply in encoded(llama, PAIRS, "chosen")]
    replies[2] = replies[2][:-1]  # It has no end.
    answers = [Answer(ids, "", truncated=at == 2) for at, ids in enumerate(replies)]
    scale = 1.1 if "num_iterations" in changes else 1
    result = first_step(run, lambda built: replace(built, rollout=lambda *_: answers), scale)

    if changes.get("loss_type") == "gspo":
        settings |= {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    trainer = peer_trainer(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        peer(llama),
        PAIRS,
        tmp_path,
        settings,
        reward_funcs=lambda completion_ids, **_: [1.0 - len(ids) for ids in completion_ids],
        rollout_func=lambda *_: {"prompt_ids": prompts, "completion_ids": replies, "logprobs": None},
    )
    trainer.ref_model.load_state_dict(peer(other).state_dict())
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "unused"}] * 4)
    for weight in trainer.model.parameters():
        weight.data *= scale
    assert_alike(result, trainer.compute_loss(trainer.model, inputs), trainer.model)
    assert scale == 1 or 0 < trainer._metrics["train"]["clip_ratio/region_mean"][0] < 1


def test_distillation_beside_pytorchs_kl(llama, other, tmp_path):
    run = train_plan(
        llama, VERDICTS, tmp_path, "trainer_type: distillation, temperature: 2", f"teacher_model.name_or_path={other}"
    )
    models, ids = (peer(llama), peer(other)), encoded(llama, VERDICTS, "completion")
    student, teacher = (
        (torch.cat([model(torch.tensor([a + b])).logits[0, len(a) - 1 : -1] for a, b in ids]) / 2).log_softmax(-1)
        for model in models
    )
    loss = 4 * torch.nn.functional.kl_div(student, teacher.detach(), reduction="batchmean", log_target=True)
    assert_alike(first_step(run), loss, models[0])


def test_an_exported_reward_model_has_trls_loss(llama, tmp_path):
    train_plan(llama, PAIRS, tmp_path, "trainer_type: reward").build().train()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    model.get_input_embeddings().padding_idx = None  # Or the row of EOS, which pads too, would get no gradient.
    rows = [
        {
            side: [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
            for side in ("chosen", "rejected")
        }
        for row in PAIRS
    ]
    trainer = peer_trainer(trl.RewardTrainer, trl.RewardConfig, model, rows, tmp_path, {})
    ours = first_step(train_plan(tmp_path / "model", rows, tmp_path / "again", "trainer_type: reward"))
    assert_alike(ours, loss_of(trainer, list(trainer.train_dataset)), trainer.model)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("preferences", "dpo"),
        ("preferences", "reward"),
        ("labelled_chats", "kto"),
        ("labelled_chats", "classification"),
    ],
)
def test_the_shared_files_train_as_they_are(llama, tmp_path, name, kind):
    if not (path := Path(os.environ.get("ELM_SHARED", "../shared"), f"data/{name}.json")).exists():
        pytest.skip(f"{path} is missing. Set ELM_SHARED.")
    run = train_plan(llama, None, tmp_path, f"trainer_type: {kind}, max_length: 512", f"data.train={path}")
    run.build().train()
    assert run.inputs.datasets.train.summary.rows == 100
    assert 0 < logged(tmp_path, "grad_norm")[0] < np.inf
