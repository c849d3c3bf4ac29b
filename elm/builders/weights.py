"""Where a model's weights come from: a folder or a GGUF file, with what new tokens and an adapter change."""

from collections.abc import Callable
from typing import NamedTuple

from elm.errors import ConfigError
from elm.formats.easydel import open_easydel
from elm.formats.grown import Grown
from elm.formats.packed import importer_of
from elm.formats.peft.folder import open_adapter_for
from elm.formats.peft.load import AdaptedBase, changes_to_base
from elm.formats.source import SafetensorsSource, TensorSource, open_weights
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import QuantPlan


class _FileFormat(NamedTuple):
    open: Callable[[Repository], TensorSource]
    packed_layers: Callable[[Model, TensorSource | None], QuantPlan]
    translate: Callable[[Model, TensorSource], TensorSource] | None = None
    """Presents the tensors under Hugging Face's names, if they have others."""


def open_checkpoint(description: Description) -> TensorSource:
    """Downloads the weights, unless they are on disk."""
    return _format_of(description).open(description.repository)


def packed_layers(model: Model, source: TensorSource | None) -> QuantPlan:
    """The layers that the checkpoint stores packed. Without a source, those that its config implies."""
    return _format_of(model.description).packed_layers(model, source)


def tensors_to_load(
    abstract: Callable[[], Model], description: Description, base: TensorSource | None, adapter: str | None
) -> TensorSource | None:
    """`base` with rows for new tokens, any untied head, and the adapter's whole weights. None is from scratch."""
    held: TensorSource = SafetensorsSource("", [])
    if adapter is not None:
        _, held = open_adapter_for(Repository(adapter), description)
    changes = changes_to_base(held, description)
    if base is None:
        if changes:
            raise ConfigError(f"leaves no checkpoint for the adapter's {changes[0]} to change.", "model.from_scratch")
        return None
    if translate := _format_of(description).translate:
        base = translate(abstract(), base)
    if description.tokens.rows:
        base = Grown(abstract(), base)
    if changes or description.head_copies_table:
        base = AdaptedBase(abstract(), base, held)
    return base


def _format_of(description: Description) -> _FileFormat:
    if not description.repository.is_gguf:
        return _FileFormat(lambda folder: open_easydel(folder) or open_weights(folder), _packed_by_config)
    from elm.formats.gguf.source import GgufSource, StoredBytes, gguf_plan

    return _FileFormat(StoredBytes, lambda model, _: gguf_plan(model), GgufSource)


def _packed_by_config(model: Model, source: TensorSource | None) -> QuantPlan:
    importer = importer_of(model.description)
    return {} if importer is None else importer.plan(model, source)
