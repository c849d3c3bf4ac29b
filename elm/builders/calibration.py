"""Fit the rounding of a decoder's weights to its activations, with one layer at a time in full precision.

`fit` needs no data and little time. `calibrate` runs GPTQ on samples. `input_powers` serves the GGUF export.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial, reduce
from itertools import repeat
from operator import attrgetter
from types import EllipsisType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from elm.builders.calibration_cache import CalibrationCache
from elm.config import RunConfig
from elm.console import counted, notice, showing_progress
from elm.data import Batch
from elm.data.loading import calibration_batches
from elm.errors import CheckpointError, ConfigError
from elm.formats.load import ACCELERATOR_PIECE_VALUES, Binding, fetched, load_bindings
from elm.formats.names import renamed_for
from elm.formats.quantized import CONFIG_KEY
from elm.formats.source import TensorSource
from elm.layers.block import Block
from elm.layers.inputs import Inputs
from elm.layers.weights import weight_sharding
from elm.models.base import Model
from elm.models.calibration import (
    LayerPair,
    Stream,
    advance,
    observe,
    observe_head,
    record,
    record_head,
    relative_error,
    stages,
    start,
)
from elm.models.description import Description
from elm.models.parameters import Parameter
from elm.models.quantizer import change_schemes, plan_of, size_of
from elm.models.transformer import CausalLM
from elm.parallel.hardware import platform_of
from elm.parallel.hosts import to_host
from elm.parallel.mesh import Layout
from elm.process import cpu_count
from elm.quant.allocation import Loss, worth_more_bits
from elm.quant.format import SIXTEENTHS
from elm.quant.gptq import Moments, feedback_of, pack_with_feedback
from elm.quant.packed import Packed, Scheme, abstract_packed, pack, scheme_named
from elm.quant.sketch import pack_with_sketch, sketch_of

_KEY = "quantization.calibration"
_IN_BLOCKS, _HEAD = "layers.{layer}.", "head.weight"
_FIELDS = "input_ids", "positions", "segment_ids"
# GPTQ, and fitting on a CPU, round this many rows at a time.
_ROWS, _FITTED_ROWS = 8192, 512
# Without data: this many random sequences, of this many tokens. They are short, since first tokens matter most.
_SEQUENCES, _LENGTH = 8, 32
# One batch of random tokens joins this many of samples, which may all begin alike and use few of the tokens.
_BATCHES_PER_RANDOM = 8
# The matrices' errors are measured on this many tokens of each sample in the first batch.
_MEASURED_LENGTH = 256
Weights = dict[str, jax.Array]


class Slot(NamedTuple):
    """One layer's part of a parameter. `place` is its index in the stack, or `...` if there is no stack."""

    parameter: Parameter
    place: int | EllipsisType

    @property
    def names(self) -> list[str]:
        """Its tensors: one, or one for each expert."""
        return np.reshape(self.parameter.names, (len(self.parameter.layers or [None]), -1))[self.place].ravel().tolist()

    @property
    def scheme(self) -> Scheme:
        return self.parameter.variable.get_value().scheme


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


def fits_by_default(config: RunConfig, description: Description) -> bool:
    """Whether `int4` is fitted with no data. Whatever may have trained on rounded weights needs those same codes."""
    asked, model, checkpoint = config.quantization, config.model, description.checkpoint
    if asked is None or (asked.dtype, asked.rounding) != ("int4", "auto") or asked.simulate or asked.calibration:
        return False
    if model.adapter or model.checkpoint or model.from_scratch or config.inference.adapters or config.trainer.lora:
        return False
    origin = checkpoint.origin
    is_rounded = checkpoint.is_gguf or description.config.get(CONFIG_KEY) or (origin and origin.quantization)
    return description.is_decoder and not is_rounded


def defer_rounding(model: Model, *, with_experts: bool) -> list[Parameter]:
    """Fill the packed weights that will be fitted with zeros, so that the loader skips them, and return them.

    Their zero points become sixteenths. Rounding to nearest keeps whole ones, since stored runs depend on its codes.
    """
    deferred = [
        weight
        for weight in model.parameters()
        if isinstance(weight.variable.get_value(), Packed)
        and (weight.name == _HEAD or weight.name.startswith(_IN_BLOCKS))
        and (with_experts or "experts" not in weight.variable.axes)
    ]
    for variable in (weight.variable for weight in deferred):
        sharding, parts = weight_sharding(variable, model.runtime.layout), variable.get_value()
        if parts.scheme.zero_point:
            parts = abstract_packed(parts.shape, replace(parts.scheme, zero_dtype=SIXTEENTHS))
        variable.set_value(jax.tree.map(lambda x, s=sharding: jnp.zeros(x.shape, x.dtype, device=s), parts))
    return deferred


def fit(model: Model, deferred: list[Parameter], source: TensorSource) -> None:
    """Round the `deferred` weights by a sketch of their inputs, when the original model reads random tokens."""
    assert isinstance(model, CausalLM)
    source, stream = renamed_for(model, source), _start(model, _random_batch(model.description, _SEQUENCES, _LENGTH))
    for number, slots in enumerate(_steps(model, deferred)):
        if _HEAD in slots:
            originals, seen = _original_head(model, slots, source), {_HEAD: record_head(model, stream)}
        else:
            layer, originals = _original_layer(model, number, slots, source)
            stream, seen = record(layer, stream, tuple(slots))
        for path, slot in slots.items():
            _store(slot, _fitted(originals[path], seen.get(path), slot.scheme), model.runtime.layout)


def _fitted(original: jax.Array, inputs: jax.Array | None, scheme: Scheme) -> Packed:
    weight = _whole(original)
    if inputs is None or scheme.format.name != "int4":
        return jax.device_get(pack(weight, scheme))
    pack_rows = partial(pack_with_sketch, sketch=sketch_of(_whole(inputs), scheme.block_size), scheme=scheme)
    if platform_of(jax.local_devices()[0]) != "cpu":
        pieces = _in_pieces(weight, ACCELERATOR_PIECE_VALUES // weight.shape[-1])
        return _joined(list(fetched(map(pack_rows, pieces))), weight)
    # Small pieces stay in a core's cache, but XLA does not spread one over the cores.
    with ThreadPoolExecutor(cpu_count()) as threads:
        parts = list(threads.map(lambda rows: jax.device_get(pack_rows(rows)), _in_pieces(weight, _FITTED_ROWS)))
    return _joined(parts, weight)


def _whole(array: jax.Array) -> jax.Array | np.ndarray:
    """Gather the array on the host, unless it lies on one accelerator already."""
    device, *others = array.devices()
    return to_host(array) if others or platform_of(device) == "cpu" else array


def _rounding_errors(
    model: CausalLM, deferred: list[Parameter], source: TensorSource, samples: Sequence[Batch]
) -> Iterator[Loss]:
    """Round each int4 matrix of the blocks alone, and measure what that does to its block's output."""
    matrices = [weight for weight in deferred if weight.variable.get_value().scheme.format.name == "int4"]
    stream = _start(model, {name: samples[0][name][:, :_MEASURED_LENGTH] for name in _FIELDS})
    for number in range(len(model.layers.blocks) if matrices else 0):
        layer, originals = _original_layer(model, number, _in_layer(deferred, number), source)
        slots = _in_layer(matrices, number)
        wanted, seen = record(layer, stream, tuple(path for path in slots if originals[path].ndim == 2))
        for path, inputs in seen.items():
            variable, original = attrgetter(path)(layer.blocks[0]).weight, originals[path]
            rounded = _unpacked(_fitted(original, inputs, slots[path].scheme), original.dtype)
            variable.set_value(jax.make_array_from_callback(original.shape, original.sharding, rounded.__getitem__))
            error = float(to_host(relative_error(layer, stream, wanted)))
            variable.set_value(original)
            yield Loss(slots[path].names[0].removesuffix(".weight"), path, number, original.size, error)
        stream = wanted


@partial(jax.jit, static_argnums=1)
def _unpacked(packed: Packed, dtype: np.dtype) -> jax.Array:
    return packed.dequantize().astype(dtype)


def _widen(model: CausalLM, deferred: list[Parameter], paths: Sequence[str]) -> list[Parameter]:
    """Keep the layers at `paths` in int8, and return the deferred weights as they are stacked now."""
    # Stacking anew would otherwise copy their zeros, and so double the model's memory.
    for variable in (weight.variable for weight in deferred):
        variable.set_value(abstract_packed(variable.get_value().shape, variable.get_value().scheme))
    plan = plan_of(model)
    change_schemes(model, {path: scheme_named("int8", plan[path].block_size) for path in paths})
    notice(f"Kept {counted(len(paths), 'sensitive layer')} in int8, which makes {size_of(model) / 1e6:,.1f} MB.")
    return defer_rounding(model, with_experts=True)


def calibrate(
    model: Model, deferred: list[Parameter], source: TensorSource, samples: Sequence[Batch], fingerprint: str
) -> None:
    """Round the `deferred` weights by GPTQ. Layers that an earlier calibration finished come from the cache."""
    assert isinstance(model, CausalLM)
    cache, source = CalibrationCache(model, source, fingerprint, samples), renamed_for(model, source)
    if (costly := cache.read_widened()) is None:
        losses: list[Loss] = []
        with showing_progress(lambda: f"Measured what rounding costs {counted(len(losses), 'layer')}") as report:
            for loss in _rounding_errors(model, deferred, source, samples):
                losses.append(loss)
                report()
        cache.write_widened(costly := worth_more_bits(losses))
    if costly:
        deferred = _widen(model, deferred, costly)
    steps, done = _steps(model, deferred), 0
    for slots in steps:
        stacks = {path: slot.parameter.variable.get_value() for path, slot in slots.items()}
        if (stored := cache.read(done, stacks)) is None:
            break
        for path, packed in stored.items():
            _store(slots[path], packed, model.runtime.layout)
        done += 1
    if done:
        notice(f"Took {done} of {len(steps)} calibrated layers from {cache.folder}.")
    if done == len(steps):
        return
    streams, number = _streams(model, samples), 0
    with showing_progress(lambda: f"Calibrating layer {number + 1} of {len(steps)}") as report:
        for number, slots in enumerate(steps):
            if _HEAD in slots:
                moments = _total(map(partial(observe_head, model), streams))
                cache.write(number, _round_by_gptq(model, slots, _original_head(model, slots, source), moments))
                break
            block, originals = _original_block(model, number, slots, source)
            if number >= done:
                cache.write(number, _calibrate_layer(model, number, slots, block, originals, streams))
            layer = _pair(model, number, block)
            for index, stream in enumerate(streams):
                streams[index] = advance(layer, stream)
            report()
    tokens = sum(int((batch["segment_ids"] != 0).sum()) for batch in samples)
    notice(f"Calibrated {sum(len(weight.names) for weight in deferred)} packed layers on {tokens:,} tokens.")


def input_powers(model: Model, samples: Sequence[Batch]) -> dict[tuple[str, int | None], np.ndarray]:
    """Return the power of each input of the linear layers, by the weight's path in elm and its layer."""
    assert isinstance(model, CausalLM)
    matrices = [weight for weight in model.parameters() if getattr(weight.module, "quantizable", False)]
    # The experts' last projection is shown the layer's input, rather than its own.
    matrices = [weight for weight in matrices if weight.attribute == "weight" and "down_experts" not in weight.name]
    streams, number, layers = _streams(model, samples), 0, len(model.layers.blocks)
    powers: dict[tuple[str, int | None], Any] = defaultdict(int)
    with showing_progress(lambda: f"Calibrating layer {number + 1} of {layers}") as report:
        for number in range(layers):
            slots, layer = _in_layer(matrices, number), _pair(model, number, model.layers.block_at(number))
            for index, stream in enumerate(streams):
                streams[index], seen = record(layer, stream, tuple(slots))
                for path, inputs in seen.items():
                    powers[slots[path].parameter.name, number] += to_host(_power(inputs))
            report()
    head = "embedding.weight" if model.head is None else _HEAD
    powers[head, None] = sum(to_host(_power(record_head(model, stream))) for stream in streams)
    return dict(powers)


@jax.jit
def _power(inputs: jax.Array) -> jax.Array:
    return jnp.square(inputs).sum(0)


def _random_batch(description: Description, rows: int, length: int, seed: int = 0) -> Batch:
    """Draw ids by Zipf's law, since a vocabulary lists common tokens first. Every other sequence begins with BOS."""
    size = description.spec.vocab_size
    shift = size / 200
    ids = shift * ((1 + size / shift) ** np.random.default_rng(seed).random((rows, length)) - 1)
    segments, positions = np.divmod(np.broadcast_to(np.arange(length), ids.shape), _LENGTH)
    if isinstance(bos := description.config.get("bos_token_id"), int) and 0 <= bos < size:
        ids[::2, ::_LENGTH] = bos
    return {name: x.astype(np.int32) for name, x in zip(_FIELDS, (ids, positions, segments + 1), strict=True)}


def _start(model: CausalLM, batch: Batch) -> Stream:
    return start(model, Inputs(*(model.runtime.layout.put(batch[name], "batch") for name in _FIELDS)))


def _streams(model: CausalLM, samples: Sequence[Batch]) -> list[Stream]:
    seeds, (rows, length) = range(0, len(samples), _BATCHES_PER_RANDOM), samples[0]["input_ids"].shape
    random = [_random_batch(model.description, rows, length, seed) for seed in seeds]
    return [_start(model, batch) for batch in (*samples, *random)]


def _in_layer(parameters: list[Parameter], layer: int) -> dict[str, Slot]:
    """Return the layer's part of each parameter that stacks it, under its path in the block."""
    return {
        weight.name.removeprefix(_IN_BLOCKS).removesuffix(".weight"): Slot(weight, weight.layers.index(layer))
        for weight in parameters
        if weight.name.startswith(_IN_BLOCKS) and weight.layers and layer in weight.layers
    }


def _steps(model: CausalLM, parameters: list[Parameter]) -> list[dict[str, Slot]]:
    """Return the slots of each layer. lm_head counts as one more layer."""
    layers = [_in_layer(parameters, number) for number in range(len(model.layers.blocks))]
    return layers + [{_HEAD: Slot(weight, ...)} for weight in parameters if weight.name == _HEAD]


def _original_block(
    model: CausalLM, number: int, slots: dict[str, Slot], source: TensorSource
) -> tuple[Block, Weights]:
    block = model.layers.block_at(number)
    return block, {path: _load(attrgetter(path)(block).weight, slot, source, model) for path, slot in slots.items()}


def _original_layer(
    model: CausalLM, number: int, slots: dict[str, Slot], source: TensorSource
) -> tuple[LayerPair, Weights]:
    block, originals = _original_block(model, number, slots, source)
    return LayerPair(model, np.int32(number), (block, block)), originals


def _original_head(model: CausalLM, slots: dict[str, Slot], source: TensorSource) -> Weights:
    return {_HEAD: _load(slots[_HEAD].parameter.variable.copy(), slots[_HEAD], source, model)}


def _load(into: nnx.Variable, slot: Slot, source: TensorSource, model: CausalLM) -> jax.Array:
    into.set_value(jax.ShapeDtypeStruct(into.get_value().shape, model.runtime.param_dtype))
    load_bindings([Binding(into, slot.names, slot.parameter.rules)], source, model.runtime)
    return into.get_value()


def _pair(model: CausalLM, number: int, original: Block) -> LayerPair:
    return LayerPair(model, np.int32(number), (model.layers.block_at(number), original))


def _calibrate_layer(
    model: CausalLM, number: int, slots: dict[str, Slot], block: Block, originals: Weights, streams: list[Stream]
) -> dict[str, Packed]:
    """Round each matrix on the inputs that the rounded ones before it give. `block` holds the `originals`."""
    groups, rounded = stages(_pair(model, number, block), streams[0], list(slots)), {}
    # A matrix that the block uses otherwise than in a product with its input is rounded to nearest.
    for path in sorted(slots.keys() - {path for paths in groups for path in paths}):
        rounded[path] = jax.device_get(pack(to_host(originals[path]), slots[path].scheme))
        _store(slots[path], rounded[path], model.runtime.layout)
    for paths in groups:
        moments = _total(map(partial(observe, _pair(model, number, block), paths=paths), streams))
        rounded |= _round_by_gptq(model, {path: slots[path] for path in paths}, originals, moments)
    return rounded


def _total(moments: Iterable[Moments]) -> Moments:
    # Without the wait, many batches' moments could be in memory at once.
    return reduce(lambda total, more: jax.block_until_ready(_add(total, more)), moments)


@partial(jax.jit, donate_argnums=0)
def _add(total: Moments, more: Moments) -> Moments:
    return jax.tree.map(jnp.add, total, more)


def _round_by_gptq(
    model: CausalLM, sharing: dict[str, Slot], originals: Weights, moments: Moments
) -> dict[str, Packed]:
    """Round, store and return weights that share an input. Every host rounds all of them, on one of its devices."""
    moments, first, rounded = jax.tree.map(to_host, moments), next(iter(sharing.values())), {}
    if not np.isfinite(moments.gram).all():
        raise CheckpointError(
            f"The inputs of {first.names[0]} are not finite, so it cannot be calibrated. Try loader=fp32."
        )
    size = first.scheme.block_size
    shared = feedback_of(moments, size) if moments.gram.ndim == 2 else None
    for path, slot in sharing.items():
        weight = to_host(originals[path])
        if shared is None:
            feedbacks = (feedback_of(Moments(*seen), size) for seen in zip(*moments, strict=True))
            pieces: Iterable = zip(weight, feedbacks, strict=True)
        else:
            # A drift that holds the outputs' error belongs to all of the rows at once.
            pieces = zip([weight] if len(moments.drift) < len(moments.gram) else _in_pieces(weight), repeat(shared))
        rounded[path] = _joined([jax.device_get(pack_with_feedback(*piece, slot.scheme)) for piece in pieces], weight)
        _store(slot, rounded[path], model.runtime.layout)
    return rounded


def _in_pieces(weight: jax.Array | np.ndarray, size: int = _ROWS) -> Iterator[jax.Array | np.ndarray]:
    rows = weight.reshape(-1, weight.shape[-1])
    return (rows[row : row + size] for row in range(0, len(rows), size))


def _joined(parts: list[Packed], weight: jax.Array | np.ndarray) -> Packed:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves).reshape(*weight.shape[:-1], -1), *parts)


def _store(slot: Slot, packed: Packed, layout: Layout) -> None:
    variable, rounded = slot.parameter.variable, jax.tree.map(layout.put, packed)
    sharding = weight_sharding(variable, layout)
    if slot.place is ...:
        variable.set_value(jax.device_put(rounded, sharding))
    else:
        variable.set_value(_with_layer(variable.get_value(), np.int32(slot.place), rounded, sharding))


@partial(jax.jit, static_argnums=3, donate_argnums=0)
def _with_layer(stack: Packed, place: np.int32, layer: Packed, sharding: Any) -> Packed:
    updated = jax.tree.map(lambda old, new: old.at[place].set(new), stack, layer)
    return jax.lax.with_sharding_constraint(updated, sharding)
