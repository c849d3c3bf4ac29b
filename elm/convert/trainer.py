"""The settings that all tools pass on to transformers, TRL and PEFT: schedule, batch, saving, LoRA and quantization."""

import json
import math
import re

from elm.convert.conversion import Conversion, Reason, Tables

TARGETS = "trainer.lora.target_modules"
BUILT_IN_TEMPLATES = ("chatml", "llama3")

_TRACKERS = ("wandb", "tensorboard")
_STRATEGY = ("eval_strategy", "evaluation_strategy")
_BEST = ("load_best_model_at_end", "metric_for_best_model", "greater_is_better")
_METRICS = {
    "loss": "eval_loss",
    "accuracy": "eval_accuracy",
    "rewards/accuracies": "eval_accuracy",
    "reward": "eval_reward",
}

_OPTIMIZERS = {
    "adamw": "adamw_hf adamw_torch adamw_torch_fused adamw_torch_xla adamw_apex_fused paged_adamw_32bit optimi_adamw",
    "adamw_8bit": "adamw_8bit adamw_bnb_8bit adamw_torch_8bit paged_adamw_8bit ao_adamw_8bit",
    "adafactor": "adafactor",
    "lion": "lion_32bit paged_lion_32bit",
    "muon": "muon",
}
_SCHEDULERS = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}

TABLES = Tables(
    defaults={
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 3,
        "learning_rate": 5e-5,
        "lr_scheduler_type": "linear",
        "optim": "adamw_torch_fused",
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "seed": 42,
        "logging_steps": 500,
        "save_strategy": "steps",
        "save_steps": 500,
        "eval_strategy": "no",
    },
    renamed={
        "model_name_or_path": "model.name_or_path",
        "model_revision": "model.revision",
        "output_dir": "trainer.save_directory",
        "learning_rate": "trainer.learning_rate",
        "weight_decay": "trainer.weight_decay",
        "seed": "trainer.seed",
        "run_name": "trainer.wandb.name",
    },
    no_effect={
        Reason.SPEED: "tf32 torch_compile* use_liger_kernel liger_kernel_config use_cache torch_empty_cache_steps "
        "gradient_checkpointing_kwargs activation_checkpointing_kwargs full_determinism",
        Reason.DEVICES: "ddp_* fsdp* local_rank use_cpu parallelism_config average_tokens_across_devices",
        Reason.LOADING: "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor remove_unused_columns cache_dir",
        Reason.LOGGING: "logging_* log_* disable_tqdm project trackio_* include_num_input_tokens_seen "
        "include_tokens_per_second skip_memory_metrics debug do_train",
        Reason.SAVING: "save_only_model save_on_each_node save_safetensors overwrite_output_dir",
        Reason.HUB: "push_to_hub hub_*",
        Reason.REMOTE_CODE: "trust_remote_code",
        Reason.EVALUATION: "do_eval per_device_eval_batch_size eval_on_start eval_accumulation_steps *_full_eval "
        "prediction_loss_only",
    },
    unsupported={
        Reason.LOSS: "label_smoothing_factor",
        Reason.NOISE: "neftune_noise_alpha",
        Reason.OPTIMIZER: "optim_args optim_target_modules lr_scheduler_kwargs*",
        Reason.ORDER: "dataloader_drop_last group_by_length auto_find_batch_size data_seed",
        Reason.GENERATION: "do_predict predict_with_generate",
    },
)


def translate_targets(run: Conversion, name: str, parameters: str) -> None:
    """Convert LoRA targets as PEFT reads them: a list of suffixes, or one regular expression."""
    given, experts, keys = run.given(name), run.words(parameters), (name, parameters)
    if isinstance(given, str):
        endings = [rf"(?:.*\.)?{re.escape(ending)}" for ending in experts if given != "all-linear"]
        run.put(TARGETS, "|".join([str(given), *endings]), *keys)
    elif run.words(name) == ["all-linear"]:
        run.put(TARGETS, "all-linear", *keys)
    elif given or experts:
        run.put(TARGETS, [*run.words(name), *experts], *keys)
    else:
        run.put(TARGETS, ["q_proj", "v_proj"])
        run.differs("PEFT chooses LoRA's modules by the family. Those written here are its choice for most decoders.")


def translate_dropout(run: Conversion, name: str, *, is_disabled: bool) -> None:
    """TRL's preference trainers turn off all dropout, including LoRA's."""
    run.put("trainer.dropout", not is_disabled, "disable_dropout")
    if run.setting("trainer.lora.rank") is None:
        run.no_effect(Reason.NO_LORA, name)
    elif is_disabled:
        run.no_effect(f"{run.tool} turns all dropout off for this objective.", name)
    else:
        run.copy(name, "trainer.lora.dropout")


def quantize(run: Conversion, bits: int, *names: str) -> None:
    run.put("quantization.dtype", "nf4" if bits == 4 else "int8", *names)
    if bits == 8:
        run.differs("elm's int8 has a scale for each block of weights, and none of bitsandbytes' outlier columns.")


def translate_bitsandbytes(run: Conversion, kind: str) -> None:
    """`kind` is the key that names the 4-bit format."""
    for name, bits in (("load_in_8bit", 8), ("load_in_4bit", 4)):
        if run.is_on(name):
            quantize(run, bits, name)
    if run.is_on("load_in_4bit") and run.word(kind) not in ("", "nf4"):
        run.unsupported("Of bitsandbytes' 4-bit formats elm has nf4, which this run uses.", kind)
    run.translated("load_in_8bit", "load_in_4bit", kind)


def translate_template(run: Conversion, name: str) -> None:
    """The tools ship templates of their own under the families' names. elm takes the checkpoint's."""
    template = run.word(name)
    model = re.sub(r"[^a-z0-9]", "", str(run.setting("model.name_or_path")).lower())
    family = re.match("[a-z]*", template)
    if template in BUILT_IN_TEMPLATES:
        if run.setting("model.chat_template") not in (None, template):
            run.unsupported("elm has one chat template for a whole run.", name)
        elif run.setting("model.chat_template") is None:
            run.within(target="model").put("chat_template", template, name)
        run.translated(name)
    elif family and family[0] and family[0] in model:
        run.translated(name)
        run.differs(
            f"Chats are written with the checkpoint's own template. {run.tool}'s copy may differ, as in its default "
            "system prompt. If the checkpoint has none, set model.chat_template."
        )
    else:
        advice = "elm uses the checkpoint's own template. For another, name a Jinja file as model.chat_template."
        run.unsupported(advice, name)


def translate_deepspeed(run: Conversion) -> None:
    """transformers makes DeepSpeed's numbers agree with its own, but not its kind of optimizer or schedule."""
    settings = run.value("deepspeed")
    if isinstance(settings, str) and (path := run.find(settings)):
        try:
            with path.open(encoding="utf-8-sig") as file:
                settings = json.loads(file.read(1 << 20))
        except (OSError, ValueError, RecursionError):
            run.refuse("deepspeed", f"names {path}, which cannot be read as JSON.")
    if isinstance(settings, str):
        run.differs("DeepSpeed's file was not found. If it names an optimizer or a scheduler, set those by hand.")
    elif isinstance(settings, dict):
        optimizer = settings.get("optimizer")
        is_adam = not isinstance(optimizer, dict) or str(optimizer.get("type")).lower() in ("adam", "adamw")
        if settings.get("scheduler") or not is_adam:
            run.unsupported("Its own optimizer or scheduler is not carried over.", "deepspeed")
    run.no_effect(Reason.DEVICES, "deepspeed")


def has_evaluation(run: Conversion) -> bool:
    return any(key[:2] == ("data", "eval") for key in run.settings)


def evaluation_strategy(run: Conversion) -> str:
    return run.word(run.first(*_STRATEGY))


def translate_held_out(run: Conversion, name: str) -> None:
    if (size := run.number(name) or 0) >= 1:
        run.unsupported("elm holds out a fraction, and no count of rows. Set data.eval to one.", name)
    elif size:
        run.put("data.eval", size, name)
    else:
        run.translated(name)


def translate_logging(run: Conversion) -> None:
    if (steps := run.number("logging_steps") or 0) >= 1:
        run.put("trainer.log_steps", steps, "logging_steps")
    run.no_effect(Reason.LOGGING, "logging_steps")


def translate_trackers(run: Conversion) -> None:
    names = {name.lower() for name in run.words("report_to")}
    run.put("trainer.report_to", [name for name in _TRACKERS if names & {name, "all"}], "report_to")
    if names - {*_TRACKERS, "none", "all"}:
        run.unsupported("elm reports to wandb and tensorboard alone.", "report_to")


def translate_saving(run: Conversion, strategy: str) -> None:
    if strategy == "epoch":
        run.put("trainer.saves_per_epoch", 1, "save_strategy")
        run.no_effect(Reason.OVERRULED, "save_steps")
    elif strategy == "steps":
        _interval(run, "save_steps", "trainer.save_steps", "trainer.saves_per_epoch")
        run.translated("save_strategy")
    run.no_effect(Reason.SAVING, "save_strategy", "save_steps")
    run.put("trainer.save_total_limit", run.number("save_total_limit") or None, "save_total_limit")
    if run.value("resume_from_checkpoint") in (True, False):
        run.no_effect(Reason.SAVING, "resume_from_checkpoint")
    else:
        advice = "elm cannot resume PyTorch's checkpoints. Name it as model.name_or_path or model.adapter."
        run.unsupported(advice, "resume_from_checkpoint")


def translate_evaluation(run: Conversion, strategy: str, *, keeps_best: bool, patience: str | None = None) -> None:
    names = (*_STRATEGY, "eval_steps", *_BEST, *filter(None, [patience]))
    if not has_evaluation(run):
        run.no_effect(Reason.NO_EVALUATION, *names)
        return
    if strategy == "epoch":
        run.put("trainer.evaluations_per_epoch", 1, *_STRATEGY)
    elif strategy == "steps":
        name = "eval_steps" if run.number("eval_steps") else "logging_steps"
        _interval(run, name, "trainer.evaluation_steps", "trainer.evaluations_per_epoch")
        run.translated(*_STRATEGY)
    if patience and run.number(patience):
        run.copy(patience, "trainer.early_stopping_patience")
    if keeps_best:
        _keep_best(run)
    run.no_effect(Reason.EVALUATION, *names)


def _keep_best(run: Conversion) -> None:
    metric = _METRICS.get(run.word("metric_for_best_model").removeprefix("eval_") or "loss")
    if metric is None:
        run.unsupported("elm logs no such metric, and keeps the lowest eval_loss.", "metric_for_best_model")
    elif run.value("greater_is_better") not in (None, metric != "eval_loss"):
        run.unsupported("elm keeps the lowest loss, and the highest of other metrics.", "greater_is_better")
    run.put("trainer.keep_best", metric or "eval_loss", *_BEST)


def _interval(run: Conversion, name: str, in_steps: str, per_epoch: str) -> None:
    """Convert an interval in steps. A value below 1 is a fraction of the whole run."""
    if (steps := run.number(name) or 0) >= 1:
        run.put(in_steps, steps, name)
    elif steps > 0 and (total := run.setting("trainer.max_training_steps")):
        run.put(in_steps, math.ceil(steps * total), name)
    elif steps > 1e-9:
        run.put(per_epoch, max(1, round(1 / steps / (run.setting("trainer.num_train_epochs") or 1))), name)


def translate_optimizer(run: Conversion, name: str) -> None:
    given = run.word(name)
    chosen = next((ours for ours, theirs in _OPTIMIZERS.items() if given in theirs.split()), None)
    if chosen is None:
        chosen = "lion" if "lion" in given else "adamw_8bit" if given.endswith(("4bit", "fp8")) else "adamw"
        run.unsupported(f"elm lacks this optimizer, and uses {chosen}.", name)
    run.put("trainer.optimizer", chosen, name)
    for setting in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        if chosen in ("adafactor", "lion"):
            run.unsupported(f"elm's {chosen} has fixed settings.", setting)
        else:
            run.copy(setting, f"trainer.{setting}")
    if chosen == "lion":
        run.differs("Lion's second beta is 0.99 in elm, where transformers gives it Adam's 0.999.")
    if chosen == "muon":
        run.differs("elm scales Muon's updates to suit AdamW's rate. Check that the rate still suits.")
    norm = run.number("max_grad_norm")
    run.put("trainer.clip_grad", norm if norm > 0 else None, "max_grad_norm")


def translate_schedule(run: Conversion, name: str) -> None:
    given = run.word(name)
    if given not in _SCHEDULERS:
        run.unsupported("elm's schedules are constant, linear and cosine. This run uses cosine.", name)
    run.put("trainer.scheduler", _SCHEDULERS.get(given, "cosine"), name)
    if given == "cosine_with_min_lr":
        run.copy("lr_scheduler_kwargs.min_lr_rate", "trainer.min_learning_rate_ratio")
        if (least := run.number("lr_scheduler_kwargs.min_lr")) and (peak := run.number("learning_rate")):
            run.put("trainer.min_learning_rate_ratio", least / peak, "lr_scheduler_kwargs.min_lr")
    if given == "constant":
        run.no_effect("transformers' constant schedule has no warm-up.", "warmup_steps", "warmup_ratio")
    elif steps := run.number("warmup_steps"):
        # transformers takes a count below 1 for a share.
        run.put("trainer.warmup_steps" if steps >= 1 else "trainer.warmup_ratio", steps, "warmup_steps")
        run.no_effect(Reason.OVERRULED, "warmup_ratio")
    elif ratio := run.number("warmup_ratio"):
        run.put("trainer.warmup_ratio", ratio, "warmup_ratio", "warmup_steps")
    else:
        run.put("trainer.warmup_steps", 0, "warmup_ratio", "warmup_steps")


def translate_duration(run: Conversion, epochs: str) -> None:
    if (steps := run.number("max_steps") or 0) > 0:
        run.put("trainer.max_training_steps", steps, "max_steps")
        run.no_effect(Reason.OVERRULED, epochs)
    else:
        run.put("trainer.num_train_epochs", run.number(epochs), epochs, "max_steps")


def translate_batch(run: Conversion, per_device: str, replicas: int | None, *deciding: str) -> None:
    """`replicas` is the data-parallel size, if the user or the keys in `deciding` give it."""
    run.put("trainer.total_batch_size", run.number(per_device) * (replicas or 1), per_device, *deciding)
    run.copy("gradient_accumulation_steps", "trainer.gradient_accumulation_steps")
    if replicas is None:
        run.differs("The batch is that of one device. If the run used several, convert it again with --devices N.")


def count_replicas(run: Conversion, devices: int | None, *sharing: str) -> int | None:
    """Return the data-parallel size. The keys in `sharing` count devices that work on one batch together."""
    if devices is None:
        return None
    for name in sharing:
        if (size := run.number(name) or 1) < 1 or devices % size:
            run.refuse(name, "does not divide the count of --devices.")
        devices //= int(size)
    return devices


def translate_trainer_keys(run: Conversion, replicas: int | None, *, patience: str | None = None) -> None:
    """Convert the keys of transformers' `TrainingArguments`. Convert the data first, since evaluation depends on it."""
    translate_optimizer(run, "optim")
    translate_schedule(run, "lr_scheduler_type")
    translate_duration(run, "num_train_epochs")
    translate_batch(run, "per_device_train_batch_size", replicas)
    translate_logging(run)
    translate_trackers(run)
    translate_saving(run, run.word("save_strategy"))
    keeps_best = run.is_on("load_best_model_at_end")
    translate_evaluation(run, evaluation_strategy(run), keeps_best=keeps_best, patience=patience)
    translate_deepspeed(run)
    run.put("loader.dtype", "fp16" if run.is_on("fp16") else "bf16" if run.is_on("bf16") else "fp32", "fp16", "bf16")
    if (order := run.word("train_sampling_strategy")) in ("random", "sequential"):
        run.put("trainer.shuffle_train_dataset", order == "random", "train_sampling_strategy")
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        run.copy(name, "trainer.gradient_checkpointing")
