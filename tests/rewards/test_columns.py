"""One list of rewards reads the same right answer in a filter, an evaluation and GRPO."""

import pytest

import elm
from elm.builders.filtering import resolve_filter
from elm.builders.generation import resolve_batch
from elm.builders.rewards import resolve_rewards
from elm.config.schema.generate import FilterConfig, GenerateConfig
from elm.config.schema.rewards import RewardConfig
from elm.data.loading import open_sources
from elm.evaluate.answers import read_questions
from elm.rewards import SampledAnswer
from tests.encoders import write_rows
from tests.judged import train_plan

USER, REPLY = {"role": "user", "content": "3 + 4?"}, {"role": "assistant", "content": "seven"}
REWARDS = RewardConfig(exact_answer="reference"), RewardConfig(exact_answer="completion")
GRPO = "trainer_type: grpo, num_generations: 2, max_completion_length: 4, rewards: [{exact_answer: reference}]"


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "3 + 4?", "completion": "seven"}, "{}"),
        ({"prompt": [USER], "completion": [REPLY]}, "{}"),
        ({"messages": [USER, REPLY]}, "{}"),
        ({"instruction": "3 + 4?", "output": "seven"}, "{}"),
        ({"Question": "3 + 4?", "Answer": "seven"}, "{prompt: question, completion: answer}"),
    ],
)
def test_the_rows_own_answer_has_the_same_names_everywhere(llama, one_device, tmp_path, row, columns):
    mapping, given = f"data.columns={columns}", write_rows(tmp_path / "given.jsonl", [row])
    config = elm.load_config(str(llama), mapping)
    (drafted,) = resolve_batch(config, GenerateConfig(input=str(given)), tmp_path / "a.jsonl").stand_in_rows(1)
    drafts = write_rows(tmp_path / "drafts.jsonl", [drafted])
    plan = resolve_filter(config, FilterConfig(input=str(drafts), rewards=REWARDS), tmp_path / "b.jsonl")
    seen = [next(plan.inputs.read())[0].columns]
    for file, content in ((given, row), (drafts, drafted)):
        sources = open_sources(config.data.replace(eval=str(file)), "eval")
        seen.append(next(read_questions(sources, None, plan.rewards.check_row, None, False)).columns)
        seen.append(train_plan(llama, [content] * 2, tmp_path, GRPO, mapping).inputs.datasets.train.values(0)[0])
    rewards = resolve_rewards(REWARDS, None, "rewards").build()
    for text, total in (("Seven.", 2), (drafted["completion"], 0)):
        assert rewards.score(seen, [SampledAnswer([], text)] * 5).totals.tolist() == [total] * 5


def test_an_evaluation_gives_nulls_and_its_system_message_as_a_filter_does(llama, tmp_path):
    given = write_rows(tmp_path / "given.jsonl", [{"prompt": "3 + 4?", "hint": None}])
    sources = open_sources(elm.load_config(str(llama), f"data.eval={given}").data, "eval")
    (question,) = read_questions(sources, None, lambda _: None, "Add.", False)
    assert question.columns == {"prompt": [{"role": "system", "content": "Add."}, USER], "hint": None}


def test_grpo_gives_a_null_column_too(llama, one_device, tmp_path):
    rows = [{"prompt": "3 + 4?", "completion": "seven", "hint": None}] * 2
    assert train_plan(llama, rows, tmp_path, GRPO).inputs.datasets.train.values(0)[0]["hint"] is None
