"""Run one layer of a model beside its original, and gather the moments of its matrices' inputs."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from elm.layers.block import Block
from elm.layers.ffn.moe import MoE
from elm.layers.inputs import Context, Inputs
from elm.layers.stack import Carry
from elm.models.transformer import CausalLM
from elm.ops.common import TokenMask, contract
from elm.ops.matmul.stored import dense
from elm.quant.gptq import Moments

_INNER = "down_experts"
# A first token's massive activations have up to a million times the usual power, but matter far less than that.
_MAX_POWER = 100
Tokens = Float[Array, "... tokens in"]


class LayerPair(NamedTuple):
    """One layer during calibration. `blocks` has the quantized model's block, and then the original's."""

    model: CausalLM
    number: Any
    blocks: tuple[Block, Block]


class Stream(NamedTuple):
    """A batch on its way through the layers."""

    inputs: Inputs
    carries: tuple[Carry, Carry]


@jax.jit
def start(model: CausalLM, inputs: Inputs) -> Stream:
    carry = model.layers.first_carry(model.enter(model.embed(inputs), Context(inputs))[0])
    return Stream(inputs, (carry, carry))


@jax.jit
def advance(layer: LayerPair, stream: Stream) -> Stream:
    (packed, _), (original, _) = (_run(layer, stream, side, ()) for side in range(2))
    return Stream(stream.inputs, (packed, original))


def stages(layer: LayerPair, stream: Stream, paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Group the matrices at `paths` by the input that they share, in the order in which the block uses them."""
    groups = defaultdict(list)

    def trace(layer: LayerPair, stream: Stream) -> None:
        for path, (x, *routing) in _run(layer, stream, 0, paths)[1].items():
            groups[id(x), len(routing), path.endswith(_INNER)].append(path)

    jax.eval_shape(trace, layer, stream)
    return list(map(tuple, groups.values()))


@partial(jax.jit, static_argnums=2)
def observe(layer: LayerPair, stream: Stream, paths: tuple[str, ...]) -> Moments:
    """Return the moments of the input that some matrices share. XLA drops all that the blocks compute after it."""
    path, *others = paths
    (x, *routing), (wanted, *_) = (_run(layer, stream, side, [path])[1][path] for side in range(2))
    real = stream.inputs.segment_ids != 0
    if not path.endswith(_INNER):
        # Experts share the moments of all tokens here, since separate ones would take too much memory.
        weight = attrgetter(path)(layer.blocks[1]).weight.get_value()
        is_narrow = not others and weight.ndim == 2 and len(weight) < x.shape[-1]
        return _over_tokens(real, x, wanted, weight if is_narrow else None)
    packed, original = (attrgetter(path.rpartition(".")[0])(block) for block in layer.blocks)
    choices, shares = routing
    count, tokens = packed.spec.router.num_experts, real.size
    by_expert = packed.share_of_each(choices, shares * real[..., None]).reshape(-1, count).T
    # Each expert takes the tokens that chose it most, up to twice its even share of them.
    shares, taken = jax.lax.top_k(by_expert, min(tokens, -(-2 * choices.size // count)))
    x, wanted = (array.reshape(tokens, -1)[taken] for array in (x, wanted))
    return _moments(shares > 0, _activations(packed, x, shares), _activations(original, wanted, shares))


@jax.jit
def observe_head(model: CausalLM, stream: Stream) -> Moments:
    x, wanted = (model.leave(hidden) for hidden, _ in stream.carries)
    return _over_tokens(stream.inputs.segment_ids != 0, x, wanted)


@partial(jax.jit, static_argnums=2)
def record(layer: LayerPair, stream: Stream, paths: tuple[str, ...]) -> tuple[Stream, dict[str, Tokens]]:
    """Advance by the original block alone, and return the inputs of those matrices at `paths` that it uses."""
    carry, seen = _run(layer, stream, 1, paths)
    return Stream(stream.inputs, (carry, carry)), {path: _recorded(x, stream) for path, (x, *_) in seen.items()}


@jax.jit
def relative_error(layer: LayerPair, stream: Stream, wanted: Stream) -> Float[Array, ""]:
    """Return the first block's squared error as a share of the `wanted` output's power, summed over the tokens."""
    found, exact = (
        hidden.reshape(-1, hidden.shape[-1]).astype(jnp.float32)
        for hidden, _ in (_run(layer, stream, 0, ())[0], wanted.carries[1])
    )
    shares = jnp.square(found - exact).sum(-1) / jnp.square(exact).sum(-1)
    return shares.sum(where=_by_token(stream.inputs.segment_ids != 0, exact) & jnp.isfinite(shares))


@jax.jit
def record_head(model: CausalLM, stream: Stream) -> Tokens:
    return _recorded(model.leave(stream.carries[1][0]), stream)


def _run(layer: LayerPair, stream: Stream, side: int, paths: Sequence[str]) -> tuple[Carry, dict[str, tuple]]:
    """Return the block's output, and what each of the matrices was given."""
    model, block, seen = layer.model, layer.blocks[side], dict[str, tuple]()
    for path in paths:
        attrgetter(path)(block).observer = lambda *given, path=path: seen.setdefault(path, given)
    _, context = model.enter(model.embed(stream.inputs), Context(stream.inputs))
    return model.layers.through(block, layer.number, stream.carries[side], context), seen


def _activations(moe: MoE, x: Float[Array, "experts tokens embed"], shares: Float[Array, "experts tokens"]) -> Array:
    spec, shares = moe.spec, shares[..., None]
    x = x.astype(jnp.float32) * (shares if spec.scales_inputs else 1)
    projected = [
        contract("eti,eoi->eto", x, dense(part.stored()).astype(jnp.float32), "highest")
        + (0 if part.bias is None else part.bias.get_value()[:, None])
        for part in moe.inward_experts()
    ]
    return spec.activate(*projected) * (1 if spec.scales_inputs else shares)


def _by_token(real: TokenMask, x: Tokens) -> Bool[Array, " tokens"]:
    """A matrix may see several vectors for each token."""
    return real.repeat(len(x) // real.size)


def _over_tokens(real: TokenMask, x: Array, wanted: Array, weight: Array | None = None) -> Moments:
    x, wanted = (array.reshape(-1, x.shape[-1]) for array in (x, wanted))
    return _moments(_by_token(real, x), x, wanted, weight)


def _weighted(real: Bool[Array, "... tokens"], *arrays: Tokens) -> list[Tokens]:
    """Zero the padding, and shrink the tokens whose power in the last array is far above the geometric mean."""
    arrays = tuple(jnp.where(real[..., None], array.astype(jnp.float32), 0) for array in arrays)
    power = jnp.square(arrays[-1]).sum(-1, keepdims=True)
    log_power = jnp.log(jnp.where(power > 0, power, 1))
    usual = jnp.exp(log_power.sum(-2, keepdims=True) / (power > 0).sum(-2, keepdims=True).clip(min=1))
    return [array * jnp.sqrt(_MAX_POWER * usual / jnp.maximum(power, _MAX_POWER * usual)) for array in arrays]


def _recorded(x: Array, stream: Stream) -> Tokens:
    """Leave out tokens that overflowed, as random ones may in fp16."""
    x = x.reshape(-1, x.shape[-1])
    return _weighted(_by_token(stream.inputs.segment_ids != 0, x) & jnp.isfinite(x).all(-1), x)[0]


def _moments(real: Bool[Array, "... tokens"], x: Tokens, wanted: Tokens, weight: Array | None = None) -> Moments:
    """With a `weight`, the drift is that of its outputs, which is cheaper if they are fewer than its inputs."""
    x, wanted = _weighted(real, x, wanted)
    lost = wanted - x if weight is None else contract("ti,oi->to", wanted - x, weight.astype(jnp.float32), "highest")
    return Moments(_gram(x), _products(lost, x), real.sum(-1, dtype=jnp.float32))


def _products(a: Tokens, b: Tokens) -> Array:
    return contract("...ti,...tj->...ij", a, b, "highest")


def _gram(x: Tokens) -> Array:
    """The matrix is symmetric, so a large one takes nearly half the work by halves."""
    if x.shape[-1] <= 2048:
        return _products(x, x)
    left, right = jnp.array_split(x, 2, axis=-1)
    across = _products(left, right)
    return jnp.block([[_gram(left), across], [across.mT, _gram(right)]])
