"""What a checkpoint holds, from its `config.json` alone."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from elm.console import notice_once
from elm.data.tokenizer import NewTokens
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.layers.architecture import Architecture
from elm.layers.spec import ModelSpec
from elm.models.config_json import (
    config_fields,
    name_unread_settings,
    refuse_general_settings,
    with_defaults,
    with_overrides,
)
from elm.models.dense import DenseSpec, readable_dense
from elm.models.detection import detect_task, labels_for
from elm.models.family import Family, families, refuse_unless, wrappers
from elm.models.rules import Rule
from elm.models.vision import MODULE, Vision
from elm.models.wrapper import TEXT_CONFIG, Wrapper, text_path


class Storage(NamedTuple):
    """What only the checkpoint's tensors tell."""

    names: Mapping[str, str]
    """Each tensor's stored name, by its usual one."""
    relaid: frozenset[str]
    """The parameters that are stored by the family's `alternatives`."""


@dataclass(frozen=True)
class Description:
    family: Family
    spec: ModelSpec
    task: str
    repository: Repository = field(compare=False)
    config: dict[str, Any] = field(compare=False)
    """`config.json` as it was written. Of a wrapper, it is what the text model would have by itself."""
    labels: tuple[str, ...] = ()
    """A classifier's, in the order of its outputs."""
    transposed: bool = False
    """Whether the checkpoint stores the blocks' matrices as [in, out]."""
    head_copies_table: bool = False
    """Whether the head was untied for an adapter, and starts as a copy of the checkpoint's token table."""
    overridden: bool = field(default=False, compare=False)
    """Whether `model.config_overrides` changed the config."""
    stored_depth: int = field(default=0, compare=False)
    """The number of layers before `model.config_overrides`."""
    wrapper: Wrapper | None = field(default=None, compare=False)
    wrapper_config: dict[str, Any] = field(default_factory=dict, compare=False)
    """A wrapper's whole `config.json`, as it was written."""
    storage: Storage | None = field(default=None, compare=False)
    """None until the weights are opened."""
    adapted_tower: str | None = field(default=None, compare=False)
    """A tensor with which `model.adapter` changes a tower."""
    vision: Vision | None = None
    """Set where the model reads images."""
    processor_overrides: dict[str, Any] = field(default_factory=dict, compare=False)
    train_vision: bool | str = False
    """As `trainer.train_vision`."""
    dense: tuple[DenseSpec, ...] = ()
    """An embedder's layers after its pooling."""
    tokens: NewTokens = field(default=NewTokens(), compare=False)
    save: Callable[[Any, Path], object] | None = field(default=None, compare=False)
    """What `Model.save_pretrained` calls. The builder sets it, since it knows the tokenizer."""

    @property
    def is_decoder(self) -> bool:
        """Whether it continues its prompt."""
        return self.task in ("causal-lm", "image-text-to-text")

    @property
    def generates(self) -> bool:
        return self.is_decoder or self.task in ("seq2seq", "speech-to-text")

    @property
    def reads_media(self) -> bool:
        return self.vision is not None or self.task == "speech-to-text"

    @property
    def task_wrapper(self) -> Wrapper | None:
        """The wrapper, if transformers has a class of it for the task."""
        return self.wrapper if self.wrapper and self.task in self.wrapper.classes else None

    @property
    def class_name(self) -> str:
        """In transformers, without any wrapper."""
        return self.family.classes["causal-lm" if self.vision and self.wrapper else self.task]

    def rule(self, parameter: str) -> Rule | None:
        if self.vision is not None and parameter.startswith(f"{MODULE}."):
            return self.vision.rules.get(parameter.removeprefix(f"{MODULE}."))
        is_relaid = self.storage is not None and parameter in self.storage.relaid
        return self.family.alternatives()[parameter] if is_relaid else self.family.rules.get(parameter)

    def usual_name(self, stored: str) -> str:
        """What the text model's published checkpoints call a tensor or a module."""
        if self.wrapper and self.vision and self.is_in_tower(stored):
            return self.wrapper.tower_path(stored)
        name = text_path(stored) if self.wrapper else stored
        for other in self.family.other_prefixes:
            if name.startswith(f"{other}."):
                name = self.family.prefix + name.removeprefix(other)
        for pattern, published in self.family.renames.items():
            name = re.sub(pattern, published, name)
        return name

    def is_frozen(self, path: str) -> bool:
        """Whether training leaves the module or weight at this path in elm alone."""
        frozen = {False: f"{MODULE}.", "projector": f"{MODULE}.tower."}.get(self.train_vision)
        return self.wrapper is not None and frozen is not None and path.startswith(frozen)

    def is_in_tower(self, name: str) -> bool:
        return self.wrapper is not None and bool(re.fullmatch(self.wrapper.tower_pattern, name))

    def is_in_idle_tower(self, name: str) -> bool:
        """Whether it is in a part of the towers that the model does not compute."""
        if self.wrapper is None or self.vision is None or not self.is_in_tower(name):
            return self.is_in_tower(name)
        path = self.wrapper.tower_path(name)
        return any(re.fullmatch(rf"model\.({pattern})(\..*)?", path) for pattern in self.vision.unused)

    def is_carried(self, name: str) -> bool:
        """Whether other tools need the tensor even if elm has no use for it."""
        # A multi-token prediction head may be stored as layers after the last.
        count = self.config.get("num_nextn_predict_layers") or self.config.get("num_mtp_layers") or 0
        patterns = [*self.family.carried, *(rf"layers\.{self.stored_depth + at}" for at in range(count))]
        bare = name.removeprefix(f"{self.family.prefix}.")
        return self.is_in_idle_tower(name) or any(re.fullmatch(rf"({pattern})(\..*)?", bare) for pattern in patterns)

    def hugging_face_path(self, path: str) -> str:
        """Translate the path of a module or a parameter by the longest beginning that the family names."""
        names = {**self.family.names, **{f"dense.{at}": f"{each.folder}.linear" for at, each in enumerate(self.dense)}}
        if self.vision is not None and path.startswith(f"{MODULE}."):
            names, path = dict(self.vision.names), path.removeprefix(f"{MODULE}.")
        if not (starts := [name for name in names if f"{path}.".startswith(f"{name}.")]):
            raise CheckpointError(f"The family {self.family.model_type} has no name for {path}. Add it to its names.")
        start = max(starts, key=len)
        return self.in_checkpoint(names[start] + path.removeprefix(start))

    def peft_path(self, path: str) -> str:
        """Where transformers holds a module or a parameter of a loaded model, which is how PEFT names it."""
        for pattern, held in self.family.held.items():
            path = re.sub(pattern, held, path)
        return self.task_wrapper.module_path(path, self.task) if self.task_wrapper else path

    def spellings(self, path: str) -> set[str]:
        """The path in the checkpoint, and in PEFT."""
        return {path, self.peft_path(path)}

    def in_checkpoint(self, path: str) -> str:
        """A model without a head has no prefix."""
        return path.removeprefix(f"{self.family.prefix}.") if self.task == "embedding" else path


def describe(repository: Repository, task: str = "auto", overrides: dict[str, Any] | None = None) -> Description:
    return describe_config(repository, repository.read_json("config.json"), task, overrides)


def describe_config(
    repository: Repository, written: Any, task: str = "auto", overrides: dict[str, Any] | None = None
) -> Description:
    """With `written` in place of the repository's `config.json`."""
    try:
        wrapper = wrappers().get(str(written.get("model_type"))) if isinstance(written, dict) else None
        stored = wrapper.unwrap(written) if wrapper else written
        family = _family(stored, wrapper)
        config = with_overrides(stored, overrides, wrapper) if overrides else stored
        complete = with_defaults(config)
        refuse_unless(complete, **dict.fromkeys(wrapper.unread if wrapper else ()))
        architecture = family.architecture(complete)
        spec = architecture.spec() if isinstance(architecture, Architecture) else architecture
        vision = family.vision(complete) if family.vision else None
        if fields := config_fields(family):
            refuse_general_settings(config, fields, spec.causal)
            name_unread_settings(repository.name, config, fields)
    except CheckpointError as error:
        raise CheckpointError(f"{repository.name} cannot be loaded: {error}") from error
    except KeyError as error:
        raise CheckpointError(f"{repository.name}/config.json lacks the key {error}.") from error
    wanted = task
    if wanted in ("auto", "image-text-to-text") and wrapper and wrapper.vision:
        task = detect_task(repository, config, family, wrapper, wanted) if wanted == "auto" else wanted
        if task in ("causal-lm", "image-text-to-text"):
            vision = _vision(repository.name, wrapper, written, complete, required=wanted != "auto")
            task, spec = ("image-text-to-text", vision.text_spec(spec)) if vision else ("causal-lm", spec)
    else:
        task = detect_task(repository, config, family, wrapper, wanted)
    transposed = isinstance(architecture, Architecture) and architecture.transposed
    depth = len(spec.blocks)
    return Description(
        family,
        spec,
        task,
        repository,
        config,
        labels_for(task, complete),
        transposed,
        overridden=bool(overrides),
        stored_depth=with_defaults(stored).get("num_hidden_layers", depth) if overrides else depth,
        wrapper=wrapper,
        wrapper_config=written if wrapper else {},
        vision=vision,
        dense=readable_dense(repository) if task == "embedding" else (),
    )


def _vision(name: str, wrapper: Wrapper, written: Any, text: dict[str, Any], *, required: bool) -> Vision | None:
    """None, with a notice, if elm cannot compute the tower and it is not `required`."""
    assert wrapper.vision is not None
    try:
        if written.get("vision_config") is None:
            raise CheckpointError("it has no vision_config.")
        return wrapper.vision(with_defaults(written) | {TEXT_CONFIG: text})
    except CheckpointError as error:
        if required:
            raise CheckpointError(f"{name} cannot read images: {error}") from error
        notice_once(f"{name} is loaded for text alone, as {error}")
        return None


def _family(config: Any, wrapper: Wrapper | None) -> Family:
    model_type: Any = config.get("model_type") if isinstance(config, dict) else None
    if wrapper is not None:
        inside = [name for name, family in families().items() if wrapper in family.wrappers]
        if model_type not in inside:
            raise CheckpointError(
                f"its {TEXT_CONFIG} is of the type {json.dumps(model_type)}. "
                f"Inside {wrapper.model_type}, elm supports {', '.join(inside)}."
            )
    if not isinstance(model_type, str) or model_type not in families():
        keys = set(config) if isinstance(config, dict) else set()
        kind = ", a vision model" if keys & {"vision_config", "image_size", "num_channels"} else ""
        kind = ", a speech model" if keys & {"audio_config", "num_mel_bins", "conv_stride"} else kind
        raise CheckpointError(
            f"its model_type is {json.dumps(model_type)}{kind}. elm supports {', '.join([*families(), *wrappers()])}."
        )
    return families()[model_type]
