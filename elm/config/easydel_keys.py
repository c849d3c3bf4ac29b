"""EasyDeL's keys and words, as of its versions 0.2 and 0.3. A key that is in no table is judged by elm's schema."""

WRAPPERS = ("config", "elm", "elarge_model")

TASKS = {
    "causal-language-model": "causal-lm",
    "causal-lm": "causal-lm",
    "sequence-to-sequence": "seq2seq",
    "sequence-classification": "sequence-classification",
    "base-module": "embedding",
    "auto-bind": "auto",
}
FLASH_MECHANISMS = ("flash_attn2", "cuda_flash_attn2", "ring", "blocksparse", "splash", "cudnn", "blockwise", "sdpa")
PAGED_MECHANISMS = ("ragged_page_attention_v2", "ragged_page_attention_v3", "unified_attention", "page_attention")
KEEPING_POLICIES = ("", "none", "false", "everything_saveable")
RECOMPUTING_POLICIES = (
    *("true", "nothing_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable"),
    *("checkpoint_dots", "checkpoint_dots_with_no_batch_dims", "save_only_these_names"),
)
_JSON = (".json", ".jsonl", ".ndjson")
FILE_TYPES = {
    "json": _JSON,
    "jsonl": _JSON,
    "parquet": (".parquet",),
    "csv": (".csv", ".tsv"),
    "tsv": (".csv", ".tsv"),
    "txt": (".txt", ".md"),
}
HUB_TYPES = ("huggingface", "hf")

RENAMED = {
    "trainer.max_sequence_length": "trainer.max_length",
    "trainer.shuffle_seed_train": "trainer.seed",
    "trainer.wandb_entity": "trainer.wandb.entity",
    "trainer.wandb_name": "trainer.wandb.name",
    "trainer.dataset_text_field": "data.columns.text",
    "trainer.num_return_sequences": "trainer.num_generations",
    "mixture.seed": "trainer.seed",
    "mixture.pack_tokens": "trainer.packing",
    "mixture.pack_seq_length": "trainer.max_length",
    "mixture.tokenization.max_length": "trainer.max_length",
    "esurge": "inference",
}

# Each has a meaning for one trainer_type.
OF_ONE_OBJECTIVE = {
    "trainer.group_size": ("grpo", "trainer.num_generations"),
    "trainer.kl_coef": ("grpo", "trainer.beta"),
    "trainer.lambda_orpo": ("orpo", "trainer.beta"),
}
ACTIONS = {"server": "serve", "show": "print", "config": "dump_config", "save_json": "to_json", "save_yaml": "to_yaml"}
INERT_IN_ACTIONS = {
    "eval": ("print_results", "engine"),
    "serve": ("log_level", "workers", "reload", "enable_function_calling", "tool_parser_name", "oai_like_processor"),
}
MODELS = ("model", "reference_model", "teacher_model", "reward_model")

# These mean something only together with the keys around them.
NESTED = (
    *("mixture.informs", "mixture.mixture_weights"),
    *("quantization.model", "quantization.apply_quantization", "quantization.kv_cache."),
)

# They tune only EasyDeL's internals.
_INERT = {
    "": "platform",
    "loader": "from_torch verbose device trust_remote_code",
    "sharding": "fsdp_is_ep_bound sp_is_ep_bound use_ring_of_experts partition_axis partition_rules shard_fns",
    "quantization": "platform use_qmm_best_config qmm_platform_override qmm_tpu_path_override",
    "quantization.model": "jax_native",
    "quantization.kv_cache": "block_size group_size jax_native",
    "base_config": "operation_configs",
    "base_config.values": """attn_dtype attn_softmax_dtype kvdtype moe_method fsdp_is_ep_bound sp_is_ep_bound
        use_ring_of_experts use_expert_tensor_mode decode_attn_mechanism blocksize_b blocksize_k blocksize_q backend
        platform partition_axis freq_max_position_embeddings mask_max_position_embeddings precompute_masks scan_layers
        use_scan_mlp scan_mlp_chunk_size scan_ring_attention hardware_abstraction use_sharding_constraint
        use_sharded_kv_caching lmhead_chunksize gradient_checkpointing_targets moe_force_xla_gmm""",
    "esurge": """min_input_pad min_token_pad max_num_seq_buckets use_aot_forward bind_graphstate_for_aot compile_runner
        enable_window_aware_runtime_cap auto_shard_model async_scheduling runner_verbose verbose overlap_execution
        sampler_metrics data_parallelism_axis esurge_name destroy_pages_on_pause detokenizer_max_states silent_mode
        worker_startup_timeout idle_reset_seconds idle_reset_min_interval long_prefill_token_threshold tool_parser
        tool_parser_name tokenizer_endpoint detokenizer_endpoint""",
    "eval": "batch_size use_tqdm cache_requests",
    "mixture.tokenization": "padding",
    "mixture": """streaming cache_dir batch_size shuffle_buffer_size prefetch_workers prefetch_buffer_size prefetch_size
        pack_on_the_fly use_fast_loader use_sharded_source num_workers enable_caching cache_remote_files
        pack_shuffle pack_shuffle_buffer_factor block_mixture mixture_block_size""",
    "trainer": """eval_batch_size dataloader_num_workers dataloader_pin_memory remove_unused_columns use_grain verbose
        offload_dataset dataset_num_proc dataset_batch_size report_steps report_metrics log_all_workers log_grad_norms
        progress_bar_type metrics_to_show_in_rich_pbar weight_distribution_log_steps weight_distribution_pattern backend
        auto_shard_states performance_mode track_memory low_mem_usage model_name trainer_prefix lmhead_chunksize
        do_last_save save_optimizer_state process_zero_is_admin precompute_ref_log_probs logprob_vocab_chunk_size""",
}
INERT = [f"{section}.{key}".lstrip(".") for section, keys in _INERT.items() for key in keys.split()]

# elm does these jobs in a way of its own, which the notice gives.
_REPLACED = {
    "eval.max_new_tokens eval.temperature eval.top_p": "each task generates with its own settings",
    "trainer.resume_if_possible": "a run resumes from its own checkpoints, and a new one needs another save_directory",
    "trainer.step_start_point": "a new run and its schedule start at step 0",
    "mixture.pack_eos_token_id": "packed rows end with the tokenizer's own end token",
    "mixture.stop_strategy": "the weights alone decide how often each source is drawn",
    "esurge.auto_cap_new_tokens esurge.strict_context esurge.truncate_mode": "a request that does not fit is refused",
}
REPLACED = {tuple(keys.split()): reason for keys, reason in _REPLACED.items()}

# They ask for something that elm lacks.
LACKING = {
    "trainer.center_rewards_coefficient": "elm's reward loss has no term that centres the rewards. Remove it.",
    "mixture.save": "elm keeps tokenized data in its own cache, and writes no data set. Remove it.",
    "eval.system_instruction": "elm gives tasks no system message. Remove it.",
    **dict.fromkeys(
        ("trainer.quantization_mode", "trainer.quantization_bits", "trainer.quantization_group_size"),
        "elm simulates only its own formats in training. Use `quantization: {dtype: nf4, simulate: true}`.",
    ),
}

# They would change the result. Each may be null, or have the value here, which is what elm does anyway.
FIXED = {
    "mixture.tokenization.truncation": "true",
    "quantization.model.runtime_dtype": "null",
    "quantization.model.bits": "null",
    "esurge.reasoning_parser": "null",
    "esurge.extra_eos_token_ids": "[]",
    "esurge.auto_truncate_prompt": "false",
    "mixture.text_target_field": "text",
    "trainer.do_train": "true",
    "trainer.learning_rate_end": "0",
    "trainer.train_on_inputs": "false",
    "trainer.is_fine_tuning": "true",
    "trainer.disable_dropout": "true",
    "trainer.reference_free": "false",
    "trainer.sync_ref_model": "false",
    "trainer.extra_optimizer_kwargs": "{}",
    "trainer.loss_config": "{}",
    "trainer.frozen_parameters": "null",
    "trainer.training_time_limit": "null",
}
# For these, elm has the feature under a key of its own.
COUNTERPARTS = {
    "trainer.learning_rate_end": "trainer.min_learning_rate_ratio",
    "trainer.train_on_inputs": "data.train_on_inputs",
    "trainer.disable_dropout": "trainer.dropout",
    "trainer.frozen_parameters": "trainer.frozen",
}
