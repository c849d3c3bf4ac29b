"""The one interface to a stored model: its config, its tokenizer's files, its tensors, and where it came from.

`open_checkpoint` chooses the format. A checkpoint reads each of these once, when it is first needed, and the model's
`Description` carries it to all the code that needs it.
"""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from elm.hub import Repository
from elm.provenance import Origin, Source, origin_of

if TYPE_CHECKING:
    from elm.formats.source import TensorSource
    from elm.models.base import Model
    from elm.models.quantizer import QuantPlan


class Checkpoint(Repository):
    """A Hugging Face folder or repository, with weights as safetensors or as EasyDeL writes them.

    `GgufFile`, `PeftAdapter` and `RunStep` override what differs in their formats.
    """

    is_gguf = False

    @cached_property
    def config(self) -> dict[str, Any]:
        """`config.json`, as it was written."""
        return self.read_mapping("config.json")

    @cached_property
    def weights(self) -> "TensorSource":
        """The tensors under their stored names. They are downloaded unless they are on disk."""
        from elm.formats.easydel import open_easydel
        from elm.formats.source import open_safetensors

        return open_easydel(self) or open_safetensors(self)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes with the weights, but not with their location."""
        from elm.formats.source import fingerprint

        return fingerprint(self.weights)

    @cached_property
    def origin(self) -> Origin | None:
        """What elm made it from, or None if elm did not write it."""
        return origin_of(self)

    def as_source(self, fingerprint: str | None = None, revision: str | None = None) -> Source:
        """Return the entry for this checkpoint in the `Origin` of something that is made from it."""
        if not self.is_on_hub:
            return Source(name=Path(self.name).name, fingerprint=fingerprint, origin=self.origin)
        return Source(
            name=self.name, commit=self.commit, revision=revision, fingerprint=fingerprint, origin=self.origin
        )

    def packed_layers(self, model: "Model", weights: "TensorSource | None") -> "QuantPlan":
        """Return the layers that are stored packed. Without `weights`, those that the config implies."""
        from elm.formats.packed import importer_of

        importer = importer_of(model.description)
        return {} if importer is None else importer.plan(model, weights)

    def with_hugging_face_names(self, abstract: Callable[[], "Model"], weights: "TensorSource") -> "TensorSource":
        """Return `weights` under Hugging Face's names. A format with other names needs the abstract model for that."""
        return weights

    def with_config(self, config: dict[str, Any]) -> Self:
        """Return a copy that has `config` in place of its `config.json`."""
        changed = copy(self)
        vars(changed)["config"] = config
        return changed


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """Open a folder, a hub id, or a GGUF file on disk or on the hub. Nothing is read yet."""
    if not names_gguf_file(name):
        return Checkpoint(name, revision)
    from elm.formats.gguf.checkpoint import GgufFile

    return GgufFile(name, revision)


def names_gguf_file(name: str) -> bool:
    is_repository = Path(name).is_dir() or (name.count("/") == 1 and not Path(name).exists())  # As OWNER/NAME.gguf is.
    return name.lower().endswith(".gguf") and not is_repository
