"""Axolotl's keys that need no code. Defaults are those of its version 0.18."""

from elm.config.convert import grpo, reasons
from elm.config.convert.conversion import Tables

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
        **{f"trl.{name}": value for name, value in grpo.DEFAULTS.items()},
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
        reasons.SPEED: "tf32 attn_implementation flash_attn_* flash_optimum flex_attn_compile_kwargs "
        "flash_attention sdp_attention xformers_attention flex_attention eager_attention "
        "sdpa_varlen fused_attn_kernel gemma4_hybrid_attn_impl liger_* cut_cross_entropy chunked_cross_entropy* "
        "lora_*_kernel use_kernels use_*_kernels use_scattermoe use_sonicmoe experts_implementation tiled_mlp* "
        "torch_compile* gradient_checkpointing_kwargs selective_checkpointing activation_offloading layer_offloading "
        "pad_to_sequence_len pad_to_multiple_of batch_flattening gc_steps gc_collect_steps torch_empty_cache_steps "
        "sample_packing_group_size sample_packing_bin_size sample_packing_eff_est embeddings_skip_upcast "
        "precompute_ref_log_probs dpo_use_liger_kernel dpo_padding_free vllm trl.use_vllm trl.vllm_* "
        "trl.use_liger_loss resize_token_embeddings_to_32x",
        reasons.DEVICES: "fsdp* ddp* device device_map max_memory gpu_memory_limit local_rank world_size deepcompile "
        "dp_*_size *_parallel_size sequence_parallel_degree expert_parallel_* heads_k_stride ring_attn_func use_ray "
        "ray_* resources_per_worker experimental_skip_move_to_device qlora_sharded_model_loading lora_on_cpu "
        "accelerator_config.gradient_accumulation_kwargs",
        reasons.LOADING: "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory "
        "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor skip_prepare_dataset streaming "
        "streaming_multipack_buffer_size pretrain_multipack_buffer_size remove_unused_columns low_cpu_mem_usage strict "
        "base_model_ignore_patterns *datasets.ds_type shuffle_merged_datasets",
        "elm finds these in the checkpoint.": "model_type type_of_model tokenizer_type processor_type cls_model_config "
        "tokenizer_use_fast is_*_derived_model lora_fan_in_fan_out eot_tokens gptq gptq_disable_exllama",
        reasons.LOGGING: "wandb_watch wandb_log_model wandb_run_id *mlflow* *comet* *trackio* *swanlab* "
        "*otel_metrics* debug include_tkps profiler_* include_tokens_per_second trl.log_completions "
        "trl.num_completions_to_print",
        reasons.SAVING: "save_safetensors save_only_model save_first_step auto_resume_from_checkpoints merge_lora "
        "tokenizer_save_jinja_files",
        reasons.HUB: "hub_* push_dataset_to_hub hf_use_auth_token",
        reasons.REMOTE_CODE: "trust_remote_code *.trust_remote_code",
        reasons.EVALUATION: "eval_batch_size eval_sample_packing eval_table_size eval_max_new_tokens",
        reasons.DOUBLE_QUANTIZATION: "bnb_config_kwargs.bnb_4bit_use_double_quant",
    },
    unsupported={
        reasons.LOSS: "use_eaft eaft_* center_rewards_coefficient dpo_use_weighting dpo_norm_loss rpo_alpha",
        reasons.ADAPTER: "peft relora* jagged_restart_* loraplus_* lora_*_pattern peft_layer* lisa_*",
        reasons.OPTIMIZER: "optim_args lr_groups embedding_lr* lr_quadratic_warmup cosine_constant_lr_ratio "
        "lr_scheduler_kwargs*",
        reasons.ORDER: "group_by_length sample_packing_sequentially dataloader_drop_last auto_find_batch_size",
        reasons.FP8: "fp8*",
        reasons.GENERATION: "do_causal_lm_eval eval_causal_lm_metrics do_bench_eval generate_samples",
        "elm adds no noise to embeddings.": "neftune_noise_alpha",
        "elm does not stop at a high loss.": "loss_watchdog_*",
        "elm keeps every row. Filter the data first.": "dataset_exact_deduplication min_sample_len",
        "elm writes chats with a Jinja template. Check that the checkpoint has one.": "tokenizer_use_mistral_common",
        "Put it in the rows, as `system`.": "default_system_message",
        "elm reads experts as transformers stores them. Name the original checkpoint.": "llama4_linearized_experts",
        "elm reads a quantized checkpoint as it is stored.": "model_quantization_config*",
        "elm keeps turns whole, and trains each reply's end.": "*datasets.train_on_eo? *datasets.drop_system_message "
        "*datasets.split_thinking",
        "elm's reference stays as it is.": "trl.sync_ref_model",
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
