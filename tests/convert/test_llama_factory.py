from pathlib import Path

import pytest

from elm.convert.sources import ROLE_NAMES
from elm.data.chat.messages import ROLES
from elm.errors import ConfigError

BASE = "model_name_or_path: org/qwen\ntemplate: qwen\n"
INFO = {
    "notes.v2": {"file_name": "notes.json"},
    "talks": {"hf_hub_url": "org/talks", "subset": "en", "formatting": "sharegpt", "tags": {"user_tag": "client"}},
    "pairs": {"file_name": "p.json", "ranking": True, "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}},
    "unused": {"script_url": "x"},
}


def test_llama_factorys_defaults_are_written_out(converted):
    run = converted(BASE + "dataset: notes.v2\nlora_rank: 4", INFO, devices=2)
    trainer, (source,) = run.trainer, run.data.train
    assert (trainer.learning_rate, trainer.scheduler, trainer.num_train_epochs) == (5e-5, "linear", 3)
    assert (trainer.total_batch_size, trainer.max_length, trainer.packing, trainer.lora.alpha) == (16, 2048, False, 8)
    assert (source.path, source.prompt_format) == ("data/notes.json", "{instruction}\n{input}")
    assert (run.loader.dtype, trainer.save_total_limit, run.unsupported) == ("fp32", None, set())


def test_the_entries_of_dataset_info_are_accounted_for_too(converted):
    more = "dataset: notes.v2, talks\nmax_samples: 9\nmix_strategy: interleave_over\ninterleave_probs: 0.25,0.75"
    run = converted(BASE + more, INFO)
    assert [(source.num_rows, source.weight) for source in run.data.train] == [(9, 0.25), (9, 0.75)]
    assert (run.data.train[1].name, run.unsupported) == ("en", {"dataset_info.talks.tags.user_tag"})
    assert "data/dataset_info.json:1: dataset_info.talks.tags.user_tag is unsupported" in run.text


@pytest.mark.parametrize(("loss", "expected"), [("simpo", ("dpo", "simpo")), ("orpo", ("orpo", None))])
def test_preferences(converted, loss, expected):
    run = converted(BASE + f"dataset: pairs\nstage: dpo\npref_loss: {loss}\nfinetuning_type: full", INFO)
    assert (run.trainer.trainer_type, run.trainer.loss_type, run.trainer.lora) == (*expected, None)
    assert run.data.train[0].columns == {"instruction": "q", "chosen": "good", "rejected": "bad"}


def test_evaluation_and_a_constant_rate_that_has_no_warm_up(converted):
    more = "val_size: 0.1\neval_strategy: steps\neval_steps: 0.25\nmax_steps: 10\nload_best_model_at_end: true\n"
    run = converted(f"{BASE}dataset: talks\n{more}lr_scheduler_type: constant\nwarmup_ratio: 0.1", INFO)
    assert (run.trainer.evaluation_steps, run.trainer.keep_best, run.trainer.warmup_ratio) == (3, "eval_loss", None)
    assert "warmup_ratio" in run.no_effect


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("dataset: talk", "lacks. Did you mean talks"),
        ("dataset: talks\ndataset_dir: elsewhere", "no dataset_info.json is there"),
        ("dataset: unused", "has neither file_name nor hf_hub_url"),
        ("dataset: talks\nstage: ppo", "an objective that elm lacks"),
        ("export_dir: out", "trains nothing"),
    ],
)
def test_errors(converted, more, cause):
    with pytest.raises(ConfigError, match=cause):
        converted(BASE + more, INFO)


def test_v1(converted):
    Path("sets.yaml").write_text("mine: {path: a.json, source: local, converter: alpaca, size: 5}")
    run = converted(
        "model: org/a\ntrain_dataset: sets.yaml\npeft_config: {name: lora, r: 4}\nglobal_batch_size: 6", devices=2
    )
    trainer = run.trainer
    assert (trainer.total_batch_size, trainer.gradient_accumulation_steps, trainer.lora.alpha) == (2, 3, 16)
    assert (trainer.scheduler, trainer.weight_decay, run.unsupported) == (
        "constant",
        0.01,
        {"train_dataset_info.mine.size"},
    )


def test_the_roles_that_need_no_key_are_those_that_elm_reads():
    assert {name: role for role, names in ROLE_NAMES.items() for name in names} == ROLES
