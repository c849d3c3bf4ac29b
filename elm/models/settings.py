"""The keys of a `config.json` that no family reads."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.models.family import refuse_unless

# transformers turns these into the fields of its config classes.
_OLDER_NAMES = {
    *("rope_theta", "rope_scaling", "rope_local_base_freq", "rotary_emb_base", "rotary_pct", "partial_rotary_factor"),
    *("original_max_position_embeddings", "sliding_window_pattern", "full_attention_interval", "head_dim"),
    *("global_head_dim", "num_global_key_value_heads", "block_ff_dim", "tie_embedding", "torch_dtype", "num_labels"),
    *("rotary_dim", "hybrid_override_pattern", "mtp_hybrid_override_pattern", "linear_attn_config"),
    *("first_k_dense_replace", "mamba_n_groups", "mamba_d_conv", "mamba_dt_limit", "mamba_conv_bias"),
    *("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
}
# elm reads these itself, or refuses other values than the one that it computes.
_READ = {
    *("quantization_config", "is_causal", "per_layer_config", "position_embedding_type"),
    *("moe_layer_freq", "scoring_func", "topk_method", "tie_word_embeddings"),
    *("use_qk_norm", "use_routing_bias", "mla_use_nope", "moe_router_activation_func", "num_nextn_predict_layers"),
}
# An older encoder-decoder keeps its settings for generation here. The engine applies or names them.
_GENERATION = {
    *("max_length", "min_length", "num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size"),
    *("forced_decoder_ids", "force_bos_token_to_be_generated"),
}
# Notes by the tool that saved the model, and options of training or of generation.
_NOTES = re.compile(
    r"_.*|.*(_version|_token_id|dropout(_prob|_rate)?)|(unsloth|easydel|sbert|output|transformers\.js)_.*|is_\w+_config"
    r"|auto_map|task_specific_params|finetuning_task|gradient_checkpointing|n_ctx|n_positions|tie_weights_|use_cache"
    r"|tokenizer_class|cache_implementation|sentence_transformers|ep_size|mtp_\w+|num_mtp_\w+|use_mtp"
    r"|(max|min)_length|num_(beams|beam_groups|return_sequences)|(length|repetition)_penalty|temperature|top_[kp]|typical_p"
)


def refuse_general_settings(config: Mapping[str, Any], fields: Collection[str], causal: bool) -> None:
    """Those that change a model of any family. `fields` are the keys that the family's own config class has."""
    refuse_unless(config, is_causal=causal)
    for key in ("per_layer_config", "compression_config", "sparsity_config", "quantization", "pruned_heads"):
        if config.get(key) and key not in fields:
            raise CheckpointError(f"it sets {key}, which elm does not compute.")


def name_unread_settings(name: str, config: Mapping[str, Any], fields: Collection[str]) -> None:
    """A notice and not an error, since transformers ignores these keys too."""
    known = {*fields, *_OLDER_NAMES, *_READ, *(_GENERATION if config.get("is_encoder_decoder") else ())}
    known |= {"layer_types"} if config["model_type"] == "mistral" else set()  # It is then read as Ministral.
    if unread := [key for key, value in config.items() if value and key not in known and not _NOTES.fullmatch(key)]:
        more = f" and {len(unread) - 8} more" if len(unread) > 8 else ""
        notice_once(
            f"{name}/config.json sets {', '.join(unread[:8])}{more}, which {config['model_type']} does not have. "
            "That has no effect, as in transformers."
        )
