"""`elm.json`, which records where a folder of weights came from. It may be published, so it holds no local paths."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from elm.errors import CheckpointError
from elm.hub import Repository

RECORD_FILE = "elm.json"
RUN_FILE = "run.json"
PIPELINE_FILE = "pipeline.json"
ROWS_FILE = "rows.jsonl"
STAGE_FILE = ".stage.json"
EARLIER = "earlier"
"""The subfolder of a run or a pipeline to which replaced results move."""
FORMAT_VERSION = 1
ROUNDING_KEYS = {"dtype", "block_size", "pattern", "simulate"}
"""The keys of `quantization` that decide the weights' values. The others affect only computation."""
_BITS = {"int8": 8, "fp8": 8, "nf4": 4, "int4": 4, "mxfp4": 4, "ternary": 2, "binary": 1}


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)  # Most commands read no record.


class Source(_Stored):
    """A model or an adapter that a result was made from."""

    name: str
    """A hub id, or the last part of a local path."""
    commit: str | None = None
    """The hub commit, or None for a local source."""
    revision: str | None = None
    """The branch or tag that named the commit."""
    fingerprint: str | None = None
    origin: "Origin | None" = None
    """Its origin, if elm wrote it."""


class Origin(_Stored):
    """What a folder is, and what it was made from."""

    kind: Literal["model", "adapter", "merge", "gguf"]
    bases: tuple[Source, ...] = ()
    """The base models. Only a merge has several, and an adapter's is the model that it adapts."""
    adapters: tuple[Source, ...] = ()
    """The adapters that were merged in, kept beside packed weights, or trained further."""
    from_scratch: bool = False
    step: int | None = None
    """The training step of these weights. None if elm only converted or merged them."""
    quantization: dict[str, Any] | None = None
    """The `quantization` section that it was trained with."""
    param_dtype: Literal["bf16", "fp16", "fp32"] | None = None
    """With `quantization`, the dtype from which the run quantized its weights."""
    packed_bits: int | None = None
    """The bit width, if its weights are quantized ones plus what was trained on top of them."""

    @property
    def hub_bases(self) -> list[str]:
        """The nearest ancestors that are on the hub."""
        if self.from_scratch:
            return []
        nearest = ([base.name] if base.commit else base.origin.hub_bases if base.origin else [] for base in self.bases)
        return list(dict.fromkeys(name for names in nearest for name in names))

    @property
    def is_trained(self) -> bool:
        """Whether elm trained it, or anything that it was made from."""
        sources = (*self.bases, *self.adapters)
        return self.step is not None or any(source.origin.is_trained for source in sources if source.origin)

    def includes(self, adapter: str) -> bool:
        """Whether the adapter with this fingerprint is part of the weights already."""
        earlier = (base.origin.includes(adapter) for base in self.bases if base.origin)
        return any(source.fingerprint == adapter for source in self.adapters) or any(earlier)


class Record(Origin):
    format_version: int = FORMAT_VERSION
    files: dict[str, str] = {}
    """The SHA-256 of each file that elm wrote."""


def bits_of(dtype: str) -> int | None:
    """Return the bit width of a `quantization.dtype`, or None for `none`."""
    return _BITS.get(dtype)


def origin_of(repository: Repository) -> Origin | None:
    """Return None if elm did not write the repository."""
    record = record_of(repository)
    return record and Origin(**{name: getattr(record, name) for name in Origin.model_fields})


def record_of(repository: Repository) -> Record | None:
    if RECORD_FILE not in repository.files:
        return _record_from_run(Path(repository.name)) if repository.is_local else None
    stored = repository.read_json(RECORD_FILE)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(f"{repository.name} was written by a newer elm. Upgrade to use it.")
    try:
        return Record.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise CheckpointError(f"{repository.name}/{RECORD_FILE} is damaged: {place}: {first['msg']}.") from error


def _record_from_run(folder: Path) -> Record | None:
    """Derive the record of a result of elm 0.1, which wrote none, from its run's `run.json`."""
    if folder.name not in ("model", "adapter"):
        return None
    try:
        run = json.loads((folder.parent / RUN_FILE).read_bytes())
        identity, step = run["identity"], run.get("best_step") or run["exported_step"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    inside = f"{folder.name}/"
    files = {name.removeprefix(inside): sha for name, sha in run.get("results", {}).items() if name.startswith(inside)}
    section = {key.partition(".")[2]: value for key, value in identity.items() if key.startswith("quantization.")}
    return Record(
        kind="model" if folder.name == "model" else "adapter",
        from_scratch=bool(identity.get("model.from_scratch")),
        step=step,
        quantization=section or None,
        param_dtype=identity.get("loader.param_dtype") if section else None,
        packed_bits=bits_of(section.get("dtype", "none")) if identity.get("trainer.lora") else None,
        files=files,
    )
