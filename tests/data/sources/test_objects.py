import numpy as np
import pandas as pd
import pytest

from elm.errors import DataError

ROWS = [{"instruction": "add", "input": "1 and 2", "output": "3"}, {"instruction": "greet", "output": "hello"}]
TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes", "reasoning_content": "so"}]


class Indexable:
    """It never raises IndexError, and its `features` are not those of `datasets`."""

    features = ("a", "b")

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return ROWS[index % 2]


@pytest.mark.parametrize(
    "given",
    [
        Indexable(),
        pd.DataFrame(ROWS, index=[7, 3]),
        pd.DataFrame(ROWS).convert_dtypes(),
        pd.DataFrame(ROWS).set_index("instruction"),
        pd.DataFrame(ROWS).assign(output=[3, "hello"]),
    ],
)
def test_an_object_gives_the_rows_of_a_list(load, texts, given):
    assert texts(load(given).train) == texts(load(ROWS).train)


def test_a_frame_from_parquet_has_its_turns_in_arrays(load, texts, tmp_path):
    pd.DataFrame([{"messages": TURNS}]).to_parquet(tmp_path / "a.parquet")
    assert texts(load(pd.read_parquet(tmp_path / "a.parquet")).train) == texts(load([{"messages": TURNS}]).train)


def test_errors_name_the_row_or_the_column(load):
    with pytest.raises(DataError, match="train_dataset, row 2: This row has instruction but no output"):
        load(pd.DataFrame(ROWS).assign(output=["3", np.nan]))
    with pytest.raises(DataError, match="two columns named 'text'"):
        load(pd.DataFrame([["a", "b"]], columns=["text", "text"]))
    with pytest.raises(DataError, match="__getitem__, but is a dict"):
        load({"text": ["a"]})


def test_long_arrays_that_print_alike_are_other_data(load):
    ids = np.full(2000, 5)
    first = load([{"input_ids": ids.copy()}], max_length=2048).train
    ids[1000] = 6
    second = load([{"input_ids": ids}], max_length=2048).train
    assert (first[0]["input_ids"][0, 1000], second[0]["input_ids"][0, 1000]) == (5, 6)
