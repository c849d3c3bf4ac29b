"""Losses and gradients beside TRL's trainers, which are given the same weights and token ids."""

import os
import shutil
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

import elm
from elm.builders.training import describe_for_training, with_learning_rate
from elm.formats.tensors import model_tensors
from elm.models.base import weights_of, with_weights
from elm.train.auxiliary import SampledAnswer
from elm.train.objectives.base import StepContext
from tests.checkpoints import write_llama
from tests.judged import PAIRS, REPLIES, VERDICTS, auxiliary_of, encoded, train_plan
from tests.tiny_configs import COMMON, DECODERS
from tests.tokenizer import TEMPLATE, write_tokenizer
from tests.training_runs import logged, tensors

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other"), seed=1)


def write_experts(folder, seed):
    """A tiny gpt-oss, with the router settings of the published one."""
    torch.manual_seed(seed)
    settings = COMMON | DECODERS["gpt_oss"] | {"router_aux_loss_coef": 0.9, "output_router_logits": False}
    config = transformers.AutoConfig.for_model(
        "gpt_oss", **settings | {"initializer_range": 0.2, "pad_token_id": None, "max_position_embeddings": 128}
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    # The routers' load counts every token, and TRL is given none after the end of a reply.
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return write_experts(tmp_path_factory.mktemp("experts"), 0)


@pytest.fixture(scope="module", params=["dense", "experts"])
def models(request, tmp_path_factory):
    """A policy, a reference, and what TRL needs to weigh the router's loss as elm does by default."""
    if request.param == "dense":
        return request.getfixturevalue("llama"), request.getfixturevalue("other"), {}
    reference = write_experts(tmp_path_factory.mktemp("other_experts"), 1)
    return request.getfixturevalue("experts"), reference, {"router_aux_loss_coef": 0.001}


def peer(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def peer_trainer(trainer, config, model, rows, out, settings, **parts):
    arguments = config(
        str(out / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        **{"per_device_train_batch_size": 4} | settings,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    data = datasets.Dataset.from_list(rows)
    return trainer(model=model, args=arguments, train_dataset=data, processing_class=tokenizer, **parts)


def first_step(run, auxiliary=lambda built: built, scale=1):
    """The loss, and its gradients by Hugging Face name. The weights are scaled once the batch is prepared."""
    model, objective = run.build().model, run.objective
    stage = StepContext(model, auxiliary(auxiliary_of(run, model)), run.config.trainer)
    batch = objective.source(stage, run.inputs.datasets.train).next().batch | objective.constants(stage)

    def loss(weights, batch):
        return objective.with_aux_loss(with_weights(model, weights), batch, stage.config).loss / objective.weight(batch)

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
def test_dpo(models, tmp_path, loss_type):
    policy, other, settings = models
    run = train_plan(
        policy, PAIRS, tmp_path, f"trainer_type: dpo, loss_type: {loss_type}", f"reference_model.name_or_path={other}"
    )
    trainer = peer_trainer(
        trl.DPOTrainer,
        trl.DPOConfig,
        peer(policy),
        PAIRS,
        tmp_path,
        settings | {"loss_type": [loss_type]},
        ref_model=peer(other),
    )
    examples = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), ids, strict=True)) for ids in pair_ids(policy)]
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
def test_kto(models, tmp_path, swapped):
    policy, reference = models[1::-1] if swapped else models[:2]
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
        models[2] | {"desirable_weight": 1.5},
        ref_model=peer(reference),
    )
    ids = encoded(policy, VERDICTS, "completion")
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
def test_grpo(models, tmp_path, changes):
    """TRL scores and weighs the same answers. Where they are reused, the weights have moved since they were drawn."""
    policy, other, router = models
    if router:  # TRL hides a masked answer from the routers too, and elm counts its load.
        changes = changes | {"mask_truncated_completions": False}
    settings = {"beta": 0.05, "temperature": 0.8, "num_generations": 2, "max_completion_length": 40} | changes
    ours = "trainer_type: grpo, rewards: [{length: 1}], " + ", ".join(f"{k}: {v}" for k, v in settings.items())
    run = train_plan(policy, PAIRS, tmp_path, ours, f"reference_model.name_or_path={other}")
    prompts = [encoded(policy, PAIRS, "chosen")[at][0] for at in (0, 0, 1, 1)]
    replies = [reply for _, reply in encoded(policy, PAIRS, "chosen")]
    replies[2] = replies[2][:-1]  # It has no end.
    answers = [SampledAnswer(ids, "", truncated=at == 2) for at, ids in enumerate(replies)]
    scale = 1.1 if "num_iterations" in changes else 1
    result = first_step(run, lambda built: replace(built, rollout=lambda *_: answers), scale)

    if changes.get("loss_type") == "gspo":
        settings |= {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    trainer = peer_trainer(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        peer(policy),
        PAIRS,
        tmp_path,
        settings | router,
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


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
def test_grpo_leaves_out_rewards_of_none(llama, tmp_path, scale_rewards):
    scores = [1.0, None, 0.25, 4.0, None, None, None, 2.0]
    (tmp_path / "mine.py").write_text(f"def score(**_): return {scores}")
    ours = f"trainer_type: grpo, total_batch_size: 8, num_generations: 4, scale_rewards: {scale_rewards}"
    ours += f", max_completion_length: 40, rewards: [{{function: '{tmp_path}/mine.py:score'}}]"
    run, ids = train_plan(llama, PAIRS, tmp_path / "run", ours), encoded(llama, PAIRS, "chosen")
    prompts, replies = [ids[0][0]] * 4 + [ids[1][0]] * 4, [reply for _, reply in ids] * 2
    result = first_step(
        run, lambda built: replace(built, rollout=lambda *_: [SampledAnswer(each, "") for each in replies])
    )
    trainer = peer_trainer(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        peer(llama),
        PAIRS,
        tmp_path,
        {"num_generations": 4, "scale_rewards": scale_rewards, "per_device_train_batch_size": 8},
        reward_funcs=lambda **_: scores,
        rollout_func=lambda *_: {"prompt_ids": prompts, "completion_ids": replies, "logprobs": None},
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "unused"}] * 8)
    assert_alike(result, trainer.compute_loss(trainer.model, inputs), trainer.model)


@pytest.mark.parametrize(
    ("kind", "trainer", "config", "rows"),
    [("sft", trl.SFTTrainer, trl.SFTConfig, REPLIES), ("dpo", trl.DPOTrainer, trl.DPOConfig, PAIRS)],
)
def test_a_step_with_each_sides_defaults_gives_the_same_weights(models, tmp_path, kind, trainer, config, rows):
    """Only the number type and the count of steps are set. Without a template, both sides join plain texts."""
    folder = shutil.copytree(models[0], tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = None
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    rows = [row | {"prompt": f"{row['prompt']}\n"} for row in rows]
    settings = f"trainer={{trainer_type: {kind}, max_training_steps: 1, save_directory: {tmp_path / 'run'}}}"
    elm.build_trainer(elm.load_config(str(folder), "loader.dtype=fp32", settings), rows).train()
    arguments = config(str(tmp_path / "trl"), use_cpu=True, bf16=False, max_steps=1, logging_steps=1, **models[2])
    theirs = trainer(str(folder), args=arguments, train_dataset=datasets.Dataset.from_list(rows))
    theirs.train()
    theirs.save_model()
    for name in ("loss", "grad_norm", "learning_rate", *["aux_loss"] * bool(models[2])):
        assert logged(tmp_path / "run", name) == pytest.approx([theirs.state.log_history[0][name]], rel=1e-4)
    before, found, expected = map(tensors, (folder, tmp_path / "run/model", tmp_path / "trl"))
    error, step = (sum(np.abs(each[name] - expected[name]).sum() for name in before) for each in (found, before))
    assert error < 0.01 * step


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("sft", trl.SFTConfig),
        ("dpo", trl.DPOConfig),
        ("kto", trl.KTOConfig),
        ("orpo", orpo.ORPOConfig),
        ("reward", trl.RewardConfig),
        ("grpo", trl.GRPOConfig),
    ],
)
def test_the_defaults_that_decide_a_step_are_trls(llama, tmp_path, kind, config):
    settings = f"trainer={{trainer_type: {kind}, save_directory: {tmp_path}}}"
    ours = with_learning_rate(describe_for_training(elm.load_config(str(llama), settings))[0]).trainer
    theirs = config(str(tmp_path), use_cpu=True, bf16=False)
    names = {"learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "warmup_steps"}
    names |= ours.objective_settings.keys() - {"rewards", "max_completion_length", "loss_type"}
    assert {name: getattr(ours, name) for name in names} == {name: getattr(theirs, name) for name in names}
    assert (ours.clip_grad, ours.total_batch_size) == (theirs.max_grad_norm, theirs.per_device_train_batch_size)


def test_trls_own_router_weight_is_the_checkpoints(experts, tmp_path):
    """This TRL's default differs from elm's, so the key carries its value over."""
    run = train_plan(experts, PAIRS, tmp_path, "trainer_type: dpo, router_aux_loss_coef: 0.9")
    trainer = peer_trainer(trl.DPOTrainer, trl.DPOConfig, peer(experts), PAIRS, tmp_path, {}, ref_model=peer(experts))
    examples = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), ids, strict=True)) for ids in pair_ids(experts)]
    assert_alike(first_step(run), loss_of(trainer, examples), trainer.model)


def test_distillation_beside_pytorchs_kl(llama, other, tmp_path):
    run = train_plan(
        llama, REPLIES, tmp_path, "trainer_type: distillation, temperature: 2", f"teacher_model.name_or_path={other}"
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
@pytest.mark.exhaustive_except("preferences-dpo", "labelled_chats-kto")
def test_the_shared_files_train_as_they_are(llama, tmp_path, name, kind):
    if not (path := Path(os.environ.get("ELM_SHARED", "../shared"), f"data/{name}.json")).exists():
        pytest.skip(f"{path} is missing. Set ELM_SHARED.")
    run = train_plan(llama, None, tmp_path, f"trainer_type: {kind}, max_length: 512", f"data.train={path}")
    run.build().train()
    assert run.inputs.datasets.train.summary.rows == 100
    assert 0 < logged(tmp_path, "grad_norm")[0] < np.inf
