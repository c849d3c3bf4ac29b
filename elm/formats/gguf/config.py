"""The `config.json` that a GGUF file's keys and tensors imply. Where a key is absent, llama.cpp's default holds."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from elm.errors import CheckpointError
from elm.formats.gguf.container import Container

Config = dict[str, Any]
MOST_LAYERS = 1024
_REQUIRED = object()
# A frequency that is divided by this does not rotate.
NO_ROTATION = 1e30
# No key holds Gemma's attention scale. llama.cpp recognises the 27B models, whose scale differs, by their depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


class _Keys:
    """The keys of the file's architecture. It records which have been read, so that the rest can be refused."""

    def __init__(self, file: Container, architecture: str) -> None:
        self.architecture, self.tensors, self._prefix = architecture, file.tensors, f"{architecture}."
        self._own = {key.removeprefix(self._prefix): v for key, v in file.keys.items() if key.startswith(self._prefix)}
        # The token table gives vocab_size, and `finetuned` is only a note.
        self.unread = self._own.keys() - {"vocab_size", "rope.scaling.finetuned"}
        self.layers = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < self.layers <= MOST_LAYERS:
            raise CheckpointError(f"it has {self.layers} layers, and elm takes from 1 to {MOST_LAYERS}.")
        self.heads = self("attention.head_count")
        self.head_size = self("attention.key_length", self("embedding_length") // self.heads)
        self.expect("attention.value_length", self.head_size)
        self.expect("attention.causal", True)
        for key in ("expert_count", "expert_used_count", "expert_shared_feed_forward_length"):
            self.expect(key, 0)  # Converters write 0 for parts that the model lacks.

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if key not in self._own and default is _REQUIRED:
            raise CheckpointError(f"it lacks the key {self._prefix}{key}.")
        return self._own.get(key, default)

    def expect(self, key: str, value: Any) -> None:
        if self(key, value) != value:
            self.unread.add(key)

    def by_layer(self, key: str) -> list[Any]:
        value = self(key)
        return value if isinstance(value, list) else [value] * self.layers

    def numbers(self, tensor: str) -> list[float] | None:
        return self.tensors[tensor].rows().view(np.float32)[0].tolist() if tensor in self.tensors else None

    def has(self, tensor: str) -> bool:
        return f"blk.0.{tensor}" in self.tensors


def config_of(file: Container) -> Config:
    if (kind := file.keys.get("general.type", "model")) != "model":
        raise CheckpointError(f"it is of the type {kind}, and not a model.")
    if (architecture := str(file.keys.get("general.architecture"))) not in _READERS:
        raise CheckpointError(f"its architecture is {architecture}. From GGUF, elm reads {', '.join(_READERS)}.")
    if "token_embd.weight" not in file.tensors:
        raise CheckpointError("it has no token table.")
    keys = _Keys(file, architecture)
    config = _READERS[architecture](keys)
    if keys.unread:
        key = min(keys.unread)
        raise CheckpointError(f"it sets {architecture}.{key} to {keys(key)}, which elm does not compute.")
    ids = {f"{role}_token_id": file.keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    table = file.tensors["token_embd.weight"]
    return (config | ids) | {
        "vocab_size": table.shape[0],
        "pad_token_id": None,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "dtype": "bfloat16" if table.type.name == "BF16" else "float32",
    }


def gemma_query_scalar(architecture: str, layers: int, hidden_size: int, heads: int, head_size: int) -> int:
    """The `query_pre_attn_scalar` that llama.cpp assumes."""
    return hidden_size // heads if layers == _GEMMA_27B_LAYERS[architecture] else head_size


def _rope(keys: _Keys, *, partial: bool = False) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10000.0)}
    if partial:
        rope["partial_rotary_factor"] = keys("rope.dimension_count", keys.head_size) / keys.head_size
    else:
        keys.expect("rope.dimension_count", keys.head_size)
    kind, factor = keys("rope.scaling.type", "linear"), keys("rope.scaling.factor", keys("rope.scale_linear", 0))
    original = {
        "original_max_position_embeddings": keys("rope.scaling.original_context_length", keys("context_length"))
    }
    # Llama 3's scaling is stored only as a divisor for each frequency.
    divisors = keys.numbers("rope_freqs.weight")
    short, long = (keys.numbers(f"rope_factors_{end}.weight") or divisors for end in ("short", "long"))
    is_linear = kind == "linear" and factor not in (0, 1)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise CheckpointError(f"its rope scaling is {kind}, which elm does not compute.")
    if long is not None and (is_linear or kind == "yarn"):
        raise CheckpointError(
            f"it has both {kind} rope scaling and a tensor of rope factors. elm computes one or the other."
        )
    if kind == "yarn":
        strength = keys("rope.scaling.attn_factor", 1.0) * (1 + 0.1 * math.log(factor))
        betas = {
            f"beta_{end}": keys(f"rope.scaling.yarn_beta_{end}", at) for end, at in (("fast", 32.0), ("slow", 1.0))
        }
        return rope | original | betas | {"rope_type": kind, "factor": factor, "attention_factor": strength}
    if is_linear:
        return rope | {"rope_type": kind, "factor": factor}
    if long is None:
        return rope
    strength, factor = keys("rope.scaling.attn_factor", 1.0), keys("context_length") / min(original.values())
    lists = {"short_factor": short, "long_factor": long}
    return rope | original | lists | {"rope_type": "longrope", "factor": factor, "attention_factor": strength}


def _sizes(keys: _Keys, model_type: str) -> Config:
    return {
        "model_type": model_type,
        "num_hidden_layers": keys.layers,
        "hidden_size": keys("embedding_length"),
        "intermediate_size": keys("feed_forward_length"),
        "max_position_embeddings": keys("context_length"),
        "num_attention_heads": keys.heads,
    }


def _decoder(keys: _Keys, model_type: str, rope: Config | None = None) -> Config:
    return _sizes(keys, model_type) | {
        "num_key_value_heads": keys("attention.head_count_kv", keys.heads),
        "head_dim": keys.head_size,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope or _rope(keys),
    }


def _with_biases(keys: _Keys, model_type: str) -> Config:
    return _decoder(keys, model_type) | {"attention_bias": keys.has("attn_q.bias"), "mlp_bias": keys.has("ffn_up.bias")}


def _llama(keys: _Keys) -> Config:
    experts = {"num_local_experts": keys("expert_count", 0), "num_experts_per_tok": keys("expert_used_count", 0)}
    if not experts["num_local_experts"]:
        return _with_biases(keys, "llama")
    keys.expect("expert_feed_forward_length", keys("feed_forward_length"))
    return _decoder(keys, "mixtral") | experts


def _granite(keys: _Keys) -> Config:
    keys.expect("rope.scaling.finetuned", True)  # Here it says whether there is a rope.
    return _with_biases(keys, "granite") | {
        "logits_scaling": keys("logit_scale"),
        "residual_multiplier": keys("residual_scale", 1.0),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "attention_multiplier": keys("attention.scale", keys.head_size**-0.5),
    }


def _phi3(keys: _Keys) -> Config:
    rope = _rope(keys, partial=True)
    return _decoder(keys, "phi3", rope) | {
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", keys("context_length")),
        "sliding_window": keys("attention.sliding_window", 0) or None,
    }


def _qwen3_moe(keys: _Keys) -> Config:
    return _decoder(keys, "qwen3_moe") | {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _layer_types(keys: _Keys, pattern: int | list[bool], other: str) -> list[str]:
    """A number n gives every nth layer full attention. A list is true for the layers of the `other` type."""
    marks = pattern if isinstance(pattern, list) else [(at + 1) % pattern for at in range(keys.layers)]
    return [other if mark else "full_attention" for mark in marks[: keys.layers]]


def _qwen3_5(keys: _Keys) -> Config:
    rope = _rope(keys, partial=True) | {"mrope_section": keys("rope.dimension_sections")[:3]}
    pattern = keys("attention.recurrent_layers", keys("full_attention_interval", 4))
    return _decoder(keys, "qwen3_5_text", rope) | {
        "layer_types": _layer_types(keys, pattern, "linear_attention"),
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_num_value_heads": keys("ssm.time_step_rank"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_value_head_dim": keys("ssm.inner_size") // keys("ssm.time_step_rank"),
    }


def _gemma(keys: _Keys, model_type: str, period: int, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10000.0)}
    return _decoder(keys, model_type, {"full_attention": full, "sliding_attention": sliding}) | {
        "sliding_window": keys("attention.sliding_window"),
        "layer_types": _layer_types(keys, keys("attention.sliding_window_pattern", period), "sliding_attention"),
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _attention_scale(keys: _Keys) -> Config:
    size = gemma_query_scalar(keys.architecture, keys.layers, keys("embedding_length"), keys.heads, keys.head_size)
    return {"query_pre_attn_scalar": size, "attn_logit_softcapping": keys("attn_logit_softcapping", 0) or None}


def _gemma2(keys: _Keys) -> Config:
    config = _gemma(keys, "gemma2", 2, rope := _rope(keys)) | _attention_scale(keys)
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    return config | {"rope_parameters": rope}


def _gemma3(keys: _Keys) -> Config:
    return _gemma(keys, "gemma3_text", 6, _rope(keys)) | _attention_scale(keys)


def _gemma4(keys: _Keys) -> Config:
    divisors = np.array(keys.numbers("rope_freqs.weight"), float)
    turning = {"partial_rotary_factor": float((divisors < NO_ROTATION / 2).mean()), "factor": float(divisors[0])}
    config = _gemma(
        keys, "gemma4_text", 6, {"rope_type": "proportional", "rope_theta": keys("rope.freq_base")} | turning
    )
    full, sliding = (config["layer_types"].index(kind) for kind in ("full_attention", "sliding_attention"))
    kv_heads, widths = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
    keys.expect("rope.dimension_count", keys.head_size)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, keys("attention.key_length_swa"))
    return config | {
        "head_dim": keys("attention.key_length_swa"),
        "global_head_dim": keys.head_size,
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in keys.tensors,
        "num_kv_shared_layers": keys("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": keys.tensors["token_embd.weight"].shape[0],
        "enable_moe_block": bool(keys("expert_count", 0)),
        "num_experts": keys("expert_count", None),
        "top_k_experts": keys("expert_used_count", None),
        "moe_intermediate_size": keys("expert_feed_forward_length", None),
    }


def _gpt2(keys: _Keys) -> Config:
    keys.expect("attention.head_count_kv", keys.heads)
    return {
        "model_type": "gpt2",
        "n_layer": keys.layers,
        "n_head": keys.heads,
        "n_embd": keys("embedding_length"),
        "n_inner": keys("feed_forward_length"),
        "n_positions": keys("context_length"),
        "layer_norm_epsilon": keys("attention.layer_norm_epsilon"),
    }


def _gpt_neox(keys: _Keys) -> Config:
    keys.expect("attention.head_count_kv", keys.heads)
    return _sizes(keys, "gpt_neox") | {
        "layer_norm_eps": keys("attention.layer_norm_epsilon"),
        "use_parallel_residual": keys("use_parallel_residual"),
        "rope_parameters": _rope(keys, partial=True),
    }


_READERS: dict[str, Callable[[_Keys], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt2": _gpt2,
    "gptneox": _gpt_neox,
    "granite": _granite,
    "llama": _llama,
    "olmo2": lambda keys: _decoder(keys, "olmo2"),
    "phi3": _phi3,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen35": _qwen3_5,
    "qwen3moe": _qwen3_moe,
    "smollm3": lambda keys: _with_biases(keys, "smollm3"),
}
