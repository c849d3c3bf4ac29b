import re

import pytest

from elm.errors import ConfigError

BASE = "base_model: org/qwen-base\nlearning_rate: 2e-4\n"
CHATS = "datasets: [{path: chats.jsonl, type: chat_template}]\n"
LORA = "adapter: qlora\nload_in_4bit: true\nlora_r: 8\nlora_alpha: 4\nlora_dropout: 0.1\nlora_target_linear: true\n"


def test_axolotls_defaults_are_written_out(converted):
    run = converted(BASE + CHATS)
    trainer = run.trainer
    assert (trainer.max_length, trainer.total_batch_size, trainer.packing, trainer.warmup_ratio) == (
        512,
        1,
        False,
        0.03,
    )
    assert (trainer.saves_per_epoch, trainer.save_total_limit, trainer.lora, trainer.dropout) == (1, 4, None, True)
    assert not run.unsupported and "--devices" in run.notes


def test_an_ordinary_file(converted):
    more = """
optimizer: paged_adamw_8bit
sample_packing: true
val_set_size: 0.05
evals_per_epoch: 4
warmup_ratio: 0.1
special_tokens: {pad_token: <pad>}
tokens: ["<a>", "007"]
revision_of_model: 1e50
wandb_project: mine
flash_attention: true
resume_from_checkpoint:
"""
    run = converted(BASE + CHATS + LORA + more)
    trainer, lora = run.trainer, run.trainer.lora
    assert (lora.rank, lora.alpha, lora.dropout, lora.target_modules, run.quantization.dtype) == (
        8,
        4,
        0.1,
        None,
        "nf4",
    )
    assert (trainer.optimizer, trainer.learning_rate, trainer.report_to) == ("adamw_8bit", 2e-4, ("wandb",))
    assert (run.data.eval, trainer.evaluations_per_epoch, trainer.warmup_ratio, trainer.packing) == (0.05, 4, 0.1, True)
    assert (run.model.special_tokens, run.model.added_tokens) == ({"pad_token": "<pad>"}, ("<a>", "007"))
    assert run.model.revision == "1e50"
    assert (run.unsupported, run.no_effect) == (set(), {"flash_attention", "resume_from_checkpoint"})


@pytest.mark.parametrize(
    ("more", "devices", "expected"),
    [
        ("gradient_accumulation_steps: 4", 8, (16, 4)),
        ("tensor_parallel_size: 2\ncontext_parallel_size: 2", 8, (4, 1)),
        ("dp_shard_size: 2\ndp_replicate_size: 3", None, (12, 1)),
        ("batch_size: 6", None, (2, 3)),
    ],
)
def test_a_step_holds_the_same_rows(converted, more, devices, expected):
    trainer = converted(f"{BASE}{CHATS}micro_batch_size: 2\n{more}", devices=devices).trainer
    assert (trainer.total_batch_size, trainer.gradient_accumulation_steps) == expected


def test_data_sets_keep_their_columns_and_prompts(converted):
    run = converted(
        BASE
        + """datasets:
  - {path: org/a, type: alpaca, split: "train[:10%]"}
  - {path: json, data_files: [b.jsonl, c.jsonl], type: completion, field: body, split: "train[:50]"}
  - {path: org/d, type: {field_instruction: q, system_prompt: "Be brief. ", no_input_format: "[{instruction}]"}}
  - {path: org/e, type: chat_template, field_messages: turns, roles: {user: [customer]}, shards: 2}
"""
    )
    alpaca, first, second, own, chat = run.data.train
    assert alpaca.no_input_format.endswith("request.\n\n### Instruction:\n{instruction}\n\n### Response:\n")
    assert (alpaca.split, alpaca.use_chat_template) == ("train[:10%]", False)
    assert (first.path, second.path, second.columns, second.num_rows) == ("b.jsonl", "c.jsonl", {"text": "body"}, 50)
    assert (own.columns, own.no_input_format) == ({"instruction": "q"}, "Be brief. [{instruction}]")
    assert (chat.columns, run.unsupported) == ({"messages": "turns"}, {"datasets.3.roles.user", "datasets.3.shards"})


def test_preferences_have_no_dropout(converted):
    run = converted(BASE + LORA + "rl: ipo\nrl_beta: 0.3\ndatasets: [{path: org/a, type: chatml.intel}]")
    assert (run.trainer.trainer_type, run.trainer.loss_type, run.trainer.beta) == ("dpo", "ipo", 0.3)
    assert (run.trainer.lora.dropout, run.trainer.dropout, run.no_effect) == (0, False, {"lora_dropout"})
    assert (run.model.chat_template, run.data.train[0].columns) == ("chatml", {"prompt": "question"})


def test_grpo(converted):
    trl = "trl: {num_generations: 2, max_completion_length: 9, reward_funcs: [mine.exact], top_p: 0.9, beta: 0.01}"
    run = converted(f"{BASE}rl: grpo\nmicro_batch_size: 2\ndatasets: [{{path: org/a}}]\n{trl}")
    assert (run.trainer.rewards[0].function, run.trainer.beta, run.unsupported) == ("mine:exact", 0.01, {"trl.top_p"})


def test_unfrozen_parameters_are_all_that_trains(converted):
    frozen = converted(
        BASE + CHATS + "unfrozen_parameters: [^lm_head.weight$, 'model.layers.2[0-9]+.mlp']"
    ).trainer.frozen
    names = ["lm_head.weight", "model.layers.21.mlp.up.weight", "model.layers.2.mlp.up.weight", "lm_headXweight"]
    assert [bool(re.search(frozen, name)) for name in names] == [False, False, True, True]


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("optimizer: adamw_torch_4bit", "optimizer"),
        ("lr_scheduler: one_cycle", "lr_scheduler"),
        ("neftune_noise_alpha: 5", "neftune_noise_alpha"),
        ("never_heard_of: false", "never_heard_of"),
        ("val_set_size: 100", "val_set_size"),
        ("chat_template: gemma", "chat_template"),
        ("resume_from_checkpoint: out/checkpoint-5", "resume_from_checkpoint"),
        ("plugins: [axolotl.integrations.liger.LigerPlugin, mine.Plugin]", "plugins.1"),
        ("deepspeed: {scheduler: {type: WarmupLR}}", "deepspeed"),
        ("bnb_config_kwargs: {bnb_4bit_use_double_quant: true, other: 1}", "bnb_config_kwargs.other"),
        ("rl: simpo", "rl"),
    ],
)
def test_what_would_change_the_result_is_unsupported(converted, line, key):
    run = converted(BASE + "datasets: [{path: org/a}]\n" + line)
    assert run.unsupported == {key}
    assert f"theirs.yaml:4: {key} is unsupported" in run.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rl: ebft", ":4: rl names an objective that elm lacks"),
        ("micro_batch_size: two", ":4: micro_batch_size must be a number"),
        ("sequence_len: -5", ":4: trainer.max_length takes a whole number"),
        ("learning_rate: 1e-3", ":4: learning_rate is given twice"),
        ("adapter: lora", "lora_r is not set"),
    ],
)
def test_errors_name_the_originals_line(converted, line, cause):
    with pytest.raises(ConfigError, match=cause):
        converted(BASE + CHATS + line)


def test_wandbs_keys_and_a_data_sets_revision_are_honoured(converted):
    text = "base_model: a/b\nlearning_rate: 1e-4\ndatasets: [{path: org/set, revision: v1, type: chat_template}]\n"
    run = converted(text + "wandb_project: mine\nwandb_entity: team\nwandb_name: first\nwandb_mode: offline")
    assert dict(run.trainer.wandb) == {"project": "mine", "entity": "team", "name": "first", "mode": "offline"}
    assert (run.data.train[0].revision, run.trainer.router_aux_loss_coef) == ("v1", 0)
    assert not run.no_effect and not run.unsupported
    assert converted(text + "wandb_project: mine\nwandb_mode: disabled").trainer.report_to == ()
