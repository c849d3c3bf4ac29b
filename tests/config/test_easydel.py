import pytest

import elm

EASYDEL = """\
config:
  model: {name_or_path: some/model, task: causal_lm}
  loader: {dtype: BFloat16, precision: fastest, from_torch: true}
  sharding: {axis_dims: [1, 1, 1, -1, 1], fsdp_is_ep_bound: true}
  quantization:
    apply_quantization: true
    model: {quantization_method: 8bit, group_size: 128}
    kv_cache: {dtype: int8}
  base_config:
    values: {attn_mechanism: flash_attn2, attn_dtype: bf16, gradient_checkpointing: nothing_saveable, rope_theta: 5e5}
  esurge: {max_model_len: 2048, hbm_utilization: 0.5, min_input_pad: 16}
  mixture:
    informs:
      - {type: jsonl, data_files: a.jsonl, content_field: body, num_rows: 10}
      - {type: o/gsm8k, dataset_split_name: main, split: train, format_fields: {question: prompt, answer: completion}}
    mixture_weights: {a: 0.25, b: 0.75}
    seed: 7
    pack_tokens: false
  trainer: {scheduler: none, max_sequence_length: 512, do_train: yes, save_directory: o}
actions: [validate, train: , eval, {serve: {port: 9000}}]
"""
ELM = """\
model: {name_or_path: some/model, task: causal-lm, config_overrides: {rope_theta: 5e5}}
loader: {dtype: bf16, attention: flash}
sharding: {axis_dims: [1, 1, 1, -1, 1]}
quantization: {dtype: int8, block_size: 128, kv_cache: int8}
inference: {max_model_len: 2048, hbm_utilization: 0.5}
data:
  train:
    - {path: a.jsonl, columns: {text: body}, num_rows: 10, weight: 0.25}
    - {path: o/gsm8k, name: main, split: train, columns: {prompt: question, completion: answer}, weight: 0.75}
trainer:
  {scheduler: constant, max_length: 512, seed: 7, packing: false, gradient_checkpointing: true, save_directory: o}
actions: [validate, train, {eval: {}}, {serve: {port: 9000}}]
"""


def load(folder, text, *overrides):
    (folder / "run.yaml").write_text(text)
    return elm.load_config(folder / "run.yaml", *overrides)


def test_the_dialect_means_what_elms_own_keys_do(tmp_path, capsys):
    assert load(tmp_path, EASYDEL).model_dump() == load(tmp_path, ELM).model_dump()
    assert (
        "no effect: loader.from_torch, sharding.fsdp_is_ep_bound, base_config.values.attn_dtype"
        in capsys.readouterr().err
    )


def test_overrides_win_in_either_dialect(tmp_path):
    config = load(
        tmp_path, EASYDEL, "trainer.max_sequence_length=64", "inference.max_model_len=99", "esurge.page_size=8"
    )
    assert (config.trainer.max_length, config.inference.max_model_len, config.inference.page_size) == (64, 99, 8)


def test_overrides_reach_into_the_files_own_structure(tmp_path):
    off = EASYDEL.replace("apply_quantization: true", "apply_quantization: false")
    config = load(tmp_path, off, "quantization.apply_quantization=true", "mixture.informs.0.num_rows=3")
    assert (config.quantization.dtype, config.data.train[0].num_rows) == ("int8", 3)
    config = load(tmp_path, EASYDEL, "quantization.model.quantization_method=nf4", "config.trainer.seed=1")
    assert (config.quantization.dtype, config.trainer.seed, config.trainer.max_length) == ("nf4", 1, 512)


def test_a_file_wins_over_its_base_in_either_dialect(tmp_path):
    (tmp_path / "base.yaml").write_text(EASYDEL)
    config = load(tmp_path, "defaults: [base]\nesurge: {max_model_len: 99}\ntrainer: {max_length: 64}")
    assert (config.inference.max_model_len, config.trainer.max_length, config.trainer.seed) == (99, 64, 7)


def test_the_two_dialects_may_share_a_file(tmp_path):
    assert load(tmp_path, EASYDEL + "trainer: {warmup_steps: 5}").trainer.warmup_steps == 5
    quantization = load(tmp_path, ELM.replace("kv_cache: int8", "kv_cache: {dtype: int8}")).quantization
    assert (quantization.dtype, quantization.kv_cache) == ("int8", "int8")


def test_mxfp4_has_its_own_block_size(tmp_path):
    quantization = load(tmp_path, EASYDEL.replace("8bit, group_size: 128", "mxfp4")).quantization
    assert (quantization.dtype, quantization.block_size) == ("mxfp4", 32)


def test_apply_quantization_is_the_switch(tmp_path):
    quantization = load(tmp_path, EASYDEL.replace("apply_quantization: true", "apply_quantization: false")).quantization
    assert (quantization.dtype, quantization.kv_cache) == ("none", "int8")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("hbm_utilization", "hbm_utilisation", r"run.yaml:11: .*Did you mean hbm_utilization"),
        ("content_field", "content_feld", r"run.yaml:14: .*Did you mean content_field"),
        ("flash_attn2", "flash_attn", r"run.yaml:10: .*Did you mean flash_attn2"),
        ("do_train: yes", "learning_rate_end: 1e-6", "run.yaml:19: trainer.learning_rate_end would change the result"),
        ("do_train: yes", "train_on_inputs: true", "would change the result. In elm, set data.train_on_inputs"),
        ("do_train: yes", "max_length: 8", "means trainer.max_length, which is set to something else"),
        ("8bit", "nvfp4", r"run.yaml:7: .*nvfp4"),
        ("a.jsonl", "a.csv", "by its ending"),
        ("type: jsonl", "type: jsonn", "run.yaml:14: .*type must be one of json"),
        ("type: o/gsm8k", "type: hf, data_files: [a/b, c/d]", "must name one hub dataset"),
        ("{question: prompt, answer: completion}", "[question]", "format_fields must map"),
        ("actions:", "inference: {max_model_len: 8}\nactions:", "run.yaml:11: .*means inference.max_model_len"),
        ("actions:", "trainer: {save_directory: p}\nactions:", "run.yaml:19: .*means trainer.save_directory"),
    ],
)
def test_what_is_misspelt_or_cannot_be_honoured_is_an_error_at_its_line(tmp_path, right, wrong, message):
    with pytest.raises(elm.ConfigError, match=message):
        load(tmp_path, EASYDEL.replace(right, wrong))


def test_each_key_of_a_dpo_pipeline_is_mapped_or_named_once(tmp_path, capsys):
    config = load(
        tmp_path,
        """\
model: {name_or_path: some/model, extra_kwargs: {trust_remote_code: true}}
reward_model: {name_or_path: some/judge, extra_kwargs: {num_labels: 1}}
mixture: {informs: [{type: json, data_files: p.json, content_field: prompt, additional_fields: [chosen, rejected]}]}
trainer: {trainer_type: dpo, max_prompt_length: 200, max_completion_length: 100, resume_if_possible: false}
eval: {max_new_tokens: 64}
actions:
  - eval: {tasks: [arc_easy], print_results: true}
  - save_yaml: {path: saved.yaml}
  - server: {port: 8342, log_level: info, tool_parser_name: hermes, require_api_key: false}
""",
    )
    assert (config.trainer.max_length, config.reward_model.num_labels, config.data.train[0].columns) == (300, 1, {})
    scores, saves, serves = config.actions
    assert (scores.eval.tasks, saves.to_yaml[-10:], serves.serve.port) == (("arc_easy",), "saved.yaml", 8342)
    said = capsys.readouterr().err
    names = "trust_remote_code additional_fields max_prompt_length resume_if_possible max_new_tokens print_results"
    assert {said.count(name) for name in (*names.split(), "log_level", "tool_parser_name")} == {1}


def test_grpos_keys_are_mapped(tmp_path):
    text = "model: {name_or_path: a/b}\nmixture: {informs: [{type: o/set, content_field: chosen}]}\n"
    config = load(tmp_path, text + "trainer: {trainer_type: grpo, group_size: 4, kl_coef: 0.2}")
    assert (config.trainer.num_generations, config.trainer.beta) == (4, 0.2)
    assert config.data.train[0].columns == {"prompt": "chosen"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.extra_kwargs.rope_theta=5", "extra_kwargs.rope_theta is not a setting that elm can honour"),
        ("trainer.center_rewards_coefficient=0.1", "no term that centres"),
        ("trainer.quantization_mode=affine", "simulate: true"),
        ("actions=[{serve: {require_api_key: true}}]", "inference.api_key"),
    ],
)
def test_what_elm_lacks_is_refused_with_the_reason(tmp_path, setting, message):
    with pytest.raises(elm.ConfigError, match=message):
        load(tmp_path, ELM, setting)
