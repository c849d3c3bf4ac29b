"""Checksums of what a stage reads and writes: files, folders, the media that rows name, and the user's code.

A file is read again only if its size, times or inode have changed, so a pipeline with nothing to do reads no weights.
"""

import ast
import glob
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from elm.errors import DataError, ElmError
from elm.files import atomic_file, cache_directory, checksum, file_checksum
from elm.provenance import PIPELINE_FILE

_MODEL_FILES = ("config.json", "adapter_config.json")
_NOTES = ("*.md", "LICEN[CS]E*", "NOTICE*", "Modelfile")
_TEXT_ROWS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_MEDIA_SUFFIX = re.compile(rb'\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif|wav|mp3|flac|ogg|opus|m4a)(?![^",;\t\r\n])', re.I)
_CELL_START = re.compile(rb'[^",;\t\n]*$')
_LONGEST_PATH, _BLOCK_BYTES = 512, 2**20
# A file that is written twice within one tick of the clock keeps its times.
_TICK_SECONDS = 0.02


def files_of(name: str) -> list[Path]:
    """Return the files of a file, a folder or a glob."""
    pattern = f"{glob.escape(name)}/**" if Path(name).is_dir() else glob.escape(name) if Path(name).exists() else name
    found = map(Path, glob.iglob(pattern, recursive=True))  # noqa: PTH207 (the pattern is absolute)
    return sorted(file for file in found if file.is_file() and file.suffix != ".pyc")


def checksums_of(path: Path) -> dict[str, str]:
    """Return the checksum of a file, or of each file in a folder. A model's card and notes do not count."""
    files = files_of(str(path))
    # A pipeline may write its results inside a folder that it reads, as with `include_path: .`.
    written = {file.parent for file in files if file.name == PIPELINE_FILE} - {path}
    files = [file for file in files if written.isdisjoint(file.parents)] if written else files
    if any((path / name).is_file() for name in _MODEL_FILES):
        files = [file for file in files if not any(map(file.match, _NOTES))]
    sums = _remembered(file_checksum, str(path), files)
    return {file.relative_to(path).as_posix(): value for file, value in zip(files, sums, strict=True)}


def content_of(name: str) -> str:
    """Return one checksum for a file, a folder or a glob, which does not depend on where it is."""
    if Path(name).is_dir():
        return checksum(checksums_of(Path(name)))
    return checksum(_remembered(file_checksum, name, [*files_of(name), *media_of(name)]))


def media_of(name: str) -> list[Path]:
    """Return the images and audio that the rows name. They lie beside the rows, or in the working directory."""
    rows = [file for file in files_of(name) if file.suffix.lower() in _TEXT_ROWS]
    named = zip(rows, _remembered(_media_in, name, rows), strict=True)
    places = ((file.parent / cell, Path(cell)) for file, cells in named for cell in cells)
    return [found for both in places if (found := next(filter(os.path.isfile, both), None))]


def _media_in(rows: Path) -> list[str]:
    """Return the cells of a text file that look like the names of images or audio."""
    names: dict[str, None] = {}
    with rows.open("rb") as file:
        text = b""
        while block := file.read(_BLOCK_BYTES):
            # The blocks overlap, so each name is whole in one of them. Parts of names are not files.
            text = text[-2 * _LONGEST_PATH :] + block
            for suffix in _MEDIA_SUFFIX.finditer(text):
                cell = _CELL_START.findall(text[max(0, suffix.start() - _LONGEST_PATH) : suffix.end()])[0]
                with suppress(ValueError):
                    names[json.loads(b'"%s"' % cell.strip()).removeprefix("file://")] = None
    return list(names)


def _remembered(compute: Callable[[Path], Any], name: str, files: list[Path]) -> list[Any]:
    """Apply `compute` to each file, or take its result from the cache entry of `name`."""
    entry, known = cache_directory("checksums") / checksum([compute.__name__, name]), dict[str, Any]()
    with suppress(OSError, ValueError):
        stored, values = json.loads(entry.read_bytes())
        known = values if stored == checksum(values) else {}
    try:
        stamps = [f"{s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for s in map(Path.stat, files)]
        if new := {stamp: file for stamp, file in zip(stamps, files, strict=True) if stamp not in known}:
            from concurrent.futures import ThreadPoolExecutor

            time.sleep(_TICK_SECONDS)
            with ThreadPoolExecutor(8) as pool:
                known |= zip(new, pool.map(compute, new.values()), strict=True)
            values = {stamp: known[stamp] for stamp in stamps}
            with suppress(ElmError), atomic_file(entry, shared=True) as draft:  # The cache may be read-only.
                draft.write_text(json.dumps([checksum(values), values]))
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return [known[stamp] for stamp in stamps]


def source_of(module: str, folders: Iterable[str] = ()) -> str:
    """Return a module's file, or its package's folder, without importing anything."""
    if module.endswith(".py"):
        return module
    spec = PathFinder.find_spec(module.partition(".")[0], [*folders] or [str(Path.cwd()), *sys.path])
    return next(iter(spec.submodule_search_locations or [spec.origin or module])) if spec else module


def code_of(function: str) -> str:
    """Return a checksum of `file.py:name` or `module:name`, with the modules beside it that it imports."""
    module, _, name = function.rpartition(":")
    return checksum([name, "" if module.endswith(".py") else module, [*map(file_checksum, code_files(function))]])


def code_files(function: str) -> Iterator[Path]:
    sources = [source_of(function.rpartition(":")[0])]
    for source in sources:
        for file in (file for file in files_of(source) if file.suffix == ".py"):
            yield file
            beside = (source_of(other, [str(Path(source).parent)]) for other in _imports(file))
            is_installed = "site-packages" in Path(source).parts
            sources += [other for other in beside if other[0] == "/" and other not in sources and not is_installed]


def _imports(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # Importing the function reports these.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module
