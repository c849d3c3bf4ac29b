"""The layers of a model. Their weights are stacked and scanned, so that compile time does not grow with depth."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.errors import ConfigError
from elm.layers.architecture import Architecture
from elm.layers.attention import Biases, Context
from elm.layers.block import Block
from elm.layers.mixture import Load
from elm.ops.residuals import KEPT_ONLY
from elm.ops.runtime import Runtime
from elm.ops.scoring import NO_WINDOW
from elm.ops.stored import Indexed, is_stored
from elm.parallel.pipeline import pipeline


class Rows(NamedTuple):
    """What the layers know about each row of the batch."""

    positions: Int[Array, "batch seq"]
    segment_ids: Int[Array, "batch seq"]
    lengths: Int[Array, "batch seq"] | None
    biases: Biases | None


class LayerStack(nnx.Module):
    """Runs of blocks. The blocks of one run have weights of the same shapes and formats; most models have one run."""

    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        self.kinds = architecture.layers
        alike = [list(run) for _, run in groupby(range(len(self.kinds)), lambda layer: self.kinds[layer].sparse)]
        self.spans = tuple(range(run[0], run[-1] + 1) for run in alike)
        self.runs = nnx.List(
            [_stacked(Block(architecture, runtime, self.kinds[span.start].sparse), len(span)) for span in self.spans]
        )
        self._check_stages()

    def __call__(
        self,
        x: Float[Array, "batch seq embed"],
        positions: Int[Array, "batch seq"],
        segment_ids: Int[Array, "batch seq"],
        cache: Any = None,
        remat: bool = False,
        *,
        lengths: Int[Array, "batch seq"] | None = None,
        biases: Biases | None = None,
    ) -> tuple[Float[Array, "batch seq embed"], Any, Load | None]:
        """Also gives the experts' load, summed over the layers, where there are experts and no cache."""
        rows = Rows(positions, segment_ids, lengths, biases)
        loads = []
        for span, run in zip(self.spans, self.runs, strict=True):
            if cache is not None:
                x, cache = self._run_cached(run, span, x, rows, cache)
                continue
            stage, layers, layout = partial(self._run, remat), (run, np.array(span, np.int32)), run.runtime.layout
            x, load = stage(layers, x, rows) if layout.ways("layers") == 1 else pipeline(stage, layers, x, rows, layout)
            loads += [] if load is None else [load]
        return x, cache, jnp.concatenate(loads).sum(0) if loads else None

    def _run(self, remat: bool, layers: tuple[Block, Any], x: Array, rows: Rows) -> tuple[Array, Load | None]:
        context_of = self._contexts(rows)

        @partial(jax.checkpoint, prevent_cse=False, policy=None if remat else KEPT_ONLY)
        def apply(x: Array, block_and_layer: tuple[Block, Array]) -> tuple[Array, Load | None]:
            block, layer = block_and_layer
            x, _, load = block(x, context_of(layer), None)
            return x, load

        return jax.lax.scan(apply, x, layers)

    def _run_cached(self, run: Block, span: range, x: Array, rows: Rows, cache: Any) -> tuple[Array, Any]:
        context_of = self._contexts(rows)

        def apply(layer: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            block = _layer_of(run, layer - span.start if span.start else layer)
            return block(carry[0], context_of(layer), carry[1])[:2]

        return jax.lax.fori_loop(span.start, span.stop, apply, (x, cache))

    def _contexts(self, rows: Rows) -> Callable[[Array], Context]:
        ropes = list(dict.fromkeys(kind.rope for kind in self.kinds))
        rotations = jax.tree.map(
            lambda *tables: jnp.stack(tables), *(rope and rope.rotation(rows.positions, rows.lengths) for rope in ropes)
        )
        rope_of_layer = jnp.array([ropes.index(kind.rope) for kind in self.kinds])
        windows = [kind.window or NO_WINDOW for kind in self.kinds]

        def context_of(layer: Array) -> Context:
            rope = rope_of_layer[layer] if len(ropes) > 1 else 0
            rotation = jax.tree.map(lambda tables: tables[rope], rotations)
            window = jnp.asarray(windows)[layer] if len(set(windows)) > 1 else jnp.int32(windows[0])
            return Context(layer, rows.segment_ids, rotation, window, rows.biases)

        return context_of

    def _check_stages(self) -> None:
        stages = self.runs[0].runtime.layout.ways("layers")
        if uneven := [span for span in self.spans if len(span) % stages]:
            raise ConfigError(
                f"has {stages} pipeline stages, which do not divide the {len(uneven[0])} like layers "
                f"from layer {uneven[0].start} on.",
                "sharding.axis_dims",
            )

    def split(self, starts: Collection[int]) -> None:
        """Begin a new run at each of these layers, so that it can take another format than the one before."""
        spans, runs = [], []
        for span, run in zip(self.spans, self.runs, strict=True):
            for start, stop in pairwise([*(layer for layer in span if layer in (*starts, span.start)), span.stop]):
                rows = slice(start - span.start, stop - span.start)
                spans.append(range(start, stop))
                runs.append(run if spans[-1] == span else jax.tree.map(partial(_take, rows), run))
        self.spans, self.runs = tuple(spans), nnx.List(runs)
        self._check_stages()


def _take(rows: slice, leaf: Any) -> Any:
    return jax.eval_shape(lambda x: x[rows], leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf[rows]


def _layer_of(run: Block, index: Array) -> Block:
    def pick(stack: Any) -> Any:
        return Indexed(stack, index) if len(stack.shape) > 2 else jax.lax.dynamic_index_in_dim(stack, index, 0, False)

    return jax.tree.map(pick, run, is_leaf=is_stored)


def _stacked(block: Block, count: int) -> Block:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), block)


def weighted_modules(root: nnx.Module) -> Iterator[tuple[str, range | None, Any]]:
    """Each module that has a `weight`: its path, with `{layer}` for the layer's number, and the layers it stacks."""
    nodes: dict[Any, Any] = dict(nnx.iter_modules(root))
    for path, module in nodes.items():
        if not hasattr(module, "weight"):
            continue
        names, span = list(map(str, path)), None
        if "runs" in path:
            at = path.index("runs")
            names[at : at + 2], span = ["{layer}"], nodes[path[:at]].spans[path[at + 1]]
        yield ".".join(names), span, module
