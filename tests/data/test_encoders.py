import json

import numpy as np
import pytest

from elm.config.schema.data import DataConfig
from elm.console import notice_once
from elm.data import SFT, Chat, perplexity_windows
from elm.data.preferences import PAIRS, RANKINGS
from elm.errors import ConfigError, DataError
from elm.tasks.seq2seq import TRANSLATIONS
from elm.tasks.sequence_classification import LABELLED

QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}
LONG = "the cat sat. " * 50_000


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


@pytest.mark.parametrize("start", [[], [0]], ids=["plain", "bos"])
def test_each_perplexity_window_starts_as_the_tokenizer_starts_a_text(request, start, tmp_path):
    tokenizer, room = request.getfixturevalue("tokenizer_with_bos" if start else "tokenizer"), 32 - len(start)
    (path := tmp_path / "a.txt").write_text(text := "the cat sat\n" * 21)
    ids = tokenizer.encode(text, add_special_tokens=False)
    expected = [start + ids[at : at + room] for at in range(0, len(ids) - room + 1, room)]
    (batch,) = perplexity_windows(DataConfig(eval=str(path)), Chat(tokenizer), 32, size=len(expected))
    assert len(ids) % room and batch["input_ids"].tolist() == expected
    assert batch["trained"][:, 1:].all() and not batch["trained"][:, 0].any()


def test_so_does_each_window_of_a_long_row(tokenizer_with_bos, texts, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "0123456"}')
    batches = perplexity_windows(DataConfig(eval=str(path)), Chat(tokenizer_with_bos), 4)
    assert texts(batches) == ["<|endoftext|>012", "<|endoftext|>345", "<|endoftext|>6<|im_end|>"]


@pytest.mark.parametrize(
    ("encoder", "row"),
    [
        (SFT, {"prompt": "q", "completion": LONG}),
        (PAIRS, {"prompt": "q", "chosen": LONG, "rejected": "no"}),
        (RANKINGS, {"chosen": LONG, "rejected": "no"}),
        (LABELLED, {"text": LONG, "label": 1}),
        (LABELLED, {"text": LONG, "text_pair": LONG, "label": 1}),
        (LABELLED, {"prompt": LONG, "completion": "a", "label": 1}),
        (TRANSLATIONS, {"prompt": LONG, "completion": "a"}),
    ],
)
def test_a_long_row_costs_what_its_kept_tokens_cost(load, tokenizer, monkeypatch, encoder, row):
    short = {field: LONG[:1000] if value == LONG else value for field, value in row.items()}
    expected = load([short], encoder=encoder, max_length=64).train
    sizes, encode = [], tokenizer._encode_plus

    def measured(text, *arguments, **options):
        sizes.append(len(text))
        return encode(text, *arguments, **options)

    monkeypatch.setattr(tokenizer, "_encode_plus", measured)
    batches = load([row], encoder=encoder, max_length=64).train
    np.testing.assert_equal(batches[0], expected[0])
    assert batches.summary.cut == 1 and 0 < max(sizes) < 10_000
