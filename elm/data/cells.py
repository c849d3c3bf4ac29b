"""Lists and objects in a table's cell, as JSON, pandas and NumPy write them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from elm.errors import DataError

_ITEM = re.compile(r"""(?>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|-?\d+(?:\.\d*)?)""")
# NumPy separates items with spaces alone, and Python would join such strings into one.
_FLAT_LIST = re.compile(rf"\[\s*(?:{_ITEM.pattern}(?:[,\s]+|(?=\])))*\]")


def parsed_cell(value: object) -> Any:
    """Parse a string that holds a list or an object. Return anything else unchanged."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    if not (text := value.strip()).startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _FLAT_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in _ITEM.findall(text)]
        if isinstance(parsed := ast.literal_eval(text), Mapping) or (parsed and isinstance(parsed[0], Mapping)):
            return parsed
    return value


def read_list(value: object, name: str) -> list[Any]:
    if not isinstance(items := parsed_cell(value), list):
        raise DataError(f"{name} must be a list, and is {value!r:.60}. In a table, write it as JSON.")
    return items
