"""The paired intervals, beside SciPy's bootstrap and a closed form."""

import numpy as np
import pytest
from scipy import stats

from elm.evaluate import Scores
from elm.evaluate.comparison import compared, paired_intervals
from elm.evaluate.metrics import transcript_scores
from elm.tasks.classification import _class_scores, _regression_scores


def means(values, name="reward"):
    return Scores({name: float(np.nanmean(values))}, [{"scores": {name: value}} for value in values])


def assert_as_scipy(interval, statistic, *columns):
    options = {"paired": True, "vectorized": False, "method": "percentile", "n_resamples": 3000}
    low, high = stats.bootstrap(columns, statistic, rng=np.random.default_rng(1), **options).confidence_interval
    assert interval[:2] == pytest.approx((low, high), abs=0.06 * (high - low))


def test_a_mean_has_the_paired_t_interval_and_the_same_one_each_time():
    random = np.random.default_rng(0)
    before = random.normal(0, 10, 400)  # An unpaired interval would be ten times as wide.
    after = before + random.normal(0.3, 1, 400)
    found = paired_intervals("t", means(after), means(before))
    assert found["t.reward"][:2] == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), abs=0.01)
    assert found == paired_intervals("t", means(after), means(before))


def test_perplexity_weights_each_sample_by_its_tokens():
    random = np.random.default_rng(0)
    tokens, losses = random.integers(1, 200, 80), random.uniform(1, 3, (2, 80))

    def perplexity(loss, tokens):
        return np.exp(loss @ tokens / tokens.sum())

    def scores(loss):
        rows = zip(loss, tokens, strict=True)
        samples = [{"scores": {"perplexity": np.exp(x), "loss": x, "tokens": count}} for x, count in rows]
        return Scores({"perplexity": perplexity(loss, tokens), "tokens": tokens.sum()}, samples)

    found = paired_intervals("t", *map(scores, losses))
    assert list(found) == ["t.perplexity"]
    assert_as_scipy(found["t.perplexity"], lambda a, b, n: perplexity(a, n) - perplexity(b, n), *losses, tokens)


def test_macro_f1_and_a_correlation_are_computed_on_each_resample():
    random = np.random.default_rng(0)
    actual = random.integers(3, size=120)
    guesses = [np.where(random.random(120) < share, actual, random.integers(3, size=120)) for share in (0.7, 0.4)]

    def f1(actual, guess):
        return np.mean([2 * np.sum((actual == n) & (guess == n)) / np.sum([actual == n, guess == n]) for n in range(3)])

    found = paired_intervals("t", *(_class_scores(("a", "b", "c"), actual, guess) for guess in guesses))
    assert_as_scipy(found["t.f1"], lambda y, a, b: f1(y, a) - f1(y, b), actual, *guesses)
    noisy = [actual + random.normal(0, spread, 120) for spread in (0.5, 1)]
    found = paired_intervals("t", *(_regression_scores(actual, guess) for guess in noisy))
    assert list(found) == ["t.mse", "t.mae", "t.pearson", "t.spearman"]
    assert_as_scipy(
        found["t.pearson"], lambda y, a, b: np.corrcoef(y, a)[0, 1] - np.corrcoef(y, b)[0, 1], actual, *noisy
    )


def test_label_sets_and_error_rates_have_intervals():
    sets = np.random.default_rng(0).random((3, 20, 4)) < 0.4
    found = paired_intervals("t", *(_class_scores(tuple("abcd"), sets[0], guess) for guess in sets[1:]))
    assert list(found) == ["t.f1", "t.micro_f1", "t.accuracy"]
    # Each pair has one wrong word in two, so every resample has that difference.
    right, wrong = (transcript_scores([("a b", text), ("a b a b", f"{text} {text}")]) for text in ("a b", "a c"))
    assert paired_intervals("t", wrong, right)["t.wer"] == (0.5, 0.5, 2)


def test_a_metric_that_the_samples_do_not_explain_has_no_interval():
    samples = means([0.0, 0.0, 9.0]).samples
    assert not paired_intervals("t", Scores({"reward": 0.0}, samples), Scores({"reward": 0.0}, samples))  # A median.


def test_regressions_are_counted_by_the_direction_of_the_metric_and_shown_first():
    after, before = [1, 3, 2, 1, np.nan], [2, 2, 2, 2, 2]
    for name, better, worse in (("reward", 1, 2), ("mse", 2, 1)):
        found = compared({"t": means(after, name)}, {"t": means(before, name)}).highlights["t"]
        assert found | {"samples": 0} == {"better": better, "worse": worse, "same": 1, "unscored": 1, "samples": 0}
        assert found["samples"][0]["change"] == "worse"


@pytest.mark.parametrize(("size", "wins", "losses"), [(5, 0.3, 0.2), (20, 0, 0.05), (20, 0.3, 0.2), (50, 0.01, 0.05)])
def test_the_interval_of_two_shares_covers_the_truth_with_few_rows(monkeypatch, size, wins, losses):
    monkeypatch.setattr("elm.evaluate.comparison.RESAMPLES", 20)
    covered = 0
    for won in range(size + 1):
        for lost in range(size + 1 - won):
            counts = won, lost, size - won - lost
            if (chance := stats.multinomial.pmf(counts, size, (wins, losses, 1 - wins - losses))) > 1e-4:
                sides = (means(np.repeat(values, counts)) for values in ((1.0, 0, 1), (0.0, 1, 1)))
                low, high, _ = paired_intervals("t", *sides)["t.reward"]
                covered += chance * (low <= wins - losses <= high)
    assert covered > 0.93


def test_only_samples_that_both_sides_scored_are_compared_or_counted():
    some = [0.5, 0.7, *[np.nan] * 30]
    assert paired_intervals("t", means(some), means(np.multiply(some, 2)))["t.reward"].samples == 2
    assert not paired_intervals("t", means(some), means([0.1] * 32))
