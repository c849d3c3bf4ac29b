import json

import pytest

import elm
from elm.builders.filtering import resolve_filter
from elm.config import DataConfig, RunConfig
from elm.config.schema.generate import FilterConfig
from elm.errors import DataError, TrainingError
from elm.infer.batch_files import write_rows
from elm.infer.batch_journal import Journal
from tests.fake_judge import judging
from tests.judged import train_plan

# An answer's reward is the number of these letters that it has.
LETTERS = [{"regex": letter} for letter in "abc"]
GROUPS = {"one": ["a", "abc", "x", "cba"], "tie": ["a", "b"], "low": ["x", "c"]}
FLAT = [{"prompt": prompt, "completion": text} for prompt, texts in GROUPS.items() for text in texts]
USER = {"role": "user", "content": "hi"}


def plan_of(folder, rows, config=None, name="in.jsonl", **fields):
    write_rows(lambda: iter(rows), folder / name)
    filter = FilterConfig(input=str(folder / name), **{"rewards": LETTERS} | fields)
    return resolve_filter(config, filter, folder / "out.jsonl")


def kept(plan, *columns):
    plan.run()
    rows = [json.loads(line) for line in plan.output.read_bytes().splitlines()]
    plan.output.unlink()
    return [tuple(row[column] for column in columns) for row in rows] if columns else rows


def test_all_best_and_pairs(tmp_path):
    rows = FLAT[::2] + FLAT[1::2]  # A prompt's answers need not be neighbours.
    assert kept(plan_of(tmp_path, rows, min_reward=2), "completion", "reward") == [("abc", 3), ("cba", 3)]
    assert kept(plan_of(tmp_path, rows, keep="best"), "completion") == [("abc",), ("a",), ("c",)]
    assert kept(plan_of(tmp_path, rows, keep="pairs"), "chosen", "rejected") == [("abc", "x"), ("c", "x")]
    assert kept(plan_of(tmp_path, rows, keep="pairs", min_reward=2)) == [
        {"prompt": "one", "chosen": "abc", "rejected": "x", "chosen_reward": 3, "rejected_reward": 0}
    ]


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.parquet"])
def test_the_commands_lists_are_read_and_broken_answers_are_left_out(tmp_path, name):
    rows = [
        {"q": "hi", "gold": "abc", "completion": ["abc", "ab", "a"], "finish_reason": ["length", "error", "stop"]},
        {"q": "hi", "gold": "abc", "completion": ["x", ""], "finish_reason": ["stop", "stop"]},
    ]
    fields = {"name": name, "keep": "best", "columns": {"prompt": "q", "completion": "gold"}}
    assert kept(plan_of(tmp_path, rows, **fields), "prompt", "completion") == [("hi", "a"), ("hi", "x")]
    assert kept(plan_of(tmp_path, rows, keep_truncated=True, **fields), "completion") == [("abc",), ("x",)]
    figures = {"rows": 2, "answers": 5, "skipped": 2, "unscored": 0, "kept": 2, "reward": 1 / 3}
    assert plan_of(tmp_path, rows, **fields).run() == figures


def test_the_answer_is_never_its_own_reference(tmp_path):
    row, rewards = {"prompt": "hi", "completion": "7"}, [{"exact_answer": "completion"}]
    assert kept(plan_of(tmp_path, [row | {"reference": "8"}], rewards=rewards), "reward") == [(0,)]
    cases = [
        (row, "completion", {}),
        ({"instruction": "hi", "output": "7"}, "output", {}),
        ({"q": "hi", "a": "7"}, "a", {"prompt": "q", "completion": "a"}),
        ({"q": "hi", "a": "7"}, "a", {"instruction": "q", "output": "a"}),
    ]
    for own, column, columns in cases:
        with pytest.raises(DataError, match=rf"in\.jsonl:1: A reward reads {column}, which belongs to the answer"):
            plan_of(tmp_path, [own], rewards=[{"exact_answer": column}], columns=columns)
        with pytest.raises(DataError, match="but no reference"):
            plan_of(tmp_path, [own], rewards=[{"exact_answer": "reference"}], columns=columns)


def test_the_column_that_is_named_is_scored_and_the_rows_own_is_kept(tmp_path):
    columns, row = {"completion": "response"}, {"prompt": "hi", "response": "abc"}
    for other in ({"finish_reason": "stop"}, {"prompt_index": 3}):
        assert kept(plan_of(tmp_path, [row | other], columns=columns), "reward") == [(3,)]
    plan = plan_of(tmp_path, [row | {"completion": "x"}], columns=columns)
    assert kept(plan, "completion", "reference") == [("abc", "x")]
    with pytest.raises(DataError, match=r"no column response, which filter\.columns names"):
        plan_of(tmp_path, FLAT, columns=columns)


def test_an_empty_right_answer_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"in\.csv:2: This row's answer is empty"):
        plan_of(tmp_path, [FLAT[0] | {"answer": ""}], name="in.csv", rewards=[{"exact_answer": "answer"}])


def test_weights_that_add_up_to_min_reward_reach_it(tmp_path):
    rewards = [reward | {"weight": weight} for reward, weight in zip(LETTERS, (0.7, 0.2, 0.1), strict=True)]
    for keep in ("all", "best"):
        assert kept(plan_of(tmp_path, FLAT[:2], rewards=rewards, min_reward=1, keep=keep), "completion") == [("abc",)]


def test_a_header_below_a_title_is_found_by_the_named_columns(tmp_path):
    (tmp_path / "in.csv").write_text("Answers of May\nq,a\nhi,abc\n")
    filter = FilterConfig(input=str(tmp_path / "in.csv"), rewards=LETTERS, columns={"prompt": "q", "completion": "a"})
    assert kept(resolve_filter(None, filter, tmp_path / "out.jsonl"), "prompt", "reward") == [("hi", 3)]


def test_the_columns_of_the_input_do_not_replace_the_generated_answer(llama, one_device, tmp_path):
    mapping = "data.columns={prompt: q, completion: gold}"
    row = {"q": "hi", "gold": "x", "reference": "x", "completion": "abc", "finish_reason": "stop"}
    rows = kept(plan_of(tmp_path, [row], elm.load_config(str(llama), mapping)))
    for columns, expected in ((mapping, "abc"), ("data.columns={prompt: q, completion: reference}", "x")):
        inputs = train_plan(llama, rows, tmp_path / "run", "packing: false", columns).inputs
        ids, trained = (inputs.datasets.train[0][name][0] for name in ("input_ids", "trained"))
        assert inputs.chat.tokenizer.decode(ids[trained], skip_special_tokens=True) == expected


@pytest.mark.parametrize("keep", ["all", "pairs"])
@pytest.mark.parametrize(
    "form",
    [
        lambda text: {"system": "Mine.", "prompt": "hi", "completion": text},
        lambda text: {"system": "Mine.", "instruction": "hi", "output": text},
        lambda text: {"system": "Mine.", "messages": [USER, {"role": "assistant", "content": text}]},
        lambda text: {"system": "Mine.", "prompt": [USER], "completion": [{"role": "assistant", "content": text}]},
        lambda text: {"system": "Mine.", "messages": [USER], "completion": text, "finish_reason": "stop"},
    ],
)
def test_kept_rows_and_their_stand_ins_train_as_they_are(llama, one_device, tmp_path, form, keep):
    plan = plan_of(tmp_path, [form("abc"), form("x")], keep=keep, min_reward=1)
    settings = "trainer_type: dpo" if keep == "pairs" else "packing: false"
    for rows in (kept(plan), plan.stand_in_rows(1)):
        inputs = train_plan(llama, rows, tmp_path / "run", settings).inputs
        batch, tokenizer = inputs.datasets.train[0], inputs.chat.tokenizer
        ids, trained = batch["input_ids"][0], batch["trained"][0]
        turns = [{"role": "system", "content": "Mine."}, USER]
        asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        assert ids[: trained.argmax()].tolist() == asked
        assert tokenizer.decode(ids[trained], skip_special_tokens=True) == "abc"


def test_length_takes_a_recorded_count_or_a_tokenizer(llama, tmp_path):
    row, rewards = {"prompt": "hi", "completion": "some words"}, [{"length": 1}]
    assert kept(plan_of(tmp_path, [row | {"completion_tokens": 4}], rewards=rewards), "reward") == [(-3,)]
    count = len(elm.build_tokenizer(str(llama)).tokenize("some words"))
    assert kept(plan_of(tmp_path, [row], elm.load_config(str(llama)), rewards=rewards), "reward") == [(1 - count,)]
    with pytest.raises(DataError, match="needs completion_tokens"):
        plan_of(tmp_path, [row], rewards=rewards)


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        (FLAT, {"min_reward": 4}, "highest reward is 3.* 8 rewards are 0, 0.75, 1, 1.5, 3.*'abc', to 'one'"),
        (FLAT[4:6], {"keep": "pairs"}, "A pair needs two answers"),
        ([FLAT[0] | {"finish_reason": "length"}], {}, "keep_truncated"),
    ],
)
def test_keeping_nothing_is_explained(tmp_path, rows, fields, message):
    with pytest.raises(DataError, match=message):
        plan_of(tmp_path, rows, **fields).run()
    assert not (tmp_path / "out.jsonl").exists()


def test_a_resumed_filter_asks_nothing_twice_and_pairs_no_failure(tmp_path, monkeypatch):
    rows, append = (
        [{"prompt": "hi", "completion": text} for text in ("no", "idea", "-2", "-1", "?", "-3")],
        Journal.append,
    )

    def append_once(journal, entry):
        append(journal, entry)
        raise KeyboardInterrupt

    with judging(lambda text: text) as server:
        rewards = [{"judge": server.config | {"prompt": "{completion}", "concurrency": 2}}]
        plan = plan_of(tmp_path, rows, rewards=rewards, keep="pairs")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Journal, "append", append_once)
            plan.run()
        figures = plan.run()
    assert sorted(server.asked) == sorted(row["completion"] for row in rows)
    assert (figures["unscored"], figures["reward"]) == (3, -2)
    assert [json.loads(plan.output.read_bytes())[side] for side in ("chosen", "rejected")] == ["-1", "-3"]


@pytest.mark.parametrize(("good", "size"), [(0, 3), (8, 100)])
def test_a_judge_that_is_down_stops_the_filter_and_is_asked_again_later(tmp_path, good, size):
    rows = [{"prompt": "hi", "completion": str(index)} for index in range(size)]
    with judging(lambda text: text if int(text) < good else 503) as server:
        plan = plan_of(tmp_path, rows, rewards=[{"judge": server.config | {"prompt": "{completion}", "retries": 0}}])
        with pytest.raises(TrainingError, match="status 503"):
            plan.run()
        good = size
        assert kept(plan, "reward") == [(index,) for index in range(size)]


def test_a_stage_without_a_model_takes_data_columns_and_says_that_it_has_no_ids(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def lacks(completion_ids): return [ids is None for ids in completion_ids]")
    config = RunConfig.model_construct(model=None, data=DataConfig(columns={"prompt": "q", "completion": "a"}))
    plan = plan_of(tmp_path, [{"q": "hi", "a": "abc"}], config, rewards=[{"function": f"{tmp_path}/mine.py:lacks"}])
    assert kept(plan, "prompt", "reward") == [("hi", 1)]
    assert "lacks gets None for each of completion_ids" in capsys.readouterr().err
