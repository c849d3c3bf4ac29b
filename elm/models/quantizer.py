"""Choose the layers of a model that are quantized, and quantize them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from elm.config import QuantizationConfig
from elm.console import notice, warn
from elm.errors import ConfigError
from elm.layers.linear import Matrix
from elm.layers.weights import Saved, weight_sharding
from elm.models.base import AnyModel, Model, shallow_copy
from elm.models.parameters import Part, layer_stacks
from elm.ops.matmul.cpu import takes_int8
from elm.quant import packed
from elm.quant.format import SIXTEENTHS
from elm.quant.packed import Packed, Scheme, abstract_packed, scheme_named

# A scheme for each Hugging Face path that is quantized.
QuantPlan = Mapping[str, Scheme]


class Quantizer:
    """Quantizes models and arrays by a `QuantizationConfig`. With None or `dtype: none`, it changes nothing.

    It cannot calibrate. Give a config with `calibration` to `elm.build_model` instead.

    Example:
        quantizer = elm.Quantizer(elm.QuantizationConfig(dtype="nf4", block_size=64))
        model = quantizer.quantize_linears(model)
        rounded = quantizer.quantize_array(array).dequantize()
    """

    def __init__(self, config: QuantizationConfig | None = None) -> None:
        if config is not None and config.calibration is not None:
            message = "reads the checkpoint layer by layer, which a Quantizer cannot. Give it to elm.build_model."
            raise ConfigError(message, "quantization.calibration")
        self.config = config

    def quantize_array(self, array: ArrayLike, simulate: bool = False) -> Any:
        """Pack `array` in blocks along its last axis. The result has `dequantize()`, `nbytes` and `shape`.

        With `simulate`, here or in the config, return the rounded values. Their gradient passes straight through.
        """
        if self.config is None or self.config.dtype == "none":
            return array
        array, scheme = jnp.asarray(array), scheme_named(self.config.dtype, self.config.block_size)
        if simulate or self.config.simulate:
            return packed.simulate(jnp.atleast_1d(array), scheme).astype(array.dtype).reshape(array.shape)
        return packed.pack(jnp.atleast_1d(array), scheme)

    def quantize_linears(self, model: AnyModel, *, verbose: bool = True) -> AnyModel:
        """Quantize the layers that match `pattern` in place, and return the model. `verbose` logs the sizes."""
        if (config := self.config) is None:
            return model
        if plan := plan_quantization(model, config):
            before = size_of(model)
            apply_plan(model, plan, simulate=config.simulate)
            model.set_runtime(use_kernel=config.use_kernel)
            was, now = (f"{size / 1e6:,.1f} MB" for size in (before, size_of(model)))
            if verbose and config.simulate:
                notice(f"Simulating {config.dtype} in {len(plan)} layers. The weights keep their {was}.")
            elif verbose:
                notice(f"Quantized {len(plan)} layers to {config.dtype}: {was} before, {now} after.")
        if config.activations != "auto":
            model.set_runtime(int8_activations=config.activations == "int8", fp8_activations=False)
            weights = (part.module.weight.get_value() for part in model.parts())
            has_effect = model.runtime.cpu_kernels and any(map(takes_int8, weights))
            if verbose and config.activations == "int8" and not has_effect:
                warn(
                    "quantization.activations=int8 has no effect here. It needs the CPU kernels, "
                    "and packed weights other than FP8 in blocks of a multiple of 32."
                )
        return model


class LoadingQuantizer(Quantizer):
    """Chooses the formats of a model as it loads. It takes `calibration`, which the loader carries out."""

    def __init__(self, config: QuantizationConfig | None) -> None:
        self.config = config


def plan_quantization(model: Model, config: QuantizationConfig) -> QuantPlan:
    if config.dtype == "none":
        return {}
    scheme = scheme_named(config.dtype, config.block_size)
    int8, fitted = scheme_named("int8", config.block_size), replace(scheme, zero_dtype=SIXTEENTHS)
    # A fitted or calibrated export has the format that is asked for, though it may keep some layers in int8.
    held = plan_of(model)
    kept = {path: its for path, its in held.items() if its in (fitted, int8)} if fitted in held.values() else {}
    candidates, plan = [], {}
    # Towers are small and sensitive, so the default pattern skips them.
    spares_towers = config.pattern == QuantizationConfig.model_fields["pattern"].default
    for part in model.parts():
        if spares_towers and model.description.is_in_tower(part.paths[0]):
            continue
        if isinstance(part.module.weight, Saved):
            continue
        # Tied embeddings stay at 8 bits, since their error affects both the inputs and the logits.
        tied = part.module is model.tied_table
        for path in part.paths if tied or (isinstance(part.module, Matrix) and part.module.quantizable) else ():
            candidates.append(model.description.hugging_face_path("head") if tied else path)
            if re.search(config.pattern, candidates[-1]):
                plan[path] = kept.get(path, int8 if tied else scheme)
    if not plan:
        raise ConfigError(
            f"{config.pattern!r} matches no linear layer. Their paths look like {candidates[len(candidates) // 2]}.",
            "quantization.pattern",
        )
    return plan


def apply_plan(model: Model, plan: QuantPlan, *, simulate: bool = False) -> None:
    """Quantize the planned layers. Abstract weights become abstract packed ones, for the loader to fill."""
    _regroup(model, plan)
    chosen = [(part, plan[part.paths[0]]) for part in model.parts() if part.paths[0] in plan]
    for part, scheme in chosen:
        value = part.module.weight.get_value()
        if isinstance(value, Packed) and (simulate or replace(value.scheme, quant_method="elm") != scheme):
            raise ConfigError(
                f"cannot be applied: {part.paths[0]} is {value.scheme.format.name} in blocks of "
                f"{value.scheme.block_size} already. Leave it out, or start from the full-precision checkpoint.",
                "quantization",
            )
    for part, scheme in chosen:
        part.module.simulated = scheme if simulate else None
        if not simulate:
            _pack_weight(part.module, scheme)


def change_schemes(model: Model, changes: QuantPlan) -> None:
    """Give packed layers other schemes. They become abstract, and their values are lost."""
    _regroup(model, {**plan_of(model), **changes})
    for module, (path, *_), *_ in model.parts():
        if path in changes:
            module.weight.set_value(abstract_packed(module.weight.get_value().shape, changes[path]))


def _regroup(model: Model, plan: QuantPlan) -> None:
    """The layers of a run share their arrays, so each run must have one scheme for each of its weights."""
    stacks = layer_stacks(model)
    schemes: dict[str, list[dict[str, Scheme | None]]] = {path: [{} for _ in s.blocks] for path, s in stacks.items()}
    for part in model.parts():
        if part.layers is not None:
            for layer, scheme in zip(part.layers, _layer_schemes(part, plan), strict=True):
                schemes[part.name.partition(".{layer}")[0]][layer][part.name] = scheme
    changes = {
        layer
        for by_layer in schemes.values()
        for layer, (before, after) in enumerate(pairwise(by_layer), 1)
        if any(before[name] != after[name] for name in before.keys() & after.keys())
    }
    for path, stack in stacks.items():
        stack.regroup([frozenset(by_layer.items()) for by_layer in schemes[path]])
        # Each change of scheme, in any stack, starts a new random stream. Stored runs depend on these seeds.
        stack.seed_starts |= {layer for layer in changes if layer < len(stack.blocks)}


def _layer_schemes(part: Part, plan: QuantPlan) -> list[Scheme | None]:
    experts = len(part.paths) // len(part.layers or [0])
    for index, path in enumerate(part.paths):
        if plan.get(path) != plan.get(first := part.paths[index - index % experts]):
            raise ConfigError(
                f"takes only one of {first} and {path}. A layer's experts share one array, so match all or none.",
                "quantization.pattern",
            )
    return [plan.get(path) for path in part.paths[::experts]]


def plan_of(model: Model) -> QuantPlan:
    """Return the layers that are packed or simulated."""
    plan: dict[str, Scheme] = {}
    for module, paths, *_ in model.parts():
        value = module.weight.get_value()
        scheme = value.scheme if isinstance(value, Packed) else getattr(module, "simulated", None)
        if scheme is not None:
            plan |= dict.fromkeys(paths, scheme)
    return plan


def exported_plan_of(model: Model) -> QuantPlan:
    """Return the layers that an export keeps packed. Those that another tool packed are written dequantized."""
    return {path: scheme for path, scheme in plan_of(model).items() if scheme.quant_method == "elm"}


def without_simulation(model: AnyModel) -> AnyModel:
    copy = shallow_copy(model)
    copy.set_attributes(simulated=None, raise_if_not_found=False)
    return copy


def _pack_weight(module: Matrix, scheme: Scheme) -> None:
    value = module.weight.get_value()
    if isinstance(value, Packed):
        return
    module.weight.set_value(abstract_packed(value.shape, scheme))
    if not isinstance(value, jax.ShapeDtypeStruct):
        pack = partial(packed.pack, scheme=scheme)
        by_layer = pack if value.ndim == 2 else partial(jax.lax.map, pack)
        sharding = weight_sharding(module.weight, module.runtime.layout)
        module.weight.set_value(jax.jit(by_layer, out_shardings=sharding)(value))


def size_of(model: Model) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model))
