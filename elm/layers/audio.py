"""From a spectrogram to an encoder's tokens: two convolutions over time, and a fixed table of positions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from elm.layers.weights import Frozen, declare
from elm.ops.matmul.products import matmul
from elm.ops.runtime import Runtime

KERNEL = 3
STRIDE = 2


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
        """One product over each frame and its neighbours, side by side."""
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
            x = jax.nn.gelu(conv(x), approximate=False)
        return x + self.positions.get_value()
