"""Recognising other tools' configs, and the names that Axolotl, LLaMA-Factory, TRL and vLLM give to elm's settings."""

from collections.abc import Mapping

AXOLOTL, LLAMA_FACTORY, LLAMA_FACTORY_V1, TRL = "Axolotl", "LLaMA-Factory", "LLaMA-Factory v1", "TRL"
# A file belongs to the first tool of which it has a key.
_TELLING_KEYS = {
    AXOLOTL: "base_model sequence_len",
    LLAMA_FACTORY: "stage finetuning_type template dataset dataset_dir cutoff_len lora_rank",
    TRL: "model_name_or_path dataset_name per_device_train_batch_size",
}
_ELM_SECTIONS = ("model", "trainer", "data", "defaults")

_NAMES = {
    "model.name_or_path": "base_model model_name_or_path model_name model_id model_path pretrained_model_name_or_path",
    "model.revision": "model_revision revision_of_model",
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path tokenizer_config",
    "model.chat_template": "template chat_template_path chat_template_jinja",
    "model.adapter": "adapter_name_or_path lora_model_dir",
    "model.config_overrides": "overrides_of_model_config hf_overrides",
    "reference_model.name_or_path": "ref_model",
    "loader.dtype": "torch_dtype bf16 fp16 bfloat16 mixed_precision",
    "loader.attention": "flash_attention flash_attn sdp_attention attn_implementation",
    "sharding.axis_dims": "deepspeed fsdp fsdp_config tensor_parallel_size pipeline_parallel_size",
    "quantization.dtype": "load_in_4bit load_in_8bit quantization_bit quantization_method bnb_4bit_quant_type",
    "quantization.kv_cache": "kv_cache_dtype",
    "data.train": "datasets dataset dataset_name dataset_path train_dataset train_file data_files",
    "data.eval": "val_set_size val_size test_datasets eval_dataset validation_file",
    "data.train.0.num_rows": "max_samples",
    "trainer.trainer_type": "stage rl",
    "trainer.learning_rate": "lr",
    "trainer.optimizer": "optim",
    "trainer.scheduler": "lr_scheduler lr_scheduler_type",
    "trainer.warmup_steps": "num_warmup_steps",
    "trainer.clip_grad": "max_grad_norm gradient_clipping",
    "trainer.max_length": "sequence_len cutoff_len max_seq_length max_seq_len seq_len",
    "trainer.packing": "sample_packing neat_packing",
    "trainer.num_train_epochs": "num_epochs epochs",
    "trainer.max_training_steps": "max_steps num_train_steps max_train_steps steps",
    "trainer.log_steps": "logging_steps",
    "trainer.evaluation_steps": "eval_steps",
    "trainer.save_directory": "output_dir out_dir save_dir",
    "trainer.report_to": "wandb_project use_tensorboard",
    "trainer.evaluations_per_epoch": "evals_per_epoch",
    "trainer.keep_best": "load_best_model_at_end metric_for_best_model",
    "trainer.min_learning_rate_ratio": "cosine_min_lr_ratio min_lr_rate",
    "trainer.lora.modules_to_save": "lora_modules_to_save additional_target",
    "trainer.lora.use_rslora": "peft_use_rslora",
    "trainer.lora.use_dora": "peft_use_dora",
    "model.added_tokens": "tokens add_tokens",
    "data.train_on_inputs": "train_on_prompt assistant_only_loss completion_only_loss",
    "trainer.beta": "pref_beta rl_beta dpo_beta",
    "trainer.loss_type": "pref_loss",
    "trainer.lora": "finetuning_type use_peft peft_config",
    "trainer.lora.rank": "lora_r lora_rank r",
    "trainer.lora.alpha": "lora_alpha",
    "trainer.lora.dropout": "lora_dropout",
    "trainer.lora.target_modules": "lora_target_modules lora_target lora_target_linear",
    "inference.hbm_utilization": "gpu_memory_utilization",
}
_PER_DEVICE = "per_device_train_batch_size micro_batch_size batch_size train_batch_size"
_NEEDLESS = {
    "resume_from_checkpoint": "A run goes on from the last checkpoint in trainer.save_directory by itself.",
    "overwrite_output_dir": "elm never overwrites a run. Choose another trainer.save_directory.",
    "trust_remote_code": "elm never runs a checkpoint's code.",
}

ADVICE = {
    **{name: f"In elm it is {key}." for key, names in _NAMES.items() for name in names.split()},
    **dict.fromkeys(_PER_DEVICE.split(), "In elm it is trainer.total_batch_size, which counts over all devices."),
    **_NEEDLESS,
}


def tool_of(tree: Mapping[str, object]) -> str | None:
    """Return the tool that a config is for, or None for elm's own, even if it has a few keys of another tool."""
    if isinstance(tree.get("model"), str) and tree.keys() & {"train_dataset", "peft_config", "model_class"}:
        return LLAMA_FACTORY_V1
    if "merge_method" in tree and "datasets" not in tree:  # A merge has a base_model too.
        return None
    if any(isinstance(tree.get(name), dict | list) for name in _ELM_SECTIONS):
        return None
    return next((tool for tool, keys in _TELLING_KEYS.items() if tree.keys() & keys.split()), None)
