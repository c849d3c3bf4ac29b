"""Calls as JSON or as a Python list, in the looser form that models write."""

import re

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKENS = re.compile(rf"{_STRING}|[\[\]{{}}'\"]", re.DOTALL)
_OPENING = re.compile(r"\s*[\[{]")
_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t"})


def value_end(text: str, start: int = 0) -> int | None:
    """Where the list or object at `start` ends. None if there is none, or it is not closed."""
    if not _OPENING.match(text, start):
        return None
    depth = 0
    for token in _TOKENS.finditer(text, start):
        if token[0] in ("'", '"'):  # A string that is not closed.
            return None
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth <= 0:
            return token.end()
    return None


def with_escaped_line_breaks(text: str) -> str:
    """Neither JSON nor Python allows them inside a string, but models write them there."""
    end = value_end(text)
    return text if end is None else _TOKENS.sub(lambda token: token[0].translate(_ESCAPES), text[:end]) + text[end:]
