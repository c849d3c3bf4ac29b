"""The vision tower with its projector, and the audio front end."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from elm.layers.block import BlockSpec
from elm.layers.dropout import Dropout
from elm.layers.ffn.mlp import ACTIVATIONS, check_activation
from elm.layers.inputs import Context, Inputs, Patches
from elm.layers.linear import Linear, Matrix
from elm.layers.norm import NormSpec, normed, optional_norm
from elm.layers.stack import LayerStack
from elm.layers.weights import Buffer, Frozen, Start, declare
from elm.ops.matmul.products import matmul
from elm.ops.runtime import Runtime

KERNEL = 3
STRIDE = 2


@dataclass(frozen=True)
class PositionSpec:
    """Learned positions, for `side` rows and columns of patches."""

    kind: Literal["fixed", "stretched", "by_axis"]
    """`fixed` takes that one size. `stretched` interpolates. `by_axis` adds a column's vector to a row's."""
    side: int
    taken: tuple[int, ...] | None = None
    """Maps each row or column to its index in the table. None is the identity."""


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    hidden_size: int
    patch_values: int
    blocks: tuple[BlockSpec, ...]
    init_std: float = 0.02
    patch_bias: bool = True
    positions: PositionSpec | None = None
    class_token: bool = False
    input_norm: NormSpec | None = None
    output_norm: NormSpec | None = None
    taps: tuple[int, ...] = ()
    """The intermediate layers whose outputs are also returned."""

    @property
    def fixed_patches(self) -> int | None:
        """The patches in each tile, if the tower takes only one size."""
        return self.positions.side**2 if self.positions and self.positions.kind == "fixed" else None


class PlainProjection(Matrix):
    """A projection that is not a linear layer in transformers, so LoRA and quantization skip it."""

    def __init__(self, inputs: int, outputs: int, runtime: Runtime, *, std: float, bias: bool) -> None:
        super().__init__((outputs, inputs), (None, None), runtime, std)
        self.bias = nnx.data(declare((outputs,), runtime.param_dtype, (None,), "zeros") if bias else None)

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return self.in_fp32(x) if self.bias is None else self.in_fp32(x) + self.bias.get_value()


class Tower(nnx.Module):
    def __init__(self, spec: TowerSpec, runtime: Runtime) -> None:
        size, std, dtype = spec.hidden_size, spec.init_std, runtime.param_dtype
        self.spec = spec
        self.patch_embedding = PlainProjection(spec.patch_values, size, runtime, std=std, bias=spec.patch_bias)
        self.class_token: Any = nnx.data(declare((size,), dtype, (None,), std) if spec.class_token else None)
        self.positions: Any = nnx.data(None)
        if (positions := spec.positions) is not None:
            rows = (2, positions.side) if positions.kind == "by_axis" else (positions.side**2 + spec.class_token,)
            self.positions = declare((*rows, size), dtype, (None,) * (len(rows) + 1), std)
        self.input_norm = optional_norm(spec.input_norm, size, runtime)
        self.layers = LayerStack(spec.blocks, runtime, std)
        self.output_norm = optional_norm(spec.output_norm, size, runtime)

    @jax.named_scope("tower")
    def __call__(
        self, patches: Patches, *, remat: bool = False, dropout_keys: Array | None = None
    ) -> list[Float[Array, "rows patches embed"]]:
        """Return the last layer's output and then the taps'. A tower of fixed size takes one tile in each row."""
        x = self.patch_embedding(patches.pixels)
        segment_ids, places = patches.segment_ids, patches.places
        if self.positions is not None:
            x += self._learned_positions(places)
        if self.class_token is not None:
            first = self.class_token.get_value().astype(jnp.float32) + self.positions.get_value()[0]
            x = jnp.concatenate([jnp.broadcast_to(first, x[:, :1].shape), x], axis=1)
            segment_ids, places = (jnp.concatenate([array[:, :1], array], axis=1) for array in (segment_ids, places))
        inputs = Inputs(
            segment_ids, places[..., 4], segment_ids, rope_positions=places[..., :2], dropout_keys=dropout_keys
        )
        x = Dropout(self.layers.runtime, inputs)("embedding", normed(x, self.input_norm))
        x, taps = self.layers.tapped(x, Context(inputs), self.spec.taps, remat)
        return [normed(x, self.output_norm), *taps]

    def _learned_positions(self, places: Int[Array, "rows patches 5"]) -> Float[Array, "rows patches embed"]:
        spec, table = self.spec.positions, self.positions.get_value().astype(jnp.float32)
        assert spec is not None
        cell = places[..., :2] if spec.taken is None else jnp.array(spec.taken)[places[..., :2]]
        if spec.kind == "by_axis":
            return table[0, cell[..., 1]] + table[1, cell[..., 0]]
        grid = table[int(self.spec.class_token) :].reshape(spec.side, spec.side, -1)
        if spec.kind == "fixed":
            return grid[cell[..., 0], cell[..., 1]]
        # Interpolate bilinearly, with the corners of the tile aligned to those of the position grid.
        point = cell * (spec.side - 1) / (places[..., 2:4] - 1).clip(1)
        low = jnp.floor(point).astype(jnp.int32)
        corners = (low, 1 - (point - low)), ((low + 1).clip(max=spec.side - 1), point - low)
        parts = [
            grid[rows[..., 0], columns[..., 1]] * (row_shares[..., :1] * column_shares[..., 1:])
            for rows, row_shares in corners
            for columns, column_shares in corners
        ]
        return sum(parts[1:], parts[0])


class AttentionPool(nnx.Module):
    """One learned query attends to all patches, in a block of the tower's shape."""

    def __init__(self, tower: TowerSpec, runtime: Runtime) -> None:
        block: Any = tower.blocks[-1]
        size, std = tower.hidden_size, tower.init_std
        self.heads = block.mixer.heads
        self.probe = declare((size,), runtime.param_dtype, (None,), std)
        self.qkv_proj = PlainProjection(size, 3 * size, runtime, std=std, bias=True)
        self.o_proj = Linear(size, size, (None, "embed"), runtime, std=std, bias=True)
        self.norm = block.feed_forward_norms.input.build(size, runtime)
        self.mlp = block.feed_forward.build(runtime, std)

    def __call__(self, x: Float[Array, "rows patches embed"]) -> Float[Array, "rows embed"]:
        probe = jnp.broadcast_to(self.probe.get_value().astype(x.dtype), x[:, :1].shape)
        joined = self.qkv_proj(jnp.concatenate([probe, x], axis=1)).reshape(
            len(x), -1, 3, self.heads, x.shape[-1] // self.heads
        )
        attended = jax.nn.dot_product_attention(joined[:, :1, 0], joined[:, 1:, 1], joined[:, 1:, 2])
        pooled = self.o_proj(attended.reshape(len(x), 1, -1)).astype(jnp.float32)
        return (pooled + self.mlp(self.norm(pooled), None)[0])[:, 0]


@dataclass(frozen=True, kw_only=True)
class AudioSpec:
    mel_bins: int
    positions: int
    """The encoder's fixed sequence length."""

    @property
    def frames(self) -> int:
        return STRIDE * self.positions


class Conv1d(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, runtime: Runtime, std: float) -> None:
        self.stride, self.runtime = stride, runtime
        self.weight = declare((outputs, inputs, KERNEL), runtime.param_dtype, (None, "embed", None), std)
        self.bias = declare((outputs,), runtime.param_dtype, (None,), "zeros")

    def __call__(self, x: Float[Array, "batch frames in"]) -> Float[Array, "batch steps out"]:
        """Convolve by one matrix product over each frame and its neighbours."""
        padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        windows = jnp.concatenate([padded[:, tap : tap + x.shape[1] : self.stride] for tap in range(KERNEL)], axis=-1)
        weight = self.weight.get_value()
        matrix = weight.swapaxes(1, 2).reshape(len(weight), -1)
        return matmul(windows, [matrix], (None, "embed"), self.runtime)[0] + self.bias.get_value()


class AudioEmbedding(nnx.Module):
    def __init__(self, spec: AudioSpec, hidden_size: int, runtime: Runtime, std: float) -> None:
        self.conv1 = Conv1d(spec.mel_bins, hidden_size, 1, runtime, std)
        self.conv2 = Conv1d(hidden_size, hidden_size, STRIDE, runtime, std)
        self.positions = declare((spec.positions, hidden_size), runtime.param_dtype, (None, None), 1.0, Frozen)

    @jax.named_scope("embed_audio")
    def __call__(self, features: Float[Array, "batch mel frames"]) -> Float[Array, "batch source embed"]:
        x = features.swapaxes(1, 2)
        for conv in (self.conv1, self.conv2):
            x = ACTIVATIONS["gelu"](conv(x))
        return x + self.positions.get_value()


@dataclass(frozen=True, kw_only=True)
class ProjectorSpec:
    hidden_size: int
    """The tower's hidden size."""
    merge: int = 1
    """One token is made of `merge` by `merge` patches."""
    merging: Literal["joined", "interleaved", "mean"] = "joined"
    """`interleaved` joins them feature by feature."""
    scale: float = 1
    standardized: bool = False
    """Each merged feature is shifted and scaled by stored numbers."""
    norm: NormSpec | None = None
    norm_after_merge: bool = False
    sizes: tuple[int, ...]
    """The output size of each layer. The activation comes before the last layer."""
    biases: tuple[bool, ...]
    activation: str | None = None
    plain: bool = False
    """Whether its layers are `PlainProjection`s."""

    def __post_init__(self) -> None:
        if self.activation is not None:
            check_activation(self.activation)

    @property
    def merged_size(self) -> int:
        return self.hidden_size * (1 if self.merging == "mean" else self.merge**2)


class Projector(nnx.Module):
    def __init__(self, spec: ProjectorSpec, runtime: Runtime, std: float) -> None:
        def layer(inputs: int, outputs: int, bias: bool) -> PlainProjection | Linear:
            if spec.plain:
                return PlainProjection(inputs, outputs, runtime, std=std, bias=bias)
            return Linear(inputs, outputs, (None, "embed"), runtime, std=std, bias=bias)

        def stored(start: Start) -> Any:
            shape = (spec.merged_size,)
            return nnx.data(declare(shape, runtime.param_dtype, (None,), start, Buffer) if spec.standardized else None)

        self.spec = spec
        self.shift, self.gain = stored("zeros"), stored("ones")
        self.norm = optional_norm(spec.norm, spec.merged_size if spec.norm_after_merge else spec.hidden_size, runtime)
        shapes = pairwise((spec.merged_size, *spec.sizes))
        self.steps = nnx.List([layer(*shape, bias) for shape, bias in zip(shapes, spec.biases, strict=True)])

    @jax.named_scope("projector")
    def __call__(self, x: Float[Array, "rows patches tower"]) -> Float[Array, "rows tokens embed"]:
        spec = self.spec
        x = x if spec.norm_after_merge else normed(x, self.norm)
        x = x.reshape(len(x), -1, spec.merge**2, spec.hidden_size)
        if spec.merging == "interleaved":
            x = x.swapaxes(2, 3)
        x = spec.scale * (x.mean(2) if spec.merging == "mean" else x.reshape(*x.shape[:2], -1))
        if spec.standardized:
            x = (x - self.shift.get_value()) * self.gain.get_value()
        x = normed(x, self.norm) if spec.norm_after_merge else x
        *first, last = self.steps
        for step in first:
            x = step(x).astype(jnp.float32)
        return last(x if spec.activation is None else ACTIVATIONS[spec.activation](x)).astype(jnp.float32)
