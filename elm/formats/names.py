"""Match a checkpoint's tensors to a model's, whichever naming and layout the checkpoint uses."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.formats.quantized import ADAPTER_PARTS, CODES, SCALES, ZEROS
from elm.formats.source import WEIGHTS_FILE, Combined, Places, SafetensorsSource, TensorSource, View
from elm.models.base import Model
from elm.models.description import Description, Storage
from elm.models.rules import Rule

_NUMBER = re.compile(r"(?<=\.)(\d+|\{layer\}|\{expert\})(?=\.)")
_PACKED_SUFFIXES = (*(f".weight{ending}" for ending in (CODES, SCALES, ZEROS)), *ADAPTER_PARTS)


# Old checkpoints' names for the parameters of a layer norm.
_LEGACY = {"gamma": "weight", "beta": "bias"}
_BUFFERS = r"(.*\.)?((original_)?inv_freq|(cos|sin)_cached|position_ids|token_type_ids)"
_OTHER_HEADS = "classifier|classification_head|score|qa_outputs|v_head"


def template_of(name: str) -> str:
    """Replace the number of each layer and expert by `{}`."""
    return _NUMBER.sub("{}", name)


def as_stored(description: Description, source: TensorSource) -> Description:
    """Complete the description with what only the tensors tell: their layout, and whether `lm_head` is tied."""
    if description.spec.head.fixed_bias and description.hugging_face_path("logits_bias.bias") not in source.tensors:
        description = description.with_head(fixed_bias=False)
    return with_stored_layout(_with_stored_head(description, source), source)


def with_stored_layout(description: Description, source: TensorSource) -> Description:
    family = description.family
    names = {description.usual_name(stored): stored for stored in source.tensors}
    # elm stores packed experts one by one, whatever the layout.
    templates = {template_of(name) for name in names if not name.endswith(_PACKED_SUFFIXES)}
    shapes = {template_of(name): source.tensors[stored].shape for name, stored in names.items()}
    relaid = frozenset(
        parameter
        for parameter, other in family.alternatives().items()
        if _is_stored(description, parameter, other, templates)
        and not (
            _is_stored(description, parameter, family.rules.get(parameter), templates)
            and _has_shape(description, parameter, shapes)
        )
    )
    return replace(description, storage=Storage(names, relaid))


def _is_stored(description: Description, parameter: str, rule: Rule | None, templates: Collection[str]) -> bool:
    """Compare names without their suffixes, which quantization tools change."""
    tensor = rule.tensor if rule and rule.tensor else description.hugging_face_path(parameter)
    prefix = f"{description.family.prefix}."
    start = template_of(tensor.removesuffix("weight")).removeprefix(prefix)
    return any(template.removeprefix(prefix).startswith(start) for template in templates)


def _has_shape(description: Description, parameter: str, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether experts have the family's usual layout. Only the shape tells if both layouts have one name."""
    usual, other = description.family.rules.get(parameter), description.family.other_rules.get(parameter)
    moe = next((block.moe for block in description.spec.blocks if block.moe), None)
    if not (usual and other and moe and usual.tensor == other.tensor):
        return True
    shape = (moe.hidden_size, moe.size) if ".down_" in parameter else (moe.size, moe.hidden_size)
    stored = shapes.get(template_of(str(usual.tensor)))
    # transformers assumes its in-memory layout for a square matrix.
    return stored is None or stored[1:] != other.locate(shape)[0][1:]


def for_export(description: Description) -> Description:
    """Fuse the experts if the family is published that way, since transformers then reads no other layout."""
    if (storage := description.storage) is None:
        return description
    alternatives = description.family.alternatives()
    relaid = frozenset(parameter for parameter in storage.relaid if alternatives[parameter])
    return replace(description, storage=storage._replace(relaid=relaid))


def keeps_wrapper(description: Description) -> bool:
    """Whether an export has the wrapper. That needs towers, and a class of the wrapper for the task."""
    return bool(description.task_wrapper and (description.storage or description.vision))


class StoredNames:
    """Maps the usual names of a model's tensors to those that its checkpoint gave them."""

    def __init__(self, description: Description) -> None:
        storage, self._description = description.storage, description
        is_unwrapped = description.wrapper is not None and not keeps_wrapper(description)
        self._stored = {} if storage is None or is_unwrapped else storage.names
        self._prefix = f"{description.family.prefix}."
        self._text_prefix = None
        if keeps_wrapper(description):
            assert description.wrapper is not None
            module = description.wrapper.text_module
            inside = (re.match(rf".*{module}\.(model\.)?(?=layers\.)", name) for name in self._stored.values())
            fresh = self._prefix if storage else f"{self._prefix}{module}."
            self._text_prefix = next((match[0] for match in inside if match), fresh)

    def __call__(self, name: str) -> str:
        if self._text_prefix is None or self._description.is_in_tower(name):
            return self._stored.get(name, name)
        if self._description.task.is_headless or name.startswith(self._prefix):
            return self._text_prefix + name.removeprefix(self._prefix)
        has_head_inside = self._text_prefix == "language_model.model." and name.startswith("lm_head.")
        return self._stored.get(name, f"language_model.{name}" if has_head_inside else name)


class Renamed(View):
    """A source whose tensors have the names that the model asks for, given the paths of its modules."""

    def __init__(self, source: TensorSource, description: Description, paths: Collection[str]) -> None:
        prefix, aliases = f"{description.family.prefix}.", dict(description.family.aliases)
        if description.spec.head.tied and "head" in description.family.names:
            aliases[description.hugging_face_path("head")] = description.hugging_face_path("embedding")
        names: dict[str, str] = {}
        for stored in source.tensors:
            usual = description.usual_name(stored)
            # If a tensor is stored under two names, one stays as it is, and is refused as unused.
            is_taken = usual in source.tensors or usual in names
            names[stored if is_taken else usual] = stored
        for stored in list(names):
            # bitsandbytes names further tensors after the weight, as in `q_proj.weight.absmax`.
            path, dot, rest = stored.partition(".weight.")
            path, _, leaf = (path, dot, f"weight.{rest}") if dot else stored.rpartition(".")
            candidates = path, prefix + path, path.removeprefix(prefix), aliases.get(path)
            if module := next((candidate for candidate in candidates if candidate in paths), None):
                name = f"{module}.{_LEGACY.get(leaf, leaf) if 'norm' in module.lower() else leaf}"
                if name not in names:
                    names[name] = names.pop(stored)
        super().__init__(source, names)


def _with_dense(source: TensorSource, description: Description) -> TensorSource:
    """Add the tensors of an embedder's `Dense` modules, each under the name of its folder."""
    places: Places = {name: (source, name) for name in source.tensors}
    for spec in description.dense:
        weights = SafetensorsSource(source.name, [description.checkpoint.path(f"{spec.folder}/{WEIGHTS_FILE}")])
        places = {f"{spec.folder}.{name}": (weights, name) for name in weights.tensors} | places
    return Combined(source.name, places)


def renamed_for(model: Model, source: TensorSource) -> Renamed:
    names = (name for parameter in model.parameters() for name in (*parameter.names, *parameter.tensors))
    source = _with_dense(source, model.description) if model.description.dense else source
    return Renamed(source, model.description, {name.rpartition(".")[0] for name in names})


def is_spare(tensor: str, description: Description) -> bool:
    """Whether it is a buffer, a copy, a tower or another task's head, which a model has no use for."""
    family = description.family
    heads = [family.names[name] for name in ("head", "pooler", "classifier") if name in family.names]
    paths = [re.escape(path.removeprefix(f"{family.prefix}.")) for path in (*heads, *family.aliases)]
    pattern = "|".join((_BUFFERS, _OTHER_HEADS, *paths, *family.spare))
    bare = tensor.removeprefix(f"{family.prefix}.")
    return description.is_carried(tensor) or bool(re.fullmatch(rf"({pattern})(\..*)?", bare))


def refuse_unequal_aliases(description: Description, source: TensorSource) -> None:
    """Refuse a shared module that is stored twice with different values. transformers unties it, but elm cannot."""
    for alias, path in description.family.aliases.items():
        if f"{alias}.weight" in source.tensors and not _is_copy(f"{alias}.weight", f"{path}.weight", source):
            raise CheckpointError(
                f"{source.name} stores {alias}.weight with other values than {path}.weight. "
                f"elm computes {description.family.model_type} only with the two tied."
            )


def _with_stored_head(description: Description, source: TensorSource) -> Description:
    """As in transformers, a stored `lm_head` that differs from the embeddings is used whatever the config says."""
    if not description.has_tied_head:
        return description
    untied = description.with_head(tied=False)
    head, embeddings = (description.hugging_face_path(name) for name in ("head", "embedding"))
    source = Renamed(source, untied, (head, embeddings))
    if not any(name.startswith(f"{head}.") for name in source.tensors):
        return description
    if f"{head}.weight" in source.tensors and _is_copy(f"{head}.weight", f"{embeddings}.weight", source):
        return description
    notice_once(f"{source.name} stores an lm_head that differs from its embeddings, so the two are not tied.")
    return untied


def _is_copy(head: str, table: str, source: TensorSource) -> bool:
    if table not in source.tensors:
        return True
    rows = source.tensors[table].shape[0]
    pieces = ((slice(start, min(start + 1024, rows)),) for start in range(0, rows, 1024))
    same_shape = source.tensors[head].shape == source.tensors[table].shape
    return same_shape and all(np.array_equal(source.read(head, part), source.read(table, part)) for part in pieces)
