"""Token classification: cross-entropy at the first token of each word, with accuracy and entity F1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.labels import numbering
from elm.data.tags import OUTSIDE, TAGGED, parse_tag
from elm.models.token_heads import TokenClassifier
from elm.train.objectives.base import DeviceBatch, Loss, Objective, Prepared, Stage, Terms, for_each_token, inputs_of
from elm.train.objectives.classification import confusion


@dataclass(frozen=True)
class Tagging(Objective):
    loss: Loss | None = None
    """In place of the cross-entropy."""

    metrics = ("accuracy", "f1")
    has_confusion = True

    @property
    def encoder(self) -> RowEncoder:
        return TAGGED

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        batch, numbers = batches[step], numbering(stage.model.labels)
        tags, tagged = np.zeros_like(batch["input_ids"]), np.zeros_like(batch["trained"])
        for row, values in enumerate(batches.values(step)):
            tags[row, values["places"]] = [numbers[tag] for tag in values["tags"]]
            tagged[row, values["places"]] = True
        return Prepared(batch | {"tags": tags, "trained": tagged})

    def largest_batch(self, stage: Stage) -> Batch:
        batch = super().largest_batch(stage)
        return batch | {"tags": batch["input_ids"]}

    def weight(self, batch: DeviceBatch) -> Array:
        return batch["trained"].sum()

    def __call__(self, model: TokenClassifier, batch: DeviceBatch, remat: bool) -> Terms:
        inputs, tags, tagged = inputs_of(batch), batch["tags"], batch["trained"]
        logits = model.read_out(model.forward(inputs, remat=remat).hidden, inputs)
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), tags[..., None], -1)[..., 0]
        predicted = logits.argmax(-1)
        actual, found = (_entities(each, tagged, model.labels) for each in (tags, predicted))
        counts = jnp.stack([((actual == found) & (actual >= 0)).sum(), (actual >= 0).sum() + (found >= 0).sum()])
        metrics = {"accuracy": (tagged & (predicted == tags)).sum(), "counts": counts}
        losses = -log_probs if self.loss is None else for_each_token(self.loss, logits, tags)
        return Terms(jnp.where(tagged, losses, 0).sum(), metrics | confusion(tags, logits, tagged))

    def report(self, means: Mapping[str, Any]) -> dict[str, float]:
        figures = dict(means)
        true_positives, total = figures.pop("counts")
        return super().report(figures | {"f1": 2 * true_positives / total if total else 0})


def _entities(tags: Array, tagged: Array, labels: Sequence[str]) -> Array:
    """At each entity's last word, a number that tells its first word and its type. Elsewhere -1."""
    kinds, is_open, follows = zip(*map(parse_tag, (*labels, OUTSIDE)), strict=True)
    numbers = {kind: at for at, kind in enumerate(kinds)} | {None: -1}
    # The words are moved together, and what is left of the row is outside any entity.
    words = jnp.take_along_axis(jnp.where(tagged, tags, len(labels)), jnp.argsort(~tagged, stable=True), 1)
    kind = jnp.array([numbers[each] for each in kinds])[words]
    joins = jnp.array(is_open)[words[:, :-1]] & jnp.array(follows)[words[:, 1:]] & (kind[:, :-1] == kind[:, 1:])
    first = jax.lax.cummax(jnp.where(jnp.pad(joins, ((0, 0), (1, 0))), 0, jnp.arange(words.shape[1])), axis=1)
    is_last = (kind >= 0) & ~jnp.pad(joins, ((0, 0), (0, 1)))
    return jnp.where(is_last, first * len(kinds) + kind, -1)
