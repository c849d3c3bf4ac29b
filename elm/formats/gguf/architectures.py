"""The GGUF architectures and their keys, which are written from a model and read into a `config.json`.

To add a family, give it an entry in `ARCHITECTURES`, and add any new tensor names to `tensors.py`. Reading must not
import JAX, so the layer specs appear here only as types.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from elm.errors import CheckpointError
from elm.formats.gguf.container import Container

if TYPE_CHECKING:
    from elm.layers.spec import ModelSpec

Config = dict[str, Any]
MAX_LAYERS = 1024
_REQUIRED = object()
# A frequency that is divided by this does not rotate.
NO_ROTATION = 1e30
# No key holds Gemma's attention scale. llama.cpp recognises the 27B models, whose scale differs, by their depth.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}

_SILU = ("silu", "swish")
# llama.cpp has only the tanh form, which differs from the exact one by less than f16 rounds.
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class UnsupportedError(Exception):
    """llama.cpp would compute the model differently."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise UnsupportedError(cause)


class ModelParts(NamedTuple):
    """The specs that keys are written from."""

    spec: "ModelSpec"
    attentions: list[Any]
    mlps: list[Any]
    full: Any
    """The first attention without a sliding window, or else the first."""
    sliding: Any
    moe: Any
    delta_net: Any
    """Like `sliding` and `moe`, the first of its kind, or None."""
    context_length: int


class KeyReader:
    """Reads the keys of a file's architecture, and records which were read, so that the rest can be refused."""

    def __init__(self, file: Container, architecture: str) -> None:
        self.architecture, self.tensors, self._prefix = architecture, file.tensors, f"{architecture}."
        names = (key.removeprefix(self._prefix) for key in file.keys if key.startswith(self._prefix))
        self._values = {name: file.keys[self._prefix + name] for name in names}
        # The embeddings give vocab_size, and `finetuned` is only a note.
        self.unread = self._values.keys() - {"vocab_size", "rope.scaling.finetuned"}
        self.layers = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < self.layers <= MAX_LAYERS:
            raise CheckpointError(f"it has {self.layers} layers, but elm takes from 1 to {MAX_LAYERS}.")
        self.heads = self("attention.head_count")
        self.head_size = self("attention.key_length", self("embedding_length") // self.heads)
        self.expect("attention.value_length", self.head_size)
        self.expect("attention.causal", True)
        for key in ("expert_count", "expert_used_count", "expert_shared_feed_forward_length"):
            self.expect(key, 0)  # Converters write 0 for parts that the model lacks.

    def __call__(self, key: str, default: object = _REQUIRED) -> Any:
        self.unread.discard(key)
        if key not in self._values and default is _REQUIRED:
            raise CheckpointError(f"it lacks the key {self._prefix}{key}.")
        return self._values.get(key, default)

    def expect(self, key: str, value: object) -> None:
        if self(key, value) != value:
            self.unread.add(key)

    def by_layer(self, key: str) -> list[Any]:
        value = self(key)
        return value if isinstance(value, list) else [value] * self.layers

    def numbers(self, tensor: str) -> list[float] | None:
        return self.tensors[tensor].rows().view(np.float32)[0].tolist() if tensor in self.tensors else None


class GgufKey(NamedTuple):
    """A key, without the architecture's name that begins it."""

    name: str
    write: Callable[[ModelParts], object]
    """Returns the value, or None to leave the key out."""
    setting: str | None = None
    """The key of `config.json` that it is read into. Without one, the architecture's `derive` reads it."""
    default: Any = _REQUIRED
    """llama.cpp's default, or a function from the `KeyReader` to it."""


@dataclass(frozen=True)
class GgufArchitecture:
    name: str
    keys: tuple[GgufKey, ...]
    derive: Callable[[KeyReader], Config] = lambda keys: {"rope_parameters": _rope(keys)}
    """Reads the settings that are not one key each."""
    check: Callable[[ModelParts], None] = lambda _: None
    """Raises `UnsupportedError` before the keys are written."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The family's own names for settings."""
    activations: tuple[str, ...] = _SILU
    interleaved: bool = False
    """Whether its RoPE rotates adjacent pairs of features. elm's pairs the two halves of a head."""
    rope_tensor: bool = False
    """Whether it reads a divisor for each frequency from `rope_freqs.weight`."""
    windows: bool = False
    biases: bool | None = False
    """Whether attention's output and the MLP have biases. None if they are optional."""
    tied: bool | None = None
    free_head_size: bool = True
    """False if the heads must add up to the hidden size."""


def config_of(file: Container) -> Config:
    """Return the `config.json` that a file's keys and tensors imply."""
    if (kind := file.keys.get("general.type", "model")) != "model":
        raise CheckpointError(f"it is of the type {kind}, and not a model.")
    model_types = {architecture.name: family for family, architecture in reversed(ARCHITECTURES.items())}
    if (name := str(file.keys.get("general.architecture"))) not in model_types:
        raise CheckpointError(f"its architecture is {name}. From GGUF, elm reads {', '.join(sorted(model_types))}.")
    if (embeddings := file.tensors.get("token_embd.weight")) is None:
        raise CheckpointError("it has no token embeddings.")
    keys = KeyReader(file, name)
    model_type = "mixtral" if name == "llama" and keys("expert_count", 0) else model_types[name]
    architecture = ARCHITECTURES[model_type]
    config = {"model_type": model_type, "num_hidden_layers": keys.layers}
    for key, _, setting, default in architecture.keys:
        if setting:
            config[setting] = keys(key, default(keys) if callable(default) else default)
    config |= architecture.derive(keys)
    if keys.unread:
        key = min(keys.unread)
        raise CheckpointError(f"it sets {name}.{key} to {keys(key)}, which elm does not compute.")
    return {architecture.renamed.get(setting, setting): value for setting, value in config.items()} | {
        **{f"{role}_token_id": file.keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")},
        "vocab_size": embeddings.shape[0],
        "pad_token_id": None,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "dtype": "bfloat16" if embeddings.type.name == "BF16" else "float32",
    }


def _rope(keys: KeyReader, *, is_partial: bool = False) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10000.0)}
    if is_partial:
        rope["partial_rotary_factor"] = keys("rope.dimension_count", keys.head_size) / keys.head_size
    else:
        keys.expect("rope.dimension_count", keys.head_size)
    kind, factor = keys("rope.scaling.type", "linear"), keys("rope.scaling.factor", keys("rope.scale_linear", 0))
    length = keys("rope.scaling.original_context_length", keys("context_length"))
    original = {"original_max_position_embeddings": length}
    # Llama 3's scaling is stored only as a divisor for each frequency.
    divisors = keys.numbers("rope_freqs.weight")
    short, long = (keys.numbers(f"rope_factors_{end}.weight") or divisors for end in ("short", "long"))
    is_linear = kind == "linear" and factor not in (0, 1)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise CheckpointError(f"its rope scaling is {kind}, which elm does not compute.")
    if long is not None and (is_linear or kind == "yarn"):
        raise CheckpointError(f"it has both {kind} rope scaling and a tensor of rope factors, but elm takes only one.")
    if kind == "yarn":
        strength = keys("rope.scaling.attn_factor", 1.0) * (1 + 0.1 * math.log(factor))
        defaults = {"beta_fast": 32.0, "beta_slow": 1.0}
        betas = {name: keys(f"rope.scaling.yarn_{name}", default) for name, default in defaults.items()}
        return rope | original | betas | {"rope_type": kind, "factor": factor, "attention_factor": strength}
    if is_linear:
        return rope | {"rope_type": kind, "factor": factor}
    if long is None:
        return rope
    strength, factor = keys("rope.scaling.attn_factor", 1.0), keys("context_length") / length
    lists = {"short_factor": short, "long_factor": long}
    return rope | original | lists | {"rope_type": "longrope", "factor": factor, "attention_factor": strength}


def _one_or_list(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _period(marked: Sequence[bool]) -> int:
    """Return the n for which every nth layer has full attention, and no other."""
    period = marked.index(True) + 1 if any(marked) else len(marked) + 1
    is_even = all(mark == (number % period == 0) for number, mark in enumerate(marked, 1))
    require(is_even, "its layers of full attention are unevenly spaced")
    return period


def _layer_types(keys: KeyReader, pattern: int | list[bool], other: str) -> list[str]:
    """A number n gives every nth layer full attention. A list is true for the layers of the `other` type."""
    marks = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(keys.layers)]
    return [other if mark else "full_attention" for mark in marks[: keys.layers]]


def _experts(count: str, top_k: str, size: str | None, default: object = _REQUIRED) -> tuple[GgufKey, ...]:
    return (
        GgufKey("expert_count", lambda m: m.moe and m.moe.router.num_experts, count, default),
        GgufKey("expert_used_count", lambda m: m.moe and m.moe.router.top_k, top_k, default),
        GgufKey("expert_feed_forward_length", lambda m: m.moe and m.moe.size, size, default),
    )


_SIZES = (
    GgufKey("context_length", lambda m: m.context_length, "max_position_embeddings"),
    GgufKey("block_count", lambda m: len(m.spec.blocks)),
    GgufKey("vocab_size", lambda m: m.spec.vocab_size),
    GgufKey("embedding_length", lambda m: m.spec.hidden_size, "hidden_size"),
    GgufKey("feed_forward_length", lambda m: _one_or_list([mlp.size for mlp in m.mlps]), "intermediate_size"),
    GgufKey("attention.head_count", lambda m: m.full.heads, "num_attention_heads"),
    GgufKey("attention.value_length", lambda m: m.full.head_size),
)
_KV_HEADS = GgufKey("attention.head_count_kv", lambda m: _one_or_list([layer.kv_heads for layer in m.attentions]))
_HEAD_SIZE = GgufKey("attention.key_length", lambda m: m.full.head_size)
_DECODER = (
    *_SIZES,
    _KV_HEADS._replace(setting="num_key_value_heads", default=lambda keys: keys.heads),
    _HEAD_SIZE._replace(setting="head_dim", default=lambda keys: keys.head_size),
    GgufKey("attention.layer_norm_rms_epsilon", lambda m: float(m.spec.norm.eps), "rms_norm_eps"),
)
_GPT2 = (
    *(*_SIZES, _KV_HEADS, _HEAD_SIZE),
    GgufKey("attention.layer_norm_epsilon", lambda m: float(m.spec.norm.eps), "layer_norm_eps"),
)
_GPT2_NAMES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "layer_norm_eps": "layer_norm_epsilon",
}
_GPT_NEOX = (
    *_GPT2,
    GgufKey("use_parallel_residual", lambda m: m.spec.blocks[0].parallel_residual, "use_parallel_residual"),
)
_GRANITE = (
    *_DECODER,
    GgufKey("logit_scale", lambda m: 1 / m.spec.head.scale, "logits_scaling"),
    GgufKey("residual_scale", lambda m: float(m.spec.blocks[0].residual_scale), "residual_multiplier", 1.0),
    GgufKey("embedding_scale", lambda m: float(m.spec.embedding.scale), "embedding_multiplier", 1.0),
    GgufKey("attention.scale", lambda m: float(m.full.scale), "attention_multiplier", lambda k: k.head_size**-0.5),
)
_MIXTRAL = (*_DECODER, *_experts("num_local_experts", "num_experts_per_tok", None, 0))
_QWEN3_MOE = (*_DECODER, *_experts("num_experts", "num_experts_per_tok", "moe_intermediate_size"))
_QWEN3_5 = (
    *_DECODER,
    GgufKey("full_attention_interval", lambda m: _period([block.mixer != m.delta_net for block in m.spec.blocks])),
    GgufKey("rope.dimension_sections", lambda m: [m.full.rope.axes.count(axis) for axis in range(4)]),
    GgufKey("ssm.conv_kernel", lambda m: m.delta_net.taps, "linear_conv_kernel_dim"),
    GgufKey("ssm.state_size", lambda m: m.delta_net.key_size, "linear_key_head_dim"),
    GgufKey("ssm.group_count", lambda m: m.delta_net.key_heads, "linear_num_key_heads"),
    GgufKey("ssm.time_step_rank", lambda m: m.delta_net.value_heads, "linear_num_value_heads"),
    GgufKey("ssm.inner_size", lambda m: m.delta_net.value_heads * m.delta_net.value_size),
)
_ANY_GEMMA = (
    *_DECODER,
    GgufKey("attention.sliding_window", lambda m: m.sliding and m.sliding.window, "sliding_window"),
    GgufKey("final_logit_softcapping", lambda m: m.spec.head.soft_cap and float(m.spec.head.soft_cap)),
)
_GEMMA = (
    *_ANY_GEMMA,
    GgufKey("attention.sliding_window_pattern", lambda m: _period([layer.window is None for layer in m.attentions])),
    GgufKey("attn_logit_softcapping", lambda m: m.full.soft_cap and float(m.full.soft_cap)),
)
_GEMMA4 = (
    *_ANY_GEMMA,
    *_experts("num_experts", "top_k_experts", "moe_intermediate_size", None),
    GgufKey("attention.sliding_window_pattern", lambda m: [bool(layer.window) for layer in m.attentions]),
    GgufKey(
        "attention.shared_kv_layers",
        lambda m: sum(layer.reuses_state for layer in m.attentions),
        "num_kv_shared_layers",
        0,
    ),
    GgufKey("attention.key_length_swa", lambda m: m.sliding.head_size, "head_dim"),
    GgufKey("attention.value_length_swa", lambda m: m.sliding.head_size),
    GgufKey("rope.dimension_count_swa", lambda m: m.sliding.rope.size),
    GgufKey(
        "embedding_length_per_layer_input",
        lambda m: getattr(m.spec.blocks[0].per_layer, "size", 0),
        "hidden_size_per_layer_input",
    ),
)


def _derive_biases(keys: KeyReader) -> Config:
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return {"rope_parameters": _rope(keys)} | {name: tensor in keys.tensors for name, tensor in biases.items()}


def _derive_llama(keys: KeyReader) -> Config:
    keys.unread.discard("expert_used_count")  # It means nothing without experts.
    return _derive_biases(keys)


def _derive_mixtral(keys: KeyReader) -> Config:
    keys.expect("expert_feed_forward_length", keys("feed_forward_length"))
    return {"rope_parameters": _rope(keys)}


def _derive_granite(keys: KeyReader) -> Config:
    keys.expect("rope.scaling.finetuned", True)  # Here it says whether the model has RoPE.
    return _derive_biases(keys)


def _derive_gpt(has_rope: bool, keys: KeyReader) -> Config:
    keys.expect("attention.head_count_kv", keys.heads)
    return {"rope_parameters": _rope(keys, is_partial=True)} if has_rope else {}


def _derive_phi3(keys: KeyReader) -> Config:
    rope = _rope(keys, is_partial=True)
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", keys("context_length")),
        "sliding_window": keys("attention.sliding_window", 0) or None,
    }


def _derive_qwen3_5(keys: KeyReader) -> Config:
    pattern = keys("attention.recurrent_layers", keys("full_attention_interval", 4))
    return {
        "rope_parameters": _rope(keys, is_partial=True) | {"mrope_section": keys("rope.dimension_sections")[:3]},
        "layer_types": _layer_types(keys, pattern, "linear_attention"),
        "linear_value_head_dim": keys("ssm.inner_size") // keys("ssm.time_step_rank"),
    }


def _gemma_layers(keys: KeyReader, period: int, full_rope: Config) -> Config:
    sliding_rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10000.0)}
    return {
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": sliding_rope},
        "layer_types": _layer_types(keys, keys("attention.sliding_window_pattern", period), "sliding_attention"),
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _derive_gemma(keys: KeyReader) -> Config:
    config = _gemma_layers(keys, 2 if keys.architecture == "gemma2" else 6, rope := _rope(keys))
    if keys.architecture == "gemma2":
        keys.expect("rope.freq_base_swa", rope["rope_theta"])
        config["rope_parameters"] = rope
    is_27b = keys.layers == _GEMMA_27B_LAYERS[keys.architecture]
    return config | {
        "query_pre_attn_scalar": keys("embedding_length") // keys.heads if is_27b else keys.head_size,
        "attn_logit_softcapping": keys("attn_logit_softcapping", 0) or None,
    }


def _derive_gemma4(keys: KeyReader) -> Config:
    divisors = np.array(keys.numbers("rope_freqs.weight"), float)
    rotation = {"partial_rotary_factor": float((divisors < NO_ROTATION / 2).mean()), "factor": float(divisors[0])}
    config = _gemma_layers(keys, 6, {"rope_type": "proportional", "rope_theta": keys("rope.freq_base")} | rotation)
    full, sliding = (config["layer_types"].index(kind) for kind in ("full_attention", "sliding_attention"))
    kv_heads, widths = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
    keys.expect("rope.dimension_count", keys.head_size)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.expect(key, keys("attention.key_length_swa"))
    return config | {
        "global_head_dim": keys.head_size,
        "num_key_value_heads": kv_heads[sliding],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in keys.tensors,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": keys.tensors["token_embd.weight"].shape[0],
        "enable_moe_block": bool(keys("expert_count", 0)),
    }


def _check_gemma(name: str, model: ModelParts) -> None:
    spec, first = model.spec, model.attentions[0]
    size = spec.hidden_size // first.heads if len(spec.blocks) == _GEMMA_27B_LAYERS[name] else first.head_size
    require(math.isclose(first.scale, size**-0.5), f"its query_pre_attn_scalar is not {size}")
    require(first.qk_norm is not None or (first.soft_cap and spec.head.soft_cap), "it lacks a soft cap")


def _check_gemma4(model: ModelParts) -> None:
    require(model.sliding and not model.full.window, "it lacks sliding or full attention")
    with_kv = [layer for layer in model.attentions if not layer.reuses_state]
    if len(with_kv) < len(model.attentions):
        is_usual = len(with_kv) > 1 and with_kv[-2].window and not with_kv[-1].window
        require(is_usual, "the last layers with keys of their own are not a sliding and a full one")


def _check_gpt2(model: ModelParts) -> None:
    require(model.full.scale is None, "it does not scale attention")


def _check_qwen3_moe(model: ModelParts) -> None:
    require(all(block.moe for block in model.spec.blocks), "some of its layers have no experts")
    require(model.moe.router.normalized, "norm_topk_prob is false")


def _check_qwen3_5(model: ModelParts) -> None:
    delta = model.delta_net
    require(delta and delta.key_size == delta.value_size, "its linear attention's keys and values differ in size")


def _check_smollm3(model: ModelParts) -> None:
    is_usual = all((layer.rope is None) == (index % 4 == 3) for index, layer in enumerate(model.attentions))
    require(is_usual, "the layers without a rope are not each fourth")


_llama = partial(GgufArchitecture, interleaved=True, rope_tensor=True, biases=None)
_gemma = partial(GgufArchitecture, activations=_GELU, windows=True)
_gpt = partial(GgufArchitecture, activations=_GELU, biases=True)
ARCHITECTURES = {
    "gemma2": _gemma("gemma2", _GEMMA, _derive_gemma, partial(_check_gemma, "gemma2"), tied=True),
    "gemma3_text": _gemma("gemma3", _GEMMA, _derive_gemma, partial(_check_gemma, "gemma3")),
    "gemma4_text": _gemma("gemma4", _GEMMA4, _derive_gemma4, _check_gemma4, rope_tensor=True),
    "gpt2": _gpt("gpt2", _GPT2, partial(_derive_gpt, False), _check_gpt2, renamed=_GPT2_NAMES),
    "gpt_neox": _gpt("gptneox", _GPT_NEOX, partial(_derive_gpt, True), tied=False),
    "granite": _llama("granite", _GRANITE, _derive_granite),
    "llama": _llama("llama", _DECODER, _derive_llama),
    "mistral": _llama("llama", _DECODER),
    "mixtral": _llama("llama", _MIXTRAL, _derive_mixtral),
    "olmo2": GgufArchitecture("olmo2", _DECODER, tied=False, free_head_size=False),
    "phi3": GgufArchitecture("phi3", _DECODER, _derive_phi3, free_head_size=False),
    "qwen2": GgufArchitecture("qwen2", _DECODER, free_head_size=False),
    "qwen3": GgufArchitecture("qwen3", _DECODER),
    "qwen3_5_text": GgufArchitecture("qwen35", _QWEN3_5, _derive_qwen3_5, _check_qwen3_5),
    "qwen3_moe": GgufArchitecture(
        "qwen3moe", _QWEN3_MOE, lambda keys: {"rope_parameters": _rope(keys), "norm_topk_prob": True}, _check_qwen3_moe
    ),
    "smollm3": GgufArchitecture("smollm3", _DECODER, _derive_biases, _check_smollm3, interleaved=True),
}
"""By `model_type`. A file is read as the first family that has its architecture's name."""
