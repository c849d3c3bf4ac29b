"""Run one layer of a model, and gather the moments of its matrices' inputs."""

from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from elm.layers.block import Block
from elm.layers.inputs import Context, Inputs
from elm.layers.moe import ExpertMatrices, MoE
from elm.layers.stack import Carry
from elm.models.causal_lm import CausalLM
from elm.ops.contract import contract
from elm.ops.matmul.stored import dense
from elm.quant.gptq import Moments


@jax.jit
def first_carry(model: CausalLM, inputs: Inputs) -> Carry:
    return model.layers.first_carry(model.enter(model.embed(inputs), Context(inputs))[0])


@partial(jax.jit, donate_argnames=("carry", "sums"))
def observe_block(
    model: CausalLM, block: Block, layer: Array, inputs: Inputs, carry: Carry, sums: dict[str, Moments | None]
) -> tuple[Carry, dict[str, Moments | None]]:
    """`sums` are by each matrix's path in the block. One that the block never multiplies by keeps None."""
    real, sums = inputs.segment_ids != 0, dict(sums)

    def add(path: str, moments: Moments) -> None:
        sums[path] = moments if sums[path] is None else jax.tree.map(jnp.add, sums[path], moments)

    for path in sums:
        matrix = attrgetter(path)(block)
        if isinstance(matrix, ExpertMatrices) and path.endswith("down_experts"):
            moe = attrgetter(path.rpartition(".")[0])(block)
            matrix.observer = lambda *routed, path=path, moe=moe: add(path, _inner_moments(moe, real, *routed))
        else:
            # Experts share the moments of all tokens here. Each one's own would take too much memory.
            matrix.observer = lambda x, *_, path=path: add(path, _moments(x, real))
    _, context = model.enter(model.embed(inputs), Context(inputs))
    return model.layers.through(block, layer, carry, context), sums


@jax.jit
def observe_head(model: CausalLM, inputs: Inputs, carry: Carry) -> Moments:
    return _moments(model.leave(carry[0]), inputs.segment_ids != 0)


def _moments(x: Array, real: Bool[Array, "..."]) -> Moments:
    real = jnp.broadcast_to(jnp.expand_dims(real, range(real.ndim, x.ndim - 1)), x.shape[:-1])
    rows = jnp.where(real[..., None], x.astype(jnp.float32), 0).reshape(-1, x.shape[-1])
    return Moments(contract("ti,tj->ij", rows, rows, "highest"), real.sum(dtype=jnp.float32))


def _inner_moments(
    moe: MoE,
    real: Bool[Array, "batch seq"],
    x: Float[Array, "batch seq embed"],
    choices: Int[Array, "batch seq k"],
    shares: Float[Array, "batch seq k"],
) -> Moments:
    """For each expert, of its activations on the tokens that chose it most, up to twice its even share of them."""
    spec, x = moe.spec, x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    count = spec.router.num_experts
    by_expert = (jax.nn.one_hot(choices, count) * (shares * real[..., None])[..., None]).sum(2).reshape(-1, count).T
    taken = jax.lax.top_k(by_expert, min(len(x), -(-2 * len(x) * spec.router.top_k // count)))
    inward = [*([moe.gate_experts] if spec.gated else []), moe.up_experts]

    def of_expert(own: Any) -> Moments:
        number, (share, tokens) = own
        rows = x[tokens] * (share[:, None] if spec.scales_inputs else 1)
        projected = [
            contract("ti,oi->to", rows, dense(part.stored()[number]).astype(jnp.float32), "highest")
            + (0 if part.bias is None else part.bias.get_value()[number])
            for part in inward
        ]
        return _moments(spec.activate(*projected) * (1 if spec.scales_inputs else share[:, None]), share > 0)

    return jax.lax.map(of_expert, (jnp.arange(count), taken))
