import json

import pyarrow.parquet
import pytest

from elm.data.sources.files import read_file
from elm.infer.batch_files import answer_file

ROWS = [{"id": 1, "text": 'a, "b"\nü', "more": {}}, {"id": "x", "text": "", "probs": [0.5]}]
CELLS = [ROWS[0] | {"id": "1", "more": "{}", "probs": ""}, ROWS[1] | {"more": "", "probs": "[0.5]"}]
TYPED = [ROWS[0] | {"id": "1", "more": "{}", "probs": None}, ROWS[1] | {"more": None}]
READERS = {
    "json": lambda path: json.loads(path.read_bytes()),
    "parquet": lambda path: pyarrow.parquet.read_table(path).to_pylist(),
}


@pytest.mark.parametrize(
    ("suffix", "expected"), [("jsonl", ROWS), ("json", ROWS), ("csv", CELLS), ("tsv", CELLS), ("parquet", TYPED)]
)
def test_each_format_has_its_name_only_when_it_is_whole(tmp_path, suffix, expected):
    path = tmp_path / f"out.{suffix}"
    with pytest.raises(KeyboardInterrupt), answer_file(path) as write:
        write(ROWS[0])
        raise KeyboardInterrupt
    (partial,) = tmp_path.iterdir()
    assert (partial.name, [row for _, row in read_file(partial)]) == (f"{path.name}.partial.jsonl", ROWS[:1])
    partial.unlink()
    with answer_file(path) as write:
        for row in ROWS:
            write(row)
    assert READERS.get(suffix, lambda path: [row for _, row in read_file(path)])(path) == expected
    assert list(tmp_path.iterdir()) == [path]


def test_parquet_escapes_half_a_surrogate_pair(tmp_path):
    with answer_file(path := tmp_path / "out.parquet") as write:
        write({"note": "cut \ud83d", "id": 1})
    assert READERS["parquet"](path) == [{"note": "cut \\ud83d", "id": 1}]
