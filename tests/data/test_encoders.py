import json

import numpy as np
import pytest

from elm.config.schema.data import DataConfig
from elm.console import notice_once
from elm.data import Chat, perplexity_windows
from elm.errors import ConfigError, DataError

QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [QUESTION, ANSWER], "prompt": "other"}, {}),
        ({"conversations": [{"from": "human", "value": "q"}, ANSWER], "tools": "[]", "system": ""}, {}),
        ({"messages": [QUESTION, {"from": "gpt", "value": "7"}]}, {}),
        ({" Prompt": "q", "COMPLETION": 7}, {}),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, {}),
        ({"prompt": json.dumps([QUESTION]), "completion": json.dumps([ANSWER])}, {}),
        ({"instruction": "q", "input": None, "output": "7", "text": "other"}, {}),
        ({"Question": "q", "answer": "7", "messages": []}, {"prompt": "question", "completion": "answer"}),
    ],
)
def test_every_shape_gives_the_same_example(load, texts, row, columns):
    batches = load([row], columns=columns).train
    assert texts(batches) == ["<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n7<|im_end|>\n"]
    assert texts(batches, trained=True) == ["7<|im_end|>"]


def test_history_is_trained_and_a_prompts_replies_are_not(load, texts):
    rows = [
        {"instruction": "q", "input": "i", "output": "b", "history": [["p", "a"]], "system": "s"},
        {"prompt": [QUESTION, ANSWER, QUESTION], "completion": "c"},
    ]
    batches = load(rows).train
    assert texts(batches, trained=True) == ["a<|im_end|>b<|im_end|>", "c<|im_end|>"]
    assert texts(batches)[0].startswith("<|im_start|>system\ns<") and "\nq\n\ni<" in texts(batches)[0]


def test_a_reply_may_be_json_that_looks_like_turns(load, texts):
    reply = json.dumps([ANSWER])
    assert texts(load([{"prompt": "q", "completion": reply}]).train, trained=True) == [f"{reply}<|im_end|>"]


def test_without_a_template(load, texts, tokenizer_with_bos):
    tokenizer_with_bos.chat_template = None
    rows = [{"prompt": "1+1=", "completion": "2"}, {"text": "hi"}, {"text": "<|endoftext|>hi<|im_end|>"}]
    batches = load(rows).train
    assert texts(batches) == ["<|endoftext|>1+1=2<|im_end|>"] + ["<|endoftext|>hi<|im_end|>"] * 2
    assert texts(batches, trained=True) == ["2<|im_end|>", "hi<|im_end|>", "hi<|im_end|>"]


@pytest.mark.parametrize(
    ("text", "expected"), [("012345", ["0123", "45<|im_end|>"]), ("01234567", ["0123", "4567", "7<|im_end|>"])]
)
def test_a_document_is_cut_into_windows(load, texts, tmp_path, text, expected):
    (path := tmp_path / "a.txt").write_text(text)
    assert texts(load(str(path), max_length=4).train) == texts(load([{"text": text}], max_length=4).train) == expected


def test_long_rows_are_cut_or_dropped_and_counted(load, texts, capsys):
    rows = [{"prompt": "1" * prompt, "completion": "2" * reply} for prompt, reply in [(1, 1), (1, 99), (99, 1)]]
    batches = load([*rows, {"text": ""}], max_length=32).train
    summary = batches.summary
    assert (summary.rows, summary.dropped, summary.cut, summary.sequences) == (4, 2, 1, 2)
    assert summary.trained_tokens == batches[0]["trained"].sum()
    assert set(texts(batches, trained=True)[1]) == {"2"}
    assert "1 cut at max_length. 2 dropped" in capsys.readouterr().err
    with pytest.raises(DataError, match="max_length of 32"):
        load(rows[2:], max_length=32)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"instruction": "q"}', "has instruction but no output"),
        ('{"prompt": "q", "completion": null}', "no completion"),
        ('{"prompt": "q", "completion": NaN}', "completion must be text"),
        ('{"question": "q"}', "data.columns"),
        ('{"messages": [{"from": "bard", "value": "q"}]}', "unknown role 'bard'"),
        ('{"messages": [{"from": "human", "value": "q"}]}', "no assistant turn"),
        ('{"prompt": "q", "chosen": "a", "rejected": "b"}', "dpo"),
        ('"text"', "must be an object"),
    ],
)
def test_a_bad_row_is_named_with_its_line(load, tmp_path, line, cause):
    (path := tmp_path / "a.jsonl").write_text('{"text": "ok"}\n\n' + line)
    with pytest.raises(DataError, match=f"a.jsonl:3: .*{cause}"):
        load(str(path))
    assert not [entry for entry in (tmp_path / "cache" / "tokens").iterdir() if entry.is_dir()]


def test_empty_replies_are_noticed_on_a_cache_hit_too(load, capsys):
    for _ in range(2):
        notice_once.cache_clear()
        load([{"prompt": "q", "completion": ""}])
        assert "Some replies are empty" in capsys.readouterr().err


def test_wrong_columns(load):
    with pytest.raises(ConfigError, match="Did you mean completion"):
        load([{"a": "b"}], columns={"completon": "a"})
    with pytest.raises(DataError, match="no column b"):
        load([{"a": "b"}], columns={"text": "b"})


def test_perplexity_windows(tokenizer_with_bos, tmp_path):
    (path := tmp_path / "a.txt").write_text(text := "the cat sat\n" * 21)
    ids = tokenizer_with_bos.encode(text, add_special_tokens=False)
    expected = np.reshape(ids[: len(ids) // 32 * 32], (-1, 32))
    (batch,) = perplexity_windows(DataConfig(eval=str(path)), Chat(tokenizer_with_bos), 32, size=len(expected))
    assert len(ids) % 32 and np.array_equal(batch["input_ids"], expected)
    assert batch["trained"][:, 1:].all() and not batch["trained"][:, 0].any()
