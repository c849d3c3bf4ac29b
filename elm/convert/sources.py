"""What the tools' dataset entries share: paths, splits, columns and the names of roles."""

import re
from collections.abc import Mapping
from pathlib import Path

from elm.convert.conversion import Conversion

_BUILDERS = ("json", "csv", "parquet", "text", "arrow")
_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|txt|xlsx)(\.gz)?$", re.IGNORECASE)
ROLE_FIELDS, CONTENT_FIELDS = ("role", "from"), ("content", "value")
ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "tool_response"),
}
"""The role names that elm reads without any setting."""
OTHER_TURNS = "elm reads turns with role and content, or from and value, and the usual roles. Rename them in the data."


def is_file(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def new_source(entry: Conversion, purpose: str) -> Conversion:
    """Return `entry` with a new source in `data.train` or `data.eval` as its target."""
    taken = {key[2] for key in entry.settings if key[:2] == ("data", purpose) and len(key) > 2}
    return entry.within(target=f"data.{purpose}.{len(taken)}")


def open_sources(entry: Conversion, purpose: str) -> list[Conversion]:
    """Convert the arguments of `datasets.load_dataset`. Each of several files becomes a source."""
    path = entry.text("path")
    files = [] if isinstance(entry.given("data_files"), dict) else entry.words("data_files")
    if not path:
        entry.refuse("path", "is not set.")
    is_builder = path in _BUILDERS or (files and entry.find(path))
    if path in _BUILDERS and not files:
        entry.refuse("data_files", "must name the files, as one path or a list.")
    sources = []
    for name in files if is_builder else [path]:
        sources.append(source := new_source(entry, purpose))
        is_beside = is_builder and path not in _BUILDERS and not entry.find(name)
        source.put("path", str(Path(path, name)) if is_beside else name, "path", *["data_files"] * bool(is_builder))
        if is_builder or is_file(name):
            _split_of_file(source)
        else:
            source.copy_all({"name": "name", "split": "split", "revision": "revision"})
            source.unsupported("elm reads a hub dataset's whole split. Download these, and name them.", "data_files")
    return sources


def _split_of_file(source: Conversion) -> None:
    """To `datasets`, a file is one split, named train."""
    if first := re.fullmatch(r"train\[0?:([0-9]{1,15})\]", split := source.text("split")):
        source.put("num_rows", int(first[1]), "split")
    elif "[" in split:
        source.unsupported("Of a file, elm takes all rows or the first num_rows.", "split")
    source.translated("split")


def name_columns(source: Conversion, columns: Mapping[str, str]) -> None:
    """`columns` has the key that names each of elm's fields. A column that has its field's name needs no entry."""
    for field, name in columns.items():
        column = source.text(name) or field
        if column != field and (field, column) != ("messages", "conversations"):
            source.put(f"columns.{field}", column, name)
        source.translated(name)


def check_word(entry: Conversion, name: str, known: tuple[str, ...], reason: str = OTHER_TURNS) -> None:
    entry.check(set(entry.words(name)) <= set(known), reason, name)
