"""The models that a merge reads, each with its LoRA adapter applied as it is read."""

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from elm.config.interpolation import escape
from elm.config.validation import find_path
from elm.errors import CheckpointError, ConfigError
from elm.formats.checkpoint import Checkpoint, open_checkpoint
from elm.formats.source import Combined, Places, SafetensorsSource, TensorInfo, TensorSource
from elm.load import load_config
from elm.merging import names

if TYPE_CHECKING:
    from elm.formats.peft.folder import PeftAdapter
    from elm.models.description import Description

_MODULE_WEIGHTS = re.compile(r"\d+_[A-Z]\w+/model\.safetensors")
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")


class MergeInput:
    """One input of a merge. Its tensors have the names and the layout of the `donor`'s."""

    def __init__(
        self, repository: Checkpoint, adapter: "PeftAdapter | None", donor: "MergeInput | None" = None
    ) -> None:
        self.repository, self.adapter, self._donor = repository, adapter, donor
        self.name = repository.name + (f"+{adapter.name}" if adapter else "")
        self.config = repository.config
        self.text_config: dict[str, Any] = self.config.get("text_config") or self.config

    @cached_property
    def labels(self) -> list[str]:
        """A classifier's labels, in the order of its head's rows. Other models' `id2label` is a placeholder."""
        if "Classification" not in str(self.config.get("architectures")):
            return []
        named = self.config.get("id2label") or {}
        trained = self.adapter.labels if self.adapter else None
        return list(trained or (str(named[number]) for number in sorted(named, key=int)))

    @cached_property
    def label_rows(self) -> list[int] | None:
        """For each of the donor's labels, its row in this model's head. None if no row moves."""
        donor = self._donor
        if donor is None or not (self.labels and donor.labels) or self.labels == donor.labels:
            return None
        if len(self.labels) == len(donor.labels) == 1:
            return None
        if sorted(self.labels) != sorted(donor.labels) or len(set(self.labels)) < len(self.labels):
            raise CheckpointError(
                f"{self.name} has the labels {', '.join(self.labels):.200}, but {donor.name} has "
                f"{', '.join(donor.labels):.200}. Classes are merged by name, so give both the same names in id2label."
            )
        if not any(map(names.has_label_rows, self.tensors.values())):
            raise CheckpointError(f"{self.name} orders its labels unlike {donor.name}, but elm cannot find its head.")
        return [self.labels.index(label) for label in donor.labels]

    @cached_property
    def modules(self) -> TensorSource:
        """The tensors of an embedder's modules, such as `Dense`, each named FILE:TENSOR."""
        listed = self.repository.files if "modules.json" in self.repository.files else ()
        places: Places = {}
        for file in sorted(filter(_MODULE_WEIGHTS.fullmatch, listed)):
            source = SafetensorsSource(f"{self.name}/{file}", [self.repository.path(file)])
            places |= {f"{file}:{name}": (source, name) for name in source.tensors}
        return Combined(self.name, places)

    @cached_property
    def description(self) -> "Description | None":
        """None for a family that elm lacks, which merges by names alone. Most merges skip it and its slow imports."""
        from elm.formats.names import with_stored_layout
        from elm.tasks import describe

        try:
            description = describe(self.repository)
        except (CheckpointError, ConfigError):
            return None
        return with_stored_layout(description, self._stored)

    @cached_property
    def complete_config(self) -> dict[str, Any]:
        """The text model's config, with transformers' defaults filled in."""
        from elm.models.config_json import with_defaults

        return with_defaults(self.description.config) if self.description else self.text_config

    @cached_property
    def source(self) -> TensorSource:
        donor = self._donor
        if donor is None or _have_same_names(self._stored, donor.source):
            return self._stored
        if self.description is None or donor.description is None or self.description.family != donor.description.family:
            return self._stored
        from elm.merging.layouts import ConvertedSource

        return ConvertedSource(self._stored, self.description, donor.description)

    @cached_property
    def _stored(self) -> TensorSource:
        if self.repository.is_gguf:
            raise CheckpointError(f"{self.name} is a GGUF file. Make a folder of it first, with `elm export`.")
        source = self.repository.weights
        for name, info in source.tensors.items():
            if info.dtype.name not in _FLOATS and not names.is_buffer(name):
                raise CheckpointError(
                    f"{self.name} holds {name} as {info.dtype}. Merge the models before they are quantized."
                )
        return source

    @cached_property
    def tensors(self) -> dict[str, str]:
        """The stored name of each weight, by its bare name."""
        return {names.bare(name): name for name in sorted(self.source.tensors) if not names.is_buffer(name)}

    @cached_property
    def mtp_tensors(self) -> set[str]:
        """The tensors of a multi-token prediction head. Some families store it as layers after the last."""
        config = self.text_config
        has_layers = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
        depth = config.get("num_hidden_layers") if has_layers else None

        def is_mtp(name: str) -> bool:
            place = names.in_layer(name)
            return names.is_multi_token_head(name) or bool(depth and place and place.layer >= depth)

        return set(filter(is_mtp, self.tensors.values()))

    @cached_property
    def towers(self) -> set[str]:
        """The tensors beside a multimodal model's text model."""
        stored = set(self.tensors.values()) - self.mtp_tensors
        if any("language_model." in name for name in stored):
            return {name for name in stored if not names.is_text(name)}
        # Idefics3 and Qwen2-VL have other names for their text model.
        description = self.description if "vision_config" in self.config else None
        return set(filter(description.is_in_tower, stored)) if description else set()

    @cached_property
    def stacks(self) -> dict[str, list[list[names.InLayer]]]:
        """The tensors of each layer of each stack."""
        found: dict[str, dict[int, list[names.InLayer]]] = {}
        stored = (name for name in self.tensors.values() if name not in self.mtp_tensors)
        for place in filter(None, map(names.in_layer, stored)):
            found.setdefault(names.bare(place.stack), {}).setdefault(place.layer, []).append(place)
        for stack, layers in found.items():
            if gap := next((f"{stack}.{layer}" for layer in range(len(layers)) if layer not in layers), None):
                raise CheckpointError(f"{self.name} has no tensors for {gap}, though it has later layers.")
        return {stack: [layers[layer] for layer in range(len(layers))] for stack, layers in found.items()}

    def find(self, name: str) -> str:
        """Return the stored name for `name`. If a model stores no `lm_head`, that is its embeddings."""
        if found := self.tensors.get(names.bare(name)):
            return found
        if name in self.modules.tensors:
            return name
        is_table = names.is_embedding(name) or (names.is_head(name) and name.endswith(".weight"))
        if is_table and (found := next(filter(names.is_embedding, self.tensors.values()), None)):
            return found
        raise CheckpointError(f"{self.name} has no {name}, which another model has. Are they of one architecture?")

    def find_adapted(self, name: str) -> str:
        """Return the stored name of the tensor that PEFT calls `name`, or "" if there is none."""
        if (found := self.tensors.get(names.bare(name), "")) or self.description is None:
            return found
        from elm.merging.layouts import common_name

        return self._by_common_name.get(common_name(self.description, name), "")

    @cached_property
    def _by_common_name(self) -> dict[str, str]:
        from elm.merging.layouts import common_name

        description = (self._donor and self._donor.description) or self.description
        assert description is not None
        return {common_name(description, name): name for name in self.tensors.values()}

    def info(self, name: str) -> TensorInfo:
        return self.modules.tensors.get(name) or self.source.tensors[name]

    def read(self, name: str) -> np.ndarray:
        if name in self.modules.tensors:
            return self.modules.read(name)
        value = self.source.read(name)
        value = value if self.lora is None else self.lora.applied(name, value)
        return value[self.label_rows] if self.label_rows and names.has_label_rows(name) else value

    @cached_property
    def lora(self) -> "_AppliedAdapter | None":
        return _AppliedAdapter(self.adapter, self) if self.adapter else None


def _have_same_names(*sources: TensorSource) -> bool:
    """Whether their names differ only in numbers, in buffers, or in that a tied model stores no `lm_head`."""
    first, second = ({re.sub(r"\.\d+\.", ".", names.bare(name)) for name in source.tensors} for source in sources)
    differences = {name for name in first ^ second if not names.is_buffer(name)}
    return all(map(names.is_head, differences)) and (differences <= first or differences <= second)


class _AppliedAdapter:
    """A PEFT LoRA adapter that is known to fit `model`."""

    def __init__(self, repository: "PeftAdapter", model: MergeInput) -> None:
        from elm.formats.peft.folder import name_in_base, rank_and_scale

        config, self._source = repository.config, repository.weights
        self._factors: dict[str, tuple[str, str, bool, float]] = {}
        self._replacements: dict[str, str] = {}
        tensors = self._source.tensors
        for name, (shape, _) in tensors.items():
            plain = name_in_base(name)
            factor = _FACTOR.fullmatch(plain)
            target = model.find_adapted(f"{factor[1]}.weight" if factor else plain)
            if factor is None:
                self._replacements[target] = name
            else:
                a, b = (re.sub(r"[AB](?=(\.weight)?$)", half, name) for half in "AB")
                transposed = bool(factor[2] or config.get("fan_in_fan_out"))
                self._factors[target] = (a, b, transposed, rank_and_scale(config, factor[1])[1])
                of_a, of_b = (tensors[half].shape if half in tensors else () for half in (a, b))
                product = of_b[:1] + of_a[1:] if of_a and of_b[1:] == of_a[:1] else ()
                shape = product[::-1] if transposed else product
            if not target or shape != model.info(target).shape:
                raise CheckpointError(f"{repository.name} holds {name}, which does not fit {model.repository.name}.")

    def applied(self, name: str, value: np.ndarray) -> np.ndarray:
        if name in self._replacements:
            value = self._source.read(self._replacements[name]).astype(value.dtype)
        if name not in self._factors:
            return value
        a, b, transposed, scale = self._factors[name]
        from elm.formats.tensors import LowRank

        a_values, b_values = (self._source.read(factor).astype(np.float32) for factor in (a, b))
        change = LowRank(b_values.T, scale * a_values.T) if transposed else LowRank(a_values, scale * b_values)
        return change.merged(value).astype(value.dtype)


def _open_adapter(name: str, revision: str | None = None) -> "PeftAdapter":
    from elm.formats.peft.folder import PeftAdapter

    return PeftAdapter(name, revision)


def _opened(folder: Checkpoint) -> tuple[Checkpoint, "PeftAdapter | None"]:
    """Return the model and any adapter that the folder of a run or an adapter stands for."""
    model = load_config({"model": {"name_or_path": escape(folder.name)}}).model
    adapter = _open_adapter(model.adapter) if model.adapter else None
    made = adapter and adapter.origin
    if model.checkpoint or model.config_overrides or (made and made.quantization):
        raise CheckpointError(
            f"{folder.name} holds only a part of its model's weights. "
            f"Write them all with `elm export {model.checkpoint or model.adapter} --out FOLDER`, and merge that."
        )
    return open_checkpoint(model.name_or_path, model.revision), adapter


class MergeInputs:
    """Opens each `path[@revision][+lora]` once, however it is written. The first input is the donor.

    Paths are also looked up in `folder`, which holds the merge file.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.opened: dict[tuple[Checkpoint, PeftAdapter | None], MergeInput] = {}

    def __getitem__(self, reference: str) -> MergeInput:
        model, _, adapter = (reference, "", "") if self._is_folder(reference) else reference.partition("+")
        base, lora = open_checkpoint(*self._located(model)), _open_adapter(*self._located(adapter)) if adapter else None
        if lora is None and base.is_local and "config.json" not in base.files:
            base, lora = _opened(base)
        if lora is not None and base.revision is None and not base.is_local:
            base = open_checkpoint(base.name, lora.base_revision(base.name, None))
        key = base, lora
        if key not in self.opened:
            self.opened[key] = MergeInput(*key, donor=next(iter(self.opened.values()), None))
        return self.opened[key]

    def _is_folder(self, text: str) -> bool:
        return (path := Path(find_path(text, self._folder))).is_absolute() and path.is_dir()

    def _located(self, text: str) -> tuple[str, str | None]:
        name, _, revision = (text, "", "") if self._is_folder(text) else text.partition("@")
        if self._is_folder(name):
            return str(Path(find_path(name, self._folder)).resolve()), None
        return name, revision or None
