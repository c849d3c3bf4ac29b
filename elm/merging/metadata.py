"""The files beside the merged weights: the config, the tokenizer, an embedder's modules and the model card."""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from elm.config.document import dotted
from elm.errors import CheckpointError, ConfigError
from elm.formats.hf.writer import EMBEDDER_FILES, PROCESSOR_FILES
from elm.hub import Repository
from elm.merging import names
from elm.merging.inputs import MergeInput
from elm.merging.plan import LayerSpan, Spans, TensorMerge
from elm.provenance import Origin

if TYPE_CHECKING:
    from elm.merging.vocabulary import Vocabulary

Config = dict[str, Any]

# Keys with an entry for each layer.
_LISTS = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers", "layer_rope_theta")
_PATTERN = "hybrid_override_pattern"

TEMPLATE_FILE = "chat_template.jinja"
_NAMED = ("alpaca", "chatml", "exaone", "llama3", "mistral")
_TEMPLATES = Path(__file__).parent.parent / "data" / "chat" / "templates"

_FOLDERS = re.compile(r"(?<![^\s'\"=+\[,])~?/(?:[^/\n'\"+,]+/)+(?=[^/\s])")
Files = dict[str, bytes]

_VOCABULARY_FILES = (
    *("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE)
# Older processors keep their template in the first, and named templates such as `tool_use` are in the second.
_OTHER_TEMPLATES = re.compile(r"chat_template\.json|additional_chat_templates/[^/]+\.jinja")
_MODULE_FILE = re.compile(r"\d+_[A-Z]\w+/[^/]+")
_TOKEN_TRAITS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


class SourceLayer(NamedTuple):
    """Where a layer of the result comes from."""

    checkpoint: MergeInput
    number: int


def _where(flags: Sequence[bool], first: int = 0) -> list[int]:
    return [index for index, flag in enumerate(flags, first) if flag]


def _leading_dense(sparse: Sequence[bool]) -> int:
    return len(list(takewhile(lambda flag: not flag, sparse)))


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


def set_layers(config: Config, donor: MergeInput, stack: str, runs: list[LayerSpan]) -> None:
    """Change `config` in place, so that it describes the layers of `runs`."""
    firsts = [(span.members[0], span.length) for span in runs]
    layers = [SourceLayer(first.checkpoint, first.start + i) for first, length in firsts for i in range(length)]
    module = names.module_of(stack)
    section = _section(config, module)
    agree = all(_section(source.config, module).get(key) == section.get(key) for source, _ in layers for key in _KEYS)
    if agree and [layer.number for layer in layers] == list(range(len(donor.stacks[stack]))):
        return
    _set_count(section, module, len(layers))
    descriptions = [source.description for source in (donor, *(layer.checkpoint for layer in layers))]
    is_known = all(descriptions) and module in ("layers", "text_decoder", "text_model")
    complete = {source: source.complete_config if is_known else {} for source, _ in layers}
    for key in (*_LISTS, _PATTERN):
        lists: dict[MergeInput, Any] = {
            source: _section(source.config, module).get(key) or complete[source].get(key) or section.get(key)
            for source in complete
        }
        if all(lists.values()):
            entries = [lists[source][number % len(lists[source])] for source, number in layers]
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


def _block(layer: SourceLayer) -> Any:
    assert layer.checkpoint.description is not None
    return layer.checkpoint.description.spec.blocks[layer.number]


def _set_from_blocks(section: Config, complete: Config, layers: list[SourceLayer]) -> None:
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
        entries = (_layer_settings(layer) for layer in layers)
        section["per_layer_config"] = {str(index): entry for index, entry in enumerate(entries) if entry}
    if complete.get("num_kv_shared_layers"):
        section["num_kv_shared_layers"] = sum(block.mixer.reuses_state for block in blocks)


def _layer_settings(layer: SourceLayer) -> Config | None:
    entries = layer.checkpoint.complete_config.get("per_layer_config") or {}
    return next((entry for number, entry in entries.items() if int(number) == layer.number), None)


def _kind(block: Any) -> tuple[Any, ...]:
    """Return what distinguishes a block from others in its model. Sizes and rates may differ between models."""
    features = (bool(getattr(block.mixer, name, None)) for name in ("window", "rope", "reuses_state"))
    return type(block.mixer), type(block.feed_forward), *features


def _check(config: Config, donor: MergeInput, layers: list[SourceLayer], key: str) -> None:
    from elm.tasks import describe

    blocks = list(map(_block, layers))
    if any(block.per_layer for block in blocks):
        raise ConfigError(
            f"cannot move the layers of {donor.name}: each has its own part of one embedding matrix.", key
        )
    try:
        described = describe(donor.repository.with_config(config)).spec.blocks
    except CheckpointError as error:
        raise ConfigError(f"gives layers that this family cannot have. With them, {error}", key) from error
    for index, (block, found) in enumerate(zip(blocks, described, strict=True)):
        if _kind(block) != _kind(found):
            source = f"layer {layers[index].number} of {layers[index].checkpoint.name}"
            raise ConfigError(f"puts {source} at {index}, where this family's config.json cannot have its kind.", key)


def choose_template(wanted: str | None, repositories: Iterable[Repository]) -> str | None:
    """Return the template's text, or None to keep the tokenizer's. In a tie, `auto` takes the first model's."""
    if wanted is None:
        return None
    if wanted.lower() == "auto":
        counts = Counter(filter(None, map(_template_of, repositories)))
        return counts.most_common(1)[0][0] if counts else None
    if wanted.lower() in _NAMED:
        return (_TEMPLATES / f"{wanted.lower()}.jinja").read_text(encoding="utf-8")
    if "{" not in wanted:
        raise ConfigError(f"takes auto, {', '.join(_NAMED)} or Jinja text, not `{wanted[:60]}`.", "chat_template")
    import jinja2

    try:
        # `generation` is a tag of transformers' own, which marks replies.
        plain = wanted.replace("endgeneration", "endblock").replace(" generation ", " block generation ")
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"is not valid Jinja, in its line {error.lineno}: {error}", "chat_template") from error
    return wanted


def _template_of(repository: Repository) -> str | None:
    if TEMPLATE_FILE in repository.files:
        return repository.path(TEMPLATE_FILE).read_text(encoding="utf-8", errors="replace").strip()
    template = repository.read_optional_json("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template and template.strip()


def config_files(spans: Spans, steps: Sequence[TensorMerge], dtype: str, vocabulary: "Vocabulary | None") -> Files:
    """Return `config.json`, `generation_config.json` and the processor's files."""
    donor = spans.donor
    config = copy.deepcopy(donor.config)
    if donor.labels and donor.adapter:
        config["id2label"] = dict(enumerate(donor.labels))
        config["label2id"] = {label: number for number, label in enumerate(donor.labels)}
    text = config.get("text_config") or config
    config |= dict.fromkeys({"dtype", "torch_dtype"} & set(config) or {"dtype"}, dtype)
    text |= dict.fromkeys({"dtype", "torch_dtype"} & set(text), dtype)
    for stack, runs in spans.stacks.items():
        set_layers(config, donor, stack, runs)
    heads = [stored for step in steps if names.is_head(step.name) for stored in step.inputs]
    if any(_is_tied(stored.checkpoint) is False for stored in heads) or (
        _is_tied(donor) and any(names.is_embedding(stored.name) for stored in heads)
    ):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False
    contents = {"config.json": config}
    if generation := donor.repository.read_optional_json("generation_config.json"):
        contents["generation_config.json"] = generation
    if vocabulary:
        text["vocab_size"] = vocabulary.size
        if text.get("vocab_size_per_layer_input"):
            text["vocab_size_per_layer_input"] = vocabulary.size
        for content in (*contents.values(), *([] if text is config else [text])):
            _renumber_tokens(content, donor, vocabulary)
    files = {name: _json(content) for name, content in contents.items()}
    return files | _copied(donor, PROCESSOR_FILES)


def tokenizer_files(donor: MergeInput, vocabulary: "Vocabulary | None", template: str | None) -> Files:
    owner = vocabulary.owner if vocabulary else donor
    files = _copied(owner, _VOCABULARY_FILES + _TOKENIZER_FILES)
    if template is None:
        files |= _copied(owner, filter(_OTHER_TEMPLATES.fullmatch, owner.repository.files))
    changes: dict[str, Any] = {}
    if vocabulary:
        for outdated in ("added_tokens.json", "tekken.json"):
            files.pop(outdated, None)
        files["tokenizer.json"] = vocabulary.tokenizer.to_str().encode()
        changes["added_tokens_decoder"] = {
            str(index): {trait: getattr(token, trait) for trait in _TOKEN_TRAITS}
            for index, token in sorted(vocabulary.tokenizer.get_added_tokens_decoder().items())
        }
    if template is not None:
        if not files.keys() & set(_VOCABULARY_FILES):
            raise ConfigError(f"needs a tokenizer, but {owner.name} has none.", "chat_template")
        files[TEMPLATE_FILE], changes["chat_template"] = template.encode(), template
    if changes:
        files["tokenizer_config.json"] = _json(owner.repository.read_optional_json("tokenizer_config.json") | changes)
    return files


def embedder_files(donor: MergeInput) -> Files:
    """Copy sentence-transformers' files, without which the result would lose its pooling and its prompts."""
    stored = donor.repository.files
    of_modules = sorted(filter(_MODULE_FILE.fullmatch, stored)) if "modules.json" in stored else []
    for pickled in (Path(name) for name in of_modules if name.endswith(".bin")):
        if f"{pickled.parent}/model.safetensors" not in stored:
            raise CheckpointError(f"{donor.name}/{pickled} is pickled, so it cannot merge. Convert it to safetensors.")
    settings = [name for name in of_modules if not name.endswith((".safetensors", ".bin"))]
    return _copied(donor, [*EMBEDDER_FILES, *settings])


def model_card(spans: Spans, origin: Origin, text: str, overrides: Sequence[str]) -> Files:
    """The card may be published, so an absolute path keeps only its last part."""
    text, *overrides = (_FOLDERS.sub("", part) for part in (text, *overrides))
    repositories = (repository for pair in spans.checkpoints.opened for repository in pair if repository)
    sources = [Path(source.name).name if source.is_local else source.name for source in repositories]
    published = [*origin.hub_bases, *(adapter.name for adapter in origin.adapters if adapter.commit)]
    front: dict[str, object] = {"base_model": published} if published else {}
    front |= {"library_name": "transformers", "tags": ["merge", "elm"]}
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text + " ".join(overrides)))])
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in front.items()),
        "---",
        "# Merged model\n",
        f"Made by `elm merge` with the method {spans.recipe.merge_method} and the seed {spans.recipe.seed}, from:\n",
        *(f"- {name}" for name in dict.fromkeys(sources)),
        f"\n## Recipe\n\n{fence}yaml\n{text.rstrip()}\n{fence}",
    ]
    lines += [f"\nWith these overrides:\n\n{fence}", *overrides, fence] if overrides else []
    return {"README.md": ("\n".join(lines) + "\n").encode()}


def _is_tied(checkpoint: MergeInput) -> bool | None:
    """Return None if the config does not say."""
    return checkpoint.config.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings"))


def _renumber_tokens(config: Config, donor: MergeInput, vocabulary: "Vocabulary") -> None:
    """Update token ids for another model's tokenizer. Where it lacks a token, that model's own id is used."""
    if vocabulary.owner is donor:
        return
    moved = {index: vocabulary.ids.get(text) for text, index in vocabulary.ids_of(donor).items()}
    for key in [key for key in config if key.endswith(("_token_id", "_token_index"))]:
        old = config[key] if isinstance(config[key], list) else [config[key]]
        new = [moved[index] for index in old if moved.get(index) is not None]
        config[key] = (new if isinstance(config[key], list) else new[0]) if new else vocabulary.owner.config.get(key)


def _copied(checkpoint: MergeInput, wanted: Iterable[str]) -> Files:
    repository = checkpoint.repository
    return {name: repository.path(name).read_bytes() for name in wanted if name in repository.files}


def _json(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
