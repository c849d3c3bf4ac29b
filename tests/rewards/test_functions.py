import asyncio
import subprocess
import sys

import pytest

from elm.builders.rewards import resolve_rewards
from elm.config.schema.rewards import RewardConfig
from elm.errors import ConfigError, DataError
from elm.rewards import SampledAnswer, check_rewards

ROWS, ANSWERS = [{"prompt": "Q", "gold": 3}], [SampledAnswer([1], "abc")]


def test_async_functions_run_together_on_one_loop_also_inside_another():
    both = asyncio.Barrier(2)  # It binds itself to the first loop that waits at it.

    async def meet(completions, gold):
        await asyncio.wait_for(both.wait(), 5)
        return gold

    async def in_a_notebook():
        return rewards.score(ROWS, ANSWERS)

    rewards = resolve_rewards([], None, "rewards", [meet, meet]).build()
    for scores in (rewards.score(ROWS, ANSWERS), asyncio.run(in_a_notebook())):
        assert scores.table.tolist() == [[6], [3], [3]]


def test_a_file_imports_the_module_beside_it_and_checking_it_needs_no_jax(tmp_path):
    (tmp_path / "mine.py").write_text("import json\nfrom my_helper import f")
    (tmp_path / "my_helper.py").write_text("def f(completions): ...")
    program = f"""import sys
from elm.config.schema.rewards import RewardConfig
from elm.rewards import check_rewards
check_rewards([RewardConfig(function="{tmp_path}/mine.py:f")], "rewards")
assert not sys.modules.keys() & {{"jax", "transformers"}}"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_each_file_gets_its_own_neighbours(tmp_path):
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        (folder / "mine.py").write_text("import my_value\ndef f(completions): return [my_value.VALUE]")
        (folder / "my_value.py").write_text(f"VALUE = {value}")
    configs = [RewardConfig(function=f"{tmp_path}/{value}/mine.py:f") for value in (1, 2, 1)]
    scores = resolve_rewards(configs, None, "rewards").build().score(ROWS, ANSWERS)
    assert scores.table[1:, 0].tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(prompt, completion): ...", "gets lists by keyword"),
        ("def f(completions, /): ...", "gets lists by keyword"),
        ("def g(**_): ...", "f, which is not a function"),
        ("1 / 0", "cannot be imported: ZeroDivisionError"),
    ],
)
def test_a_wrong_function_is_refused_with_its_key(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(ConfigError, match=message) as refusal:
        check_rewards([RewardConfig(regex="a"), RewardConfig(function=f"{tmp_path}/mine.py:f")], "eval.rewards")
    assert refusal.value.key == "eval.rewards.1.function"


def test_a_parameter_without_a_default_needs_its_column(tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, gold, hint=None): ...")
    plan = resolve_rewards([RewardConfig(function=f"{tmp_path}/mine.py:f")], None, "rewards")
    plan.check_row(ROWS[0])
    with pytest.raises(DataError, match="but no gold"):
        plan.check_row({"prompt": "Q"})
