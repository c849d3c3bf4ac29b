"""From hidden states to one vector for each text, as a checkpoint's sentence-transformers files ask."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.layers.inputs import Inputs
from elm.models.description import Description
from elm.models.sentence_transformers import EmbeddingSettings
from elm.models.transformer import end_token

# Each mode with its older key, in the order in which several are joined.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    normalized: bool
    dimensions: int | None = None

    @classmethod
    def read(cls, description: Description) -> Self:
        repository = description.repository
        settings = EmbeddingSettings.read(repository)
        listed = repository.read_optional_json("modules.json")
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        if unknown := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise CheckpointError(
                f"{repository.name}/modules.json has a {unknown[0]} module, which elm does not compute."
            )
        if "Pooling" not in modules:
            mode = "lasttoken" if description.spec.causal else "mean"
            notice_once(f"{repository.name} names no pooling, so it is {mode}.")
            return cls((mode,), "Normalize" in modules, settings.dimensions)
        config = repository.read_json(file := f"{modules['Pooling']}/config.json")
        modes = config.get("pooling_mode") or [
            mode for mode, key in _MODES.items() if config.get(f"pooling_mode_{key}")
        ]
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        if not modes or not set(modes) <= _MODES.keys():
            raise CheckpointError(f"{repository.name}/{file} must choose among the modes {', '.join(_MODES)}.")
        if settings.prompt and not config.get("include_prompt", True):
            raise CheckpointError(f"{repository.name}/{file} sets include_prompt to false, which elm does not compute.")
        return cls(modes, "Normalize" in modules, settings.dimensions)

    def __call__(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch size"]:
        pooled = jnp.concatenate([_pool(mode, hidden, inputs) for mode in self.modes], axis=-1)
        if self.normalized:
            pooled /= jnp.linalg.norm(pooled, axis=-1, keepdims=True).clip(1e-12)
        return pooled[:, : self.dimensions]


def _pool(mode: str, hidden: Array, inputs: Inputs) -> Array:
    real = inputs.segment_ids[..., None] != 0
    if mode in ("cls", "lasttoken"):
        return end_token(hidden, inputs, last=mode == "lasttoken")
    if mode == "max":
        return jnp.where(real, hidden, -jnp.inf).max(1)
    weights = real * (inputs.positions[..., None] + 1 if mode == "weightedmean" else 1)
    total = weights.sum(1).clip(1)
    return (hidden * weights).sum(1) / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
