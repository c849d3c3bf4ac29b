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


def stages(layer: LayerPair, stream: Stream, paths: Sequence[str]) -> list[list[str]]:
    """Group the matrices at `paths` by the input that they share, in the order in which the block uses them."""
    groups = defaultdict(list)

    def trace(layer: LayerPair, stream: Stream) -> None:
        for path, (x, *routing) in _run(layer, stream, 0, paths)[1].items():
            groups[id(x), len(routing), path.endswith(_INNER)].append(path)

    jax.eval_shape(trace, layer, stream)
    return list(groups.values())


@partial(jax.jit, static_argnums=2)
def observe(layer: LayerPair, stream: Stream, path: str) -> Moments:
    """Return the moments of one matrix's input. XLA drops everything that the blocks compute after it."""
    (x, *routing), (wanted, *_) = (_run(layer, stream, side, [path])[1][path] for side in range(2))
    real = stream.inputs.segment_ids != 0
    if not path.endswith(_INNER):
        # Experts share the moments of all tokens here, since separate ones would take too much memory.
        return _over_tokens(x, wanted, real)
    packed, original = (attrgetter(path.rpartition(".")[0])(block) for block in layer.blocks)
    choices, shares = routing
    count, tokens = packed.spec.router.num_experts, real.size
    by_expert = packed.share_of_each(choices, shares * real[..., None]).reshape(-1, count).T
    # Each expert takes the tokens that chose it most, up to twice its even share of them.
    shares, taken = jax.lax.top_k(by_expert, min(tokens, -(-2 * choices.size // count)))
    x, wanted = (array.reshape(tokens, -1)[taken] for array in (x, wanted))
    return _moments(_activations(packed, x, shares), _activations(original, wanted, shares), shares > 0)


@jax.jit
def observe_head(model: CausalLM, stream: Stream) -> Moments:
    x, wanted = (model.leave(hidden) for hidden, _ in stream.carries)
    return _over_tokens(x, wanted, stream.inputs.segment_ids != 0)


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


def _over_tokens(x: Array, wanted: Array, real: TokenMask) -> Moments:
    size = x.shape[-1]
    return _moments(x.reshape(-1, size), wanted.reshape(-1, size), real.repeat(x.size // size // real.size))


def _moments(x: Array, wanted: Array, real: Bool[Array, "... tokens"]) -> Moments:
    x, wanted = (jnp.where(real[..., None], array.astype(jnp.float32), 0) for array in (x, wanted))
    gram, drift = (contract("...ti,...tj->...ij", array, x, "highest") for array in (x, wanted - x))
    return Moments(gram, drift, real.sum(-1, dtype=jnp.float32))
