import pandas as pd
import pytest

from elm.errors import DataError
from elm.tasks.seq2seq import TRANSLATIONS

ROW = {
    "input_ids": [0, 11, 12, 13, 2, 2],
    "labels": [-100, -100, 12, 13, 2, -100],
    "attention_mask": [0, 1, 1, 1, 1, 0],
}


def first(datasets, row=0):
    batch = datasets.train[0]
    real = batch["segment_ids"][row] > 0
    return batch["input_ids"][row][real].tolist(), batch["input_ids"][row][batch["trained"][row]].tolist()


@pytest.mark.parametrize("kind", ["list", "frame", "jsonl", "csv", "parquet", "xlsx"])
def test_padding_goes_and_labels_choose_what_is_trained(load, tmp_path, kind):
    frame, path = pd.DataFrame([ROW]), str(tmp_path / f"rows.{kind}")
    if kind == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif kind not in ("list", "frame"):
        getattr(frame, f"to_{kind.replace('xlsx', 'excel')}")(path, index=False)
    assert first(load({"list": [ROW], "frame": frame}.get(kind, path))) == ([11, 12, 13, 2], [12, 13, 2])


def test_trls_masks_and_the_cut(load):
    row = {"input_ids": [11, 12, 13, 14], "completion_mask": [0, 0, 1, 1]}
    assert first(load([row], max_length=3)) == ([11, 12, 13], [13])


def test_text_beside_the_ids_wins_unless_they_are_named(load, texts, capsys):
    row = {**ROW, "text": "hi"}
    assert texts(load([row]).train) == ["hi<|im_end|>"]
    assert "{input_ids: input_ids}" in capsys.readouterr().err
    assert first(load([row], columns={"input_ids": "input_ids"}))[0] == [11, 12, 13, 2]


def test_a_seq2seq_target_is_the_labels(load):
    datasets = load(
        [{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [7, 8, -100]}], encoder=TRANSLATIONS
    )
    assert (first(datasets)[0], first(datasets, 1)[0]) == ([5, 6], [7, 8])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5, 320]}, "holds 320, but the model's ids run from 0 to 319"),
        ({"input_ids": [5, -100]}, "holds -100"),
        ({"input_ids": [5, 2**32 + 5]}, "holds 4294967301"),
        ({"input_ids": [5, 2**70]}, "too large"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
        ({"input_ids": [5, float("nan")]}, "whole numbers"),
        ({"input_ids": [[5, 6]]}, "one flat list"),
        ({"input_ids": "5 6"}, "must be a list"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "Do not shift"),
        ({"input_ids": [5, 6], "labels": [5]}, "has 1 entries"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "between tokens"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1, 2]}, "0 and 1 alone"),
    ],
)
def test_a_bad_row_is_named(load, row, cause):
    with pytest.raises(DataError, match=f"row 2: .*{cause}"):
        load([ROW, row])
