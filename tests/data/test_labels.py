import pytest

from elm.data.labels import read_label
from elm.errors import DataError
from elm.tasks.sequence_classification import LABELLED


def test_a_whole_number_is_one_class_however_it_is_written():
    assert {read_label(label) for label in (1, 1.0, "1", " 1.0", "1E+00")} == {"1"}
    assert [read_label(label) for label in ("007", "NA", "1e5", True)] == ["007", "NA", "1e5", "True"]


@pytest.mark.parametrize("label", [0.5, "0.5", 1e-5, "NaN", float("nan"), "inf", " ", ["a"]])
def test_what_is_no_class_is_refused(label):
    with pytest.raises(DataError, match="label"):
        read_label(label)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["good", "bad", "good"], "Labels, the rarest first: 'bad' 1, 'good' 2.\nTraining data"),
        (["good", "bad", "Good."], "'good' and 'Good.' are separate classes"),
        (["0", "1", "#N/A"], "others are names such as '#N/A'"),
    ],
)
def test_the_classes_are_shown_and_strays_are_named(load, capsys, labels, expected):
    load([{"text": "a", "label": label} for label in labels], encoder=LABELLED)
    assert expected in capsys.readouterr().err
