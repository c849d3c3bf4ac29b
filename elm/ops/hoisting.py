"""A loop that computes its constant indices once. On a GPU, XLA would launch their small kernels for every layer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array

from elm.ops.common import T

_MOST_VALUES = 2**18


def hoisting_loop(first: int, stop: int, body: Callable[[Array, T], T], carry: T) -> T:
    """Do as `fori_loop` does. Small integer results that are the same in every turn are computed before the loop."""
    traced = jax.make_jaxpr(body)(jnp.int32(0), carry)
    jaxpr, (leaves, structure) = traced.jaxpr, jax.tree.flatten(carry)
    index, *carried = jaxpr.invars
    known: dict[Any, Any] = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    known |= {old: leaf for old, new, leaf in zip(carried, jaxpr.outvars, leaves, strict=True) if old is new}

    def evaluate(equations: list[Any], values: dict[Any, Any], results: list[Any]) -> list[Any]:
        part = jaxpr.replace(constvars=[], invars=list(values), eqns=equations, outvars=results)
        return jax.core.eval_jaxpr(part, [], *values.values())

    hoisted, rest, constant = [], [], set(known)
    for equation in jaxpr.eqns:
        is_constant = not equation.effects and all(isinstance(x, Literal) or x in constant for x in equation.invars)
        if is_constant and all(_is_index(x.aval) for x in equation.outvars):
            hoisted.append(equation)
            constant.update(equation.outvars)
        else:
            rest.append(equation)
    results = [x for equation in hoisted for x in equation.outvars]
    known |= zip(results, evaluate(hoisted, known, results), strict=True)

    def turn(number: Array, carry: T) -> T:
        values = {index: number, **dict(zip(carried, jax.tree.leaves(carry), strict=True))}
        return jax.tree.unflatten(structure, evaluate(rest, values | known, jaxpr.outvars))

    return jax.lax.fori_loop(first, stop, lambda number, carry: turn(jnp.int32(number), carry), carry)


def _is_index(array: Any) -> bool:
    return not jnp.issubdtype(array.dtype, jnp.inexact) and array.size <= _MOST_VALUES
