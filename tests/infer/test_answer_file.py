import json

import pyarrow.parquet
import pytest

from elm.data.sources.files import read_file
from elm.errors import CheckpointError, DataError
from elm.infer.batch_files import write_rows
from elm.infer.batch_journal import journaled_output

ROWS = [{"id": 1, "text": 'a, "b"\nü', "more": {}}, {"id": "x", "text": "", "probs": [0.5]}]
CELLS = [ROWS[0] | {"id": "1", "more": "{}", "probs": ""}, ROWS[1] | {"more": "", "probs": "[0.5]"}]
TYPED = [ROWS[0] | {"id": "1", "more": "{}", "probs": None}, ROWS[1] | {"more": None}]
READERS = {
    "json": lambda path: json.loads(path.read_bytes()),
    "parquet": lambda path: pyarrow.parquet.read_table(path).to_pylist(),
}


def interrupt(path, identity):
    with pytest.raises(KeyboardInterrupt), journaled_output(path, identity, restart=False) as journal:
        journal.append(ROWS[0])
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("suffix", "expected"), [("jsonl", ROWS), ("json", ROWS), ("csv", CELLS), ("tsv", CELLS), ("parquet", TYPED)]
)
def test_each_format_has_its_name_only_when_it_is_whole(tmp_path, suffix, expected):
    path = tmp_path / f"out.{suffix}"
    interrupt(path, {})
    assert not path.exists()
    assert [row for _, row in read_file(tmp_path / f"{path.name}.partial.jsonl")] == ROWS[:1]
    with journaled_output(path, {}, restart=False) as journal:
        journal.append(ROWS[1])
        write_rows(lambda: iter(journal), journal.draft)
    assert READERS.get(suffix, lambda path: [row for _, row in read_file(path)])(path) == expected
    assert list(tmp_path.iterdir()) == [path]


def test_parquet_escapes_half_a_surrogate_pair(tmp_path):
    write_rows(lambda: iter([{"note": "cut \ud83d", "id": 1}]), path := tmp_path / "out.parquet")
    assert READERS["parquet"](path) == [{"note": "cut \\ud83d", "id": 1}]


def test_a_parquet_column_gets_the_type_that_fits_all_its_row_groups(tmp_path):
    first = {"wider": 1, "mixed": 1, "late": None, "nested": {"a": 1}, "exact": 2**60 + 1}
    last = {"wider": 0.5, "mixed": "x", "late": [1], "nested": {"b": "c"}, "exact": 0.5}
    write_rows(lambda: iter([first] * 1000 + [last]), path := tmp_path / "out.parquet")
    assert READERS["parquet"](path)[999:] == [
        {"wider": 1.0, "mixed": "1", "late": None, "nested": {"a": 1, "b": None}, "exact": str(2**60 + 1)},
        {"wider": 0.5, "mixed": "x", "late": [1], "nested": {"a": None, "b": "c"}, "exact": "0.5"},
    ]


@pytest.mark.parametrize("tail", [b'{"id": 2}', b'{"text": "\xc3', b"\0\0\n"])
def test_a_torn_last_line_is_dropped(tmp_path, tail):
    interrupt(path := tmp_path / "out.jsonl", {})
    with (tmp_path / "out.jsonl.partial.jsonl").open("ab") as file:
        file.write(tail)
    with journaled_output(path, {}, restart=False) as journal:
        journal.append(ROWS[1])
        assert (journal.size, list(journal)) == (2, ROWS)
        journal.draft.touch()


def test_another_jobs_rows_are_refused_or_moved_aside(tmp_path):
    interrupt(path := tmp_path / "out.jsonl", {"seed": 1})
    with pytest.raises(DataError, match="differs in seed"), journaled_output(path, {"seed": 2}, restart=False):
        pass
    with journaled_output(path, {"seed": 2}, restart=True) as journal:
        assert journal.size == 0
        journal.draft.touch()
    assert json.loads((tmp_path / "out.jsonl.earlier-1.jsonl").read_bytes()) == ROWS[0]


def test_a_second_writer_is_refused(tmp_path):
    with journaled_output(path := tmp_path / "out.jsonl", {}, restart=False) as journal:
        journal.append(ROWS[0])
        with pytest.raises(CheckpointError, match="another command"), journaled_output(path, {}, restart=True):
            pass
        assert list(journal) == ROWS[:1]
        journal.draft.touch()
