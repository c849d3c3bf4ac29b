import csv
import gzip
import json
import tracemalloc

import pytest

from elm.data.sources import files as readers
from elm.data.sources.text import MAX_ROW_CHARACTERS
from elm.errors import DataError

ROWS = [{"prompt": 'a, "b";\u2028c\nd', "completion": "NA"}, {"prompt": "雪 🙂 \\", "completion": "007"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS)


def read(path):
    return [row for _, row in readers.read_file(path)]


@pytest.mark.parametrize("piece", [1, 2, 7, 1000])
@pytest.mark.parametrize("text", [LINES, json.dumps(ROWS), json.dumps(ROWS, indent=2)])
@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON", "a.jsonl.gz"])
def test_json_saved_on_windows_and_cut_anywhere(tmp_path, monkeypatch, name, text, piece):
    monkeypatch.setattr("elm.data.sources.text.PIECE", piece)
    content = text.replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
def test_cells_stay_text(tmp_path, name, separator):
    with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=separator).writerows([[], ROWS[0], ROWS[0].values(), ["", ""], ROWS[1].values()])
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a, b\n1, "2, 3"\n', [{"a": "1", "b": "2, 3"}]),
        ("a,b\n1, 2\n", [{"a": "1", "b": " 2"}]),
        ("a,b\n1,2\n\ufeffa,b\n3,4\n", [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
    ],
)
def test_typed_and_joined_tables(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    assert read(tmp_path / "a.csv") == expected


def test_parquet_adds_no_null_keys(tmp_path):
    import pyarrow.parquet

    rows = [{"tools": [{"name": name, "parameters": {key: {"type": "string"}}}]} for name, key in ("fa", "gb")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": }\n{"a": 1}', r"a.jsonl:3: .*not valid JSON"),
        ("a.json", b'[{"a": 1},\n{"a": "x', r"a.json:2: .*not valid JSON"),
        ("a.json", b'[{"a": 1}', "closing bracket"),
        ("a.json", b'{"a":' + b"[" * 900_000, "nested too deeply"),
        ("a.jsonl", '{"a": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        ("a.csv", b'a,b\n"1\n",2\n1,2,3', "a.csv:4: This row has 3 cells"),
        ("a.csv", b"a,b;c\n1,2;3", "both ',' and ';'"),
        ("a.csv", b"a,a\n1,2", "Two columns"),
        ("a.csv", b'a,b\n"open,2\n3,4', "a.csv:2: .*quotes"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.jsonl.gz", b"plain", "cannot be read"),
        ("a.docx", b"", "not of a type"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_errors_are_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", "text\n")])
def test_the_row_limit(tmp_path, name, start):
    (tmp_path / name).write_text(start + "x" * (MAX_ROW_CHARACTERS + 1))
    with pytest.raises(DataError, match=":2: A row is longer than 8,000,000"):
        read(tmp_path / name)


def test_the_row_limit_holds_for_a_cell_of_many_lines(tmp_path):
    (tmp_path / "a.csv").write_text('text\n"' + ("x" * 999 + "\n") * 8001 + '"')
    with pytest.raises(DataError, match=":2: A row is longer than 8,000,000"):
        read(tmp_path / "a.csv")


def test_a_large_array_is_streamed(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": "x" * 1000}] * 10_000))
    tracemalloc.start()
    count = sum(1 for _ in readers.read_file(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < path.stat().st_size / 10


@pytest.mark.parametrize("title", ["Support chats\n", "Exported on 1 May; by Ada,\n\n", "Text\n", "sep=,\nChats,\n"])
def test_the_header_is_found_below_a_title(tmp_path, title):
    (path := tmp_path / "a.csv").write_text(title + "Prompt,Completion\ntext,label\n")
    assert read(path) == [{"Prompt": "text", "Completion": "label"}]


def test_the_users_own_columns_show_the_header_too(tmp_path):
    (path := tmp_path / "a.csv").write_text("Quiz\nfrage;antwort\na;b\n")
    assert list(readers.read_file(path, ["Frage"])) == [(f"{path}:3", {"frage": "a", "antwort": "b"})]


@pytest.mark.parametrize("content", ["text,id\ninput,label\n", "word,kind\ntext,noun\n", "text\nlabel\n"])
def test_a_row_is_not_taken_for_the_header(tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content)
    header, cells = (line.split(",") for line in content.splitlines())
    assert read(path) == [dict(zip(header, cells, strict=True))]


@pytest.mark.parametrize("size", [MAX_ROW_CHARACTERS + 1, 9 * MAX_ROW_CHARACTERS])
def test_the_row_limit_holds_for_parquet(tmp_path, size):
    import pyarrow.parquet

    table = pyarrow.table({"text": ["a", "x" * size]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(DataError, match=r"row [12]: A row is longer than 8,000,000"):
        read(tmp_path / "a.parquet")
