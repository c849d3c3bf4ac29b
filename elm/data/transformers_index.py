"""Cache the index of transformers' models, for which it reads all of their source files twice in each process."""

import marshal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.metadata import distribution
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

from elm.errors import ElmError
from elm.files import atomic_file, cache_directory, checksum

Define = Callable[..., Any]
_CHECKSUM_BYTES = 64


def cache_transformers_index() -> None:
    """Make the coming import of transformers use the cache. A checkout, whose files may change, is left alone."""
    spec, installed = find_spec("transformers"), distribution("transformers")
    if spec is None or spec.origin != str(installed.locate_file("transformers/__init__.py")):
        return
    # The package builds the index as it is imported, so an empty one stands in while its utilities are imported.
    package = sys.modules["transformers"] = module_from_spec(spec)
    vars(package)["__version__"] = installed.version
    try:
        utilities = vars(import_module("transformers.utils.import_utils"))
    finally:
        del sys.modules["transformers"]
    # RECORD has the checksum of each file that was installed.
    if (define := utilities.get("define_import_structure")) and (record := installed.read_text("RECORD")):
        utilities["define_import_structure"] = _cached(define, checksum([record, sys.version]))


def _cached(define: Define, installation: str) -> Define:
    def cached(path: str | Path, prefix: str | None = None) -> Any:
        if Path(path).parts[-2:] not in (("transformers", "models"), ("models", "__init__.py")):
            return define(path, prefix)
        name = checksum([installation, prefix])
        with suppress(OSError, ElmError):
            entry = (cache_directory("transformers") / name).read_bytes()
            if entry[:_CHECKSUM_BYTES] == checksum(entry[_CHECKSUM_BYTES:]).encode():
                return marshal.loads(entry[_CHECKSUM_BYTES:])
        index = define(path, prefix)
        # The cache may be read-only, and marshal refuses all but plain values.
        with suppress(ElmError, ValueError), atomic_file(cache_directory("transformers") / name, shared=True) as draft:
            content = marshal.dumps(index)
            draft.write_bytes(checksum(content).encode() + content)
        return index

    return cached
