"""Converting Axolotl's configs. `axolotl_data` converts their datasets."""

import re

from elm.convert import trainer
from elm.convert.axolotl_data import translate_data
from elm.convert.conversion import Conversion, Reason, Tables
from elm.convert.trl import GRPO_DEFAULTS, translate_grpo

TABLES = Tables(
    defaults={
        "sequence_len": 512,
        "micro_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "num_epochs": 1,
        "optimizer": "adamw_torch_fused",
        "lr_scheduler": "cosine",
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "seed": 42,
        "bf16": "auto",
        "sample_packing": False,
        "train_on_inputs": False,
        "save_total_limit": 4,
        "output_dir": "./model-out",
        "lora_dropout": 0.0,
        **{f"trl.{name}": value for name, value in GRPO_DEFAULTS.items()},
    },
    renamed={
        "base_model": "model.name_or_path",
        "revision_of_model": "model.revision",
        "tokenizer_config": "model.tokenizer",
        "chat_template_kwargs": "model.chat_template_kwargs",
        "special_tokens": "model.special_tokens",
        "overrides_of_model_config": "model.config_overrides",
        "model_config": "model.config_overrides",
        "lora_model_dir": "model.adapter",
        "reinit_weights": "model.from_scratch",
        "sequence_len": "trainer.max_length",
        "learning_rate": "trainer.learning_rate",
        "weight_decay": "trainer.weight_decay",
        "seed": "trainer.seed",
        "output_dir": "trainer.save_directory",
    },
    no_effect={
        Reason.SPEED: "tf32 attn_implementation flash_attn_* flash_optimum flex_attn_compile_kwargs "
        "flash_attention sdp_attention xformers_attention flex_attention eager_attention "
        "sdpa_varlen fused_attn_kernel gemma4_hybrid_attn_impl liger_* cut_cross_entropy chunked_cross_entropy* "
        "lora_*_kernel use_kernels use_*_kernels use_scattermoe use_sonicmoe experts_implementation tiled_mlp* "
        "torch_compile* gradient_checkpointing_kwargs selective_checkpointing activation_offloading layer_offloading "
        "pad_to_sequence_len pad_to_multiple_of batch_flattening gc_steps gc_collect_steps torch_empty_cache_steps "
        "sample_packing_group_size sample_packing_bin_size sample_packing_eff_est embeddings_skip_upcast "
        "precompute_ref_log_probs dpo_use_liger_kernel dpo_padding_free vllm trl.use_vllm trl.vllm_* "
        "trl.use_liger_loss resize_token_embeddings_to_32x",
        Reason.DEVICES: "fsdp* ddp* device device_map max_memory gpu_memory_limit local_rank world_size deepcompile "
        "dp_*_size *_parallel_size sequence_parallel_degree expert_parallel_* heads_k_stride ring_attn_func use_ray "
        "ray_* resources_per_worker experimental_skip_move_to_device qlora_sharded_model_loading lora_on_cpu "
        "accelerator_config.gradient_accumulation_kwargs",
        Reason.LOADING: "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory "
        "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor skip_prepare_dataset streaming "
        "streaming_multipack_buffer_size pretrain_multipack_buffer_size remove_unused_columns low_cpu_mem_usage strict "
        "base_model_ignore_patterns *datasets.ds_type shuffle_merged_datasets",
        "elm finds these in the checkpoint.": "model_type type_of_model tokenizer_type processor_type cls_model_config "
        "tokenizer_use_fast is_*_derived_model lora_fan_in_fan_out eot_tokens gptq gptq_disable_exllama",
        Reason.LOGGING: "wandb_watch wandb_log_model wandb_run_id *mlflow* *comet* *trackio* *swanlab* "
        "*otel_metrics* debug include_tkps profiler_* include_tokens_per_second trl.log_completions "
        "trl.num_completions_to_print",
        Reason.SAVING: "save_safetensors save_only_model save_first_step auto_resume_from_checkpoints merge_lora "
        "tokenizer_save_jinja_files",
        Reason.HUB: "hub_* push_dataset_to_hub hf_use_auth_token",
        Reason.REMOTE_CODE: "trust_remote_code *.trust_remote_code",
        Reason.EVALUATION: "eval_batch_size eval_sample_packing eval_table_size eval_max_new_tokens",
        Reason.DOUBLE_QUANTIZATION: "bnb_config_kwargs.bnb_4bit_use_double_quant",
    },
    unsupported={
        Reason.LOSS: "use_eaft eaft_* center_rewards_coefficient dpo_use_weighting dpo_norm_loss rpo_alpha",
        Reason.ADAPTER: "peft relora* jagged_restart_* loraplus_* lora_*_pattern peft_layer* lisa_*",
        Reason.OPTIMIZER: "optim_args lr_groups embedding_lr* lr_quadratic_warmup cosine_constant_lr_ratio "
        "lr_scheduler_kwargs*",
        Reason.ORDER: "group_by_length sample_packing_sequentially dataloader_drop_last auto_find_batch_size",
        Reason.FP8: "fp8*",
        Reason.GENERATION: "do_causal_lm_eval eval_causal_lm_metrics do_bench_eval generate_samples",
        Reason.NOISE: "neftune_noise_alpha",
        "elm does not stop at a high loss.": "loss_watchdog_*",
        "elm keeps every row. Filter the data first.": "dataset_exact_deduplication min_sample_len",
        "elm writes chats with a Jinja template. Check that the checkpoint has one.": "tokenizer_use_mistral_common",
        "Put it in the rows, as `system`.": "default_system_message",
        "elm reads experts as transformers stores them. Name the original checkpoint.": "llama4_linearized_experts",
        "elm reads a quantized checkpoint as it is stored.": "model_quantization_config*",
        "elm keeps turns whole, and trains each reply's end.": "*datasets.train_on_eo? *datasets.drop_system_message "
        "*datasets.split_thinking",
        Reason.FIXED_REFERENCE: "trl.sync_ref_model",
    },
    neutral={
        "datasets.train_on_eos": "turn",
        "datasets.train_on_eot": "turn",
        "test_datasets.train_on_eos": "turn",
        "test_datasets.train_on_eot": "turn",
        "datasets.field_thinking": "thinking",
        "datasets.template_thinking_key": "thinking",
        "pretrain_multipack_attn": True,
        "trl.multi_objective_aggregation": "sum_then_normalize",
    },
)
SPEED_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab")


_OBJECTIVES = {"": "sft", "dpo": "dpo", "ipo": "dpo", "simpo": "dpo", "orpo": "orpo", "kto": "kto", "grpo": "grpo"}
_LORA = {"lora_r": "rank", "lora_alpha": "alpha", "peft_use_rslora": "use_rslora", "peft_use_dora": "use_dora"}
_MODULES = ("lora_target_modules", "lora_target_parameters")
_DATA_PARALLEL = ("dp_shard_size", "dp_replicate_size", "expert_parallel_size")
_MODEL_PARALLEL = ("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree")


def translate(run: Conversion, devices: int | None) -> None:
    run.require("learning_rate")
    run.copy_all(TABLES.renamed)
    objective = _translate_objective(run)
    translate_data(run, objective)
    _translate_schedule(run)
    _translate_batch(run, devices)
    _translate_monitoring(run)
    _translate_lora(run)
    trainer.translate_dropout(run, "lora_dropout", is_disabled=objective not in ("sft", "grpo"))
    _translate_trained_weights(run)
    _translate_dtypes(run)
    _translate_router_loss(run)
    trainer.translate_deepspeed(run)
    if isinstance(run.given("tokens"), list):
        run.put("model.added_tokens", run.words("tokens"), "tokens")
    for plugin in run.items("plugins"):
        if plugin.text("").removeprefix("axolotl.integrations.").partition(".")[0] in SPEED_PLUGINS:
            plugin.no_effect(Reason.SPEED, "")
        else:
            plugin.unsupported("elm runs no plugins.", "")


def _translate_objective(run: Conversion) -> str:
    if (method := run.word("rl")) not in _OBJECTIVES:
        run.refuse("rl", f"names an objective that elm lacks. It has {', '.join(filter(None, _OBJECTIVES))}.")
    for name in ("process_reward_model", "diffusion", "kd_trainer"):
        if run.value(name):
            run.refuse(name, "asks for an objective that elm lacks.")
    objective = "reward" if run.is_on("reward_model") else _OBJECTIVES[method]
    run.put("trainer.trainer_type", objective, "rl", "reward_model", "process_reward_model")
    if objective == "reward":
        run.copy("num_labels", "model.num_labels")
    elif objective == "sft":
        run.copy("sample_packing", "trainer.packing")
        run.copy("train_on_inputs", "data.train_on_inputs")
    else:
        run.defaults["trl.beta"] = 0.0 if objective == "grpo" else 0.1
        beta = run.first("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha")
        _translate_preferences(run, method)
        run.copy(beta, "trainer.beta")
    run.no_effect(Reason.OTHER_OBJECTIVE, "sample_packing", "train_on_inputs")
    return objective


def _translate_preferences(run: Conversion, method: str) -> None:
    if method == "grpo":
        translate_grpo(run.within("trl"))
    elif method == "kto":
        run.copy("kto_desirable_weight", "trainer.desirable_weight")
        run.copy("kto_undesirable_weight", "trainer.undesirable_weight")
    elif method == "simpo":
        run.put("trainer.loss_type", "simpo", "rl")
        run.copy("simpo_gamma", "trainer.simpo_gamma")
        reason = "elm's SimPO adds no SFT loss, which Axolotl's does unless cpo_alpha is 0."
        run.check(run.number("cpo_alpha") == 0, reason, "rl", "cpo_alpha")
    elif method in ("dpo", "ipo"):
        losses = ["ipo"] if method == "ipo" else run.words("dpo_loss_type") or ["sigmoid"]
        if losses not in (["sigmoid"], ["ipo"]):
            run.refuse("dpo_loss_type", "is a loss that elm's dpo lacks.")
        run.put("trainer.loss_type", losses[0], "dpo_loss_type")
        if losses == ["sigmoid"]:
            run.copy("dpo_label_smoothing", "trainer.label_smoothing")


def _translate_schedule(run: Conversion) -> None:
    trainer.translate_optimizer(run, "optimizer")
    trainer.translate_duration(run, "num_epochs")
    if run.given("warmup_steps") is None and run.given("warmup_ratio") is None:
        run.defaults["warmup_ratio"] = 0.03
        run.differs("Axolotl's default warm-up is 3% of the steps and at most 100. elm's ratio has no such limit.")
    trainer.translate_schedule(run, "lr_scheduler")
    if run.setting("trainer.warmup_steps") == 1:  # Axolotl makes two steps of one.
        run.put("trainer.warmup_steps", 2, "warmup_steps")
    if run.word("lr_scheduler") == "cosine":
        run.copy("cosine_min_lr_ratio", "trainer.min_learning_rate_ratio")
    run.put("trainer.shuffle_train_dataset", not run.is_on("curriculum_sampling"), "curriculum_sampling")


def _translate_batch(run: Conversion, devices: int | None) -> None:
    replicas = trainer.count_replicas(run, devices, *_MODEL_PARALLEL)
    deciding = [name for name in _DATA_PARALLEL if replicas is None and run.number(name)]
    for name in deciding:
        replicas = (replicas or 1) * run.number(name)
    trainer.translate_batch(run, "micro_batch_size", replicas, *deciding)
    if run.given("gradient_accumulation_steps") is None and (size := run.number("batch_size")):
        run.put("trainer.gradient_accumulation_steps", size // (run.number("micro_batch_size") or 1), "batch_size")
    run.no_effect(Reason.OVERRULED, "batch_size")
    if (recomputes := run.value("gradient_checkpointing")) is not None:
        run.put("trainer.gradient_checkpointing", bool(recomputes), "gradient_checkpointing")


def _translate_monitoring(run: Conversion) -> None:
    trainer.translate_logging(run)
    trackers = {
        "wandb": run.is_on("use_wandb") or run.text("wandb_project"),
        "tensorboard": run.is_on("use_tensorboard"),
    }
    is_disabled = run.word("wandb_mode") == "disabled"
    chosen = [name for name, is_on in trackers.items() if is_on and not (name == "wandb" and is_disabled)]
    run.put("trainer.report_to", chosen, "use_wandb", "wandb_project", "use_tensorboard")
    for name in ("project", "entity", "name"):
        run.copy(f"wandb_{name}", f"trainer.wandb.{name}")
    if is_disabled:
        run.translated("wandb_mode")
    else:
        run.copy("wandb_mode", "trainer.wandb.mode")
    trainer.translate_saving(run, "steps" if run.number("save_steps") else run.word("save_strategy") or "epoch")
    if run.number("saves_per_epoch"):
        run.copy("saves_per_epoch", "trainer.saves_per_epoch")
    strategy = "steps" if run.number("eval_steps") else trainer.evaluation_strategy(run)
    if trainer.has_evaluation(run) and run.number("evals_per_epoch"):
        run.copy("evals_per_epoch", "trainer.evaluations_per_epoch")
        strategy = "no"
    run.no_effect(Reason.NO_EVALUATION, "evals_per_epoch")
    keeps_best = run.is_on("load_best_model_at_end") or bool(run.number("early_stopping_patience"))
    trainer.translate_evaluation(run, strategy, keeps_best=keeps_best, patience="early_stopping_patience")


def _translate_lora(run: Conversion) -> None:
    if not (adapter := run.word("adapter")):
        run.no_effect(Reason.NO_LORA, *_LORA, *_MODULES, "lora_target_linear", "lora_modules_to_save")
        return
    if adapter not in ("lora", "qlora"):
        run.unsupported("elm's adapters are LoRA, which this run uses.", "adapter")
    run.require("lora_r", "lora_alpha")
    run.copy_all(_LORA, "trainer.lora")
    run.translated("adapter", "lora_target_linear")
    run.copy_words("lora_modules_to_save", "trainer.lora.modules_to_save")
    if not run.is_on("lora_target_linear"):
        trainer.translate_targets(run, *_MODULES)
        return
    # Axolotl's linear layers leave out the experts, as elm's default does.
    run.put(trainer.TARGETS, "all-linear" if run.given(_MODULES[1]) else None, "lora_target_linear", *_MODULES)
    if any(re.search("embed|lm_head", name) for name in run.words(_MODULES[0])):
        run.unsupported("Embeddings and lm_head get no adapters. List all modules in target_modules.", _MODULES[0])


def _translate_trained_weights(run: Conversion) -> None:
    patterns = run.words("unfrozen_parameters")
    if any(re.search(r"\[[0-9]*:[0-9]*\]$|\$\[[0-9]+\]$", pattern) for pattern in patterns):
        run.unsupported("elm freezes whole weights, and no ranges of rows. All weights train.", "unfrozen_parameters")
    elif patterns:
        # Axolotl takes a dot for itself, unless a plus follows.
        kept = "|".join(re.sub(r"(?<!\\)\.(?!\+)", r"\\.", pattern) for pattern in patterns)
        run.put("trainer.frozen", f"^(?!{kept})", "unfrozen_parameters")
    if run.text("processor_type") and not run.is_on("freeze_mm_modules"):
        if not run.word("adapter") and not patterns:
            run.put("trainer.train_vision", True, "processor_type")
        elif not isinstance(run.setting(trainer.TARGETS), str):
            run.differs("The vision tower stays frozen. Axolotl's patterns may match it too: see trainer.train_vision.")
    run.translated("freeze_mm_modules")


def _translate_router_loss(run: Conversion) -> None:
    """transformers adds that loss only where the model's config asks for the routers' logits."""
    overrides = run.setting("model.config_overrides")
    if not isinstance(overrides, dict) or not overrides.keys() & {"output_router_logits", "router_aux_loss_coef"}:
        run.put("trainer.router_aux_loss_coef", 0)
    elif "router_aux_loss_coef" not in overrides:
        advice = "elm does not take the router loss's weight from the checkpoint. Set trainer.router_aux_loss_coef."
        run.unsupported(advice, run.first("overrides_of_model_config", "model_config"))


def _translate_dtypes(run: Conversion) -> None:
    dtype = "auto" if run.word("bf16") == "auto" else "fp32"
    if run.is_on("fp16") or run.is_on("float16"):
        dtype = "fp16"
    if run.value("bf16") in (True, "full") or run.is_on("bfloat16"):
        dtype = "bf16"
    run.put("loader.dtype", "fp32" if run.is_on("float32") else dtype, "bf16", "fp16", "bfloat16", "float16", "float32")
    trainer.translate_bitsandbytes(run, "bnb_config_kwargs.bnb_4bit_quant_type")
    if run.setting("quantization.dtype"):
        run.translated("quantize_moe_experts")
    if run.word("qat.weight_dtype") in ("int4", "int8", "mxfp4"):
        run.copy("qat.weight_dtype", "quantization.dtype")
        run.copy("qat.group_size", "quantization.block_size")
        run.put("quantization.simulate", True, "qat.weight_dtype")
        run.unsupported("elm's quantization-aware training rounds the weights alone.", "qat.activation_dtype")
    else:
        run.unsupported("elm has no quantization-aware training in this format.", "qat")
