"""From the `model`, `loader`, `sharding` and `quantization` sections to a model."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp

from elm.checkpoint.adapter import load_adapter, open_adapter
from elm.checkpoint.load import load_weights
from elm.checkpoint.source import TensorSource, fingerprint, open_weights
from elm.config import LoaderConfig, ModelConfig, QuantizationConfig, RunConfig, ShardingConfig
from elm.console import notice_once
from elm.errors import ConfigError
from elm.hub import Repository
from elm.layers.weights import initialize
from elm.models.base import Model
from elm.models.causal_lm import CausalLM
from elm.models.description import Description, describe
from elm.ops.runtime import Runtime
from elm.parallel.hardware import has_bf16_units, prepare_process
from elm.parallel.layout import Layout
from elm.parallel.mesh import build_mesh

DTYPES = {"bf16": jnp.dtype(jnp.bfloat16), "fp16": jnp.dtype(jnp.float16), "fp32": jnp.dtype(jnp.float32)}


@dataclass(frozen=True)
class ModelBuilder:
    model: ModelConfig
    loader: LoaderConfig
    sharding: ShardingConfig
    quantization: QuantizationConfig | None
    seed: int
    weights_train: bool = False

    @classmethod
    def of(cls, config: RunConfig, *, weights_train: bool = False) -> Self:
        return cls(
            config.model, config.loader, config.sharding, config.quantization, config.trainer.seed, weights_train
        )

    @cached_property
    def layout(self) -> Layout:
        prepare_process()
        return Layout(build_mesh(self.sharding), self.sharding.auto_shard_model)

    @cached_property
    def description(self) -> Description:
        return describe(Repository(self.model.name_or_path, self.model.revision), self.model.task)

    @cached_property
    def resolved_loader(self) -> LoaderConfig:
        """The `loader` section with each `auto` decided."""
        dtype = self.loader.dtype
        if dtype == "auto":
            dtype = "bf16" if has_bf16_units(self.layout.mesh.devices.flat[0]) else "fp32"
        choices = {"dtype": dtype, "param_dtype": "fp32" if self.weights_train else dtype, "attention": "flash"}
        chosen = {key: value for key, value in choices.items() if getattr(self.loader, key) == "auto"}
        if chosen:
            notice_once("Chose " + ", ".join(f"loader.{key}={value}" for key, value in chosen.items()) + ".")
        return self.loader.model_copy(update=chosen)

    @cached_property
    def source(self) -> TensorSource:
        return open_weights(self.description.repository)

    def abstract(self) -> Model:
        """The model with shapes in place of weights. Only `config.json` is read."""
        layout, description, loader = self.layout, self.description, self.resolved_loader
        assert loader.attention != "auto"
        if self.quantization is not None:
            raise ConfigError("is not supported yet.", "quantization")
        runtime = Runtime(layout, DTYPES[loader.dtype], DTYPES[loader.param_dtype], loader.precision, loader.attention)
        return CausalLM(description, runtime)

    def build(self) -> Model:
        model = self.abstract()
        if self.model.adapter is not None:
            load_adapter(model, Repository(self.model.adapter))
        if self.model.from_scratch:
            initialize(model, self.layout, self.seed)
        else:
            load_weights(model, self.source)
        axes = " ".join(f"{name}={size}" for name, size in self.layout.mesh.shape.items() if size > 1)
        notice_once(
            f"Loaded {self.model.name_or_path}: {model.task}, "
            f"{sum(weight.size for weight in jax.tree.leaves(model)) / 1e6:,.1f}M parameters, "
            f"on {self.layout.mesh.size} {self.layout.platform} {f'devices ({axes})' if axes else 'device'}."
        )
        return model

    def fingerprint(self) -> str:
        """Changes with the checkpoint's content, and not with its place."""
        parts = [json.dumps(self.description.config, sort_keys=True)]
        parts += [] if self.model.from_scratch else [fingerprint(self.source)]
        parts += [] if self.model.adapter is None else [fingerprint(open_adapter(Repository(self.model.adapter))[1])]
        return hashlib.sha256("".join(parts).encode()).hexdigest()
