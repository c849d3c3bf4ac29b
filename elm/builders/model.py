"""From the `model`, `loader`, `sharding` and `quantization` sections to a plan, and from that to a model."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from elm.builders.adapters import with_abstract_adapters
from elm.builders.calibration import calibrate, calibration_samples
from elm.builders.description import describe_model
from elm.builders.loader import resolve_loader, rounds_activations
from elm.builders.mesh import announce_mesh, inference_mesh, initial_layout, layout_of
from elm.builders.origin import require_own_base, trained_dtype
from elm.builders.result import is_of_old_run
from elm.builders.saving import save_model
from elm.builders.weights import open_checkpoint, packed_layers, tensors_to_load
from elm.config import LoaderConfig, LoraConfig, ModelConfig, QuantizationConfig, RunConfig
from elm.console import notice_once
from elm.data.batches import Batch
from elm.formats.hf.carried import announce_towers
from elm.formats.load import load_weights
from elm.formats.names import as_stored
from elm.formats.packed import importer_of
from elm.formats.peft.folder import open_adapter, require_trainable
from elm.formats.peft.load import declare_adapter, load_adapter
from elm.formats.quantized import declare_fixed_adapters
from elm.formats.source import TensorSource, fingerprint
from elm.hub import Repository
from elm.layers.initialize import initialize
from elm.layers.weights import Buffer, Saved, named_weights
from elm.models.base import Model
from elm.models.causal_lm import CausalLM
from elm.models.config_json import refuse_overruled
from elm.models.description import Description
from elm.models.dropout import dropout_rates
from elm.models.lora import (
    attach_lora,
    attach_token_rows,
    initialize_adapter,
    prepare_lora,
    set_dropout,
    untied_for_lora,
)
from elm.models.quantizer import Quantizer, apply_plan
from elm.models.targets import freeze, frozen_tensors
from elm.models.tasks import model_class
from elm.ops.runtime import DropoutRates, Runtime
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
    int8_activations: bool = False
    trains: bool = False
    frozen: str | None = None
    """As `trainer.frozen`."""
    dropout: DropoutRates = field(default_factory=DropoutRates)
    calibration: Sequence[Batch] = ()
    packed_from: np.dtype | None = None
    """The type that weights are rounded to before they are packed, where that is not `loader.param_dtype`."""
    repacked: Callable[[], TensorSource] | None = None
    """Gives the weights in place of the checkpoint's own, which would not survive quantization."""

    def abstract(self, lora: LoraConfig | None = None) -> Model:
        """The model with shapes in place of weights."""
        model = self._prepare(self._as_stored(self.description), lora)
        self._quantizer().quantize_linears(model, verbose=False)
        if lora is not None:
            self._attach(model, lora)
        return model

    def build(self, lora: LoraConfig | None = None) -> Model:
        """With `lora`, the model has the adapter that will train: a new one, or `model.adapter`."""
        description, source = self.description, None
        if not self.config.from_scratch:
            importer = importer_of(description)  # Refuses an unknown packing before the weights download.
            if importer is not None and importer.rounds_activations:
                notice_once(f"{description.repository.name} also asks for 8-bit activations. elm does not round them.")
            source = open_checkpoint(description)
            require_own_base(self.config, description.repository, source)
            source = self.repacked() if self.repacked else source
            description = as_stored(description, source)
            announce_towers(description)
        description = replace(description, save=partial(save_model, self.config))
        source = tensors_to_load(partial(self._as_stored, description), description, source, self.config.adapter)
        model = self._as_stored(description, source)
        parameters = count_parameters(model)
        self._prepare(model, lora)
        if self.config.adapter is not None:
            load_adapter(model, Repository(self.config.adapter))
        quantizer = self._quantizer()
        if source is None:
            initialize(model, self.layout, self.seed)
            quantizer.quantize_linears(model)
        else:
            # Quantizing the abstract model first packs each tensor as it is read.
            load_weights(
                quantizer.quantize_linears(model), source, resize_head=self.resize_head, packed_from=self.packed_from
            )
            if model.head_parts():
                initialize(model, self.layout, self.seed)
            if self.calibration:
                assert isinstance(model, CausalLM)
                calibrate(model, source, self.calibration)
        if lora is not None:
            self._attach(model, lora)
            initialize_adapter(model, self.seed)
        notice_once(
            f"Loaded {self.config.name_or_path}: {model.task}, {parameters / 1e6:,.1f}M parameters, "
            f"on {_devices_of(self.layout)}."
        )
        _announce_rows(description, self.layout)
        return model

    def changed_weights(self, model: Model) -> dict[str, nnx.Variable]:
        """The weights that the adapter saves whole, and that differ from the checkpoint's or will after training."""
        saved = {name: weight for name, weight in named_weights(model) if isinstance(weight, Saved)}
        return {name: each for name, each in saved.items() if self.config.adapter or not isinstance(each, Buffer)}

    def with_original_weights(self, model: Model) -> Model:
        """Load the checkpoint's own weights again, in place of those that the model's adapter holds whole."""
        if not (saved := self.changed_weights(model).values()):
            return model
        for weight in saved:
            weight.set_value(jax.ShapeDtypeStruct(weight.get_value().shape, weight.get_value().dtype))
        description = model.description
        base = None if self.config.from_scratch else self.repacked() if self.repacked else open_checkpoint(description)
        if (source := tensors_to_load(partial(self._as_stored, description), description, base, None)) is None:
            initialize(model, self.layout, self.seed)
        else:
            load_weights(model, source)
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

    def _quantizer(self) -> Quantizer:
        return Quantizer(self.quantization and self.quantization.model_copy(update={"calibration": None}))

    def _prepare(self, model: Model, lora: LoraConfig | None) -> Model:
        """What changes how the weights are stacked and stored, and so comes before they load."""
        if self.config.adapter is not None:
            by_layer = lora is not None and isinstance(lora.target_modules, str)
            declare_adapter(model, Repository(self.config.adapter), trains=self.trains, by_layer=by_layer)
        if self.frozen is not None:
            freeze(model, frozen_tensors(model, self.frozen))
        if lora is not None and self.config.adapter is None:
            prepare_lora(model, lora)
        return model

    def _attach(self, model: Model, lora: LoraConfig) -> None:
        if self.config.adapter is None:
            attach_lora(model, lora)
        else:
            set_dropout(model, lora.dropout)
        attach_token_rows(model)

    def _as_stored(self, description: Description, source: TensorSource | None = None) -> Model:
        loader = self.loader
        assert loader.attention != "auto"
        use_kernel = self.quantization is None or self.quantization.use_kernel
        dtypes = DTYPES[loader.dtype], DTYPES[loader.param_dtype]
        runtime = Runtime(
            self.layout,
            *dtypes,
            loader.precision,
            loader.attention,
            use_kernel,
            self.offload_activations,
            self.dropout,
            self.int8_activations,
        )
        model = model_class(description)(description, runtime)
        if not self.config.from_scratch and (packed := packed_layers(model, source)):
            apply_plan(model, packed)
            declare_fixed_adapters(model)
        return model


def resolve_model(config: RunConfig, description: Description | None = None, *, serves: bool = False) -> ModelPlan:
    """Plan a model that does not train. Pass its `description` if that has been read already.

    If it `serves`, the mesh is chosen with room for `inference.adapters`.
    """
    description = description or describe_model(config.model)
    plan = resolve_on_layout(config, description, initial_layout(config.sharding))
    if config.sharding.axis_dims != "auto":
        return plan
    model = plan.abstract()
    sharding = inference_mesh(config.sharding, with_abstract_adapters(config, model) if serves else model)
    announce_mesh(sharding)
    return replace(plan, layout=layout_of(sharding))


def resolve_on_layout(
    config: RunConfig, description: Description, layout: Layout, *, training: bool = False
) -> ModelPlan:
    """Plan a model on a given mesh, whatever `config.sharding` says."""
    trainer = config.trainer
    if config.model.config_overrides and not is_of_old_run(config, training=training):
        refuse_overruled(description.config, config.model.config_overrides)
    dropout = dropout_rates(description) if training and trainer.dropout else DropoutRates()
    loader = resolve_loader(config, description, layout, training=training, drops_attention=dropout.attention > 0)
    if training and config.model.adapter is not None:
        require_trainable(Repository(config.model.adapter), description)
    elif training and trainer.lora is not None:
        description = untied_for_lora(description, trainer.lora)
    # Training takes a classifier's labels from the data.
    resize_head = bool(config.model.num_labels or (training and description.labels))
    plan = ModelPlan(config.model, description, loader, config.quantization, layout, trainer.seed, resize_head)
    samples = calibration_samples(config, description, layout, training=training)
    plan = replace(plan, int8_activations=rounds_activations(config, training=training), calibration=samples)
    if config.quantization is not None and not (training and is_of_old_run(config, training=True)):
        plan = replace(plan, packed_from=DTYPES.get(trained_dtype(config.model, description.repository) or ""))
    if training:
        plan = replace(plan, trains=True, frozen=trainer.frozen, dropout=dropout)
    from elm.builders.repacking import with_adapter_kept  # It builds on this module.

    plan = with_adapter_kept(config, plan)
    if config.model.checkpoint is None:
        return plan
    from elm.builders.run_checkpoint import CheckpointPlan  # So does this one, which also imports Orbax.

    step = CheckpointPlan.of(plan, config.model.checkpoint)
    if training:
        step.check_trains_on(config)
    return step


def count_parameters(model: Model) -> int:
    """As transformers counts them, without buffers."""
    counted = (weight for _, weight in named_weights(model) if type(weight) is not Buffer)
    return sum(math.prod(weight.get_value().shape) for weight in counted)


def _announce_rows(description: Description, layout: Layout) -> None:
    if not (rows := description.tokens.rows):
        return
    size, ways = description.spec.vocab_size, layout.ways("vocab")
    notice_once(f"The token table has {size:,} rows, {len(rows):,} of them new.")
    if size % ways:
        padded = f"model.config_overrides.vocab_size={size + -size % ways}"
        notice_once(f"tp={ways} does not divide them, so it does not split the table or the head. {padded} lets it.")


def _devices_of(layout: Layout) -> str:
    axes = " ".join(f"{name}={size}" for name, size in layout.mesh.shape.items() if size > 1)
    return f"{layout.mesh.size} {layout.platform} " + (f"devices ({axes})" if axes else "device")
