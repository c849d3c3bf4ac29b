"""A `config.json` with transformers' defaults filled in, and with `model.config_overrides` applied."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from elm.config.validation import suggestion
from elm.console import notice_once
from elm.data import import_transformers
from elm.errors import CheckpointError, ConfigError
from elm.models.family import TEXT_CONFIG, Family, Wrapper, refuse_unless

_KEY = "model.config_overrides"
# The keys of `rope_parameters` that another scaling leaves as they are.
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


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


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config as transformers completes it, or unchanged if transformers lacks its `model_type`."""
    transformers = import_transformers()
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        return config
    try:
        parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config), object_hook=_untagged))
    except Exception as error:  # transformers' validators raise many types.
        raise CheckpointError(f"its config.json is not valid: {error}") from error
    complete = parsed.to_dict()
    # It may be a property that follows from another key, or in a flat wrapper from the text config.
    if "num_hidden_layers" in config and hasattr(parsed, "num_hidden_layers"):
        complete["num_hidden_layers"] = parsed.num_hidden_layers
    # A class without this key ignores it. The exception is Mistral, which transformers then opens as Ministral.
    if "layer_types" in config and "layer_types" not in _keys_of(type(parsed)) and parsed.model_type != "mistral":
        complete.pop("layer_types", None)
    complete = {alias: complete[key] for alias, key in parsed.attribute_map.items() if key in complete} | complete
    # transformers overwrites this key for some families, and then decides by the weights that it finds.
    return complete | {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}


def config_fields(family: Family) -> set[str]:
    """Return the keys of the family's config class in transformers. The set is empty for a user's family."""
    if not str(getattr(family.architecture, "__module__", None)).startswith("elm."):
        return set()
    mapping = import_transformers().CONFIG_MAPPING
    return _keys_of(mapping[family.model_type]) if family.model_type in mapping else set()


def _keys_of(config_class: type) -> set[str]:
    defaults = config_class()
    return {*defaults.to_dict(), *defaults.attribute_map, *defaults.attribute_map.values()}


def _untagged(entry: dict[str, Any]) -> object:
    """Decode `{"__float__": "Infinity"}`, which transformers writes because JSON has no infinity."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def with_overrides(config: dict[str, Any], overrides: dict[str, Any], wrapper: Wrapper | None) -> dict[str, Any]:
    if wrapper and isinstance(nested := overrides.get(TEXT_CONFIG), dict):
        overrides = {key: value for key, value in overrides.items() if key != TEXT_CONFIG} | nested
    defaults = with_defaults(config)
    place = f"this config.json's {TEXT_CONFIG}" if wrapper else "this config.json"
    known = {*config, *defaults, "rope_theta", "rope_scaling"}
    for key in overrides.keys() - known:
        raise ConfigError(f"is not a key of {place}.{suggestion(key, known)}", f"{_KEY}.{key}")
    if not isinstance(overrides.get("rope_scaling") or {}, dict):
        raise ConfigError(
            "must be a mapping, such as {rope_type: linear, factor: 2.0}, or null.", f"{_KEY}.rope_scaling"
        )
    # transformers refuses a whole number, such as 0, where it wants a float.
    whole = [key for key, value in overrides.items() if type(value) is int and type(defaults.get(key)) is float]
    config = _with_rope(config | overrides | {key: float(overrides[key]) for key in whole}, overrides)
    if config["model_type"] in import_transformers().CONFIG_MAPPING:
        _check_rope(config, overrides, has_rope="rope_parameters" in defaults)
    return config


def refuse_overruled(config: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Refuse an override of a number that transformers derives from other keys."""
    complete = with_defaults(config)
    for key, value in overrides.items():
        if isinstance(value, int | float) and complete.get(key, value) != value:
            lists = [name for name in ("hybrid_override_pattern", "layers_block_type") if name in config]
            source = lists[0] if lists and key == "num_hidden_layers" else "the keys that it follows from"
            raise ConfigError(
                f"has no effect, as {config['model_type']} derives it as {complete[key]}. Override {source}.",
                f"{_KEY}.{key}",
            )


def _with_rope(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Move overrides of the older keys into `rope_parameters`, which transformers prefers to them."""
    if "rope_theta" not in (rope := config.get("rope_parameters") or {}):
        return config
    rope = rope | {key: overrides[key] for key in _BESIDE_SCALING if key in overrides and key in rope}
    if overrides.get("rope_scaling") or _removes_scaling(overrides):
        kept = {key: rope[key] for key in _BESIDE_SCALING if key in rope}
        rope = kept | (overrides["rope_scaling"] or {"rope_type": "default"})
    return {key: value for key, value in config.items() if key != "rope_scaling"} | {"rope_parameters": rope}


def _removes_scaling(overrides: dict[str, Any]) -> bool:
    return "rope_scaling" in overrides and not overrides["rope_scaling"] and "rope_parameters" not in overrides


def _check_rope(config: dict[str, Any], overrides: dict[str, Any], has_rope: bool) -> None:
    """Report overrides of the older RoPE keys that transformers ignores, as when each layer type has its own RoPE.

    That is a notice rather than an error, since released configs may have such a key.
    """
    if not (keys := overrides.keys() & {"rope_theta", "rope_scaling"}):
        return
    parameters = with_defaults(config).get("rope_parameters") or {}
    if has_rope and not parameters:
        raise ConfigError("leaves this model without a rope. Override rope_parameters.", f"{_KEY}.rope_scaling")
    ropes = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    is_scaled = any(rope.get("rope_type", "default") != "default" for rope in ropes)
    is_ignored = {
        "rope_theta": all(rope.get("rope_theta") != overrides.get("rope_theta") for rope in ropes),
        "rope_scaling": _removes_scaling(overrides) and is_scaled,
    }
    for key in sorted(keys):
        if not has_rope:
            notice_once(f"{_KEY}.{key} has no effect: this model has no rope.")
        elif is_ignored[key]:
            notice_once(f"{_KEY}.{key} has no effect: rope_parameters stay {json.dumps(parameters)}. Override those.")


def refuse_general_settings(config: Mapping[str, Any], fields: Collection[str], causal: bool) -> None:
    """Refuse settings that change a model of any family. `fields` are the keys of the family's config class."""
    refuse_unless(config, is_causal=causal)
    for key in ("per_layer_config", "compression_config", "sparsity_config", "quantization", "pruned_heads"):
        if config.get(key) and key not in fields:
            raise CheckpointError(f"it sets {key}, which elm does not compute.")


def name_unread_settings(name: str, config: Mapping[str, Any], fields: Collection[str]) -> None:
    """Log the keys that have no effect. That is not an error, since transformers ignores them too."""
    known = {*fields, *_OLDER_NAMES, *_READ, *(_GENERATION if config.get("is_encoder_decoder") else ())}
    known |= {"layer_types"} if config["model_type"] == "mistral" else set()  # It is then read as Ministral.
    if unread := [key for key, value in config.items() if value and key not in known and not _NOTES.fullmatch(key)]:
        more = f" and {len(unread) - 8} more" if len(unread) > 8 else ""
        notice_once(
            f"{name}/config.json sets {', '.join(unread[:8])}{more}, which {config['model_type']} does not have. "
            "That has no effect, as in transformers."
        )
