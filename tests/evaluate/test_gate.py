import math
import subprocess
import sys

import pytest

import elm
from elm.errors import ConfigError
from elm.evaluate import Evaluation, check_eval
from elm.evaluate.gate import Interval

REWARDS = {"rewards": [{"regex": "a"}]}


def load(section, *overrides):
    return elm.load_config({"model": {"name_or_path": "m"}, "data": {"eval": "rows"}, "eval": section}, *overrides)


def judged(condition, value, baseline=0.4, interval=(-0.005, 0.2, 100)):
    intervals = {"t.m": Interval(*interval)} if interval else {}
    return Evaluation({"t": {"m": value}}, {"t": {"m": baseline}}, intervals).judged({"t.m": condition})


@pytest.mark.parametrize(
    ("condition", "passing", "failing"),
    [
        ("< 30", 29.9, 30),
        (">=0.9", 0.9, 0.89),
        ("> -1e-2", 0, -0.01),
        ("== 0", 0, 0.1),
        ("> baseline", 0.41, 0.4),
        (">= baseline - 0.1", 0.3, 0.299),
        ("<= baseline * 1.05", 0.42, 0.421),
        ("> baseline and < 0.6", 0.5, 0.6),
        ("significantly >= baseline - 0.01", 0.5, 0.3),
    ],
)
def test_a_condition_passes_up_to_its_bound_and_never_without_a_score(condition, passing, failing):
    assert not judged(condition, passing).failures
    assert all(judged(condition, value).failures for value in (failing, math.nan, math.inf, -math.inf))


def test_only_significance_asks_for_the_interval():
    (verdict,) = judged("> baseline", 0.5).gate
    assert verdict.passed and "-0.005 to +0.2, and includes 0" in verdict.sentence
    assert judged("> baseline", 0.5, baseline=math.nan).failures
    assert not judged("significantly > baseline", 0.5, interval=(0.01, 0.2, 100)).failures
    for interval in ((-0.005, 0.2, 100), (0, 0.2, 100), (0.1, 0.1, 3), None):
        assert judged("significantly > baseline", 0.5, interval=interval).failures


def test_a_stored_evaluation_is_judged_again_and_keeps_its_samples(tmp_path):
    samples = [{"task": "t", "index": 0, "answer": "half \ud83d a pair", "scores": {"m": math.nan}}]
    Evaluation({"t": {"m": 0.5, "other": math.nan}}, samples=samples).judged({"t.m": "> 0.6"}).write(tmp_path)
    assert Evaluation.read(tmp_path).failures == ['t.m is 0.5, which fails "> 0.6".']
    Evaluation.read(tmp_path).judged({"t.m": "> 0.4", "t.cut": "== 0"}).write(tmp_path)
    stored = Evaluation.read(tmp_path)
    assert (stored.failures, stored.metrics) == ([], {"t.m": 0.5, "t.other": None})
    assert list(stored.samples) == [samples[0] | {"scores": {"m": None}}]
    assert stored.judged({"t.absent": "> 0"}).failures


def test_an_override_replaces_or_removes_a_dotted_key():
    section = REWARDS | {"require": {"rewards.reward": "> 0.9", "perplexity.perplexity": "< 30"}}
    assert load(section).eval.tasks == ("rewards", "perplexity")
    overrides = "eval.require.rewards.reward=> 0.5", "eval.require.perplexity.perplexity=null"
    assert load(section, *overrides).eval.require == {"rewards.reward": "> 0.5"}
    assert load(REWARDS).eval.tasks == ("rewards",)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"require": {"perplexity.perplexity": "=> 3"}}, "not a condition"),
        ({"baseline": "b", "require": {"perplexity.perplexity": "< 3 0"}}, "not a condition"),
        ({"baseline": "b", "require": {"perplexity.perplexity": 30}}, "not a condition"),
        ({"baseline": "b", "require": {"perplexity.perplexity": "significantly < 3"}}, "`significantly` needs"),
        ({"require": {"perplexity.perplexity": "< baseline"}}, "eval.baseline is not set"),
        ({"require": {"perplexity": "< 3"}}, "TASK.METRIC"),
        ({"require": {"rewards.reward": "> 0"}}, "rewards, which is not in eval.tasks"),
        ({"require": {"perplexity.perplexty": "< 3"}}, "Did you mean perplexity"),
        ({"tasks": ["rewards"]}, "needs eval.rewards"),
        (REWARDS | {"tasks": ["perplexity"]}, "eval.rewards applies only to the task rewards"),
        ({"max_tokens": 8}, "eval.max_tokens applies only"),
        ({"tasks": ["perplexty"]}, "Did you mean perplexity"),
        ({"rewards": [{"function": "absent.py:score"}]}, "cannot be imported"),
    ],
)
def test_a_mistake_is_refused_without_a_model(section, message):
    with pytest.raises(ConfigError, match=message):
        check_eval(load(section))


def test_easydels_temperature_is_named_where_it_has_no_effect(capsys):
    check_eval(load({"temperature": 0.7}))
    assert "eval.temperature has no effect" in capsys.readouterr().err


def test_checking_reading_and_comparing_import_nothing_heavy():
    program = """
import sys, elm, elm.evaluate.side_by_side, elm.report
config = {"model": {"name_or_path": "m"}, "data": {"eval": "rows"}, "eval": {"rewards": [{"regex": "a"}]}}
elm.evaluate.check_eval(elm.load_config(config))
print(sorted(sys.modules.keys() & {"jax", "transformers", "lm_eval"}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
