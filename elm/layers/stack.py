"""The layers of a model. Their weights are stacked and scanned, so that compile time does not grow with depth."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.architecture import Architecture
from elm.layers.attention import Context
from elm.layers.block import Block
from elm.ops.paged_attention import KVCache
from elm.ops.residuals import KEPT_ONLY
from elm.ops.runtime import Runtime
from elm.ops.scoring import NO_WINDOW


class LayerStack(nnx.Module):
    """Runs of blocks. The blocks of one run have weights of the same shapes and formats; most models have one run."""

    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        self.kinds = architecture.layers
        self.spans = (range(len(self.kinds)),)
        self.runs = nnx.List([_stacked(Block(architecture, runtime), len(span)) for span in self.spans])

    def __call__(
        self,
        x: Float[Array, "batch seq embed"],
        positions: Int[Array, "batch seq"],
        segment_ids: Int[Array, "batch seq"],
        cache: KVCache | None = None,
        remat: bool = False,
    ) -> tuple[Float[Array, "batch seq embed"], KVCache | None]:
        ropes = list(dict.fromkeys(kind.rope for kind in self.kinds))
        rotations = jax.tree.map(
            lambda *tables: jnp.stack(tables), *(rope and rope.rotation(positions) for rope in ropes)
        )
        rope_of_layer = jnp.array([ropes.index(kind.rope) for kind in self.kinds])
        windows = jnp.array([kind.window or NO_WINDOW for kind in self.kinds])

        def apply(carry: Any, layer_and_block: tuple[Array, Block]) -> tuple[Any, None]:
            layer, block = layer_and_block
            rope = rope_of_layer[layer] if len(ropes) > 1 else 0
            rotation = jax.tree.map(lambda tables: tables[rope], rotations)
            return block(carry[0], Context(layer, segment_ids, rotation, windows[layer]), carry[1]), None

        step = jax.checkpoint(apply, prevent_cse=False, policy=None if remat else KEPT_ONLY)
        for span, run in zip(self.spans, self.runs, strict=True):
            (x, cache), _ = jax.lax.scan(step, (x, cache), (np.array(span, np.int32), run))
        return x, cache


def _stacked(block: Block, count: int) -> Block:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), block)


def weighted_modules(root: nnx.Module) -> Iterator[tuple[str, range | None, Any]]:
    """Each module that has a `weight`: its path, with `{layer}` for the layer's number, and the layers it stacks."""
    nodes = dict(nnx.iter_modules(root))
    for path, module in nodes.items():
        if not hasattr(module, "weight"):
            continue
        names, span = list(map(str, path)), None
        if "runs" in path:
            at = path.index("runs")
            names[at : at + 2], span = ["{layer}"], nodes[path[:at]].spans[path[at + 1]]
        yield ".".join(names), span, module
