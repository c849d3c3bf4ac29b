import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from elm import SamplingParams
from elm.infer.sampling.sampler import SlotState, pack_settings, sample

VOCAB, DRAWS = 600, 4000
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCAB).astype(np.float32)


def stated(temperature=1, top_k=VOCAB, top_p=1, min_p=0):
    order = np.argsort(-LOGITS)[:top_k]
    sorted_p = softmax(LOGITS[order].astype(np.float64) / temperature)
    kept = (sorted_p.cumsum() - sorted_p < top_p) & (sorted_p >= min_p * sorted_p[0])
    probabilities = np.zeros(VOCAB)
    probabilities[order[kept]] = sorted_p[kept] / sorted_p[kept].sum()
    return probabilities


def draw(**fields):
    """One sequence's draws at many positions."""
    row = pack_settings(SamplingParams(**fields), np.array([5, 6], np.uint32), False, False)
    table = np.array([[0, position, *row] for position in range(DRAWS)], np.int32)
    state = SlotState(np.zeros((1, VOCAB), np.int32), np.zeros((1, VOCAB), np.float32))
    reports = sample(np.tile(LOGITS, (DRAWS, 1)), table, np.zeros((DRAWS, 19), np.int32), table[:, :0], state)
    return np.bincount(np.asarray(reports)[:, 0], minlength=VOCAB)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8},
    ],
)
def test_draws_follow_the_stated_distribution(fields):
    counts, expected = draw(**fields), stated(**fields) * DRAWS
    common = expected >= 10
    assert not counts[expected == 0].any()
    assert counts[common].all()
    pooled = [np.append(x[common], x[~common].sum() + 1e-9) for x in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_each_extreme_is_greedy(fields):
    assert draw(**fields)[LOGITS.argmax()] == DRAWS
