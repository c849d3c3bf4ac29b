"""The optimizer, the rate's schedule and the batch, which all three tools hand to transformers' trainer."""

from elm.config.convert import reasons
from elm.config.convert.conversion import Conversion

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
        run.no_effect(reasons.OVERRULED, "warmup_ratio")
    elif ratio := run.number("warmup_ratio"):
        run.put("trainer.warmup_ratio", ratio, "warmup_ratio", "warmup_steps")
    else:
        run.put("trainer.warmup_steps", 0, "warmup_ratio", "warmup_steps")


def translate_duration(run: Conversion, epochs: str) -> None:
    if (steps := run.number("max_steps") or 0) > 0:
        run.put("trainer.max_training_steps", steps, "max_steps")
        run.no_effect(reasons.OVERRULED, epochs)
    else:
        run.put("trainer.num_train_epochs", run.number(epochs), epochs, "max_steps")


def translate_batch(run: Conversion, per_device: str, replicas: int | None, *deciding: str) -> None:
    """`replicas` are the devices that each take a batch of their own, if the user or the keys `deciding` say."""
    run.put("trainer.total_batch_size", run.number(per_device) * (replicas or 1), per_device, *deciding)
    run.copy("gradient_accumulation_steps", "trainer.gradient_accumulation_steps")
    if replicas is None:
        run.differs("The batch is that of one device. If the run used several, convert it again with --devices N.")


def count_replicas(run: Conversion, devices: int | None, *sharing: str) -> int | None:
    """The keys of `sharing` count devices that work on one batch together."""
    if devices is None:
        return None
    for name in sharing:
        if (size := run.number(name) or 1) < 1 or devices % size:
            run.refuse(name, "does not divide the count of --devices.")
        devices //= int(size)
    return devices
