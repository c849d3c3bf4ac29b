"""The rewards that filters, evaluation and GRPO share. Nothing in this package imports JAX."""

from elm.rewards.checks import check_rewards
from elm.rewards.scoring import Reward, Rewards, SampledAnswer, Scores

__all__ = ["Reward", "Rewards", "SampledAnswer", "Scores", "check_rewards"]
