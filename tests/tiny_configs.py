"""A tiny config of every family, in which each of its features is on."""

COMMON = {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
PLAIN = SIZES | {"intermediate_size": 64}
GROUPED = PLAIN | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 5}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = GROUPED | ALTERNATING | {"head_dim": 16, "query_pre_attn_scalar": 12}
T5 = {"d_model": 32, "d_kv": 12, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 3, "num_heads": 4}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16, "decoder_start_token_id": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 9.0]}

# Each kind of rope scaling rides on one family, so that it costs no compile of its own.
DECODERS = {
    "llama": GROUPED | {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "mistral": GROUPED
    | WINDOW
    | {"max_position_embeddings": 16, "rope_scaling": {"type": "dynamic", "factor": 4.0}, "head_dim": 8},
    "qwen2": GROUPED | WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen3": GROUPED | {"head_dim": 16, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": GROUPED
    | WINDOW
    | {"original_max_position_embeddings": 16, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE},
    "olmo2": GROUPED,
    "granite": GROUPED
    | {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "gpt2": SIZES,
    "gpt_neox": PLAIN | {"rotary_pct": 0.5},
    "mixtral": GROUPED | WINDOW | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "qwen3_moe": GROUPED
    | {"num_hidden_layers": 3, "mlp_only_layers": [0], "moe_intermediate_size": 32, "router_aux_loss_coef": 0.5}
    | {"num_experts": 6, "num_experts_per_tok": 3},
}
HYBRID = ["linear_attention", "linear_attention", "full_attention"] * 2 + ["linear_attention"]
LATENT = PLAIN | {"num_key_value_heads": 4, "kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 12, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LATENT |= {"num_hidden_layers": 4, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "q_lora_rank": 16}
GEMMA4 = GROUPED | WINDOW | {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 320}
# These need more than one kind of block or of state. A name after a dash is a variant.
NEWER = {
    "qwen3_5_text": GROUPED
    | {"num_hidden_layers": 7, "layer_types": HYBRID, "head_dim": 16, "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 12}
    | {"rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}},
    "deepseek_v3": LATENT | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    "deepseek_v3-lite": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "kv_lora_rank": 12, "n_group": 1}
    | {"topk_group": 1, "norm_topk_prob": False, "n_shared_experts": 2, "num_hidden_layers": 2},
    "gpt_oss": GROUPED
    | WINDOW
    | {"num_hidden_layers": 4, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
    | {"rope_scaling": YARN | {"truncate": False}, "router_aux_loss_coef": 0.5},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 8, "layer_types": ALTERNATING["layer_types"] * 4, "num_kv_shared_layers": 4}
    | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "gemma4_text-moe": GEMMA4
    | ALTERNATING
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "lfm2": GROUPED | {"num_hidden_layers": 5, "full_attn_idxs": [2, 4], "conv_bias": True, "block_multiple_of": 16},
    "granitemoehybrid": GROUPED
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "mamba", "attention"], "num_local_experts": 4}
    | {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 8, "mamba_proj_bias": True}
    | {"shared_intermediate_size": 48, "residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2},
}
BIASED = GROUPED | {"attention_bias": True, "head_dim": 16}
GROWING = {
    "rope_parameters": YARN | {"rope_theta": 1e3, "llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 6}
}
NEAR_LLAMA = {
    "gemma": BIASED,
    "phi": GROUPED | {"qk_layernorm": True},
    "glm4": BIASED,
    "olmo3": GROUPED | ALTERNATING | {"rope_scaling": YARN},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2, "mlp_bias": True},
    "cohere2": GROUPED | ALTERNATING | {"attention_bias": True, "logit_scale": 0.5},
    "ministral": GROUPED | ALTERNATING | {"head_dim": 16},
    "ministral3": GROUPED | GROWING | {"head_dim": 16},
    "seed_oss": BIASED | {"mlp_bias": True},
    "apertus": GROUPED | {"rope_scaling": LLAMA3},
    "exaone4": GROUPED | ALTERNATING,
    "nemotron": BIASED | {"mlp_bias": True},
    "arcee": BIASED | {"rope_scaling": YARN},
    "hunyuan_v1_dense": BIASED | {"rope_scaling": {"rope_type": "dynamic", "alpha": 50.0, "factor": 1.0}},
    "gemma4_unified_text": GROUPED | ALTERNATING | {"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True},
}
FEW = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = FEW | {"num_experts": 4, "shared_expert_intermediate_size": 48, "router_aux_loss_coef": 0.5}
SHALLOW_LATENT = LATENT | {"num_hidden_layers": 2, "routed_scaling_factor": 1.5}
EXPERTS = {
    "qwen2_moe": GROUPED | SHARED | WINDOW | {"use_sliding_window": True, "mlp_only_layers": [0]},
    "granitemoe": DECODERS["granite"] | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "deepseek_v2": SHALLOW_LATENT
    | {"topk_method": "group_limited_greedy", "mlp_bias": True}
    | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "glm4_moe": BIASED | FEW | {"n_routed_experts": 4, "use_qk_norm": True, "routed_scaling_factor": 1.5},
    "glm4_moe_lite": SHALLOW_LATENT | {"v_head_dim": 16},
    "minimax_m2": GROUPED
    | {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"router_aux_loss_coef": 0.5},
    "mistral4": SHALLOW_LATENT | GROWING,
    "ernie4_5_moe": GROUPED
    | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32, "router_aux_loss_coef": 0.5},
    "llama4_text": GROUPED
    | {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 6, "floor_scale": 5},
}
DELTA = GROUPED | SHARED | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}
MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_chunk_size": 8, "mamba_proj_bias": True}
HYBRIDS = {
    "qwen3_next": DELTA,
    "qwen3_5_moe_text": DELTA | {"rope_parameters": NEWER["qwen3_5_text"]["rope_parameters"]},
    "kimi_linear": {key: value for key, value in SHALLOW_LATENT.items() if key != "n_routed_experts"}
    | {"num_experts": 8, "q_lora_rank": None}
    | {"linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 16, "num_heads": 2}},
    "lfm2_moe": GROUPED | FEW | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1, "num_experts": 4},
    "nemotron_h": GROUPED
    | FEW
    | {"num_hidden_layers": 6, "hybrid_override_pattern": "M-M-*E", "head_dim": 16, "mlp_bias": True}
    | {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 12, "chunk_size": 8}
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 48, "moe_latent_size": 16},
    "falcon_h1": GROUPED
    | MAMBA
    | {"mamba_d_ssm": 48, "mamba_rms_norm": True, "mlp_multipliers": [0.7, 0.6]}
    | {"ssm_multipliers": [0.5, 0.6, 0.7, 0.8, 0.9], "ssm_in_multiplier": 1.2, "ssm_out_multiplier": 0.4}
    | {"attention_in_multiplier": 1.1, "attention_out_multiplier": 0.3, "key_multiplier": 0.45}
    | {"embedding_multiplier": 3.0, "lm_head_multiplier": 0.8},
}
DECODERS |= NEWER | NEAR_LLAMA | EXPERTS | HYBRIDS
# transformers has a head for it only in its multimodal wrapper.
HEADLESS = {"muse_glimmer_text": BIASED | ALTERNATING | {"layer_rope_theta": [10000.0, 0]}}
# These are published only inside their wrappers, and are tested there.
SECTIONS = {"head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
WRAPPED = dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"], GROUPED | SECTIONS)
WRAPPED["qwen3_vl_moe_text"] = (
    GROUPED | SECTIONS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
)
ENCODERS = {"bert": PLAIN, "roberta": PLAIN, "distilbert": SIZES | {"hidden_dim": 64}}
ENCODERS |= {"xlm-roberta": PLAIN, "mpnet": PLAIN}
ENCODERS["modernbert"] = PLAIN | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 8}
ENCODERS["modernbert"] |= {"classifier_pooling": "mean", "cls_token_id": 1, "sep_token_id": 2}
HALVES = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "encoder_ffn_dim": 48, "decoder_ffn_dim": 64}
HALVES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4}
BART = HALVES | {"max_position_embeddings": 64, "scale_embedding": True, "decoder_start_token_id": 0}
WHISPER = HALVES | {"num_mel_bins": 16, "max_source_positions": 100, "max_target_positions": 64}
# tests/peers/test_speech.py compares these.
SPEECH = {"whisper": WHISPER}
SEQ2SEQ = {"t5": T5, "t5-gated": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}}
SEQ2SEQ |= {"bart": BART}
