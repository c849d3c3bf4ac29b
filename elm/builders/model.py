"""From the `model`, `loader`, `sharding` and `quantization` sections to a model."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax.numpy as jnp

from elm.builders.mesh import choose_mesh
from elm.checkpoint.adapter import TASK_TYPES, adapter_labels, load_adapter, open_adapter
from elm.checkpoint.easydel import open_easydel
from elm.checkpoint.load import load_weights
from elm.checkpoint.names import with_stored_head
from elm.checkpoint.quantized import stored_plan
from elm.checkpoint.source import TensorSource, fingerprint, open_weights
from elm.config import LoaderConfig, ModelConfig, QuantizationConfig, RunConfig, ShardingConfig, TrainerConfig
from elm.console import notice_once
from elm.errors import ConfigError
from elm.hub import Repository
from elm.layers.weights import initialize, named_weights
from elm.models.base import Model
from elm.models.description import Description, describe, numbered_labels
from elm.models.lora import attach_lora
from elm.models.quantizer import Quantizer, apply_plan
from elm.models.tasks import MODELS
from elm.ops.native.library import available
from elm.ops.runtime import Runtime
from elm.parallel.hardware import has_bf16_units, prepare_process
from elm.parallel.hosts import join_hosts
from elm.parallel.layout import Layout
from elm.parallel.mesh import build_mesh

DTYPES = {"bf16": jnp.dtype(jnp.bfloat16), "fp16": jnp.dtype(jnp.float16), "fp32": jnp.dtype(jnp.float32)}
CLASSIFICATION = "sequence-classification"


def describe_model(config: ModelConfig, labels: tuple[str, ...] | None = None) -> Description:
    """Asking for labels, or an adapter that has a classifier's head, makes a classifier of any checkpoint."""
    adapter, task = None if config.adapter is None else Repository(config.adapter), config.task
    count = len(labels) if labels else config.num_labels
    if config.num_labels not in (None, count):
        raise ConfigError(f"is {config.num_labels}, and the run needs {count}.", "model.num_labels")
    if task == "auto" and (
        count or (adapter and open_adapter(adapter)[0].get("task_type") == TASK_TYPES[CLASSIFICATION])
    ):
        task = "sequence-classification"
    if count and task != CLASSIFICATION:
        raise ConfigError(f"is {task}, which has no labels. Use {CLASSIFICATION}.", "model.task")
    description = describe(Repository(config.name_or_path, config.revision), task, config.config_overrides)
    if description.task != CLASSIFICATION:
        return description
    known = description.labels if adapter is None else adapter_labels(adapter, description)
    return replace(description, labels=labels or (numbered_labels(count) if count and count != len(known) else known))


@dataclass(frozen=True)
class ModelBuilder:
    model: ModelConfig
    loader: LoaderConfig
    sharding: ShardingConfig
    quantization: QuantizationConfig | None
    seed: int
    trainer: TrainerConfig | None = None
    """Given if the model is built to be trained."""
    labels: tuple[str, ...] | None = None
    """Build a classifier with these labels. A stored head of another size is made new."""

    @classmethod
    def of(cls, config: RunConfig, *, training: bool = False) -> Self:
        trainer = config.trainer if training else None
        return cls(config.model, config.loader, config.sharding, config.quantization, config.trainer.seed, trainer)

    @cached_property
    def resolved_sharding(self) -> ShardingConfig:
        """The `sharding` section with `auto` decided. This is the first use of a device."""
        prepare_process()
        join_hosts(self.sharding.distributed)
        if self.sharding.axis_dims != "auto":
            return self.sharding
        names = self.sharding.axis_names
        spread = min(names, key=lambda name: name == "pp")  # Only stages must divide the model.
        any_dims = tuple(-1 if name == spread else 1 for name in names)
        model = replace(self, sharding=self.sharding.model_copy(update={"axis_dims": any_dims})).abstract(adapted=True)
        chosen = choose_mesh(self.sharding, model, self.trainer)
        notice_once(f"Chose sharding.axis_dims={list(chosen.axis_dims)} for [{', '.join(names)}].")
        return chosen

    @cached_property
    def layout(self) -> Layout:
        return Layout(build_mesh(self.resolved_sharding), self.sharding.auto_shard_model)

    @cached_property
    def description(self) -> Description:
        return describe_model(self.model, self.labels)

    @cached_property
    def resolved_loader(self) -> LoaderConfig:
        """The `loader` section with each `auto` decided."""
        dtype = self.loader.dtype
        if dtype == "auto":
            dtype = "bf16" if has_bf16_units(self.layout.mesh.devices.flat[0]) else "fp32"
        attention = "flash" if self.description.architecture.encoder is None else "vanilla"
        if self.loader.attention == "flash" and attention != "flash":
            raise ConfigError("cannot be flash, as this model adds a bias to each score. Use auto.", "loader.attention")
        choices = {"dtype": dtype, "param_dtype": self._storage_for(dtype), "attention": attention}
        chosen = {key: value for key, value in choices.items() if getattr(self.loader, key) == "auto"}
        if chosen:
            notice_once("Chose " + ", ".join(f"loader.{key}={value}" for key, value in chosen.items()) + ".")
        return self.loader.model_copy(update=chosen)

    def _storage_for(self, dtype: str) -> str:
        if self.trainer is not None:
            return "fp32" if self.trainer.lora is None else dtype
        # The CPU kernels widen bf16 as they read it, which gives the same sums from half the bytes.
        config = self.description.config
        is_bf16 = "bfloat16" in (config.get("dtype"), config.get("torch_dtype")) and not self.model.from_scratch
        is_free = self.loader.dtype == "auto" and self._use_kernel
        return "bf16" if is_bf16 and is_free and available(self.layout.platform) else dtype

    @property
    def _use_kernel(self) -> bool:
        return self.quantization is None or self.quantization.use_kernel

    @cached_property
    def source(self) -> TensorSource:
        return open_easydel(self.description.repository) or open_weights(self.description.repository)

    def abstract(self, *, adapted: bool = False) -> Model:
        """The model with shapes in place of weights. Only `config.json` is read."""
        model = self._as_stored(self.description)
        Quantizer(self.quantization).quantize_linears(model, verbose=False)
        if adapted and self.trainer is not None and self.trainer.lora is not None:
            attach_lora(model, self.trainer.lora)
        return model

    def build(self) -> Model:
        description = self.description
        if not self.model.from_scratch:
            stored_plan(description)  # It refuses foreign packed weights before they download.
            description = with_stored_head(description, self.source)
        model, quantizer = self._as_stored(description), Quantizer(self.quantization)
        parameters = sum(math.prod(weight.get_value().shape) for _, weight in named_weights(model))
        if self.model.adapter is not None:
            load_adapter(model, Repository(self.model.adapter))
        if self.model.from_scratch:
            initialize(model, self.layout, self.seed)
            quantizer.quantize_linears(model)
        else:
            # Quantized while abstract, each tensor is packed as it is read.
            resize = bool(self.labels or self.model.num_labels)
            load_weights(quantizer.quantize_linears(model), self.source, resize_head=resize)
            if model.head_parts():
                initialize(model, self.layout, self.seed)
        axes = " ".join(f"{name}={size}" for name, size in self.layout.mesh.shape.items() if size > 1)
        notice_once(
            f"Loaded {self.model.name_or_path}: {model.task}, {parameters / 1e6:,.1f}M parameters, "
            f"on {self.layout.mesh.size} {self.layout.platform} {f'devices ({axes})' if axes else 'device'}."
        )
        return model

    def _as_stored(self, description: Description) -> Model:
        layout, loader = self.layout, self.resolved_loader
        assert loader.attention != "auto"
        dtypes = DTYPES[loader.dtype], DTYPES[loader.param_dtype]
        runtime = Runtime(layout, *dtypes, loader.precision, loader.attention, self._use_kernel)
        model = MODELS[description.task](description, runtime)
        if not self.model.from_scratch:
            apply_plan(model, stored_plan(description))
        return model

    def fingerprint(self) -> str:
        """Changes with the checkpoint's content, and not with its place."""
        parts = [json.dumps(self.description.config, sort_keys=True)]
        parts += [] if self.model.from_scratch else [fingerprint(self.source)]
        parts += [] if self.model.adapter is None else [fingerprint(open_adapter(Repository(self.model.adapter))[1])]
        return hashlib.sha256("".join(parts).encode()).hexdigest()
