"""Import the user's reward functions, and call them as TRL does."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elm.errors import ConfigError, DataError
from elm.rewards.scoring import Reward, Row, SampledAnswer

_ARGUMENTS = {"prompts", "completions", "completion_ids"}
# What reward files have added to `sys.path` and to `sys.modules`.
_folders: list[str] = []
_neighbours: list[str] = []


@dataclass(frozen=True)
class UserFunction:
    name: str
    function: Callable[..., Any]
    source: bytes
    accepted: frozenset[str] | None
    """The names of its parameters, or None if it has `**kwargs`."""
    columns: frozenset[str]
    """The parameters without a default that a row's columns must fill."""

    def as_reward(self, weight: float, *, strict: bool) -> Reward:
        """Unless `strict`, which is `Conventions.strict_rewards`, None counts as 0."""

        def listed(given: Any) -> Any:
            if not isinstance(given, list | tuple | Iterator):
                return given
            return [0 if value is None and not strict else value for value in given]

        async def awaited(given: Awaitable[Any]) -> Any:
            return listed(await given)

        def score(rows: list[Row], answers: list[SampledAnswer]) -> Any:
            given = self.function(**self._arguments(rows, answers))
            return awaited(given) if inspect.isawaitable(given) else listed(given)

        return Reward(self.name, weight, score)

    def _arguments(self, rows: list[Row], answers: list[SampledAnswer]) -> dict[str, Any]:
        """Return a list for each column, with the completions in the form of their prompts."""
        lists: dict[str, Any] = {
            name: [deepcopy(row.get(name)) for row in rows] for name in {name for row in rows for name in row}
        }
        lists["completions"] = [
            answer.text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": answer.text}]
            for row, answer in zip(rows, answers, strict=True)
        ]
        # Where the ids are unknown, a function that counts them must fail, and not find none.
        lists["completion_ids"] = [list(one.token_ids) if one.token_ids or not one.text else None for one in answers]
        lists["prompts"] = lists.pop("prompt")
        if missing := self.columns - lists.keys():
            raise DataError(f"The reward {self.name} takes {min(missing)}, but the rows have no such column.")
        return {name: values for name, values in lists.items() if self.accepted is None or name in self.accepted}


def import_function(reference: str, key: str) -> UserFunction:
    """Import `file.py:name` or `module:name`, and check its signature."""
    place, _, name = reference.rpartition(":")
    try:
        if place.endswith(".py"):
            spec: Any = importlib.util.spec_from_file_location(f"elm_rewards_{Path(place).stem}", place)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            with _importing_from(Path(place).parent):
                spec.loader.exec_module(module)
        else:
            module = importlib.import_module(place)
    except Exception as error:  # A module is a program, and can fail in any way.
        raise ConfigError(f"names {place}, which cannot be imported: {type(error).__name__}: {error}.", key) from error
    if not callable(function := getattr(module, name, None)):
        raise ConfigError(f"names {name}, which is not a function in {place}.", key)
    file = getattr(module, "__file__", None)
    return _inspected(function, name, Path(file).read_bytes() if file else b"", key)


def given_function(function: Callable[..., Any]) -> UserFunction:
    """Check a function that was given in Python. Its source stands for it in a run's identity, where it has any."""
    inner, source = getattr(function, "func", function), ""  # A `functools.partial` has `func`.
    named = inner if hasattr(inner, "__name__") else type(inner)
    with suppress(OSError, TypeError):
        source = inspect.getsource(named)
    return _inspected(function, named.__name__.strip("<>"), source.encode(), "rewards")


def _inspected(function: Callable[..., Any], name: str, source: bytes, key: str) -> UserFunction:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A compiled function may not record its signature.
        return UserFunction(name, function, source, None, frozenset())
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
    accepted = frozenset(one.name for one in named)
    required = frozenset(one.name for one in named if one.default is one.empty)
    is_positional = any(one.kind is one.POSITIONAL_ONLY and one.default is one.empty for one in parameters)
    if is_positional or "prompt" in required or not (takes_any or accepted & {"completions", "completion_ids"}):
        raise ConfigError(
            f"names {name}{inspect.signature(function)}, but a reward function gets lists by keyword, and returns a "
            f"list. Write it as {name}(prompts, completions, **columns).",
            key,
        )
    return UserFunction(name, function, source, None if takes_any else accepted, required - _ARGUMENTS)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let imports find the folder's modules, also later inside a function, without shadowing an installed package."""
    # An earlier file's neighbours may have the same names as these, or may have been edited since.
    while _neighbours:
        sys.modules.pop(_neighbours.pop(), None)
    if str(folder) in _folders or str(folder) not in sys.path:
        _folders[:] = dict.fromkeys([str(folder), *_folders])
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]
    importlib.invalidate_caches()
    # Python's bytecode cache misses an edit that keeps the size within the same second.
    known, wrote_none, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        for name in sys.modules.keys() - known:
            stem, file = folder / name.replace(".", "/"), getattr(sys.modules[name], "__file__", None)
            if str(folder) in _folders and file in (f"{stem}.py", f"{stem}/__init__.py"):
                _neighbours.append(name)
