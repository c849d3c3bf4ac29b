"""The files beside the weights: config, tokenizer, an embedder's modules, and the model card."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.numpy

from elm.checkpoint.writer import EMBEDDER_FILES, PROCESSOR_FILES
from elm.errors import CheckpointError, ConfigError
from elm.merging import names
from elm.merging.chat_template import TEMPLATE_FILE
from elm.merging.inputs import Checkpoint
from elm.merging.layers import set_layers
from elm.merging.plan import Step, module_steps
from elm.merging.spans import Spans
from elm.merging.stream import Merger
from elm.results.record import Origin

if TYPE_CHECKING:
    from elm.merging.vocabulary import Vocabulary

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


def config_files(spans: Spans, steps: Sequence[Step], dtype: str, vocabulary: "Vocabulary | None") -> Files:
    """The configs, and the merged weights of an embedder's modules, which are small."""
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
    if any(_is_tied(one.checkpoint) is False for one in heads) or (
        _is_tied(donor) and any(names.is_embedding(one.name) for one in heads)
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
    return files | _copied(donor, PROCESSOR_FILES) | _module_weights(spans)


def _module_weights(spans: Spans) -> Files:
    merger, modules = Merger(spans, None), defaultdict[str, dict[str, Any]](dict)
    for step in module_steps(spans):
        file, _, tensor = step.name.partition(":")
        modules[file][tensor] = merger.merge(step).copy(order="C")
    return {file: safetensors.numpy.save(tensors, {"format": "pt"}) for file, tensors in modules.items()}


def tokenizer_files(donor: Checkpoint, vocabulary: "Vocabulary | None", template: str | None) -> Files:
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
            raise ConfigError(f"needs a tokenizer, and {owner.name} has none.", "chat_template")
        files[TEMPLATE_FILE], changes["chat_template"] = template.encode(), template
    if changes:
        files["tokenizer_config.json"] = _json(owner.repository.read_optional_json("tokenizer_config.json") | changes)
    return files


def embedder_files(donor: Checkpoint) -> Files:
    """sentence-transformers' files. Without them the result would lose its pooling and its prompts."""
    stored = donor.repository.files
    of_modules = sorted(filter(_MODULE_FILE.fullmatch, stored)) if "modules.json" in stored else []
    for pickled in (Path(name) for name in of_modules if name.endswith(".bin")):
        if f"{pickled.parent}/model.safetensors" not in stored:
            raise CheckpointError(
                f"{donor.name}/{pickled} is pickled, and cannot be merged. Convert it to safetensors."
            )
    return _copied(
        donor, [*EMBEDDER_FILES, *(name for name in of_modules if not name.endswith((".safetensors", ".bin")))]
    )


def model_card(spans: Spans, origin: Origin, text: str, overrides: Sequence[str]) -> Files:
    """It may be published, so an absolute path keeps only its last part."""
    text, *overrides = (_FOLDERS.sub("", each) for each in (text, *overrides))
    repositories = [one for pair in spans.checkpoints.opened for one in pair if one]
    published = [*origin.hub_bases, *(adapter.name for adapter in origin.adapters if adapter.commit)]
    front = {"base_model": published} if published else {}
    front |= {"library_name": "transformers", "tags": ["merge", "elm"]}  # type: ignore[dict-item]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text + " ".join(overrides)))])
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in front.items()),
        "---",
        "# Merged model\n",
        f"Made by `elm merge` with the method {spans.recipe.merge_method} and the seed {spans.recipe.seed}, from:\n",
        *(
            f"- {name}"
            for name in dict.fromkeys(Path(one.name).name if one.is_local else one.name for one in repositories)
        ),
        f"\n## Recipe\n\n{fence}yaml\n{text.rstrip()}\n{fence}",
    ]
    lines += [f"\nWith these overrides:\n\n{fence}", *overrides, fence] if overrides else []
    return {"README.md": ("\n".join(lines) + "\n").encode()}


def _is_tied(checkpoint: Checkpoint) -> bool | None:
    """None if the config does not say."""
    return checkpoint.config.get("tie_word_embeddings", checkpoint.text_config.get("tie_word_embeddings"))


def _renumber_tokens(config: dict[str, Any], donor: Checkpoint, vocabulary: "Vocabulary") -> None:
    """Another model's tokenizer has other ids. The tokens that it lacks give way to its own."""
    if vocabulary.owner is donor:
        return
    moved = {index: vocabulary.ids.get(text) for text, index in vocabulary.ids_of(donor).items()}
    for key in [key for key in config if key.endswith(("_token_id", "_token_index"))]:
        old = config[key] if isinstance(config[key], list) else [config[key]]
        new = [moved[index] for index in old if moved.get(index) is not None]
        config[key] = (new if isinstance(config[key], list) else new[0]) if new else vocabulary.owner.config.get(key)


def _copied(checkpoint: Checkpoint, wanted: Iterable[str]) -> Files:
    repository = checkpoint.repository
    return {name: repository.path(name).read_bytes() for name in wanted if name in repository.files}


def _json(content: Any) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
