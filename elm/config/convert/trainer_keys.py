"""The keys of transformers' `TrainingArguments`, which LLaMA-Factory and TRL both take as they are."""

from elm.config.convert import reasons
from elm.config.convert.conversion import Conversion, Tables
from elm.config.convert.monitoring import (
    evaluation_strategy,
    translate_evaluation,
    translate_logging,
    translate_saving,
    translate_trackers,
)
from elm.config.convert.schedule import translate_batch, translate_duration, translate_optimizer, translate_schedule
from elm.config.convert.weights import translate_deepspeed

_TABLES = Tables(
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
        reasons.SPEED: "tf32 torch_compile* use_liger_kernel liger_kernel_config use_cache torch_empty_cache_steps "
        "gradient_checkpointing_kwargs activation_checkpointing_kwargs full_determinism",
        reasons.DEVICES: "ddp_* fsdp* local_rank use_cpu parallelism_config average_tokens_across_devices",
        reasons.LOADING: "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor remove_unused_columns cache_dir",
        reasons.LOGGING: "logging_* log_* disable_tqdm project trackio_* include_num_input_tokens_seen "
        "include_tokens_per_second skip_memory_metrics debug do_train",
        reasons.SAVING: "save_only_model save_on_each_node save_safetensors overwrite_output_dir",
        reasons.HUB: "push_to_hub hub_*",
        reasons.REMOTE_CODE: "trust_remote_code",
        reasons.EVALUATION: "do_eval per_device_eval_batch_size eval_on_start eval_accumulation_steps *_full_eval "
        "prediction_loss_only",
    },
    unsupported={
        reasons.LOSS: "label_smoothing_factor",
        "elm adds no noise to embeddings.": "neftune_noise_alpha",
        reasons.OPTIMIZER: "optim_args optim_target_modules lr_scheduler_kwargs*",
        reasons.ORDER: "dataloader_drop_last group_by_length auto_find_batch_size data_seed",
        reasons.GENERATION: "do_predict predict_with_generate",
    },
)


def with_trainer_keys(own: Tables) -> Tables:
    def joined(name: str) -> dict[str, str]:
        first, second = getattr(_TABLES, name), getattr(own, name)
        return {reason: f"{first.get(reason, '')} {second.get(reason, '')}" for reason in (*first, *second)}

    return Tables(
        defaults={**_TABLES.defaults, **own.defaults},
        renamed={**_TABLES.renamed, **own.renamed},
        no_effect=joined("no_effect"),
        unsupported=joined("unsupported"),
        neutral=own.neutral,
    )


def translate_trainer_keys(run: Conversion, replicas: int | None, *, patience: str | None = None) -> None:
    """The data must be translated before, since they decide whether the run evaluates."""
    translate_optimizer(run, "optim")
    translate_schedule(run, "lr_scheduler_type")
    translate_duration(run, "num_train_epochs")
    translate_batch(run, "per_device_train_batch_size", replicas)
    translate_logging(run)
    translate_trackers(run)
    translate_saving(run, run.word("save_strategy"))
    translate_evaluation(
        run, evaluation_strategy(run), keeps_best=run.is_on("load_best_model_at_end"), patience=patience
    )
    translate_deepspeed(run)
    run.put("loader.dtype", "fp16" if run.is_on("fp16") else "bf16" if run.is_on("bf16") else "fp32", "fp16", "bf16")
    if (order := run.word("train_sampling_strategy")) in ("random", "sequential"):
        run.put("trainer.shuffle_train_dataset", order == "random", "train_sampling_strategy")
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        run.copy(name, "trainer.gradient_checkpointing")
