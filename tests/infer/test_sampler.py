import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from elm import SamplingParams
from elm.infer.sampling.sampler import Rows, SlotState, Stages, pack_settings, sample

VOCAB, DRAWS = 600, 4000
LOGITS = np.random.default_rng(0).normal(0, 2.5, VOCAB).astype(np.float32)


def stated(temperature=1, top_k=VOCAB, top_p=1, min_p=0):
    order = np.argsort(-LOGITS)[:top_k]
    sorted_p = softmax(LOGITS[order].astype(np.float64) / temperature)
    kept = (sorted_p.cumsum() - sorted_p < top_p) & (sorted_p >= min_p * sorted_p[0])
    probabilities = np.zeros(VOCAB)
    probabilities[order[kept]] = sorted_p[kept] / sorted_p[kept].sum()
    return probabilities


def reports_of(logits, static, **fields):
    """One sequence's draws at many positions, with the stages chosen by the host or within the program."""
    row = pack_settings(SamplingParams(**fields), np.array([5, 6], np.uint32), False, False)
    table = np.array([[0, position, *row] for position in range(len(logits))], np.int32)
    state = SlotState(np.zeros_like(logits[:1], np.int32), np.zeros_like(logits[:1]), np.zeros(1, np.int32))
    masks, stages = np.zeros((len(logits), -(-logits.shape[1] // 32)), np.int32), Stages.needed_by(table)
    return np.asarray(sample(Rows(logits, table, table[:, :0]), masks, state, stages if static else Stages()))


def draw(static, **fields):
    return np.bincount(reports_of(np.tile(LOGITS, (DRAWS, 1)), static, **fields)[:, 0], minlength=VOCAB)


@pytest.mark.parametrize("static", [False, True])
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
def test_draws_follow_the_stated_distribution(static, fields):
    counts, expected = draw(static, **fields), stated(**fields) * DRAWS
    common = expected >= 10
    assert not counts[expected == 0].any()
    assert counts[common].all()
    pooled = [np.append(x[common], x[~common].sum() + 1e-9) for x in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-30}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
@pytest.mark.parametrize("static", [False, True])
def test_each_extreme_is_greedy(static, fields):
    assert draw(static, **fields)[LOGITS.argmax()] == DRAWS


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1), (64, 0.5), (64, 0.9), (65, 0.9), (0, 0.01)])
def test_cuts_are_exact_in_a_large_vocabulary_with_ties(top_k, top_p):
    """More tokens tie at the 64th place than the shortlist holds, and they all stay."""
    random = np.random.default_rng(1)
    logits = random.normal(-1.5, 0.2, 40_000).astype(np.float32)
    places = random.permutation(len(logits))
    logits[places[:60]], logits[places[60:400]] = random.uniform(1, 2, 60), 0.5
    descending = np.sort(logits)[::-1]
    weights = np.exp(descending[descending >= descending[top_k - 1]].astype(np.float64))
    allowed = logits >= descending[np.searchsorted(weights.cumsum(), top_p * weights.sum())]
    # A draw depends only on the tokens that are left, so cutting them beforehand must give the same one.
    expected = reports_of(np.tile(np.where(allowed, logits, -1e4), (50, 1)), True)[:, 0]
    drawn = reports_of(np.tile(logits, (50, 1)), True, top_k=top_k, top_p=top_p)[:, 0]
    assert drawn.tolist() == expected.tolist()


def test_the_likeliest_tokens_are_those_of_a_stable_sort():
    logits = np.random.default_rng(2).normal(0, 1, (3, 40_000)).round(1).astype(np.float32)
    reports = reports_of(logits, True, temperature=0, logprobs=20)
    assert reports[:, 2:22].tolist() == np.argsort(-logits, kind="stable")[:, :20].tolist()
