"""Read a classifier's labels. Each distinct label becomes a class, so likely typos get a warning."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from elm.console import notice, warn
from elm.data.notes import note_kind
from elm.data.rows import parsed_cell
from elm.errors import DataError

# A float as JSON, pandas and spreadsheets write it. Plain digits, such as 007, are a class name.
_FLOAT = re.compile(r"-?([0-9]+\.[0-9]+(e[-+]?[0-9]+)?|[0-9]+e[-+][0-9]+|inf)|nan", re.IGNORECASE)
_LABELS_SHOWN = 12
# Kinds of label. The dataset's statistics record the first row of each.
FRACTION, LIST = "a label is a fraction", "a label is a list"


class ClassName(str):
    """The name that a `ClassLabel` column gives to a number."""

    number: int
    names: Sequence[str]


def with_class_names(row: Mapping[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Replace the numbers in each `ClassLabel` column by their names. A cell may be a list, and -1 means no label."""
    named = dict(row)
    for column, names in classes.items():
        if isinstance(value := row.get(column), list):
            named[column] = [_class_name(number, names) for number in value]
        elif column in row:
            named[column] = _class_name(value, names)
    return named


def _class_name(number: object, names: Sequence[str]) -> object:
    if not isinstance(number, int):
        return number
    if not 0 <= number < len(names):
        return None
    name = ClassName(names[number])
    name.number, name.names = number, names
    return name


def class_numbers(value: object) -> object:
    """Undo `with_class_names` for one field."""
    if isinstance(value, list):
        return list(map(class_numbers, value))
    return value.number if isinstance(value, ClassName) else value


def read_target(label: object) -> str:
    """Return a class name, a number, or a list of classes as JSON. The problem type follows from all labels."""
    if isinstance(names := parsed_cell(label), list):
        note_kind(LIST)
        return json.dumps([read_label(name, "Each label of a list") for name in names])
    if is_fraction(name := str(label).strip()):
        note_kind(FRACTION)
        return str(float(name))
    return read_label(label)


def labels_in(label: str) -> list[str]:
    """Return the classes in a result of `read_target`."""
    return names if isinstance(names := parsed_cell(label), list) else [label]


def is_multi_hot(found: Collection[str]) -> bool:
    """Whether the lists have a 0 or 1 for each class, in place of the classes that apply."""
    lists = list(map(labels_in, found))
    return all(len(names) == len(lists[0]) > 1 and set(names) <= {"0", "1"} for names in lists)


def label_sets(found: Sequence[str], labels: tuple[str, ...], multi_hot: bool) -> np.ndarray:
    """Return a [rows, labels] array that is true where a label applies."""
    sets, numbers = np.zeros((len(found), len(labels)), bool), numbering(labels)
    for row, names in enumerate(map(labels_in, found)):
        sets[row, np.equal(names, "1") if multi_hot else [numbers[name] for name in names]] = True
    return sets


def numbering(labels: tuple[str, ...]) -> dict[str, int]:
    """Map each label to its output's index. An index also maps to itself, unless some label is a number."""
    names = {name: index for index, name in enumerate(labels)}
    return names if any(map(str.isdecimal, labels)) else {str(index): index for index in names.values()} | names


def number_of(label: str) -> float | None:
    is_number = _FLOAT.fullmatch(label) or re.fullmatch("-?[0-9]+", label)
    return float(label) if is_number and math.isfinite(float(label)) else None


def is_fraction(label: str) -> bool:
    return (number := number_of(label)) is not None and not number.is_integer()


def score_of(label: str) -> float | None:
    """Return the target that a label gives to a head with one logit."""
    if _FLOAT.fullmatch(label) and 0 < float(label) < 1:
        return float(label)
    return {"0": 0.0, "false": 0.0, "1": 1.0, "true": 1.0}.get(label.lower())


def read_label(label: object, field: str = "label") -> str:
    """Return the class name, which is the same from a CSV cell as from JSON."""
    if not isinstance(label, str | int | float) or not (name := str(label).strip()):
        raise DataError(f"{field} must be one name or number, but is {label!r:.60}.")
    if not _FLOAT.fullmatch(name):
        return name
    if not float(name).is_integer():
        raise DataError(f"{field} is {name:.60}. A classifier learns classes: give names or whole numbers.")
    return str(int(float(name)))


def review_labels(examples: Iterable[Mapping[str, Any]]) -> None:
    """Log the class counts, and warn of labels that look like variants of each other."""
    counts = Counter(name for values in examples for name in labels_in(values["label"]))
    if any(map(is_fraction, counts)):
        return  # The labels are scores, not classes.
    rarest = [f"{name!r:.40} {count:,}" for name, count in reversed(counts.most_common()[-_LABELS_SHOWN:])]
    more = f", and {len(counts) - len(rarest):,} more" * (len(counts) > len(rarest))
    notice(f"Labels, the rarest first: {', '.join(rarest)}{more}.")
    variants: dict[str, str] = {}
    for name in counts:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := variants.setdefault(folded, name)) != name:
            warn(f"The labels {first!a} and {name!a} are separate classes. If they mean the same, write them alike.")
            break
    if 0 < len(names := [name for name in counts if not name.removeprefix("-").isdecimal()]) < len(counts):
        warn(f"Some labels are numbers, and others are names such as {names[0]!r:.40}. Each is a class of its own.")
