"""A small model for each kind of block, with the widths and head sizes that kernels meet in real ones."""

SIZES = {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 32768, "pad_token_id": 0}
LLAMA = SIZES | {"model_type": "llama"}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 1024}
MAMBA = {"mamba_n_heads": 32, "mamba_d_state": 128, "num_local_experts": 0, "shared_intermediate_size": 4096}
BLOCKS = {
    "attention": LLAMA,
    "soft cap": SIZES | {"model_type": "gemma2", "sliding_window": 1024},
    "experts": SIZES | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 16},
    "sinks": SIZES | {"model_type": "gpt_oss", "intermediate_size": 1024, "num_local_experts": 8},
    "latent": SIZES | {"model_type": "deepseek_v3", "num_key_value_heads": 8, "first_k_dense_replace": 4},
    "delta rule": SIZES | {"model_type": "qwen3_5_text", "linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "mamba": SIZES | MAMBA | {"model_type": "granitemoehybrid", "layer_types": ["mamba"] * 3 + ["attention"]},
    "convolution": SIZES | {"model_type": "lfm2", "full_attn_idxs": [3]},
}
