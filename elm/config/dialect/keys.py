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
    "trainer.dataset_text_field": "data.columns.text",
    "trainer.num_return_sequences": "trainer.num_generations",
    "mixture.seed": "trainer.seed",
    "mixture.pack_tokens": "trainer.packing",
    "mixture.pack_seq_length": "trainer.max_length",
    "esurge": "inference",
}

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
        worker_startup_timeout idle_reset_seconds idle_reset_min_interval long_prefill_token_threshold tool_parser""",
    "mixture": """streaming cache_dir batch_size shuffle_buffer_size prefetch_workers prefetch_buffer_size prefetch_size
        pack_on_the_fly use_fast_loader use_sharded_source num_workers enable_caching""",
    "trainer": """eval_batch_size dataloader_num_workers dataloader_pin_memory remove_unused_columns use_grain verbose
        offload_dataset dataset_num_proc dataset_batch_size report_steps report_metrics log_all_workers log_grad_norms
        progress_bar_type metrics_to_show_in_rich_pbar weight_distribution_log_steps weight_distribution_pattern backend
        auto_shard_states performance_mode track_memory low_mem_usage model_name trainer_prefix lmhead_chunksize
        do_last_save save_optimizer_state process_zero_is_admin precompute_ref_log_probs logprob_vocab_chunk_size""",
}
INERT = [f"{section}.{key}".lstrip(".") for section, keys in _INERT.items() for key in keys.split()]

# They would change the result. Each may be null, or have the value here, which is what elm does anyway.
FIXED = {
    "model.extra_kwargs": "{}",
    "quantization.model.runtime_dtype": "null",
    "quantization.model.bits": "null",
    "esurge.reasoning_parser": "null",
    "esurge.extra_eos_token_ids": "[]",
    "esurge.auto_truncate_prompt": "false",
    "mixture.text_target_field": "text",
    "trainer.do_train": "true",
    "trainer.learning_rate_end": "0",
    "trainer.train_on_inputs": "false",
    "trainer.resume_if_possible": "true",
    "trainer.is_fine_tuning": "true",
    "trainer.disable_dropout": "true",
    "trainer.reference_free": "false",
    "trainer.sync_ref_model": "false",
    "trainer.extra_optimizer_kwargs": "{}",
    "trainer.loss_config": "{}",
    "trainer.frozen_parameters": "null",
    "trainer.training_time_limit": "null",
    "trainer.max_prompt_length": "null",
}
