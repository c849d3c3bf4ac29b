"""The two ways to quantize that take more than rounding each weight as it loads.

Calibration rounds a loaded model again, with one layer at a time in full precision. Repacking keeps the adapter of a
model that was trained on packed weights, since rounding its merged weights would round the training away.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import attrgetter
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from elm.builders.description import describe_model
from elm.config import RunConfig
from elm.console import notice, notice_once, showing_progress
from elm.data import Batch
from elm.data.loading import calibration_batches
from elm.errors import CheckpointError, ConfigError
from elm.formats.hf.export import export_tensors, exportable
from elm.formats.load import Binding, load_bindings
from elm.formats.names import renamed_for
from elm.formats.quantized import CONFIG_KEY, plan_to_json
from elm.formats.source import InMemory, TensorSource
from elm.layers.inputs import Inputs
from elm.layers.weights import weight_sharding
from elm.models.calibration import LayerPair, Stream, advance, observe, observe_head, stages, start
from elm.models.description import Description
from elm.models.parameters import Parameter
from elm.models.quantizer import plan_of, plan_quantization
from elm.models.transformer import CausalLM
from elm.parallel.hosts import to_host
from elm.parallel.mesh import Layout
from elm.provenance import bits_of
from elm.quant.gptq import Feedback, Moments, feedback_of, pack_with_feedback
from elm.quant.packed import Packed, Scheme
from elm.runs.config import config_of
from elm.runs.migration import uses_old_run
from elm.runs.result import adapted_bits, adapter_section, lora_run_of

if TYPE_CHECKING:
    from elm.builders.model import ModelPlan

_KEY = "quantization.calibration"
_IN_BLOCKS = "layers.{layer}."
# lm_head is rounded this many rows at a time.
_ROWS = 8192
LayerIndex = int | EllipsisType
"""A layer's index in a stacked weight, or `...` for a weight that is not stacked."""


def calibration_samples(config: RunConfig, description: Description, layout: Layout, *, training: bool) -> list[Batch]:
    """Return the batches of `quantization.calibration`, or none if it is not set."""
    if config.quantization is None or (calibration := config.quantization.calibration) is None:
        return []
    if training:
        raise ConfigError("would run again at each resume. `elm export` the calibrated model, and train on that.", _KEY)
    if config.model.checkpoint or config.model.from_scratch:
        raise ConfigError("reads the weights from a Hugging Face folder. `elm export` the model first.", _KEY)
    if description.config.get(CONFIG_KEY):
        raise ConfigError("needs the full-precision checkpoint, but this one is packed already.", _KEY)
    if not description.is_decoder:
        raise ConfigError(f"is for decoders that generate text, but this model's task is {description.task}.", _KEY)
    length = min(calibration.max_length, description.spec.max_positions)
    chat = description.task.load_chat(config.model, description)
    return calibration_batches(calibration, chat, length, 2 * layout.ways("batch"))


def calibrate(model: CausalLM, source: TensorSource, samples: Sequence[Batch]) -> None:
    """Round the packed weights again, in place, from their originals in the checkpoint `source`."""
    layout, source = model.runtime.layout, renamed_for(model, source)
    packed = [weight for weight in model.parameters() if isinstance(weight.variable.get_value(), Packed)]
    fields = "input_ids", "positions", "segment_ids"
    streams = [start(model, Inputs(*(layout.put(batch[name], "batch") for name in fields))) for batch in samples]
    done, layer, layers = 0, 0, len(model.layers.blocks)
    with showing_progress(lambda: f"Calibrating layer {layer + 1} of {layers}") as report:
        for layer in range(layers):
            done += _calibrate_layer(model, layer, dict(_in_layer(packed, layer)), source, streams)
            report()
    for head in (weight for weight in packed if weight.name == "head.weight"):
        original = head.variable.copy()
        _load_original(original, head, ..., source, model)
        done += _round_again([(head, ..., original)], _total(map(partial(observe_head, model), streams)), layout)
    tokens = sum(int((batch["segment_ids"] != 0).sum()) for batch in samples)
    notice(f"Calibrated {done} of {sum(len(weight.names) for weight in packed)} packed layers on {tokens:,} tokens.")


def _calibrate_layer(
    model: CausalLM,
    number: int,
    matrices: dict[str, tuple[Parameter, int]],
    source: TensorSource,
    streams: list[Stream],
) -> int:
    """Round each matrix on the inputs that the rounded ones before it give, and advance the `streams`."""
    original, done = model.layers.block_at(number), 0
    weights = {path: attrgetter(path)(original).weight for path in matrices}
    for path, (parameter, place) in matrices.items():
        _load_original(weights[path], parameter, place, source, model)

    def as_it_stands() -> LayerPair:
        return LayerPair(model, np.int32(number), (model.layers.block_at(number), original))

    for paths in stages(as_it_stands(), streams[0], list(matrices)):
        moments = _total(map(partial(observe, as_it_stands(), path=paths[0]), streams))
        done += _round_again([(*matrices[path], weights[path]) for path in paths], moments, model.runtime.layout)
    layer = as_it_stands()
    for index, stream in enumerate(streams):
        streams[index] = advance(layer, stream)
    return done


def _total(moments: Iterable[Moments]) -> Moments:
    # Without the wait, many batches' moments could be in memory at once.
    return reduce(lambda total, more: jax.block_until_ready(jax.tree.map(jnp.add, total, more)), moments)


def _in_layer(parameters: list[Parameter], layer: int) -> Iterator[tuple[str, tuple[Parameter, int]]]:
    """Yield each parameter that stacks this layer, with the layer's index in it, under its path in the block."""
    for weight in parameters:
        if weight.name.startswith(_IN_BLOCKS) and weight.layers and layer in weight.layers:
            yield weight.name.removeprefix(_IN_BLOCKS).removesuffix(".weight"), (weight, weight.layers.index(layer))


def _names(parameter: Parameter, place: LayerIndex) -> list[str]:
    return np.reshape(parameter.names, (len(parameter.layers or [None]), -1))[place].ravel().tolist()


def _load_original(
    into: nnx.Variable, parameter: Parameter, place: LayerIndex, source: TensorSource, model: CausalLM
) -> None:
    into.set_value(jax.ShapeDtypeStruct(into.get_value().shape, model.runtime.param_dtype))
    load_bindings([Binding(into, _names(parameter, place), parameter.rules)], source, model.runtime)


def _round_again(
    sharing: Sequence[tuple[Parameter, LayerIndex, nnx.Variable]], moments: Moments, layout: Layout
) -> int:
    """Round weights that share an input. Each comes with its place and its original.

    Return how many matrices that was. Every host rounds all of them, on one of its devices.
    """
    names = [name for parameter, place, _ in sharing for name in _names(parameter, place)]
    moments, scheme = jax.tree.map(to_host, moments), sharing[0][0].variable.get_value().scheme
    if not np.isfinite(moments.gram).all():
        raise CheckpointError(f"The inputs of {names[0]} are not finite, so it cannot be calibrated. Try loader=fp32.")
    shared = feedback_of(moments, scheme.block_size) if moments.gram.ndim == 2 else None
    for parameter, place, original in sharing:
        weight = to_host(original.get_value())
        if shared is not None:
            parts = _pack_rows(weight.reshape(-1, weight.shape[-1]), shared, scheme)
        else:
            feedbacks = (feedback_of(Moments(*seen), scheme.block_size) for seen in zip(*moments, strict=True))
            parts = [part for expert in zip(weight, feedbacks, strict=True) for part in _pack_rows(*expert, scheme)]
        _store(parameter.variable, place, parts, weight.shape[:-1], layout)
    return len(names)


def _pack_rows(weight: np.ndarray, feedback: Feedback, scheme: Scheme) -> list[Packed]:
    starts = range(0, len(weight), _ROWS)
    return [jax.device_get(pack_with_feedback(weight[row : row + _ROWS], feedback, scheme)) for row in starts]


def _store(
    variable: nnx.Variable, place: LayerIndex, parts: list[Packed], rows: tuple[int, ...], layout: Layout
) -> None:
    rounded = jax.tree.map(lambda *leaves: layout.put(np.concatenate(leaves).reshape(*rows, -1)), *parts)
    sharding = weight_sharding(variable, layout)
    if place is ...:
        variable.set_value(jax.device_put(rounded, sharding))
    else:
        variable.set_value(_with_layer(variable.get_value(), np.int32(place), rounded, sharding))


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _with_layer(stack: Packed, place: np.int32, layer: Packed, sharding: Any) -> Packed:
    updated = jax.tree.map(lambda old, new: old.at[place].set(new), stack, layer)
    return jax.lax.with_sharding_constraint(updated, sharding)


def rounds_back(packed_bits: int | None, bits: int) -> bool:
    """Return whether rounding to `bits` loses much of a small change that was added to packed weights.

    They lie at a few fixed places between the new levels, so the change moves too few of them to another. A grid that
    is two bits finer or, from 8 bits, much coarser spreads them evenly enough.
    """
    return packed_bits is not None and (max(packed_bits, bits) <= 4 or 0 <= bits - packed_bits < 2)


def with_adapter_kept(config: RunConfig, plan: "ModelPlan") -> "ModelPlan":
    """If the plan quantizes a QLoRA run's `model/`, load that run's base, packed, with the adapter beside it."""
    asked, description = plan.quantization, plan.description
    if asked is None or (bits := bits_of(asked.dtype)) is None or plan.config.from_scratch:
        return plan
    origin = description.checkpoint.origin
    if origin is None or origin.packed_bits is None or description.config.get(CONFIG_KEY):
        return plan
    if uses_old_run(config, training=plan.trains):  # elm 0.1 trained on the merged weights, rounded again.
        return plan
    trains_whole = asked.simulate or (description.step is not None and description.step.run_config.trainer.lora is None)
    run = lora_run_of(plan.config)
    trained = None if run is None else _trained_plan(run, plan, quantized=True)
    if trained is None or trains_whole or asked.calibration or not adapted_bits(abstract := trained.abstract()):
        if rounds_back(origin.packed_bits, bits):
            raise ConfigError(_rounding_message(plan, origin.packed_bits, run), "quantization")
        return plan
    layers = exportable(abstract, plan_quantization(abstract, asked))

    as_trained = {path: replace(scheme, quant_method="elm") for path, scheme in plan_of(abstract).items()}

    def tensors() -> InMemory:
        notice_once(f"{plan.config.name_or_path} was trained on packed weights, so its adapter stays beside them.")
        if any(as_trained.get(path, scheme) != scheme for path, scheme in layers.items()):
            notice_once(f"They were in another format, so {asked.dtype} rounds them once more, which moves the logits.")
        return InMemory(plan.config.name_or_path, dict(export_tensors(trained.build(), layers)))

    packed = replace(description, config=description.config | {CONFIG_KEY: plan_to_json(abstract, layers)})
    return replace(plan, description=packed, quantization=asked.replace(dtype="none"), repacked=tensors)


def on_original_base(plan: "ModelPlan", bits: int) -> "ModelPlan | None":
    """Return a plan whose training survives rounding to `bits`, for a format that cannot hold an adapter.

    The adapters of its QLoRA runs are merged into the unpacked base model. It is None if that base came packed.
    """
    if rounds_back(adapted_bits(plan.abstract()), bits):
        return None
    origin, run = plan.description.checkpoint.origin, lora_run_of(plan.config)
    if origin is None or not rounds_back(origin.packed_bits, bits):
        return plan
    earlier = None if run is None else on_original_base(_trained_plan(run, plan, quantized=False), bits)
    if earlier is None:
        return None
    return replace(plan, repacked=lambda: InMemory(plan.config.name_or_path, dict(export_tensors(earlier.build(), {}))))


def _trained_plan(run: Path, plan: "ModelPlan", *, quantized: bool) -> "ModelPlan":
    """Plan the run's model with the run's dtypes, so that its base rounds to the codes that it trained on."""
    from elm.builders.model import resolve_on_layout  # It builds on this module.

    config = config_of(run).replace(model=adapter_section(run))
    config = config if quantized else config.replace(quantization=None)
    try:
        return resolve_on_layout(config, describe_model(config.model), plan.layout)
    except CheckpointError as error:
        raise CheckpointError(
            f"Quantizing {plan.config.name_or_path} needs the model that its run began with. {error}"
        ) from error


def _rounding_message(plan: "ModelPlan", packed_bits: int, run: Path | None) -> str:
    finer = "Leave it out" + (", or use int8" if packed_bits <= 4 else "")
    source = f"{run / 'adapter'}" if run else "the model/ in the folder of the run that trained it"
    return (
        f"would round away much of what {plan.config.name_or_path} learned, since it was trained on {packed_bits}-bit "
        f"weights. {finer}. To keep the adapter beside packed weights, name {source} as the model."
    )
