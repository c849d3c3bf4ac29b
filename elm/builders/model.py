"""From the `model`, `loader`, `sharding` and `quantization` sections to a plan, and from that to a model."""

import hashlib
import json
import math
from dataclasses import dataclass, replace

import jax.numpy as jnp

from elm.builders.description import describe_model
from elm.builders.loader import resolve_loader
from elm.builders.mesh import announce_mesh, inference_mesh, initial_layout, layout_of
from elm.checkpoint.adapted_base import AdaptedBase, changes_to_base
from elm.checkpoint.adapter import load_adapter, open_adapter, open_adapter_for, require_trainable
from elm.checkpoint.carried import announce_towers
from elm.checkpoint.easydel import open_easydel
from elm.checkpoint.importers import importer_of
from elm.checkpoint.load import load_weights
from elm.checkpoint.names import as_stored
from elm.checkpoint.source import TensorSource, fingerprint, open_weights
from elm.config import LoaderConfig, LoraConfig, ModelConfig, QuantizationConfig, RunConfig
from elm.console import notice_once
from elm.errors import ConfigError
from elm.hub import Repository
from elm.layers.initialize import initialize
from elm.layers.weights import Buffer, named_weights
from elm.models.base import Model
from elm.models.description import Description
from elm.models.lora import attach_lora
from elm.models.quantizer import Quantizer, apply_plan
from elm.models.tasks import model_class
from elm.ops.runtime import Runtime
from elm.parallel.layout import Layout

DTYPES = {"bf16": jnp.dtype(jnp.bfloat16), "fp16": jnp.dtype(jnp.float16), "fp32": jnp.dtype(jnp.float32)}


@dataclass(frozen=True)
class ModelPlan:
    """A model with every `auto` decided."""

    config: ModelConfig
    description: Description
    loader: LoaderConfig
    quantization: QuantizationConfig | None
    layout: Layout
    seed: int
    resize_head: bool
    """Whether a stored classifier's head of another size is made new, and not refused."""
    offload_activations: bool = False

    def abstract(self, lora: LoraConfig | None = None) -> Model:
        """The model with shapes in place of weights."""
        model = self._as_stored(self.description)
        Quantizer(self.quantization).quantize_linears(model, verbose=False)
        if lora is not None:
            attach_lora(model, lora)
        return model

    def build(self) -> Model:
        description, source = self.description, None
        if not self.config.from_scratch:
            importer = importer_of(description)  # Refuses an unknown packing before the weights download.
            if importer is not None and importer.rounds_activations:
                notice_once(f"{description.repository.name} also asks for 8-bit activations. elm does not round them.")
            source = open_checkpoint(description)
            description = as_stored(description, source)
            announce_towers(description)
        if self.config.adapter is not None:
            source = self._with_adapter(Repository(self.config.adapter), description, source)
        model = self._as_stored(description, source)
        parameters = count_parameters(model)
        if self.config.adapter is not None:
            load_adapter(model, Repository(self.config.adapter))
        quantizer = Quantizer(self.quantization)
        if source is None:
            initialize(model, self.layout, self.seed)
            quantizer.quantize_linears(model)
        else:
            # Quantizing the abstract model first packs each tensor as it is read.
            load_weights(quantizer.quantize_linears(model), source, resize_head=self.resize_head)
            if model.head_parts():
                initialize(model, self.layout, self.seed)
        notice_once(
            f"Loaded {self.config.name_or_path}: {model.task}, {parameters / 1e6:,.1f}M parameters, "
            f"on {_devices_of(self.layout)}."
        )
        return model

    def fingerprint(self) -> str:
        """Changes with the checkpoint's content, and not with its place. It downloads the weights."""
        parts = [json.dumps(self.description.config, sort_keys=True)]
        if not self.config.from_scratch:
            parts.append(fingerprint(open_checkpoint(self.description)))
        if self.config.adapter is not None:
            _, adapter = open_adapter(Repository(self.config.adapter))
            parts.append(fingerprint(adapter))
        return hashlib.sha256("".join(parts).encode()).hexdigest()

    def _with_adapter(
        self, repository: Repository, description: Description, base: TensorSource | None
    ) -> TensorSource | None:
        config, adapter = open_adapter_for(repository, description)
        changes = changes_to_base(adapter, description)
        if not changes and not description.head_copies_table:
            return base
        if base is not None:
            return AdaptedBase(self._as_stored(description), base, config, adapter)
        if changes:
            raise ConfigError(f"leaves no checkpoint for the adapter's {changes[0]} to change.", "model.from_scratch")
        return None

    def _as_stored(self, description: Description, source: TensorSource | None = None) -> Model:
        loader = self.loader
        assert loader.attention != "auto"
        use_kernel = self.quantization is None or self.quantization.use_kernel
        dtypes = DTYPES[loader.dtype], DTYPES[loader.param_dtype]
        runtime = Runtime(
            self.layout, *dtypes, loader.precision, loader.attention, use_kernel, self.offload_activations
        )
        model = model_class(description)(description, runtime)
        if not self.config.from_scratch and (importer := importer_of(description)):
            apply_plan(model, importer.plan(model, source))
        return model


def resolve_model(config: RunConfig, description: Description | None = None) -> ModelPlan:
    """Plan a model that does not train. Pass its `description` if that has been read already."""
    description = description or describe_model(config.model)
    plan = resolve_on_layout(config, description, initial_layout(config.sharding))
    if config.sharding.axis_dims != "auto":
        return plan
    sharding = inference_mesh(config.sharding, plan.abstract())
    announce_mesh(sharding)
    return replace(plan, layout=layout_of(sharding))


def resolve_on_layout(
    config: RunConfig, description: Description, layout: Layout, *, training: bool = False
) -> ModelPlan:
    """Plan a model on a given mesh, whatever `config.sharding` says."""
    loader = resolve_loader(config, description, layout, training=training)
    if training and config.model.adapter is not None:
        require_trainable(Repository(config.model.adapter), description)
    # Training takes a classifier's labels from the data.
    resize_head = bool(config.model.num_labels or (training and description.labels))
    plan = ModelPlan(config.model, description, loader, config.quantization, layout, config.trainer.seed, resize_head)
    if config.model.checkpoint is None:
        return plan
    from elm.builders.run_checkpoint import CheckpointPlan  # It builds on this module, and imports Orbax.

    step = CheckpointPlan.of(plan, config.model.checkpoint)
    if training:
        step.check_trains_on(config)
    return step


def open_checkpoint(description: Description) -> TensorSource:
    """Downloads the weights, unless they are on disk."""
    return open_easydel(description.repository) or open_weights(description.repository)


def count_parameters(model: Model) -> int:
    """As transformers counts them, without buffers."""
    counted = (weight for _, weight in named_weights(model) if type(weight) is not Buffer)
    return sum(math.prod(weight.get_value().shape) for weight in counted)


def _devices_of(layout: Layout) -> str:
    axes = " ".join(f"{name}={size}" for name, size in layout.mesh.shape.items() if size > 1)
    return f"{layout.mesh.size} {layout.platform} " + (f"devices ({axes})" if axes else "device")
