"""The layers of a model. Their weights are stacked and scanned, so that compile time does not grow with depth."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PyTree

from elm.errors import ConfigError
from elm.layers.block import Block, BlockSpec
from elm.layers.ffn.moe import Load
from elm.layers.inputs import Context, LayerContext, States
from elm.layers.linear import Linear
from elm.layers.lora import with_adapter_ids, with_lora_dropout
from elm.layers.state import KVState, StateSpec
from elm.ops.common import Hidden, T
from elm.ops.hoisting import hoisting_loop
from elm.ops.matmul.stored import Indexed, is_stored
from elm.ops.runtime import Runtime
from elm.ops.scopes import block_input, block_policy
from elm.parallel.hardware import compute_capability
from elm.parallel.pipeline import pipeline

_TAPS = "taps"
Carry = tuple[Array, States]
Stacks = tuple[list[Any], tuple[int, ...]]
"""The weights of a run's linear layers, and the numbers of its layers."""
ApplyBlock = Callable[[Block, Array, Carry], tuple[Carry, Load | None]]


class LayerGroup(NamedTuple):
    """Consecutive layers: `repeats` times a period, which consists of runs of like layers."""

    start: int
    repeats: int
    counts: tuple[int, ...]
    """The layers of each run in one period."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.repeats * sum(self.counts))

    def layers_of_runs(self) -> list[tuple[int, ...]]:
        """Return each run's layers, over all periods."""
        starts = self.span[:: sum(self.counts)]
        bounds = pairwise(accumulate(self.counts, initial=0))
        return [tuple(start + offset for start in starts for offset in range(*bound)) for bound in bounds]


def find_sections(kinds: Sequence[Hashable], start: int = 0) -> list[LayerGroup]:
    """Return the sections with the fewest runs in all. `start` is the number of the first layer."""
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    layers = [numbers[kind] for kind in kinds]
    best: dict[int, list[LayerGroup]] = {len(layers): []}
    for first in reversed(range(len(layers))):
        options = [[LayerGroup(start + first, 1, (1,)), *best[first + 1]]]
        for size in range(1, (len(layers) - first) // 2 + 1):
            period, end = layers[first : first + size], first + 2 * size
            while layers[end - size : end] == period:
                counts = tuple(len(list(run)) for _, run in groupby(period))
                options.append([LayerGroup(start + first, (end - first) // size, counts), *best[end]])
                end += size
        best[first] = min(options, key=_compile_cost)
    return best[0]


def _compile_cost(sections: list[LayerGroup]) -> tuple[int, int, int]:
    """Each run is compiled once, so fewer are better. Ties go to more repeats, which suit pipeline stages."""
    return sum(len(section.counts) for section in sections), len(sections), -max(s.repeats for s in sections)


class LayerStack(nnx.Module):
    """A model's blocks. Each of `runs` stacks the layers that have the same place in every period of a section."""

    def __init__(self, blocks: tuple[BlockSpec, ...], runtime: Runtime, init_std: float) -> None:
        if (stages := runtime.layout.ways("layers")) > len(blocks):
            raise ConfigError(
                f"has {stages} pipeline stages, but the model has only {len(blocks)} layers.", "sharding.axis_dims"
            )
        self.blocks, self.runtime = blocks, runtime
        self.sections = tuple(find_sections(blocks))
        self.runs = nnx.List(
            [_stacked(blocks[layers[0]].build(runtime, init_std), len(layers)) for layers in self.layers_of_runs()]
        )
        has_experts = [block.moe is not None for block in blocks]
        self.seed_starts = frozenset(
            layer for layer in range(len(blocks)) if not layer or has_experts[layer] != has_experts[layer - 1]
        )
        """Each range of layers from one of these to the next has one seed, so new weights do not depend on the runs."""

    def layers_of_runs(self) -> list[tuple[int, ...]]:
        return [layers for section in self.sections for layers in section.layers_of_runs()]

    def __call__(
        self, x: Hidden, context: Context, states: States | None, remat: bool
    ) -> tuple[Hidden, States | None, Load | None]:
        """Run all layers. `states` are the engine's. Without them, the experts' summed load is returned too."""
        if states is not None:
            apply, carry = self._applier(context), (x, states)
            for section, runs in self._by_section():
                carry = _run_in_place(apply, section, runs, carry)
            return *carry, None
        x, _, load = self._over_rows(x, context, self._shared_kv(x), remat)
        return x, None, load

    def tapped(self, x: Array, context: Context, layers: Sequence[int], remat: bool) -> tuple[Array, list[Array]]:
        """Return the last layer's output, and those of `layers`."""
        taps = {layer: jnp.zeros_like(x) for layer in layers}
        x, shared, _ = self._over_rows(x, context, self._shared_kv(x) | {_TAPS: taps}, remat)
        return x, [shared[_TAPS][layer] for layer in layers]

    def _over_rows(self, x: Array, context: Context, shared: States, remat: bool) -> tuple[Array, States, Load | None]:
        layout, loads = self.runtime.layout, []
        carry = layout.constrain(x.astype(self.runtime.exchange_dtype), "batch", "seq", None), shared
        for section, runs in self._by_section():
            scan, periods = partial(self._scan, remat, self._stacks(section, runs)), _in_periods(section, runs)
            if layout.ways("layers") > 1 and section.repeats > 1:
                carry, load = pipeline(scan, periods, carry, context, layout)
            else:
                carry, load = scan(periods, None, carry, context)
            loads += jax.tree.leaves(load)
        by_layer = [load.reshape(-1, *load.shape[-2:]) for load in loads]
        return carry[0].astype(x.dtype), carry[1], jnp.concatenate(by_layer).sum(0) if loads else None

    def each_block(self, visit: Callable[[Block, Array, T], T], carry: T) -> T:
        """Call `visit(block, layer, carry)` for every layer in order, without copying its weights."""
        for section, runs in self._by_section():
            carry = _run_in_place(lambda *arguments: (visit(*arguments), None), section, runs, carry)
        return carry

    def block_at(self, layer: int) -> Block:
        """Return a copy of one layer, for a caller that runs the layers itself with `first_carry` and `through`."""
        run, layers = next(pair for pair in zip(self.runs, self.layers_of_runs(), strict=True) if layer in pair[1])
        return jax.tree.map(lambda stack: stack[layers.index(layer)], run)

    def first_carry(self, x: Array) -> Carry:
        return x.astype(jnp.float32), self._shared_kv(x)

    def through(self, block: Block, layer: Array, carry: Carry, context: Context) -> Carry:
        return self._applier(context)(block, layer, carry)[0]

    def regroup(self, labels: Sequence[Hashable]) -> None:
        """Split the runs so that each has one of the layers' `labels`, and so can take a format of its own."""
        sections, runs = [], []
        for section, section_runs in self._by_section():
            held = section.layers_of_runs()
            source = {layer: number for number, layers in enumerate(held) for layer in layers}
            for part in find_sections([(source[layer], labels[layer]) for layer in section.span], section.start):
                sections.append(part)
                for layers in part.layers_of_runs():
                    run, old = section_runs[source[layers[0]]], held[source[layers[0]]]
                    runs.append(
                        run if layers == old else jax.tree.map(partial(_take, np.searchsorted(old, layers)), run)
                    )
        self.sections, self.runs = tuple(sections), nnx.List(runs)

    def _by_section(self) -> Iterator[tuple[LayerGroup, list[Block]]]:
        runs = iter(self.runs)
        return ((section, [next(runs) for _ in section.counts]) for section in self.sections)

    def _stacks(self, section: LayerGroup, runs: list[Block]) -> list[Stacks | None]:
        """Give the CPU kernels whole stacks. A slice would copy the layer, and convert a 16-bit stack to fp32."""
        if not self.runtime.cpu_kernels or self.runtime.layout.mesh.size > 1:
            return [None] * len(runs)
        weights = ([jax.lax.stop_gradient(linear.weight.get_value()) for linear in _linears(run)] for run in runs)
        return list(zip(weights, section.layers_of_runs(), strict=True))

    def _scan(
        self,
        remat: bool,
        stacks: list[Stacks | None],
        periods: PyTree,
        active: Array | None,
        carry: Carry,
        context: Context,
    ) -> tuple[Carry, PyTree]:
        """A period that is not `active` only fills up a pipeline stage, and changes nothing."""
        apply = self._applier(context, recomputed=remat)

        policy = block_policy(remat, self.runtime.offload_activations)

        def run_block(
            run_stacks: Stacks | None, carry: Carry, block_and_layer: tuple[Block, Array]
        ) -> tuple[Carry, Load | None]:
            (x, shared), (block, layer) = carry, block_and_layer
            if run_stacks is not None:
                _point_to(run_stacks, block, layer)
            (output, shared), load = apply(block, layer, (block_input(x).astype(jnp.float32), shared))
            return (output.astype(x.dtype), shared), load

        def run_period(start: Carry, period_and_active: PyTree) -> tuple[Carry, PyTree]:
            period, is_active = period_and_active
            carry, loads = start, []
            for run_stacks, (blocks, layers) in zip(stacks, period, strict=True):
                step = jax.checkpoint(partial(run_block, run_stacks), prevent_cse=False, policy=policy)
                run = step if layers.ndim == 0 else partial(jax.lax.scan, step)
                carry, load = run(carry, (blocks, layers))
                loads.append(load)
            if is_active is None:
                return carry, loads
            idle = start, jax.tree.map(jnp.zeros_like, loads)
            return jax.tree.map(partial(jnp.where, is_active), (carry, loads), idle)

        return jax.lax.scan(run_period, carry, (periods, active))

    def _applier(self, context: Context, recomputed: bool = False) -> ApplyBlock:
        """Return the function that applies a block. The RoPE tables are computed here, once for all layers."""
        inputs, places = context.inputs, pool_layers(self.blocks)
        rotations = {
            rope: rope.rotation(
                inputs.positions if inputs.rope_positions is None else inputs.rope_positions, inputs.lengths
            )
            for rope in dict.fromkeys(block.rope for block in self.blocks)
            if rope is not None
        }

        def apply(block: Block, layer: Array, carry: Carry) -> tuple[Carry, Load | None]:
            rope, pool_indices = block.spec.rope, {}
            for state in (mixer.state for mixer in block.spec.mixers):
                in_every_layer = places[state][-1] + 1 == len(self.blocks)
                pool_indices[state.key] = layer if in_every_layer else jnp.asarray(places[state])[layer]
            layer_context = LayerContext(context, layer, rotations[rope] if rope else None, pool_indices, recomputed)
            block = with_adapter_ids(with_lora_dropout(block, inputs.dropout_keys, layer), inputs.adapter_ids)
            x, states, load = block(carry[0], layer_context, carry[1])
            if taps := states.get(_TAPS):
                states = states | {_TAPS: {tapped: jnp.where(layer == tapped, x, tap) for tapped, tap in taps.items()}}
            return (x, states), load

        return apply

    def _shared_kv(self, x: Array) -> States:
        """Allocate the keys and values that some layers reuse. The other layers of their group fill them."""
        shared = {}
        for state in (mixer.state for block in self.blocks for mixer in block.mixers if mixer.reuses_state):
            assert isinstance(state, KVState)
            zeros = jnp.zeros((*x.shape[:2], state.kv_heads, state.head_size), self.runtime.activation_dtype)
            shared[state.key] = zeros, zeros
        return shared


def pool_layers(blocks: Sequence[BlockSpec]) -> dict[StateSpec, np.ndarray]:
    """Map each state to every layer's index in its pool, which is that of the last layer so far that wrote to it."""
    writes: dict[StateSpec, np.ndarray] = {}
    for layer, block in enumerate(blocks):
        for mixer in block.mixers:
            writes.setdefault(mixer.state, np.zeros(len(blocks), np.int32))[layer] = not mixer.reuses_state
    return {state: written.cumsum(dtype=np.int32) - 1 for state, written in writes.items()}


def _in_periods(section: LayerGroup, runs: list[Block]) -> list[tuple[Block, Array]]:
    """Shape each run's weights and layer numbers as [repeats, ...], or as [repeats, count, ...] if count is above 1."""
    periods = []
    for run, layers, count in zip(runs, section.layers_of_runs(), section.counts, strict=True):
        pair = run, jnp.array(layers, jnp.int32)
        periods.append(pair if count == 1 else jax.tree.map(lambda x, n=count: x.reshape(-1, n, *x.shape[1:]), pair))
    return periods


def _linears(block: Block) -> list[Linear]:
    return [module for _, module in nnx.iter_modules(block) if isinstance(module, Linear)]


def _point_to(stacks: Stacks, block: Block, layer: Array) -> None:
    weights, layers = stacks
    place = (np.array(layers) < layer).sum(dtype=jnp.int32)
    for linear, stack in zip(_linears(block), weights, strict=True):
        linear.in_stack = nnx.data(Indexed(stack, place))


def _run_in_place(apply: Callable[..., Any], section: LayerGroup, runs: list[Block], carry: T) -> T:
    """The loops carry the engine's pools, and index the weights. A scan would copy both."""
    loop: Any = hoisting_loop if compute_capability() else jax.lax.fori_loop

    def run_period(repeat: Array, carry: T) -> T:
        first = section.start + repeat * sum(section.counts)
        for run, count in zip(runs, section.counts, strict=True):

            def run_block(offset: Any, carry: T, run: Block = run, count: int = count, first: Array = first) -> T:
                return apply(_layer_of(run, repeat * count + offset), first + offset, carry)[0]

            carry = run_block(0, carry) if count == 1 else loop(0, count, run_block, carry)
            first += count
        return carry

    return loop(0, section.repeats, run_period, carry)


def _take(rows: np.ndarray, leaf: Any) -> Any:
    return jax.eval_shape(lambda x: x[rows], leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf[rows]


def _layer_of(run: Block, index: Array) -> Block:
    def pick(stack: Any) -> Any:
        return Indexed(stack, index) if len(stack.shape) > 2 else jax.lax.dynamic_index_in_dim(stack, index, 0, False)

    return jax.tree.map(pick, run, is_leaf=is_stored)


def _stacked(block: Block, count: int) -> Block:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), block)


def stacked_runs(root: nnx.Module) -> dict[str, tuple[LayerStack, tuple[int, ...]]]:
    """Return each run by its path, such as `layers.runs.0`, with its stack and its layers."""
    return {
        ".".join((*map(str, path), "runs", str(number))): (stack, layers)
        for path, stack in nnx.iter_modules(root)
        if isinstance(stack, LayerStack)
        for number, layers in enumerate(stack.layers_of_runs())
    }
