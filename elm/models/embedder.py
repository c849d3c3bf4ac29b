"""A model whose hidden states are pooled into embeddings, as the checkpoint's sentence-transformers files ask."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.layers.ffn.mlp import ACTIVATIONS
from elm.layers.inputs import Inputs
from elm.models.description import Description
from elm.models.sentence_transformers import EmbeddingSettings, listed_modules, read_dense
from elm.models.transformer import HeadLayer, Transformer
from elm.ops.runtime import Runtime

# Each mode with its older key, in the order in which several are joined.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class HiddenOutput(NamedTuple):
    last_hidden_state: Array


class Embedder(Transformer):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        layer = partial(HeadLayer, runtime=runtime, std=description.spec.init_std)
        self.dense = nnx.List(
            [layer(spec.in_features, spec.out_features, bias=spec.bias) for spec in description.dense]
        )

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> HiddenOutput:
        """Return `last_hidden_state` of shape [batch, seq, hidden], before any pooling.

        Example:
            hidden = model(**tokenizer(["Hello"], return_tensors="np")).last_hidden_state
        """
        return HiddenOutput(self._hidden(self.as_inputs(input_ids, attention_mask, token_type_ids)))

    @jax.jit
    def _hidden(self, inputs: Inputs) -> Array:
        return self.forward(inputs).hidden

    def through_dense(self, pooled: Array) -> Array:
        for spec, layer in zip(self.description.dense, self.dense, strict=True):
            pooled = layer.in_fp32(pooled)
            if spec.activation is not None:
                pooled = ACTIVATIONS[spec.activation](pooled)
        return pooled


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    normalized: bool
    dimensions: int | None = None

    @classmethod
    def read(cls, description: Description) -> Self:
        repository, name = description.checkpoint, description.checkpoint.name
        settings = EmbeddingSettings.read(repository)
        modules = dict(listed := listed_modules(repository))
        if unknown := sorted(modules.keys() - {"Transformer", "Pooling", "Dense", "Normalize"}):
            raise CheckpointError(f"{name}/modules.json has a {unknown[0]} module, which elm does not compute.")
        dense, order = read_dense(repository), " ".join(kind for kind, _ in listed if kind != "Transformer")
        if dense and not re.fullmatch(r"Pooling( Dense)+( Normalize)?", order):
            raise CheckpointError(f"{name}/modules.json must have Pooling, Dense and Normalize in that order.")
        if "Pooling" not in modules:
            mode = _default_mode(description)
            notice_once(f"{name} names no pooling, so it is {mode}.")
            return cls((mode,), "Normalize" in modules, settings.dimensions)
        config = repository.read_json(file := f"{modules['Pooling']}/config.json")
        older = [mode for mode, key in _MODES.items() if config.get(f"pooling_mode_{key}")]
        modes = config.get("pooling_mode") or older
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        if not modes or not set(modes) <= _MODES.keys():
            raise CheckpointError(f"{name}/{file} must choose among the modes {', '.join(_MODES)}.")
        size = len(modes) * description.spec.hidden_size
        for spec in dense:
            if spec.in_features != size:
                raise CheckpointError(f"{name}/{spec.folder} takes {spec.in_features} values, but gets {size}.")
            size = spec.out_features
        return cls(modes, "Normalize" in modules, settings.dimensions)

    def __call__(
        self, model: Embedder, hidden: Float[Array, "batch seq embed"], inputs: Inputs, segments: int = 1
    ) -> Float[Array, "texts size"]:
        """Return an embedding for each of the `segments` that a row may hold."""
        pooled = jnp.concatenate([pool(mode, hidden, inputs, segments) for mode in self.modes], axis=-1)
        pooled = model.through_dense(pooled)
        return (unit_length(pooled) if self.normalized else pooled)[:, : self.dimensions]


def _default_mode(description: Description) -> str:
    return "lasttoken" if description.spec.causal else "mean"


def pooling_config(description: Description) -> dict[str, Any]:
    """Return the default pooling, with the keys that every version of sentence-transformers reads."""
    chosen = {f"pooling_mode_{key}": mode == _default_mode(description) for mode, key in _MODES.items()}
    return {"word_embedding_dimension": description.spec.hidden_size, **chosen}


def unit_length(vectors: Array) -> Array:
    # Clip before the square root, whose gradient at zero is infinite.
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True).clip(1e-24))


def pool(
    mode: str, hidden: Float[Array, "batch seq embed"], inputs: Inputs, segments: int = 1
) -> Float[Array, "texts embed"]:
    """Pool each row's segments from 1 to `segments`. A segment without tokens gets zeros."""
    pooled = jax.vmap(partial(_pool_row, mode, segments))(hidden, inputs.segment_ids - 1, inputs.positions)
    return pooled.reshape(-1, hidden.shape[-1])


def _pool_row(mode: str, segments: int, hidden: Array, owners: Array, positions: Array) -> Array:
    members = owners == jnp.arange(segments)[:, None]
    if mode == "max":
        pooled = jax.ops.segment_max(hidden, owners, segments)
    elif mode in ("cls", "lasttoken"):
        pooled = hidden[(members * jnp.arange(1, len(owners) + 1) if mode == "lasttoken" else members).argmax(1)]
    else:
        weights = (members * (positions + 1 if mode == "weightedmean" else 1)).astype(hidden.dtype)
        total = weights.sum(1, keepdims=True).clip(1)
        pooled = jnp.matmul(weights, hidden, precision="highest")
        pooled /= jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return jnp.where(members.any(1, keepdims=True), pooled, 0)
