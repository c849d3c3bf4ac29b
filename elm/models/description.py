"""What a checkpoint holds, as far as its `config.json` tells. No weights are read."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from elm.console import notice_once
from elm.data.tokenizer import NewTokens
from elm.errors import CheckpointError, ConfigError
from elm.layers.architecture import Architecture
from elm.layers.spec import ModelSpec
from elm.models.config_json import (
    config_fields,
    name_unread_settings,
    refuse_general_settings,
    with_defaults,
    with_overrides,
)
from elm.models.family import TEXT_CONFIG, Family, Wrapper, families, refuse_unless, text_path, wrappers
from elm.models.rules import Rule
from elm.models.sentence_transformers import DenseSpec
from elm.models.vision import MODULE, Vision
from elm.ops.runtime import DropoutRates

if TYPE_CHECKING:
    from elm.formats.checkpoint import Checkpoint
    from elm.formats.peft.folder import PeftAdapter
    from elm.runs.checkpoint import RunStep
    from elm.tasks.base import Task

# transformers' values of `problem_type`.
SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


class Storage(NamedTuple):
    """What can be learned only from the checkpoint's tensors."""

    names: Mapping[str, str]
    """Each tensor's stored name, by its usual one."""
    relaid: frozenset[str]
    """The parameters that are stored by the family's `alternatives`."""


@dataclass(frozen=True)
class Description:
    """A model's architecture and task, and how its modules are named in its checkpoint."""

    family: Family
    spec: ModelSpec
    task: "Task"
    checkpoint: "Checkpoint" = field(compare=False)
    config: dict[str, Any] = field(compare=False)
    """`config.json` with `model.config_overrides`. For a wrapper, it is what the text model would have by itself."""
    wrapper: Wrapper | None = field(default=None, compare=False)
    adapter: "PeftAdapter | None" = field(default=None, compare=False)
    step: "RunStep | None" = field(default=None, compare=False)
    storage: Storage | None = field(default=None, compare=False)
    """None until the weights are opened."""
    vision: Vision | None = None
    """Set if the model reads images."""
    labels: tuple[str, ...] = ()
    """A classifier's labels, in the order of its outputs."""
    dense: tuple[DenseSpec, ...] = ()
    """An embedder's layers after its pooling."""
    tokens: NewTokens = field(default=NewTokens(), compare=False)
    head_copies_table: bool = False
    """True if `lm_head` was untied for an adapter, and starts as a copy of the embeddings."""

    @property
    def is_decoder(self) -> bool:
        return self.task.continues_prompt

    @property
    def generates(self) -> bool:
        return self.task.generates

    @property
    def has_tied_head(self) -> bool:
        """Whether the embeddings also serve as `lm_head`."""
        return self.generates and self.spec.head.tied

    def with_head(self, **changes: Any) -> "Description":
        return replace(self, spec=replace(self.spec, head=replace(self.spec.head, **changes)))

    @property
    def reads_media(self) -> bool:
        return self.vision is not None or self.spec.audio is not None

    @property
    def task_wrapper(self) -> Wrapper | None:
        """The wrapper, if transformers has a class of it for the task."""
        return self.wrapper if self.wrapper and self.task.class_in(self.wrapper.classes) else None

    @cached_property
    def stored_config(self) -> dict[str, Any]:
        """`config` before any overrides."""
        return self.wrapper.unwrap(self.checkpoint.config) if self.wrapper else self.checkpoint.config

    @property
    def overridden(self) -> bool:
        return self.config != self.stored_config

    @cached_property
    def stored_depth(self) -> int:
        """The number of layers before any overrides."""
        depth = len(self.spec.blocks)
        return with_defaults(self.stored_config).get("num_hidden_layers", depth) if self.overridden else depth

    @cached_property
    def names(self) -> dict[str, str]:
        """The Hugging Face path of each module outside a tower, by its path in elm."""
        dense = {f"dense.{index}": f"{spec.folder}.linear" for index, spec in enumerate(self.dense)}
        return {**self.task.head_names, **self.family.names, **dense}

    def rule(self, parameter: str) -> Rule | None:
        if self.vision is not None and parameter.startswith(f"{MODULE}."):
            return self.vision.rules.get(parameter.removeprefix(f"{MODULE}."))
        is_relaid = self.storage is not None and parameter in self.storage.relaid
        return self.family.alternatives()[parameter] if is_relaid else self.family.rules.get(parameter)

    def usual_name(self, stored: str) -> str:
        """Return what the text model's published checkpoints call a tensor or a module."""
        if self.wrapper and self.vision and self.is_in_tower(stored):
            return self.wrapper.tower_path(stored)
        name = text_path(stored) if self.wrapper else stored
        for other in self.family.other_prefixes:
            if name.startswith(f"{other}."):
                name = self.family.prefix + name.removeprefix(other)
        for pattern, published in self.family.renames.items():
            name = re.sub(pattern, published, name)
        return name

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
        patterns = [*self.family.carried, *(rf"layers\.{self.stored_depth + index}" for index in range(count))]
        bare = name.removeprefix(f"{self.family.prefix}.")
        return self.is_in_idle_tower(name) or any(re.fullmatch(rf"({pattern})(\..*)?", bare) for pattern in patterns)

    def hugging_face_path(self, path: str) -> str:
        """Translate the path of a module or a parameter by the longest prefix that the family names."""
        names = self.names
        if self.vision is not None and path.startswith(f"{MODULE}."):
            names, path = dict(self.vision.names), path.removeprefix(f"{MODULE}.")
        if not (starts := [name for name in names if f"{path}.".startswith(f"{name}.")]):
            raise CheckpointError(f"The family {self.family.model_type} has no name for {path}. Add it to its names.")
        start = max(starts, key=len)
        return self.in_checkpoint(names[start] + path.removeprefix(start))

    def peft_path(self, path: str) -> str:
        """Return the path of a module or a parameter in a loaded transformers model, which is how PEFT names it."""
        for pattern, held in self.family.held.items():
            path = re.sub(pattern, held, path)
        return self.task_wrapper.module_path(path, self.task.is_headless) if self.task_wrapper else path

    def path_variants(self, path: str) -> set[str]:
        """Return the path as the checkpoint has it, and as PEFT has it."""
        return {path, self.peft_path(path)}

    def in_checkpoint(self, path: str) -> str:
        """Drop the family's prefix for a model without a head."""
        return path.removeprefix(f"{self.family.prefix}.") if self.task.is_headless else path


def read_description(checkpoint: "Checkpoint", task: "Task", overrides: dict[str, Any] | None = None) -> Description:
    """Read what is the same for every task. `Task.describe` adds the rest."""
    written = checkpoint.config
    try:
        wrapper = wrappers().get(str(written.get("model_type")))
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
            name_unread_settings(checkpoint.name, config, fields)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.name} cannot be loaded: {error}") from error
    except KeyError as error:
        raise CheckpointError(f"{checkpoint.name}/config.json lacks the key {error}.") from error
    return Description(family, spec, task, checkpoint, config, wrapper, vision=vision)


def numbered_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


def _family(config: dict[str, Any], wrapper: Wrapper | None) -> Family:
    model_type = config.get("model_type")
    if wrapper is not None:
        inside = [name for name, family in families().items() if wrapper in family.wrappers]
        if model_type not in inside:
            raise CheckpointError(
                f"its {TEXT_CONFIG} is of the type {json.dumps(model_type)}. "
                f"Inside {wrapper.model_type}, elm supports {', '.join(inside)}."
            )
    if not isinstance(model_type, str) or model_type not in families():
        keys = set(config)
        kind = ", a vision model" if keys & {"vision_config", "image_size", "num_channels"} else ""
        kind = ", a speech model" if keys & {"audio_config", "num_mel_bins", "conv_stride"} else kind
        raise CheckpointError(
            f"its model_type is {json.dumps(model_type)}{kind}. elm supports {', '.join([*families(), *wrappers()])}."
        )
    return families()[model_type]


_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
# This rate belongs to the head of a task that elm does not have.
_OTHER_TASKS = {"summary_first_dropout"}


def dropout_rates(description: Description) -> DropoutRates:
    config, name = with_defaults(description.config), description.checkpoint.name
    keys = {site: (key,) if isinstance(key, str) else key for site, key in description.family.dropout.items()}
    rates = {}
    for site, site_keys in keys.items():
        if (key := next((key for key in site_keys if config.get(key) is not None), None)) is None:
            continue
        if not isinstance(rate := config[key], int | float) or not 0 <= rate < 1:
            raise ConfigError(f"needs rates from 0 to below 1, but {name} has {key}={rate}.", "trainer.dropout")
        rates[site] = float(rate)
    _refuse_others(description, config, {key for site_keys in keys.values() for key in site_keys})
    if not any(rates.values()):
        notice_once(f"trainer.dropout has no effect, as all rates of {name} are 0. model.config_overrides sets them.")
    return DropoutRates(**rates)


def _refuse_others(description: Description, config: Mapping[str, Any], applied: set[str]) -> None:
    name, fields = description.checkpoint.name, config_fields(description.family)
    if description.wrapper and description.vision:
        config = {**config, "vision_config": with_defaults(description.checkpoint.config)["vision_config"]}
    others = {key: rate for key, rate in _rates_in(config) if key not in applied | _OTHER_TASKS}
    stray = [key for key in others if fields and "." not in key and key not in fields]
    if stray:
        notice_once(
            f"{name} sets {', '.join(stray)}, which {config['model_type']} does not have, here or in transformers."
        )
    if key := next((key for key in others if key not in stray), None):
        remedy = "Turn trainer.dropout off" if "." in key else f"Set model.config_overrides.{key}=0 to train without it"
        raise ConfigError(f"cannot apply {key}={others[key]} of {name}. {remedy}.", "trainer.dropout")


def _rates_in(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in config.items():
        if isinstance(value, dict) and str(key).endswith("_config"):
            yield from _rates_in(value, f"{prefix}{key}.")
        elif _RATE.search(key) and isinstance(value, int | float) and value:
            yield prefix + key, value
