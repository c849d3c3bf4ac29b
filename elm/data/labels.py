"""A classifier's labels. Each distinct one becomes a class, so a stray spelling must not pass unseen."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from elm.console import notice, warn
from elm.errors import DataError

# As JSON, pandas and spreadsheets write a float. Digits alone, such as 007, are a name as they stand.
_FLOAT = re.compile(r"-?([0-9]+\.[0-9]+(e[-+]?[0-9]+)?|[0-9]+e[-+][0-9]+|inf)|nan", re.IGNORECASE)
_LABELS_SHOWN = 12


class ClassName(str):
    """The name that a `ClassLabel` column gives to a number."""

    number: int
    names: Sequence[str]


def with_class_names(row: Mapping[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """`classes` has the names of each `ClassLabel` column. The number -1 stands for no label."""
    named = dict(row)
    for column, names in classes.items():
        if isinstance(number := row.get(column), int):
            named[column] = None
            if 0 <= number < len(names):
                named[column] = name = ClassName(names[number])
                name.number, name.names = number, names
    return named


def read_score(label: Any) -> str:
    """For a head with one logit: as `read_label`, or a fraction between 0 and 1."""
    name = str(label).strip()
    return str(float(name)) if _FLOAT.fullmatch(name) and 0 < float(name) < 1 else read_label(label)


def score_of(label: str) -> float | None:
    """The target that a label gives to a head with one logit."""
    if _FLOAT.fullmatch(label) and 0 < float(label) < 1:
        return float(label)
    return {"0": 0.0, "false": 0.0, "1": 1.0, "true": 1.0}.get(label.lower())


def read_label(label: Any) -> str:
    """The class's name, which is the same from a CSV cell as from JSON."""
    if not isinstance(label, str | int | float) or not (name := str(label).strip()):
        raise DataError(f"label must be one name or number, and is {label!r:.60}.")
    if not _FLOAT.fullmatch(name):
        return name
    if not float(name).is_integer():
        raise DataError(f"label is {name:.60}. A classifier learns classes: give names or whole numbers.")
    return str(int(float(name)))


def review_labels(examples: Iterable[Mapping[str, Any]]) -> None:
    counts = Counter(values["label"] for values in examples)
    if any(score_of(name) not in (None, 0, 1) for name in counts):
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
