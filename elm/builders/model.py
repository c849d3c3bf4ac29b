"""From the `model`, `loader`, `sharding` and `quantization` sections to a plan, and from that to a model."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from elm.builders.calibration import calibrate, calibration_samples, defer_rounding, fit, fits_by_default
from elm.builders.description import describe_model
from elm.builders.mesh import announce_mesh, inference_mesh, initial_layout, layout_of
from elm.builders.quantization import with_adapter_kept
from elm.config import LoraConfig, ModelConfig, QuantizationConfig, RunConfig
from elm.config.conventions import Conventions
from elm.config.schema.model import LoaderConfig
from elm.console import notice_once
from elm.data import Batch
from elm.data.chat.template import Chat
from elm.errors import CheckpointError, ConfigError
from elm.files import checksum
from elm.formats.hf.carried import announce_towers
from elm.formats.load import Grown, load_weights
from elm.formats.names import as_stored
from elm.formats.packed import importer_of
from elm.formats.peft.folder import PeftAdapter
from elm.formats.peft.load import AdaptedBase, changes_to_base, declare_adapter, load_adapter
from elm.formats.quantized import declare_fixed_adapters
from elm.formats.source import SafetensorsSource, TensorSource
from elm.layers.initialize import initialize
from elm.layers.weights import Buffer, Saved, named_weights
from elm.models.base import Exporter, Model
from elm.models.config_json import refuse_overruled
from elm.models.description import Description, dropout_rates
from elm.models.lora import (
    attach_lora,
    attach_token_rows,
    freeze,
    frozen_tensors,
    initialize_adapter,
    prepare_lora,
    set_dropout,
    untied_for_lora,
)
from elm.models.quantizer import LoadingQuantizer, Quantizer, apply_plan, without_simulation
from elm.ops.native.library import available
from elm.ops.runtime import DropoutRates, Runtime
from elm.parallel.hardware import compute_capability, has_bf16_units
from elm.parallel.mesh import Layout
from elm.runs.checkpoint import RunStep
from elm.runs.migration import uses_old_run
from elm.runs.result import require_own_base, trained_dtype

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
    """Whether a stored classification head of another size is reinitialized instead of refused."""
    offload_activations: bool = False
    int8_activations: bool = False
    trains: bool = False
    frozen: str | None = None
    """The pattern of `trainer.frozen`."""
    train_vision: bool | str = False
    dropout: DropoutRates = field(default_factory=DropoutRates)
    calibration: Sequence[Batch] = ()
    fitted: bool = False
    """Whether int4 is fitted to the model's activations on random tokens."""
    packed_from: np.dtype | None = None
    """The dtype that weights are rounded to before they are packed, if it is not `loader.param_dtype`."""
    repacked: Callable[[], TensorSource] | None = None
    """Returns weights that replace the checkpoint's, whose training would not survive quantization."""

    def abstract(self, lora: LoraConfig | None = None) -> Model:
        """Return the model with shapes in place of weights."""
        model = self._prepare(self._as_stored(self.description), lora)
        LoadingQuantizer(self.quantization).quantize_linears(model, verbose=False)
        if lora is not None:
            self._attach(model, lora)
        return model

    def build(self, lora: LoraConfig | None = None) -> Model:
        """Load the model. With `lora`, it has the adapter that will train: a new one, or `model.adapter`."""
        description, source = self.description, None
        if not self.config.from_scratch:
            importer = importer_of(description)  # Refuses an unknown packing before the weights download.
            if importer is not None and importer.rounds_activations:
                what = "rounds those of FP8 weights" if self._rounds_to_fp8(description) else "does not round them"
                notice_once(f"{description.checkpoint.name} also asks for 8-bit activations. elm {what}.")
            if description.adapter is not None:
                require_own_base(description.adapter, description.checkpoint)
            source = self._stored_weights()
            description = as_stored(description, source)
            announce_towers(description)
        source = self._tensors_to_load(description, source, description.adapter)
        model = self._as_stored(description, source)
        model.exporter = self._exporter()
        parameters = count_parameters(model)
        self._prepare(model, lora)
        if description.adapter is not None:
            load_adapter(model, description.adapter)
        quantizer = LoadingQuantizer(self.quantization)
        if source is None:
            initialize(model, self.layout, self.seed)
            quantizer.quantize_linears(model)
        else:
            # Quantizing the abstract model first packs each tensor as it is read.
            quantizer.quantize_linears(model)
            defers = self.fitted or self.calibration
            deferred = defer_rounding(model, with_experts=not self.fitted) if defers else []
            load_weights(model, source, resize_head=self.resize_head, packed_from=self.packed_from)
            if model.head_parts():
                initialize(model, self.layout, self.seed)
            if self.calibration:
                calibrate(model, deferred, source, self.calibration, self.fingerprint())
            elif deferred:
                fit(model, deferred, source)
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
        """Return the weights that the adapter saves whole, and that differ from the checkpoint's or will do so."""
        saved = {name: weight for name, weight in named_weights(model) if isinstance(weight, Saved)}
        return {name: value for name, value in saved.items() if self.config.adapter or not isinstance(value, Buffer)}

    def with_original_weights(self, model: Model) -> Model:
        """Load the checkpoint's own weights again, in place of those that the model's adapter holds whole."""
        if not (saved := self.changed_weights(model).values()):
            return model
        for weight in saved:
            weight.set_value(jax.ShapeDtypeStruct(weight.get_value().shape, weight.get_value().dtype))
        base = None if self.config.from_scratch else self._stored_weights()
        if (source := self._tensors_to_load(model.description, base, None)) is None:
            initialize(model, self.layout, self.seed)
        else:
            load_weights(model, source)
        return model

    def load_chat(self, conventions: Conventions | None = None) -> Chat:
        return self.description.task.load_chat(self.config, self.description, conventions)

    def fingerprint(self) -> str:
        """Return a checksum of the checkpoint's content, whatever its location. This downloads the weights."""
        description = self.description
        opened = None if self.config.from_scratch else description.checkpoint, description.adapter
        parts = [checkpoint.fingerprint for checkpoint in opened if checkpoint is not None]
        return checksum("".join([json.dumps(description.config, sort_keys=True), *parts]))

    def _exporter(self) -> Exporter:
        from elm.builders.export import save_model  # It builds on this module.

        return Exporter(partial(save_model, self.config))

    def _stored_weights(self) -> TensorSource:
        return self.repacked() if self.repacked else self.description.checkpoint.weights

    def _tensors_to_load(
        self, description: Description, base: TensorSource | None, adapter: PeftAdapter | None
    ) -> TensorSource | None:
        """Return `base` with rows for new tokens, any untied head, and the weights that the adapter holds whole."""
        abstract = partial(self._as_stored, description)
        held = SafetensorsSource("", []) if adapter is None else adapter.weights_for(description)
        changes = changes_to_base(held, description)
        if base is None and changes:
            raise ConfigError(f"leaves no checkpoint for the adapter's {changes[0]} to change.", "model.from_scratch")
        if base is None:
            return None
        base = description.checkpoint.with_hugging_face_names(abstract, base)
        if description.tokens.rows:
            base = Grown(abstract(), base)
        if changes or description.head_copies_table:
            base = AdaptedBase(abstract(), base, held)
        return base

    def _prepare(self, model: Model, lora: LoraConfig | None) -> Model:
        """Apply the settings that change how the weights are stacked and stored, before they load."""
        if self.description.adapter is not None:
            by_layer = lora is not None and isinstance(lora.target_modules, str)
            declare_adapter(model, self.description.adapter, trains=self.trains, by_layer=by_layer)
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

    def _rounds_to_fp8(self, description: Description) -> bool:
        """FP8 keeps only three bits of an activation, so it is for checkpoints that were made and tested that way."""
        is_auto = self.quantization is None or self.quantization.activations == "auto"
        if not (is_auto and self.int8_activations and compute_capability() >= 9):
            return False
        return (importer := importer_of(description)) is not None and importer.rounds_activations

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
            self._rounds_to_fp8(description),
        )
        model = description.task.model_class(description)(description, runtime)
        model.train_vision = self.train_vision
        if not self.config.from_scratch and (packed := description.checkpoint.packed_layers(model, source)):
            apply_plan(model, packed)
            declare_fixed_adapters(model)
        return model


@dataclass(frozen=True, kw_only=True)
class StepPlan(ModelPlan):
    """The model that one of a run's checkpoints holds. The run's data and optimizer state are not read."""

    step: RunStep

    def abstract(self, lora: LoraConfig | None = None) -> Model:
        return replace(self._as_trained(), quantization=self.quantization).abstract(self.step.run_config.trainer.lora)

    def build(self, lora: LoraConfig | None = None) -> Model:
        """Load the step over its base model, which has the untrained weights and so must be the run's original."""
        base, run = _at_step(self._as_trained()), self.step.run

        def build_base() -> Model:
            if base.fingerprint() != run.identity["model.fingerprint"]:
                raise CheckpointError(f"{self.config.name_or_path} is not the model that {run.path} began with.")
            return base.build(self.step.run_config.trainer.lora)

        model = self.step.restore(build_base)
        model.description, model.exporter = replace(model.description, step=self.step), self._exporter()
        notice_once(f"Took the trained weights from {self.step.name}.")
        if base.quantization == self.quantization:
            return model
        return Quantizer(self.quantization).quantize_linears(without_simulation(model))

    def fingerprint(self) -> str:
        return self.step.fingerprint

    def _as_trained(self) -> ModelPlan:
        """Return the run's own plan. An adapter takes any quantized base, while full weights are quantized later."""
        run = self.step.run_config
        earlier = None if run.model.checkpoint is None else RunStep(run.model.checkpoint)
        trainer, description = run.trainer, replace(self.description, step=earlier)
        if trainer.lora is not None and self.config.adapter is None:
            description = untied_for_lora(description, trainer.lora)
        return replace(
            ModelPlan(**_fields_of(self)),
            config=self.config.replace(checkpoint=run.model.checkpoint),
            description=description,
            quantization=self.quantization if trainer.lora else run.quantization,
            seed=trainer.seed,
            resize_head=bool(description.labels),
            trains=True,
            frozen=trainer.frozen,
            train_vision=trainer.train_vision,
        )


def _at_step(plan: ModelPlan) -> ModelPlan:
    step = plan.description.step
    return plan if step is None else StepPlan(**_fields_of(plan), step=step)


def _fields_of(plan: ModelPlan) -> dict[str, Any]:
    return {field.name: getattr(plan, field.name) for field in fields(ModelPlan)}


def resolve_model(
    config: RunConfig, description: Description | None = None, *, extended: Callable[[Model], Model] | None = None
) -> ModelPlan:
    """Plan a model that does not train. Pass its `description` if that has been read already.

    The mesh is chosen with room for whatever `extended` adds to the abstract model.
    """
    description = description or describe_model(config.model)
    plan = resolve_on_layout(config, description, initial_layout(config.sharding))
    if plan.repacked is None and fits_by_default(config, description):
        plan = replace(plan, fitted=True)
    if config.sharding.axis_dims != "auto":
        return plan
    model = plan.abstract()
    sharding = inference_mesh(config.sharding, extended(model) if extended else model)
    announce_mesh(sharding)
    return replace(plan, layout=layout_of(sharding))


def resolve_on_layout(
    config: RunConfig, description: Description, layout: Layout, *, training: bool = False
) -> ModelPlan:
    """Plan a model on a given mesh, whatever `config.sharding` says."""
    trainer = config.trainer
    if config.model.config_overrides and not uses_old_run(config, training=training):
        refuse_overruled(description.config, config.model.config_overrides)
    dropout = dropout_rates(description) if training and trainer.dropout else DropoutRates()
    loader = resolve_loader(config, description, layout, training=training, drops_attention=dropout.attention > 0)
    if training and description.adapter is not None:
        description.adapter.require_trainable(description)
    elif training and trainer.lora is not None:
        description = untied_for_lora(description, trainer.lora)
    # Training takes a classifier's labels from the data.
    resize_head = bool(config.model.num_labels or (training and description.labels))
    plan = ModelPlan(config.model, description, loader, config.quantization, layout, trainer.seed, resize_head)
    samples = calibration_samples(config, description, layout, training=training)
    plan = replace(plan, int8_activations=rounds_activations(config, training=training), calibration=samples)
    if config.quantization is not None and not (training and uses_old_run(config, training=True)):
        plan = replace(plan, packed_from=DTYPES.get(trained_dtype(description) or ""))
    if training:
        plan = replace(plan, trains=True, frozen=trainer.frozen, dropout=dropout, train_vision=trainer.train_vision)
    return _at_step(with_adapter_kept(config, plan))


def count_parameters(model: Model) -> int:
    """Count the parameters as transformers does, without buffers."""
    counted = (weight for _, weight in named_weights(model) if type(weight) is not Buffer)
    return sum(math.prod(weight.get_value().shape) for weight in counted)


def _announce_rows(description: Description, layout: Layout) -> None:
    if not (rows := description.tokens.rows):
        return
    size, ways = description.spec.vocab_size, layout.ways("vocab")
    notice_once(f"The embeddings have {size:,} rows, {len(rows):,} of them new.")
    if size % ways:
        padded = f"model.config_overrides.vocab_size={size + -size % ways}"
        notice_once(f"tp={ways} does not divide them, so the embeddings and lm_head stay whole. {padded} splits them.")


def _devices_of(layout: Layout) -> str:
    axes = " ".join(f"{name}={size}" for name, size in layout.mesh.shape.items() if size > 1)
    return f"{layout.mesh.size} {layout.platform} " + (f"devices ({axes})" if axes else "device")


def resolve_loader(
    config: RunConfig, description: Description, layout: Layout, *, training: bool, drops_attention: bool = False
) -> LoaderConfig:
    loader = config.loader
    dtype = _fastest_dtype(config, description, layout, training) if loader.dtype == "auto" else loader.dtype
    has_bias = description.spec.relative_bias is not None
    if loader.attention == "flash" and (has_bias or drops_attention):
        cause = "this model adds a bias to each score" if has_bias else "trainer.dropout drops attention's weights"
        raise ConfigError(f"cannot be flash, as {cause}. Use auto.", "loader.attention")
    attention = "vanilla" if has_bias or drops_attention else "flash"
    if training:
        param_dtype = "fp32" if config.trainer.lora is None else dtype
    else:
        param_dtype = "bf16" if _can_stay_bf16(config, description, layout) else dtype
    choices = {"dtype": dtype, "param_dtype": param_dtype, "attention": attention}
    chosen = {key: value for key, value in choices.items() if getattr(loader, key) == "auto"}
    if chosen:
        notice_once("Chose " + ", ".join(f"loader.{key}={value}" for key, value in chosen.items()) + ".")
    return loader.replace(**chosen)


def _fastest_dtype(config: RunConfig, description: Description, layout: Layout, training: bool) -> str:
    if has_bf16_units(layout.mesh.devices.flat[0]):
        return "bf16"
    # An offloaded optimizer cannot undo a step whose scaled gradients overflow.
    needs_range = description.family.overflows_fp16 or (training and "optimizer" in config.trainer.offload)
    return "fp32" if layout.platform == "cpu" or needs_range else "fp16"


def rounds_activations(config: RunConfig, *, training: bool) -> bool:
    asked = "auto" if config.quantization is None else config.quantization.activations
    return asked == "int8" or (asked == "auto" and not training and config.loader.dtype != "fp32")


def _can_stay_bf16(config: RunConfig, description: Description, layout: Layout) -> bool:
    """The CPU kernels widen bf16 as they read it, which gives the same sums from half the bytes."""
    stored_dtypes = description.config.get("dtype"), description.config.get("torch_dtype")
    is_bf16 = "bfloat16" in stored_dtypes and not config.model.from_scratch
    use_kernel = config.quantization is None or config.quantization.use_kernel
    return is_bf16 and config.loader.dtype == "auto" and use_kernel and available(layout.platform)
