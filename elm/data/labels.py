"""A classifier's labels. Each distinct one becomes a class, so a stray spelling must not pass unseen."""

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

# As JSON, pandas and spreadsheets write a float. Digits alone, such as 007, are a name as they stand.
_FLOAT = re.compile(r"-?([0-9]+\.[0-9]+(e[-+]?[0-9]+)?|[0-9]+e[-+][0-9]+|inf)|nan", re.IGNORECASE)
_LABELS_SHOWN = 12
# The stats keeps the first row of each kind.
FRACTION, LIST = "a label is a fraction", "a label is a list"


class ClassName(str):
    """The name that a `ClassLabel` column gives to a number."""

    number: int
    names: Sequence[str]


def with_class_names(row: Mapping[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """`classes` has the names of each `ClassLabel` column, which may hold lists. The number -1 stands for no label."""
    named = dict(row)
    for column, names in classes.items():
        if isinstance(value := row.get(column), list):
            named[column] = [_class_name(number, names) for number in value]
        elif column in row:
            named[column] = _class_name(value, names)
    return named


def _class_name(number: Any, names: Sequence[str]) -> Any:
    if not isinstance(number, int):
        return number
    if not 0 <= number < len(names):
        return None
    name = ClassName(names[number])
    name.number, name.names = number, names
    return name


def class_numbers(value: Any) -> Any:
    """Undo `with_class_names` for one field."""
    if isinstance(value, list):
        return list(map(class_numbers, value))
    return value.number if isinstance(value, ClassName) else value


def read_target(label: Any) -> str:
    """A class's name, a number, or a list of classes as JSON. Only all the labels together tell the problem."""
    if isinstance(names := parsed_cell(label), list):
        note_kind(LIST)
        return json.dumps([read_label(name, "Each label of a list") for name in names])
    if is_fraction(name := str(label).strip()):
        note_kind(FRACTION)
        return str(float(name))
    return read_label(label)


def labels_in(label: str) -> list[str]:
    """The classes that a result of `read_target` names."""
    return names if isinstance(names := parsed_cell(label), list) else [label]


def is_multi_hot(found: Collection[str]) -> bool:
    """Whether the lists have a 0 or 1 for each class, in place of the classes that apply."""
    lists = list(map(labels_in, found))
    return all(len(names) == len(lists[0]) > 1 and set(names) <= {"0", "1"} for names in lists)


def label_sets(found: Sequence[str], labels: tuple[str, ...], multi_hot: bool) -> np.ndarray:
    """[rows, labels], true where a label applies."""
    sets, numbers = np.zeros((len(found), len(labels)), bool), numbering(labels)
    for row, names in enumerate(map(labels_in, found)):
        sets[row, np.equal(names, "1") if multi_hot else [numbers[name] for name in names]] = True
    return sets


def numbering(labels: tuple[str, ...]) -> dict[str, int]:
    """Each output's number, by its name, and by that number unless some name is a number."""
    names = {name: at for at, name in enumerate(labels)}
    return names if any(map(str.isdecimal, labels)) else {str(at): at for at in names.values()} | names


def number_of(label: str) -> float | None:
    is_number = _FLOAT.fullmatch(label) or re.fullmatch("-?[0-9]+", label)
    return float(label) if is_number and math.isfinite(float(label)) else None


def is_fraction(label: str) -> bool:
    return (number := number_of(label)) is not None and not number.is_integer()


def score_of(label: str) -> float | None:
    """The target that a label gives to a head with one logit."""
    if _FLOAT.fullmatch(label) and 0 < float(label) < 1:
        return float(label)
    return {"0": 0.0, "false": 0.0, "1": 1.0, "true": 1.0}.get(label.lower())


def read_label(label: Any, field: str = "label") -> str:
    """The class's name, which is the same from a CSV cell as from JSON."""
    if not isinstance(label, str | int | float) or not (name := str(label).strip()):
        raise DataError(f"{field} must be one name or number, and is {label!r:.60}.")
    if not _FLOAT.fullmatch(name):
        return name
    if not float(name).is_integer():
        raise DataError(f"{field} is {name:.60}. A classifier learns classes: give names or whole numbers.")
    return str(int(float(name)))


def review_labels(examples: Iterable[Mapping[str, Any]]) -> None:
    counts = Counter(name for values in examples for name in labels_in(values["label"]))
    if any(map(is_fraction, counts)):
        return  # They are scores, and no classes.
    rarest = [f"{name!r:.40} {count:,}" for name, count in reversed(counts.most_common()[-_LABELS_SHOWN:])]
    more = f", and {len(counts) - len(rarest):,} more" * (len(counts) > len(rarest))
    notice(f"Labels, the rarest first: {', '.join(rarest)}{more}.")
    spellings: dict[str, str] = {}
    for name in counts:
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := spellings.setdefault(folded, name)) != name:
            warn(f"The labels {first!a} and {name!a} are separate classes. If they mean the same, spell them alike.")
            break
    if 0 < len(names := [name for name in counts if not name.removeprefix("-").isdecimal()]) < len(counts):
        warn(f"Some labels are numbers, and others are names such as {names[0]!r:.40}. Each is a class of its own.")
