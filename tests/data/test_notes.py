"""Whatever a row holds is used, or is named once with a count, or is refused."""

import json

import pytest

from elm.data import Chat
from elm.data.encoders import prompt_encoder
from elm.data.preferences import VERDICTS
from elm.errors import DataError
from elm.tasks.seq2seq import TRANSLATIONS
from elm.tasks.sequence_classification import LABELLED

END = "<|im_end|>"
ASKED = {"role": "user", "content": "q"}
SCHEMA = {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}
TOOL = {"type": "function", "function": SCHEMA}
CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'


def reply(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def chat_row(*turns, **columns):
    return {"messages": [ASKED, *turns], **columns}


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"train": "False"}, {"loss_weight": 0.0}, {"weight": "0"}, {"training": 0}, {"masked": True}],
)
def test_a_reply_that_is_marked_as_untrained_is_not_trained(load, texts, flag):
    batches = load([chat_row(reply("wrong", **flag), ASKED, reply("right", loss_weight=1.0))]).train
    assert texts(batches, trained=True) == [f"right{END}"] and "wrong" in texts(batches)[0]
    assert not batches.notes


@pytest.mark.parametrize(
    "turn",
    [
        *(reply(tool_calls=[{"name": "f", key: {"a": 1}}]) for key in ("arguments", "parameters", "args")),
        reply(tool_calls=[], function_call={"name": "f", "arguments": '{"a": 1}'}),
        reply([{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]),
        reply([{"type": "tool_call", "value": '{"name": "f", "arguments": {"a": 1}}'}]),
    ],
)
def test_a_call_keeps_its_arguments(load, texts, turn):
    batches = load([chat_row(turn)]).train
    assert texts(batches, trained=True) == [CALL + END] and not batches.notes


@pytest.mark.parametrize(
    "row",
    [
        chat_row(reply("a"), functions=[SCHEMA]),
        chat_row(reply("a"), tool_defs=json.dumps([TOOL]), functions=[SCHEMA], tools=[TOOL]),
        chat_row(reply("a"), tools=[{"name": "f", "input_schema": SCHEMA["parameters"]}]),
        {"messages": [{**ASKED, "tools": json.dumps([TOOL])}, reply("a")]},
    ],
)
def test_tools_reach_the_prompt_from_wherever_they_are(load, texts, row):
    batches = load([row]).train
    assert texts(batches)[0].startswith(f"<|im_start|>system\nTools: {json.dumps([TOOL])}{END}")
    assert not batches.notes


def test_parts_are_read_by_their_type_and_results_stay_whole(load, texts):
    hits = [{"url": "a", "text": "first"}, {"url": "b", "text": "second"}]
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "4"}]
    results = {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "42"}]}]}
    row = chat_row(reply(tool_calls=[{"name": "f"}]), {"role": "tool", "content": hits}, results, reply(parts))
    batches = load([row]).train
    assert f"tool\n{json.dumps(hits)}{END}\n<|im_start|>tool\n42{END}" in texts(batches)[0]
    assert texts(batches, trained=True)[0].endswith(f"{END}<think>\nHm.\n</think>\n\n4{END}")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat_row(reply("a", weight=0.2)), r"Turn 2 has weight: 0\.2"),
        (chat_row(reply("a", weight=1, loss=False)), "both weight: 1 and loss: False"),
        (chat_row(reply("a", train_detail=[{"begin_offset": 0}])), "train_detail"),
        ({"messages": [{**ASKED, "loss_weight": 1}, reply("a")]}, "Only replies are trained"),
        (chat_row(reply("a"), sample_weight=3), "weighs all rows alike"),
        (chat_row(reply(tool_calls=[{"name": "f", "kwargs": {"a": 1}}])), "'kwargs' and no arguments"),
        (chat_row(reply([{"type": "citation", "text": "a"}])), "a part whose type is not"),
        (chat_row(reply("a"), images=["boat.jpg"]), "has images, but this run reads only text"),
        ({"messages": [{**ASKED, "images": ["boat.jpg"]}, reply("a")]}, "Turn 1 has images"),
        ({"prompt": [{"type": "image", "text": "a"}], "completion": "a"}, "of type image"),
        ({"prompt": [{"type": "thinking", "text": "a"}], "completion": "a"}, "only the assistant"),
    ],
)
def test_what_would_change_the_training_and_cannot_be_honoured_is_refused(load, row, cause):
    with pytest.raises(DataError, match=f"row 1: .*{cause}"):
        load([row])


def test_media_are_left_out_only_where_the_columns_are_named_and_the_text_stands_alone(load):
    row, columns = {"caption": "A boat.", "image": "boat.jpg"}, {"text": "caption"}
    assert load([row], columns=columns).train.notes == ["train_dataset, 1 of 1 row: The column 'image' is not used."]
    with pytest.raises(DataError, match="reads only text"):
        load([{**row, "caption": "<image>A boat."}], columns=columns)
    with pytest.raises(DataError, match="reads only text"):
        load([{"prompt": "q", "images": ["boat.jpg"]}], encoder=prompt_encoder(8, ()))


def test_what_is_not_used_is_named_once_with_a_count(load, capsys):
    rows = [
        {"id": 0, "prompt": "Translate", "input": "Hallo", "completion": "Hello", "context": ""},
        {"id": 1, "prompt": "", "completion": "a", "text": "other", "images": []},
        chat_row(reply("a", name="Ada"), id=2),
    ]
    notes = load(rows).train.notes
    expected = [
        "3 of 3 rows: The column 'id' is not used",
        "1 of 3 rows: The column 'input' is not used",
        "1 of 3 rows: Some prompts are empty",
        "1 of 3 rows: The column 'text' is not used",
        "1 of 3 rows: The chat template does not write the field 'name'",
    ]
    printed = capsys.readouterr().err
    assert len(notes) == len(expected) and [printed.count(note) for note in expected] == [1] * len(expected)


def test_the_advice_for_an_unused_input_works(load, texts):
    columns = {"instruction": "prompt", "input": "context", "output": "completion"}
    batches = load([{"prompt": "Translate", "context": "Hallo", "completion": "Hello"}], columns=columns).train
    assert "\nTranslate\n\nHallo<" in texts(batches)[0] and not batches.notes


def test_the_notes_are_bounded(load):
    notes = load([{"text": "a", f"column{number}": 1} for number in range(60)]).train.notes
    assert len(notes) == 51 and "10 of 60 rows: More was left out" in notes[-1]


@pytest.mark.parametrize("encoder", [None, TRANSLATIONS, prompt_encoder(8, ())])
def test_empty_prompts_are_counted_without_a_template_too(load, tokenizer_with_bos, tmp_path, encoder):
    tokenizer_with_bos.chat_template = None
    (path := tmp_path / "a.csv").write_text("prompt,completion\n,a\nq,b\n,c\n")
    batches = load(str(path), **{"encoder": encoder} if encoder else {}).train
    assert batches.notes == [f"{path}, 2 of 3 rows: Some prompts are empty, so their replies answer nothing."]


def test_a_title_a_nameless_column_and_a_repeated_key_are_named(load, tmp_path):
    (tmp_path / "a.csv").write_text("Notes\n,text\n0,a\n")
    (tmp_path / "a.jsonl").write_text('{"text": "a", "text": "b"}')
    first, title, second = load((str(tmp_path / "a.csv"), str(tmp_path / "a.jsonl"))).train.notes
    assert "The header is on line 2" in title
    assert "has no name in the header" in first and "'text' is given twice" in second


def test_a_rows_own_template_variables_apply(load, texts, tokenizer):
    tokenizer.chat_template = "{{ start }}" + tokenizer.chat_template
    rows = [chat_row(reply("a"), chat_template_kwargs={"start": "1"}), chat_row(reply("a"))]
    assert [text[0] for text in texts(load(rows, chat=Chat(tokenizer, {"start": "2"})).train)] == ["1", "2"]


def test_a_token_beyond_the_table_is_refused_also_from_the_cache(load, tokenizer):
    tokenizer.add_tokens(["<city>", "</city>"])
    rows = [{"text": "Oslo"}, {"text": "<city>Oslo"}]
    assert load(rows[:1], chat=Chat(tokenizer, vocab_size=320)).train.summary.examples == 1
    assert load(rows, chat=Chat(tokenizer, vocab_size=322)).train.summary.examples == 2
    with pytest.raises(DataError, match=r"row 2: The token '<city>' has the id 320.*only 320 rows"):
        load(rows, chat=Chat(tokenizer, vocab_size=320))


@pytest.mark.parametrize("form", ["memory", "parquet"])
def test_a_class_label_column_gives_its_names(load, tmp_path, form):
    import datasets

    def source(names):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
        rows = datasets.Dataset.from_dict({"text": ["ab", "cd"], "label": [1, 0]}, features)
        rows.to_parquet(tmp_path / "a.parquet")
        return rows if form == "memory" else str(tmp_path / "a.parquet")

    for names in (["pos", "neg"], ["bad", "good"]):
        batches = load(source(names), encoder=LABELLED).train
        assert [values["label"] for values in batches.values(0)] == names[::-1]
        assert batches.source_stats[0].class_names == names
    verdicts = load(source(["bad", "good"]), encoder=VERDICTS).train
    assert verdicts[0]["label"][:2].tolist() == [1, 0]
    prompts = load(source(["bad", "good"]), columns={"prompt": "text"}, encoder=prompt_encoder(8, ())).train
    assert [values["label"] for values in prompts.values(0)] == [1, 0]


@pytest.mark.parametrize("column", ["messages", "content"])
def test_a_text_column_that_holds_turns_counts_as_used(load, texts, column):
    batches = load([{column: [ASKED, reply("a")]}], columns={"text": column}).train
    assert texts(batches, trained=True) == [f"a{END}"] and not batches.notes
