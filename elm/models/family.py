"""What elm needs to know about a kind of checkpoint, and the table of those it knows."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from elm.layers.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    """As in `config.json`."""
    architecture: Callable[[dict[str, Any]], Architecture]
    """Reads a `config.json` whose omitted keys have been filled in."""
    names: Mapping[str, str]
    """From a module's path in elm to its path in Hugging Face's model. It drives import and export alike."""

    def __hash__(self) -> int:
        return hash(self.model_type)


_families: dict[str, Family] = {}


def register_family(family: Family) -> Family:
    _families[family.model_type] = family
    return family


def families() -> Mapping[str, Family]:
    _import_built_in()
    return _families


@cache
def _import_built_in() -> None:
    package = importlib.import_module("elm.models.families")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
