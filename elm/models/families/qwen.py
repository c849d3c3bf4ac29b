"""Qwen2, Qwen3 and Qwen3.5, with their mixtures of experts and the text models of their vision models."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from elm.errors import CheckpointError
from elm.layers.ffn.mlp import FeedForwardSpec
from elm.layers.ffn.moe import MoESpec
from elm.layers.mixers.delta_net import DeltaNetSpec
from elm.layers.spec import ModelSpec
from elm.models import common
from elm.models.common import Config, PerLayer, in_layers
from elm.models.families import Declare, SpecReader, family
from elm.models.family import Wrapper, by_layer_type, decoder_classes, wrapper_classes
from elm.models.rules import fused_experts, squeezed
from elm.models.vision import Vision, llava
from elm.models.vision import qwen as towers
from elm.ops.rope import Rope

_SHARED_EXPERT = common.MOE_NAMES | in_layers({"mlp.shared_experts": "mlp.shared_expert"})
_DELTA_NET = in_layers({"linear_attention": "linear_attn"})
_EXPERTS = "layers.{layer}.mlp", "model.layers.{layer}.mlp.experts"
_hybrid_family = partial(family, rules={"layers.{layer}.linear_attention.conv1d.weight": squeezed(1)}, carried=("mtp",))
_qwen3_5_family = partial(_hybrid_family, other_prefixes=("model.language_model",), spare=("visual",))


def _wrapper(name: str, classes: dict[str, str], vision: Callable[[Config], Vision], flat: bool = False) -> Wrapper:
    return Wrapper(
        model_type=name, text_type=f"{name}_text", classes=classes, towers=("visual",), may_be_flat=flat, vision=vision
    )


def _vl_family(name: str, stem: str, vision: Callable[[Config], Vision], flat: bool = False, **fields: Any) -> Declare:
    classes = {"embedding": f"{stem}TextModel", "causal-lm": f"{stem}ForConditionalGeneration"}
    return family(f"{name}_text", classes, wrappers=(_wrapper(name, wrapper_classes(stem), vision, flat),), **fields)


@family("qwen2", decoder_classes("Qwen2"), wrappers=(llava.WRAPPER,))
def qwen2(config: Config) -> ModelSpec:
    """Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""
    return common.decoder(config, common.attention_layers(config, window=config["sliding_window"], qkv_bias=True))


@family("qwen2_moe", decoder_classes("Qwen2Moe"), _SHARED_EXPERT)
def qwen2_moe(config: Config) -> ModelSpec:
    """Qwen1.5-MoE and Qwen2-MoE: experts beside a gated shared expert."""
    attention = common.attention(config, qkv_bias=config["qkv_bias"], output_bias=False)
    layers = [replace(attention, window=window) for window in common.windows(config)]
    return common.decoder(config, layers, _qwen2_feed_forwards(config))


@_vl_family("qwen2_vl", "Qwen2VL", towers.qwen2_vl, flat=True)
def qwen2_vl(config: Config) -> ModelSpec:
    """The text model of Qwen2-VL: Qwen2 with positions in time, height and width."""
    config, sections = _without_sections(config, (16, 24, 24))
    axes = tuple(axis % 3 for axis, count in enumerate(sections) for _ in range(count))
    return _with_axes(config, qwen2(config), axes)


@_vl_family("qwen2_5_vl", "Qwen2_5_VL", towers.qwen2_5_vl, flat=True)
def qwen2_5_vl(config: Config) -> ModelSpec:
    """The text model of Qwen2.5-VL, which is that of Qwen2-VL."""
    return qwen2_vl(config)


@family("qwen3", decoder_classes("Qwen3"))
def qwen3(config: Config, feed_forwards: list[FeedForwardSpec] | None = None) -> ModelSpec:
    """Qwen3: Llama with QK norm."""
    window, norm = config["sliding_window"], common.rms_norm(config)
    attention = common.attention_layers(config, bias=config["attention_bias"], window=window, qk_norm=norm)
    return common.decoder(config, attention, feed_forwards)


@family("qwen3_moe", decoder_classes("Qwen3Moe"), common.MOE_NAMES)
def qwen3_moe(config: Config) -> ModelSpec:
    """Qwen3 with experts in some or all layers."""

    def experts() -> MoESpec:
        router = common.router(config, normalized=config["norm_topk_prob"])
        return common.moe(config, router, size=config["moe_intermediate_size"])

    return qwen3(config, [experts() if is_sparse else common.mlp(config) for is_sparse in _sparse_layers(config)])


@_vl_family("qwen3_vl", "Qwen3VL", towers.qwen3_vl)
def qwen3_vl(config: Config, text_model: SpecReader = qwen3) -> ModelSpec:
    """The text model of Qwen3-VL: Qwen3 with positions in time, height and width."""
    config, sections = _without_sections(config, (24, 20, 20))
    spec = text_model(config | {"sliding_window": None})
    return _with_axes(config, spec, _interleaved_axes(sections, common.head_size(config) // 2))


@_vl_family(
    "qwen3_vl_moe",
    "Qwen3VLMoe",
    towers.qwen3_vl,
    names=common.MOE_NAMES,
    rules=fused_experts(*_EXPERTS, transposed=True),
    other_rules=fused_experts(*_EXPERTS),
)
def qwen3_vl_moe(config: Config) -> ModelSpec:
    """The text model of Qwen3-VL with experts."""
    return qwen3_vl(config | {"norm_topk_prob": True, "num_local_experts": config["num_experts"]}, qwen3_moe)


@_hybrid_family("qwen3_next", decoder_classes("Qwen3Next"), _SHARED_EXPERT | _DELTA_NET)
def qwen3_next(config: Config) -> ModelSpec:
    """Qwen3-Next: Qwen3.5's forerunner, with Qwen2's experts and fused projections in the recurrent layers."""
    return _hybrid(config, common.read_rope(config, config["head_dim"]), _qwen2_feed_forwards(config), fused=True)


@_qwen3_5_family(
    "qwen3_5_text",
    {
        "causal-lm": "Qwen3_5ForCausalLM",
        "embedding": "Qwen3_5TextModel",
        "sequence-classification": "Qwen3_5TextForSequenceClassification",
    },
    common.NAMES | _DELTA_NET,
    wrappers=(_wrapper("qwen3_5", wrapper_classes("Qwen3_5", classifier=True), towers.qwen3_5),),
)
def qwen3_5(config: Config, feed_forward: FeedForwardSpec | None = None) -> ModelSpec:
    """Qwen3.5's text models: three layers of gated DeltaNet to one of gated attention."""
    config, sections = _without_sections(config, (11, 11, 10))
    rope = common.read_rope(config, config["head_dim"])
    return _hybrid(config, replace(rope, axes=_interleaved_axes(sections, rope.size // 2)), feed_forward)


@_qwen3_5_family(
    "qwen3_5_moe_text",
    {"causal-lm": "Qwen3_5MoeForCausalLM", "embedding": "Qwen3_5MoeTextModel"},
    _SHARED_EXPERT | _DELTA_NET,
    wrappers=(_wrapper("qwen3_5_moe", wrapper_classes("Qwen3_5Moe"), towers.qwen3_5),),
)
def qwen3_5_moe(config: Config) -> ModelSpec:
    """Qwen3.5's text models with experts in every layer."""
    return qwen3_5(config, _qwen2_experts(config, normalized=True))


def _hybrid(
    config: Config, rope: Rope, feed_forwards: PerLayer[FeedForwardSpec] | None, fused: bool = False
) -> ModelSpec:
    norm = common.rms_norm(config, "rms_plus_one")
    attention = common.attention(config, rope=rope, output_gate="beside_queries", qk_norm=norm)
    delta_net = DeltaNetSpec(
        hidden_size=config["hidden_size"],
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        activation=config["hidden_act"],
        norm=common.rms_norm(config),
        fused=fused,
    )
    mixers = by_layer_type(config, full_attention=attention, linear_attention=delta_net)
    return common.decoder(config, mixers, feed_forwards, norm)


def _sparse_layers(config: Config) -> list[bool]:
    step, dense = config["decoder_sparse_step"], config["mlp_only_layers"]
    return [(layer + 1) % step == 0 and layer not in dense for layer in range(config["num_hidden_layers"])]


def _qwen2_experts(config: Config, normalized: bool) -> MoESpec:
    router = common.router(config, "num_experts", normalized=normalized)
    shared = common.mlp(config, size=config["shared_expert_intermediate_size"])
    return common.moe(config, router, size=config["moe_intermediate_size"], shared=shared, shared_gate=True)


def _qwen2_feed_forwards(config: Config) -> list[FeedForwardSpec]:
    sparse = (is_sparse and config["num_experts"] > 0 for is_sparse in _sparse_layers(config))
    return [
        _qwen2_experts(config, config["norm_topk_prob"]) if is_sparse else common.mlp(config) for is_sparse in sparse
    ]


def _without_sections(config: Config, default: tuple[int, ...]) -> tuple[Config, tuple[int, ...]]:
    """Split off `mrope_section`, which is the number of RoPE frequencies that each position axis takes."""
    parameters = dict(config["rope_parameters"])
    sections = parameters.pop("mrope_section", default)
    return config | {"rope_parameters": parameters}, tuple(sections)


def _interleaved_axes(sections: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Time, height and width take the frequencies in turn, and time takes all that are left."""
    return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count))


def _with_axes(config: Config, spec: ModelSpec, axes: tuple[int, ...]) -> ModelSpec:
    if len(axes) != (count := common.head_size(config) // 2):
        raise CheckpointError(f"its mrope_section must add up to {count}.")
    return common.with_ropes(spec, [block.rope and replace(block.rope, axes=axes) for block in spec.blocks])
