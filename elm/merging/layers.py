"""What a config says of each layer, once `slices` have chosen and reordered the layers."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from elm.config.document import dotted
from elm.errors import CheckpointError, ConfigError
from elm.merging import names
from elm.merging.inputs import Checkpoint
from elm.merging.spans import Span

Config = dict[str, Any]


class Layer(NamedTuple):
    """Where a layer of the result comes from."""

    checkpoint: Checkpoint
    number: int


def _where(flags: Sequence[bool], first: int = 0) -> list[int]:
    return [at for at, flag in enumerate(flags, first) if flag]


def _leading_dense(sparse: Sequence[bool]) -> int:
    return len(list(takewhile(lambda flag: not flag, sparse)))


# Keys with an entry for each layer.
_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers", "layer_rope_theta")
_PATTERN = "hybrid_override_pattern"
# Keys that say which layers have experts, each from a flag for each layer.
_BY_EXPERTS: dict[str, Callable[[list[bool]], Any]] = {
    "first_k_dense_replace": _leading_dense,
    "num_dense_layers": _leading_dense,
    "moe_layer_start_index": _leading_dense,
    "moe_layer_end_index": lambda sparse: len(sparse) - 1 - _leading_dense(sparse[::-1]),
    "moe_layers": _where,
    "mlp_only_layers": lambda sparse: _where([not flag for flag in sparse]),
    "decoder_sparse_step": lambda _: 1,
}
_KEYS = (*_LISTS, _PATTERN, *_BY_EXPERTS, "full_attn_idxs", "linear_attn_config", "per_layer_config")


def set_layers(config: Config, donor: Checkpoint, stack: str, runs: list[Span]) -> None:
    """Change `config` in place, so that it describes the layers of `runs`."""
    layers = [
        Layer(span.members[0].checkpoint, span.members[0].start + at) for span in runs for at in range(span.length)
    ]
    module = names.module_of(stack)
    section = _section(config, module)
    agree = all(_section(one.config, module).get(key) == section.get(key) for one, _ in layers for key in _KEYS)
    if agree and [layer.number for layer in layers] == list(range(len(donor.stacks[stack]))):
        return
    _set_count(section, module, len(layers))
    descriptions = [one.description for one in (donor, *(layer.checkpoint for layer in layers))]
    is_known = all(descriptions) and module in ("layers", "text_decoder", "text_model")
    complete = {one: one.complete_config if is_known else {} for one, _ in layers}
    for key in (*_LISTS, _PATTERN):
        own: dict[Checkpoint, Any] = {
            one: _section(one.config, module).get(key) or complete[one].get(key) or section.get(key) for one in complete
        }
        if all(own.values()):
            entries = [own[one][number % len(own[one])] for one, number in layers]
            section[key] = "".join(entries) if key == _PATTERN else entries
    if is_known:
        _set_from_blocks(section, donor.complete_config, layers)
        _check(config, donor, layers, dotted(runs[0].key[:-2]))


def _section(config: Config, module: str) -> Config:
    parts = {"text": "text_config", "layers": "text_config", "vis": "vision_config", "audio": "audio_config"}
    return next((config[key] for start, key in parts.items() if module.startswith(start) and key in config), config)


def _set_count(section: Config, module: str, count: int) -> None:
    if "num_layers" in section and module in ("encoder", "decoder"):
        # A decoder is as deep as its encoder unless the config says otherwise.
        section.setdefault("num_decoder_layers", section["num_layers"])
    keys = f"num_{module}_layers", f"{module}_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"
    section[next((key for key in keys if key in section), "num_hidden_layers")] = count


def _block(layer: Layer) -> Any:
    assert layer.checkpoint.description is not None
    return layer.checkpoint.description.spec.blocks[layer.number]


def _set_from_blocks(section: Config, complete: Config, layers: list[Layer]) -> None:
    blocks = list(map(_block, layers))
    sparse = [bool(block.feed_forward and block.feed_forward.moe) for block in blocks]
    section |= {key: value_for(sparse) for key, value_for in _BY_EXPERTS.items() if key in complete}
    full = [kind == "full_attention" for kind in section.get("layer_types") or ()]
    if section.get("full_attn_idxs") is not None:
        section["full_attn_idxs"] = _where(full)
    if section.get("linear_attn_config"):
        linear = [not flag for flag in full]
        section["linear_attn_config"] |= {"full_attn_layers": _where(full, 1), "kda_layers": _where(linear, 1)}
    if section.get("per_layer_config"):
        entries = (_own_settings(layer) for layer in layers)
        section["per_layer_config"] = {str(at): entry for at, entry in enumerate(entries) if entry}
    if complete.get("num_kv_shared_layers"):
        section["num_kv_shared_layers"] = sum(block.mixer.reuses_state for block in blocks)


def _own_settings(layer: Layer) -> Config | None:
    entries = layer.checkpoint.complete_config.get("per_layer_config") or {}
    return next((entry for number, entry in entries.items() if int(number) == layer.number), None)


def _kind(block: Any) -> tuple[Any, ...]:
    """What sets a block apart from others of its model. Sizes and rates may differ between models."""
    features = (bool(getattr(block.mixer, name, None)) for name in ("window", "rope", "reuses_state"))
    return type(block.mixer), type(block.feed_forward), *features


def _check(config: Config, donor: Checkpoint, layers: list[Layer], key: str) -> None:
    from elm.models.description import describe_config

    blocks = list(map(_block, layers))
    if any(block.per_layer for block in blocks):
        raise ConfigError(f"cannot move the layers of {donor.name}: each has its own part of one token table.", key)
    try:
        described = describe_config(donor.repository, config).spec.blocks
    except CheckpointError as error:
        raise ConfigError(f"gives layers that this family cannot have. With them, {error}", key) from error
    for at, (block, found) in enumerate(zip(blocks, described, strict=True)):
        if _kind(block) != _kind(found):
            source = f"layer {layers[at].number} of {layers[at].checkpoint.name}"
            raise ConfigError(f"puts {source} at {at}, where this family's config.json cannot have its kind.", key)
