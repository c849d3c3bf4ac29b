"""Move keys about in a `Document` without losing the lines that they came from."""

from typing import Any

from elm.config.document import COMMAND_LINE, Document, Key, Plain, dotted, merged, nested, parse_key
from elm.config.faults import suggestion


def peek(document: Document, key: str) -> Any:
    value: Any = document.tree
    for name in parse_key(key):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def take(document: Document, key: str) -> Any:
    section, _, name = key.rpartition(".")
    holder = peek(document, section) if section else document.tree
    return holder.pop(name, None) if isinstance(holder, dict) else None


def give(document: Document, key: str, value: Any, source: str) -> None:
    """Set `key` to what the user wrote as `source`."""
    old, new = parse_key(source), parse_key(key)
    _refuse_conflicts(document, old, new, value, peek(document, key))
    document.tree = merged(document.tree, nested(new, value))
    moved = {(*new, *at[len(old) :]): origin for at, origin in document.origins.items() if at[: len(old)] == old}
    document.origins |= {new: document.origin(old)} | moved


def _refuse_conflicts(document: Document, old: Key, new: Key, value: Any, existing: Any) -> None:
    if isinstance(value, dict):
        for name, item in value.items() if isinstance(existing, dict) else ():
            # In Python, a setter such as `set_esurge` is meant to replace what a file said. It has no line.
            if document.origin((*old, name)).line:
                _refuse_conflicts(document, (*old, name), (*new, name), item, existing.get(name))
    elif existing is not None and str(existing) != str(value) and document.origin(old) != COMMAND_LINE:
        document.fault(old, f"means {dotted(new)}, which is set to something else. Keep one of them.")


def move(document: Document, source: str, key: str) -> None:
    if (value := take(document, source)) is not None:
        give(document, key, value, source)


def refuse_rest(document: Document, section: str, rest: Any, known: list[str]) -> None:
    """Whatever is left of a section that has been translated is misspelt or unknown."""
    if rest is not None and not isinstance(rest, dict):
        document.fault(parse_key(section), "must be a mapping of keys to values.")
    for name in rest if isinstance(rest, dict) else ():
        document.fault(
            (*parse_key(section), name), f"is not a setting that elm can honour.{suggestion(name, known, cutoff=0.8)}"
        )


def word(value: Any) -> str:
    """A value in lower case, for comparing. Unquoted `yes`, `on`, `no` and `off` become `true` and `false`."""
    text = str(getattr(value, "value", value)).lower()
    synonyms = {"yes": "true", "on": "true", "no": "false", "off": "false", "0.0": "0"}
    return synonyms.get(text, text) if isinstance(value, Plain | float) else text
