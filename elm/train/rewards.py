"""What GRPO adds to `elm.rewards`: agreement between hosts, the metrics to log, and a reward model."""

import jax
import numpy as np

from elm.config import TrainerConfig
from elm.console import notice_once
from elm.data import Chat
from elm.data.batches import assemble, bucket
from elm.data.encoders import encode_text
from elm.data.tokens import Tokens
from elm.models.transformer import Classifier
from elm.parallel.hosts import from_primary
from elm.rewards.scoring import Reward, Rewards, Row, SampledAnswer, means
from elm.train.auxiliary import DeviceBatch, inputs_of, map_rows


def total_rewards(
    rewards: Rewards, rows: list[Row], answers: list[SampledAnswer]
) -> tuple[np.ndarray, dict[str, float]]:
    """Return each answer's weighted sum, which is NaN if it has no score, and the means to log."""
    # A function may draw at random or ask a judge, and all hosts must train on the same rewards.
    columns = rewards.named(from_primary(rewards.score(rows, answers).table))
    totals, metrics = columns["reward"], means(columns)
    if np.isnan(totals).any():
        notice_once("Some answers have no score, so they have no advantage and count in no mean.")
    if any(reward.can_fail for reward in rewards.parts):
        metrics["unscored"] = float(np.isnan(totals).mean())
    return totals, metrics


def model_reward(model: Classifier, chat: Chat, config: TrainerConfig) -> Reward:
    """Reward with a classifier's score for the conversation, in the classifier's own tokenizer and template."""
    limit = model.description.spec.max_positions

    def encode(row: Row, answer: SampledAnswer) -> Tokens:
        turns = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
        turns = [*turns, {"role": "assistant", "content": answer.text}]
        if not chat.has_template:
            return encode_text("".join(turn["content"] for turn in turns), chat, limit)
        ids = chat.rendered_ids(turns, row.get("tools"))[-limit:]
        return Tokens(np.array(ids), np.zeros(len(ids), bool))

    def score(rows: list[Row], answers: list[SampledAnswer]) -> list[float]:
        sequences = list(map(encode, rows, answers))
        batch = assemble([[one] for one in sequences], min(limit, bucket(max(len(one.ids) for one in sequences))))
        return map_rows(_scores, model, batch, config, packed=False)[:, 0].tolist()

    return Reward("model", 1.0, score)


def _scores(model: Classifier, batch: DeviceBatch) -> jax.Array:
    return model.scores(inputs_of(batch))
