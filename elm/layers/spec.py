"""A whole model as plain values: a tuple of block specs, and what comes before and after them."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from elm.errors import CheckpointError
from elm.layers.block import BlockSpec
from elm.layers.encoders import AudioSpec
from elm.layers.ffn.moe import RouterSpec
from elm.layers.norm import NormSpec
from elm.layers.state import StateSpec
from elm.layers.weights import declare
from elm.ops.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class RelativeBiasSpec:
    heads: int
    buckets: int
    max_distance: int
    causal: bool

    def build(self, runtime: Runtime, init_std: float) -> "RelativeBias":
        return RelativeBias(self, runtime, init_std)

    def bucket_table(self) -> np.ndarray:
        """Return the bucket of each key, from `max_distance` behind its query to as far ahead."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.buckets if self.causal else self.buckets // 2
        distance, near = np.abs(ahead), count // 2
        # Use fp32, as the checkpoints did in training, because some distances lie exactly on a bucket's edge.
        spread = np.log(np.maximum(distance, near).astype(np.float32) / near) / math.log(self.max_distance / near)
        far = np.minimum(near + (spread * (count - near)).astype(int), count - 1)
        return np.where(distance < near, distance, far) + (0 if self.causal else count * (ahead > 0))


class RelativeBias(nnx.Module):
    def __init__(self, spec: RelativeBiasSpec, runtime: Runtime, init_std: float) -> None:
        self.spec = spec
        self.weight = declare((spec.buckets, spec.heads), runtime.param_dtype, (None, None), init_std)

    def matrix(self, length: int) -> Float[Array, "1 heads queries keys"]:
        reach = self.spec.max_distance
        ahead = (jnp.arange(length) - jnp.arange(length)[:, None]).clip(-reach, reach)
        return self._table()[None, :, ahead + reach]

    def by_distance_back(self) -> Float[Array, "heads distances"]:
        return self._table()[:, self.spec.max_distance :: -1]

    def _table(self) -> Array:
        return self.weight.get_value().astype(jnp.float32)[self.spec.bucket_table()].T


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    scale: float = 1
    init_std: float | None = None
    """This overrides the model's `init_std` for the embeddings."""
    first_position: int | None = None
    """The row of the learned position embeddings that the first token takes, or None if there are none."""
    token_types: int = 0
    unit_rms_eps: float | None = None
    """The epsilon of a weightless RMSNorm on the embeddings, if there is one."""
    normalized: bool = False
    """Whether the model's `norm` applies to the embeddings instead of the last block's output."""
    norm: NormSpec | None = None
    """A separate norm on the embeddings, for a model that has a final norm too."""


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    tied: bool = False
    bias: bool = False
    fixed_bias: bool = False
    """An encoder-decoder adds a stored vector to its logits, which does not train. A checkpoint may lack it."""
    scale: float = 1
    soft_cap: float | None = None
    pooler_activation: str | None = None
    """An encoder's classifier passes the first token through one more layer, with this activation."""
    pooler_bias: bool = True
    pooler_norm: NormSpec | None = None
    """A norm after the pooler. If there is one, heads that score each token pass through both too."""
    pools_mean: bool = False
    """Whether a classifier reads the mean of all tokens instead of the first token."""


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """The stack that reads an encoder-decoder's source."""

    blocks: tuple[BlockSpec, ...]
    relative_bias: RelativeBiasSpec | None = None
    start_id: int
    """The token with which the decoder begins."""
    end_id: int | None = None
    """The token at which a classifier reads the decoder."""
    audio: AudioSpec | None = None
    """The audio front end, if the encoder reads a spectrogram."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    init_std: float
    blocks: tuple[BlockSpec, ...]
    norm: NormSpec
    embedding: EmbeddingSpec = EmbeddingSpec()
    head: HeadSpec = HeadSpec()
    relative_bias: RelativeBiasSpec | None = None
    encoder: EncoderSpec | None = None
    transposed: bool = False
    """Whether the checkpoint stores the blocks' matrices as [in, out]."""

    def __post_init__(self) -> None:
        if not self.blocks:
            raise CheckpointError("it has no layers.")
        written: set[StateSpec] = set()
        for layer, block in enumerate(self.blocks):
            if any(mixer.reuses_state and mixer.state not in written for mixer in block.mixers):
                raise CheckpointError(f"its layer {layer} reuses keys and values, but no layer before it has its kind.")
            if (window := min((mixer.state.kind.window or 0 for mixer in block.mixers), default=0)) < 0:
                raise CheckpointError(f"its sliding window is {window}. For full attention, set it to null.")
            written.update(mixer.state for mixer in block.mixers)

    @property
    def all_blocks(self) -> tuple[BlockSpec, ...]:
        return self.blocks if self.encoder is None else self.encoder.blocks + self.blocks

    @property
    def audio(self) -> AudioSpec | None:
        return self.encoder.audio if self.encoder else None

    @property
    def audio_positions(self) -> int:
        """The length of every source, or 0 if the source is not audio."""
        return self.audio.positions if self.audio else 0

    @property
    def causal(self) -> bool:
        return all(block.mixer.causal for block in self.blocks if block.mixer)

    @property
    def router(self) -> RouterSpec | None:
        """The router, which is the same in all layers with experts."""
        return next((block.moe.router for block in self.blocks if block.moe), None)

    @property
    def parallel_units(self) -> int:
        """The number that `tp` must divide to split the work of every block."""
        return math.gcd(*(mixer.parallel_units for block in self.all_blocks for mixer in block.mixers))

    def flops_per_token(self, length: float, *, with_head: bool, attention: bool = True) -> float:
        """Estimate a forward pass over sequences of `length`. Without `attention`, a token sees only itself."""
        head = 2 * self.hidden_size * self.vocab_size if with_head else 0

        def flops(blocks: tuple[BlockSpec, ...], tokens: float) -> float:
            return sum(block.cost(tokens if attention else 1).flops for block in blocks)

        if self.encoder is None or not (source := self.audio_positions):
            return flops(self.all_blocks, length) + head
        # A transcript's tokens share the cost of encoding their audio.
        return flops(self.blocks, length) + flops(self.encoder.blocks, source) * source / length + head

    def rope_range(self, length: int) -> int:
        """Return a number that is equal for lengths with the same RoPE frequencies, which can share a KV cache."""
        return max(rope.length_range(length) if rope else 0 for rope in {block.rope for block in self.blocks})
