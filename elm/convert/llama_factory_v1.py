"""Converting the configs of LLaMA-Factory's v1 trainer, which has its own keys and describes its data in YAML."""

from elm.convert import trainer
from elm.convert.conversion import Conversion, Reason, Tables, read_valid
from elm.convert.llama_factory import translate_preference_loss
from elm.convert.sources import new_source

TABLES = Tables(
    defaults={
        "micro_batch_size": 1,
        "cutoff_len": 2048,
        "learning_rate": 1e-4,
        "num_train_epochs": 3,
        "max_grad_norm": 1.0,
        "bf16": True,
        "seed": 42,
        "logging_steps": 1,
        "pref_beta": 0.1,
        "pref_loss": "sigmoid",
        "peft_config.r": 8,
        "peft_config.lora_alpha": 16,
        "peft_config.lora_dropout": 0.05,
        "peft_config.target_modules": "all",
    },
    renamed={
        "model": "model.name_or_path",
        "cutoff_len": "trainer.max_length",
        "learning_rate": "trainer.learning_rate",
        "max_grad_norm": "trainer.clip_grad",
        "seed": "trainer.seed",
        "output_dir": "trainer.save_directory",
        "enable_activation_checkpointing": "trainer.gradient_checkpointing",
    },
    no_effect={
        Reason.SPEED: "kernel_config flash_attn full_determinism",
        Reason.DEVICES: "dist_config dist_timeout init_config cp_* mp_* dp_size",
        Reason.LOADING: "batching_workers",
        Reason.SAVING: "save_ckpt_as_hf",
        Reason.REMOTE_CODE: "trust_remote_code",
        "They are for chatting, and not for training.": "sample_backend max_new_tokens",
    },
    unsupported={
        Reason.LOSS: "pref_ftx ld_alpha",
        Reason.OPTIMIZER: "optim_config* lr_scheduler_config",
        Reason.ORDER: "batching_strategy",
        "elm takes all rows, or the first num_rows.": "*_dataset_info.*.size *_dataset_info.*.weight",
        "All weights train. Name those to leave alone in trainer.frozen.": "peft_config.freeze_*",
    },
    neutral={"model_class": "llm", "batching_strategy": "normal"},
)
_LORA = {"r": "rank", "lora_alpha": "alpha", "use_rslora": "use_rslora", "use_dora": "use_dora"}


def translate(run: Conversion, devices: int | None) -> None:
    if not run.text("train_dataset"):
        run.refuse("train_dataset", "is not set, so this file trains nothing.")
    run.copy_all(TABLES.renamed)
    has_pairs = _translate_data(run, "train")
    _translate_data(run, "eval")
    run.put("trainer.trainer_type", "dpo" if has_pairs else "sft")
    if has_pairs:
        translate_preference_loss(run)
        run.differs("The file does not name its objective. Its data are pairs, so it is taken for dpo.")
    else:
        run.put("trainer.packing", False)
        run.differs("LLaMA-Factory v1 makes an example of each reply of a conversation. elm keeps it as one.")
    # Its optimizer is PyTorch's AdamW with the default settings.
    run.put("trainer.scheduler", "constant")
    run.put("trainer.weight_decay", 0.01)
    if run.word("optim_config.name") == "muon":
        run.put("trainer.optimizer", "muon", "optim_config.name")
        run.copy("optim_config.wd", "trainer.weight_decay")
    if run.word("batching_strategy") == "padding_free":
        run.no_effect(Reason.SPEED, "batching_strategy")
    trainer.translate_duration(run, "num_train_epochs")
    _translate_batch(run, devices)
    trainer.translate_logging(run)
    trainer.translate_saving(run, "steps")
    run.put("loader.dtype", "bf16" if run.is_on("bf16") else "fp32", "bf16")
    bits = run.number("quant_config.quantization_bit")
    if run.word("quant_config.name") in ("bnb", "auto") and bits in (4, 8):
        trainer.quantize(run, bits, "quant_config.name", "quant_config.quantization_bit")
    _translate_lora(run.within("peft_config"))
    trainer.translate_dropout(run, "peft_config.lora_dropout", is_disabled=False)


def _translate_batch(run: Conversion, devices: int | None) -> None:
    if not (size := run.number("global_batch_size")):
        replicas = trainer.count_replicas(run, devices, "cp_size") or run.number("dp_size")
        trainer.translate_batch(run, "micro_batch_size", replicas)
        return
    per_pass = run.number("micro_batch_size") * (trainer.count_replicas(run, devices, "cp_size") or 1)
    if per_pass < 1 or size % per_pass:
        run.refuse("global_batch_size", "is no multiple of the rows that the devices take in one pass.")
    run.put("trainer.total_batch_size", per_pass, "micro_batch_size")
    run.put("trainer.gradient_accumulation_steps", size // per_pass, "global_batch_size")


def _translate_lora(peft: Conversion) -> None:
    if peft.word("name") != "lora":
        peft.unsupported("elm's adapters are LoRA. In this run all weights train.", "name")
        return
    peft.translated("name")
    peft.copy_all(_LORA, "trainer.lora")
    modules = peft.words("target_modules")
    peft.put(trainer.TARGETS, None if modules == ["all"] else modules, "target_modules")
    peft.copy("modules_to_save", "trainer.lora.modules_to_save")
    peft.copy("adapter_name_or_path", "model.adapter")


def _translate_data(run: Conversion, purpose: str) -> bool:
    """Return True if the rows are preference pairs."""
    key = f"{purpose}_dataset"
    if not run.text(key).endswith(".yaml"):
        new_source(run, purpose).copy(key, "path")
        return False
    if (path := run.find(run.text(key))) is None:
        run.refuse(key, "names a file that is not here. Run this from LLaMA-Factory's own folder.")
    info, converters = read_valid(path), set()
    for name in info.tree:
        source = new_source(run.attach((f"{key}_info", name), info, name), purpose)
        if not (place := source.text("path")):
            source.refuse("path", "is not set.")
        is_local = source.word("source") == "local"
        source.put("path", str(source.find(place) or place) if is_local else place, "path", "source")
        if not is_local:
            source.copy("split", "split")
        converters.add(converter := source.word("converter"))
        if converter == "alpaca":
            source.put("prompt_format", "{instruction}{input}", "converter")
        elif converter in ("sharegpt", "pair"):
            source.translated("converter")
    run.translated(key)
    return "pair" in converters
