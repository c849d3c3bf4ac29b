"""Converting the YAML of `trl sft --config` and TRL's other commands. The command names the objective, not the file."""

import re
from pathlib import Path
from typing import Any

from elm.convert import trainer
from elm.convert.conversion import Conversion, Fate, Reason, Tables
from elm.convert.sources import is_file, name_columns, new_source, open_sources

_GRPO_KEYS = "beta num_generations max_completion_length temperature num_iterations epsilon epsilon_high"
_GRPO_LOSSES = ("dapo", "grpo", "dr_grpo")
_NEUTRAL_SAMPLING = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
GRPO_DEFAULTS = {
    "beta": 0.0,
    "num_generations": 8,
    "max_completion_length": 512,
    "temperature": 1.0,
    "loss_type": "dapo",
    "scale_rewards": "group",
}

TABLES = trainer.TABLES | Tables(
    defaults={
        "logging_steps": 10,
        "bf16": True,
        "max_length": 1024,
        "lora_r": 16,
        "lora_alpha": 32,
        "lora_dropout": 0.05,
        "dataset_train_split": "train",
        "dataset_test_split": "test",
    },
    renamed={
        "eos_token": "model.special_tokens.eos_token",
        "pad_token": "model.special_tokens.pad_token",
        "router_aux_loss_coef": "trainer.router_aux_loss_coef",
    },
    no_effect={
        Reason.SPEED: "attn_implementation padding_free pad_to_multiple_of precompute_ref_* use_vllm vllm_* "
        "cache_implementation ds3_gather_for_generation bnb_4bit_quant_storage activation_offloading",
        Reason.LOADING: "dataset_num_proc dataset_streaming streaming lora_task_type",
        Reason.DEVICES: "ignore_bias_buffers accelerate_config",
        Reason.LOGGING: "num_completions_to_print",
        Reason.EVALUATION: "eval_packing",
        Reason.DOUBLE_QUANTIZATION: "use_bnb_nested_quant",
    },
    unsupported={
        Reason.LOSS: "use_weighting center_rewards_coefficient rpo_alpha entropy_coef",
        Reason.FIXED_REFERENCE: "sync_ref_model",
        "elm samples anew for each step, or each num_iterations.": "generation_batch_size steps_per_generation",
        "Set these in the shell.": "env",
        "elm cuts whole sequences at trainer.max_length.": "max_prompt_length max_completion_length",
    },
    neutral={
        "truncation_mode": "keep_start",
        "packing_strategy": "bfd",
        "f_divergence_type": "reverse_kl",
        "top_entropy_quantile": 1,
        "multi_objective_aggregation": "sum_then_normalize",
        "shuffle_dataset": False,
    },
)
OBJECTIVES = ("sft", "dpo", "kto", "orpo", "reward", "grpo")
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"learning_rate": 2e-5, "packing": False, "loss_type": "nll"},
    "dpo": {"learning_rate": 1e-6, "beta": 0.1, "disable_dropout": True, "loss_type": "sigmoid"},
    "kto": {"learning_rate": 1e-6, "beta": 0.1, "disable_dropout": True, "train_sampling_strategy": "sequential"},
    "orpo": {"learning_rate": 1e-6, "beta": 0.1, "disable_dropout": True},
    "reward": {"learning_rate": 1e-4, "disable_dropout": True},
    "grpo": {"learning_rate": 1e-6, **GRPO_DEFAULTS},
}
_TELLING_KEYS = {
    "grpo": "reward_funcs num_generations reward_model_name_or_path",
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
    "sft": "packing assistant_only_loss completion_only_loss dataset_text_field",
}
_LORA = {"lora_r": "rank", "lora_alpha": "alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}


def translate_grpo(run: Conversion) -> None:
    """Convert TRL's GRPO settings, which Axolotl has under `trl`. `run` must be within their section."""
    for name in (*_GRPO_KEYS.split(), "mask_truncated_completions"):
        run.copy(name, f"trainer.{name}")
    run.copy("chat_template_kwargs", "model.chat_template_kwargs")
    scale = run.value("scale_rewards")
    scale = ("group" if scale else "none") if isinstance(scale, bool) else run.word("scale_rewards")
    run.put("trainer.scale_rewards", scale, "scale_rewards")
    _translate_grpo_loss(run)
    for name, neutral in _NEUTRAL_SAMPLING.items():
        run.check(run.number(name) == neutral, Reason.SAMPLING, name)
    weights = run.items("reward_weights")
    if weights and len(weights) != len(run.words("reward_funcs")):
        run.refuse("reward_weights", "needs one weight for each of reward_funcs, and no reward model beside them.")
    for index, name in enumerate(run.words("reward_funcs")):
        run.put(f"trainer.rewards.{index}.function", _reward_function(run, name), "reward_funcs")
        if weights:
            run.put(f"trainer.rewards.{index}.weight", weights[index].number(""), "reward_weights")


def _translate_grpo_loss(run: Conversion) -> None:
    loss, level = run.word("loss_type"), run.word("importance_sampling_level")
    if loss not in _GRPO_LOSSES:
        run.unsupported("elm's losses are dapo, grpo, dr_grpo and gspo. This run uses dapo.", "loss_type")
        loss = "dapo"
    if level == "sequence" and loss == "grpo":
        loss = "gspo"
    elif level not in ("", "token"):
        run.unsupported("elm has ratios of whole sequences only with loss_type grpo.", "importance_sampling_level")
    run.put("trainer.loss_type", loss, "loss_type", "importance_sampling_level")


def _reward_function(run: Conversion, name: str) -> str:
    module, _, function = name.rpartition(".")
    if "/" in name:
        run.refuse("reward_funcs", "names a model. Take it out, and then give it to elm as reward_model.")
    if not module:
        run.differs("TRL's own reward functions are imported from trl.rewards, so TRL must be installed.")
        return f"trl.rewards:{function}"
    return f"{run.find(module.replace('.', '/') + '.py') or module}:{function}"


def translate(run: Conversion, devices: int | None, objective: str | None) -> None:
    objective = objective or _guess_objective(run)
    run.defaults |= _DEFAULTS[objective]
    run.copy_all(TABLES.renamed)
    run.put("trainer.trainer_type", objective)
    run.copy(run.first("max_length", "max_seq_length"), "trainer.max_length")
    if objective != "grpo" and run.document.tree.get("max_length", "") is None:
        run.put("trainer.max_length", "auto")
        run.fates["max_length",] = (Fate.TRANSLATED, "")
    _translate_data(run, objective)
    trainer.translate_trainer_keys(run, devices)
    _translate_model(run)
    if objective == "sft":
        _translate_sft(run)
    elif objective == "grpo":
        _translate_grpo_run(run)
    elif objective != "reward":
        _translate_preferences(run, objective)


def _guess_objective(run: Conversion) -> str:
    told = [name for name, keys in _TELLING_KEYS.items() if any(run.given(key) is not None for key in keys.split())]
    words = re.findall("[a-z]+", f"{Path(run.document.origin(()).source).stem} {run.text('output_dir')}".lower())
    if "rloo" in words or "ppo" in words:
        run.differs("The names here speak of RLOO or PPO, which elm lacks.")
    named = [word for word in words if word in OBJECTIVES and not (word in ("sft", "reward") and run.given("beta"))]
    objective = next(iter(told + named), "dpo" if run.given("beta") else "sft")
    run.differs(f"TRL's files do not name their objective. This is taken for {objective}. See --trainer-type.")
    return objective


def _translate_data(run: Conversion, objective: str) -> None:
    evaluates = trainer.evaluation_strategy(run) not in ("no", "false")
    sources = [source for entry in run.items("datasets") for source in open_sources(entry, "train")]
    if sources:
        run.no_effect(Reason.OVERRULED, "dataset_name", "dataset_config", "dataset_train_split", "dataset_test_split")
        trainer.translate_held_out(run, "test_split_size")
    elif run.text("dataset_name"):
        for purpose, split in [("train", "dataset_train_split"), ("eval", "dataset_test_split")][: 1 + evaluates]:
            sources.append(source := new_source(run, purpose))
            source.copy("dataset_name", "path")
            source.copy("dataset_config", "name")
            if not is_file(run.text("dataset_name")):
                source.copy(split, "split")
        run.no_effect(Reason.NO_EVALUATION, "dataset_test_split")
    for source in sources:
        source.put("use_chat_template", False)
    if objective == "sft":
        name_columns(run.within(target="data"), {"text": "dataset_text_field"})


def _translate_model(run: Conversion) -> None:
    dtype = run.first("dtype", "torch_dtype")
    names = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "auto"}
    if run.word(dtype) in names:
        run.put("loader.param_dtype", names[run.word(dtype)], dtype)
    trainer.translate_bitsandbytes(run, "bnb_4bit_quant_type")
    if run.text("chat_template_path").endswith((".jinja", ".j2")):
        run.copy("chat_template_path", "model.chat_template")
    else:
        run.unsupported("Save that model's template, and name the file as model.chat_template.", "chat_template_path")
    modules = ("lora_target_modules", "lora_target_parameters")
    if run.is_on("use_peft"):
        run.copy_all(_LORA, "trainer.lora")
        trainer.translate_targets(run, *modules)
        run.copy_words("lora_modules_to_save", "trainer.lora.modules_to_save")
    run.translated("use_peft")
    run.no_effect(Reason.NO_LORA, *_LORA, *modules, "lora_modules_to_save")
    trainer.translate_dropout(run, "lora_dropout", is_disabled=run.is_on("disable_dropout"))


def _translate_sft(run: Conversion) -> None:
    run.copy("packing", "trainer.packing")
    # By default TRL trains on all of a conversation, and on the completion alone of a prompt and its completion.
    whole: bool | str = "conversations"
    if run.is_on("assistant_only_loss"):
        whole = False
    elif run.value("completion_only_loss") is False:
        whole = True
    run.put("data.train_on_inputs", whole, "assistant_only_loss", "completion_only_loss")
    run.check(run.word("loss_type") in ("nll", "chunked_nll"), Reason.LOSS, "loss_type")


def _translate_grpo_run(run: Conversion) -> None:
    translate_grpo(run)
    run.copy("reward_model_name_or_path", "reward_model.name_or_path")
    if run.given("max_prompt_length") is None:
        run.put("trainer.max_length", "auto")
    else:
        length = run.number("max_prompt_length") + run.number("max_completion_length")
        run.put("trainer.max_length", length, "max_prompt_length", "max_completion_length")
    run.copy("shuffle_dataset", "trainer.shuffle_train_dataset")


def _translate_preferences(run: Conversion, objective: str) -> None:
    run.copy("beta", "trainer.beta")
    losses = {"dpo": (["sigmoid"], ["ipo"]), "kto": ([], ["kto"]), "orpo": ([],)}[objective]
    if (loss := run.words("loss_type")) not in losses:
        run.refuse("loss_type", f"is a loss that elm's {objective} lacks.")
    run.translated("loss_type")
    if objective == "dpo":
        run.put("trainer.loss_type", loss[0], "loss_type")
        if run.number("label_smoothing") and loss == ["sigmoid"]:
            advice = "Older TRL smooths this loss, and newer TRL does not. To smooth it, set trainer.label_smoothing."
            run.unsupported(advice, "label_smoothing")
        run.no_effect(Reason.OTHER_OBJECTIVE, "label_smoothing")
    if objective == "kto":
        run.copy("desirable_weight", "trainer.desirable_weight")
        run.copy("undesirable_weight", "trainer.undesirable_weight")
