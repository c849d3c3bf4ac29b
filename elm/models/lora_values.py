"""An adapter's values that are computed from the base's weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from elm.layers.initialize import initialize
from elm.layers.linear import Matrix
from elm.layers.weights import is_stacked, weight_sharding
from elm.models.base import AnyModel, Model, shallow_copy
from elm.models.lora import adapted_parts
from elm.ops.matmul.stored import dense


def initialize_adapter(model: Model, seed: int) -> None:
    """Fill what is still abstract. Magnitudes and rows get the values with which they change nothing."""
    derived = []
    for module in (part.module for part in model.parts() if isinstance(part.module, Matrix)):
        if module.lora is not None and module.lora.magnitude is not None:
            derived.append((module.lora.magnitude, module, _lengths))
        if module.token_rows is not None:
            derived.append((module.token_rows.values, module, _rows))
    new = [each for each in derived if isinstance(each[0].get_value(), jax.ShapeDtypeStruct)]
    initialize(model, model.runtime.layout, seed)
    for variable, module, function in new:
        _fill(variable, module, function)


def with_settled_dora(model: AnyModel) -> AnyModel:
    """A copy with DoRA's weight norms precomputed. Generation would otherwise compute them for every token."""
    if not any(part.module.lora.magnitude is not None for part in adapted_parts(model)):
        return model
    model = shallow_copy(model)
    for module in (part.module for part in adapted_parts(model)):
        if not isinstance(module.lora.magnitude.get_value(), jax.ShapeDtypeStruct):
            _fill(module.lora.magnitude, module, _gain)
        module.lora.settled = True
    return model


def _fill(variable: Any, module: Matrix, function: Any) -> None:
    variable.set_value(jax.device_put(_by_layer(function, module), weight_sharding(variable, module.runtime.layout)))


@partial(jax.jit, static_argnums=0)
def _by_layer(function: Any, module: Matrix) -> jax.Array:
    return jax.lax.map(function, module) if is_stacked(module.weight) else function(module)


def _lengths(module: Any) -> jax.Array:
    return module.lora.lengths(module)


def _gain(module: Any) -> jax.Array:
    return module.lora.gain(module)


def _rows(module: Any) -> jax.Array:
    return dense(module.stored()[np.array(module.token_rows.ids)]).astype(jnp.float32)
