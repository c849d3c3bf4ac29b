from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import elm
from elm.builders.rewards import resolve_rewards
from elm.config.schema.rewards import RewardConfig
from elm.errors import TrainingError
from elm.rewards import Reward, Rewards, SampledAnswer
from elm.rewards.exact_answer import is_exact_answer
from elm.train.rewards import total_rewards


@pytest.mark.parametrize(
    ("text", "expected", "right"),
    [
        ("So she pays $1,200.", "600 * 2 = 1200\n#### 1200", True),
        ("It is 18, or rather 19", "18", False),
        ("\\boxed{-3} after 2 steps", "-3.0", True),
        ("10-3", "-3", False),
        ("no idea", "4", False),
        ("#### Paris.", "paris", True),
        ("Not Paris", "Paris", False),
        ("\\boxed{Pairs}", "Paris", False),
        ("\\boxed{\\text{East}}", "east", True),
        ("\\boxed{\\frac{1}{2}}", "2", False),
        ("\\boxed{\\sqrt{3}}", "3", False),
        ("#### 1/5", "5", False),
        ("The answer is 1/5.", "5", False),
        ("#### 2x", "2", False),
        ("\\boxed{1{,}000}", "1000", True),
        ("#### 1,000", "1000", True),
        ("#### $18", "18", True),
        ("#### 18 dollars", "18", True),
        ("#### 18\nI hope that helps!", "18", True),
        ("It is 7", "7", True),
        ("答案是7。", "7", True),
        ("**42**", "42", True),
        ("<think>3 + 4 = 7</think><answer>18</answer>", "18", True),
        ("<think>3 + 4 = 7</think><answer>18</answer>", "7", False),
        ("3+4=7\uff0c所以答案是18。", "18", True),
        ("The answer is 20. Wait, that is wrong. It is 18!", "18", True),
        ("It costs $2 each, so she makes $18 a day.", "18", True),
        ("From 3 and 4 we get $\\frac{3}{4}$.", "0.75", True),
        ("#### 5\n\nQuestion: Tom has 3 apples", "5", True),
        ("7 8", "15", False),
        ("1 + 1 is a classic problem that has been a", "2", False),
        ("\\boxed{6 \\times 7}", "42", False),
        ("What is 9 - 2?", "7", False),
        ("6 * 7 = 42", "42", True),
        ("So 24 + 48 = 72 clips.", "72", True),
        ("\\boxed{2 \\times 10^3}", "2000", True),
        ("#### 50%", "50", True),
        ("\\boxed{\\dfrac{1}{2}}", "0.5", True),
        ("#### 0.2", "1/5", True),
        ("So $x = \\frac{1}{2}$.", "\\frac12", True),
        ("\\boxed{\\frac{\\sqrt{2}}{2}}", "\\frac{1}{\\sqrt{2}}", True),
        ("\\boxed{1 + x}", "x+1", True),
        ("#### 2024-05-01", "2024-01-05", False),
    ],
)
def test_exact_answers(text, expected, right):
    assert is_exact_answer(text, expected) == right


def test_rewards_are_weighted_and_summed():
    configs = RewardConfig(exact_answer="Answer", weight=2), RewardConfig(regex="^It"), RewardConfig(length=4)
    answers = [SampledAnswer([1, 2], "It is 7"), SampledAnswer([1] * 4, "8")]
    totals, means = total_rewards(resolve_rewards(configs, None, "rewards").build(), [{"answer": 7}] * 2, answers)
    assert totals.tolist() == [2.5, 0]
    assert means == {"reward": 1.25, "reward_1_exact_answer": 0.5, "reward_2_regex": 0.5, "reward_3_length": -0.25}


@pytest.mark.parametrize("given", [[1.0], [1.0, float("nan")], None, ["a", "b"]])
def test_a_function_that_gives_no_scores_is_named(given):
    with pytest.raises(TrainingError, match="mine must give 2 finite numbers"):
        total_rewards(Rewards([Reward("mine", 1, lambda *_: given)]), [{}] * 2, [SampledAnswer([1], "a")] * 2)


def test_a_function_is_found_beside_its_config_and_gets_turns_for_turns(tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, **_): return [len(c[0]['content']) for c in completions]")
    trainer = "{trainer_type: grpo, rewards: [{function: 'mine.py:f'}]}"
    (tmp_path / "run.yaml").write_text(f"model: {{name_or_path: a/b}}\ntrainer: {trainer}")
    (reward,) = resolve_rewards(elm.load_config(tmp_path / "run.yaml").trainer.rewards, None, "rewards").build().parts
    assert reward.score([{"prompt": [{"role": "user", "content": "Q"}]}], [SampledAnswer([1], "abc")]) == [3]


def test_answers_are_checked_off_the_main_thread_too():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(is_exact_answer, "#### 3/12", "0.25").result()


def test_a_reward_of_none_is_left_out():
    rewards = [Reward("a", 2, lambda *_: [1, None, None, 0]), Reward("b", 1, lambda *_: [3, 1, None, None])]
    totals, means = total_rewards(Rewards(rewards), [{}] * 4, [SampledAnswer([1], "a")] * 4)
    np.testing.assert_array_equal(totals, [5, 1, np.nan, 0])
    assert means == {"reward": 2, "reward_1_a": 0.5, "reward_2_b": 2}
