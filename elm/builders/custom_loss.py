"""A user's function in place of an objective's loss. It is tried on dummy values before any weights load."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from elm.errors import ConfigError
from elm.models.description import Description
from elm.train.objectives.base import Loss, Objective
from elm.train.objectives.classification import Classification
from elm.train.objectives.dpo import Dpo

_ITEMS = 5


def with_loss(objective: Objective, loss: Loss, description: Description) -> tuple[Objective, str]:
    """The objective, and a fingerprint of what the function computes, by which a resumed run knows it."""
    if not callable(loss):
        raise ConfigError(f"objective must be a function, and is {loss!r:.100}.")
    if not hasattr(objective, "loss"):
        raise ConfigError("objective replaces the loss of sft on text, of classification or of dpo, and of no other.")
    if isinstance(objective, Dpo) and (objective.label_smoothing or objective.loss_type == "ipo"):
        raise ConfigError("objective replaces the loss, so remove trainer.label_smoothing and loss_type ipo.")
    arguments = _dummy_arguments(objective, description)
    try:
        values = jax.jit(loss)(*arguments)
    except (TypeError, ValueError, IndexError) as error:
        shapes = " and ".join(str(argument.shape) for argument in arguments)
        raise ConfigError(f"objective failed under jax.jit on arrays of the shapes {shapes}: {error}") from error
    if (shape := getattr(values, "shape", type(values).__name__)) != (_ITEMS,):
        raise ConfigError(f"objective must return a loss for each of its {_ITEMS} items, and gave {shape}.")
    # Few digits, as processors round differently.
    return replace(objective, loss=loss), f"{float(values.sum()):.4g}"  # type: ignore[type-var]


def _dummy_arguments(objective: Objective, description: Description) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    if isinstance(objective, Dpo):
        return random.standard_normal(_ITEMS, np.float32), random.standard_normal(_ITEMS, np.float32)
    width = len(description.labels) or description.spec.vocab_size
    logits, labels = random.standard_normal((_ITEMS, width), np.float32), np.arange(_ITEMS, dtype=np.int32) % width
    if not isinstance(objective, Classification):
        return logits, labels
    like = objective.targets([], description.labels)
    if like.dtype == np.int32:
        return logits, labels
    return logits, random.integers(2, size=(_ITEMS, *like.shape[1:])).astype(like.dtype)
