"""The values that a sweep tries, and checking them before any job starts."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import SecretStr

from elm.cli.sweep.job import Task
from elm.config.document import MAX_FAULTS_SHOWN, parse_key
from elm.config.overrides import parse_override
from elm.config.presets import presets
from elm.config.shapes import Shape
from elm.config.validation import validate
from elm.errors import ConfigError

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

MAX_JOBS = 10_000


def without_secrets(overrides: Sequence["Override"], shape: Shape) -> list["Override"]:
    """No job needs a secret, and launchers write what they are given to disk."""
    kept = []
    for override in overrides:
        target, value = shape.at(parse_key(override.key_or_group)), str(override.input_line).partition("=")[2]
        if target.allows(SecretStr):
            continue
        if any(key[-1] in value for key, inner in target.settings() if inner.allows(SecretStr)):
            raise ConfigError("holds a secret, which a sweep would save. Leave it out.", key=override.key_or_group)
        kept.append(override)
    return kept


def without_overruled(overrides: Sequence["Override"]) -> list["Override"]:
    """Of a swept key, only the last override counts. Others all apply in order, as in a single run."""
    keys = [override.get_key_element().lstrip("+") for override in overrides]
    swept = {key for key, override in zip(keys, overrides, strict=True) if override.is_sweep_override()}
    return [one for at, one in enumerate(overrides) if keys[at] not in swept or keys[at] not in keys[at + 1 :]]


def spelled_out(override: "Override", shape: Shape, beside: Path | None) -> "Override":
    """Turn `glob(*)` into its presets, and quote text such as `1.10` that a sweeper would hand back as a number."""
    from hydra.core.override_parser.types import Glob, ValueType

    value, target = override.value(), shape.at(parse_key(override.key_or_group))
    written = str(override.input_line).partition("=")[2]
    if isinstance(value, Glob):
        if not (names := value.filter(sorted(presets(override.key_or_group, beside)))):
            raise ConfigError(f"has no preset that matches {written}.", key=override.key_or_group)
        return parse_override(f"{override.get_key_element()}=choice({','.join(names)})")
    is_text = target.allows(str) and not target.allows(int, float)
    if is_text and override.value_type == ValueType.SIMPLE_CHOICE_SWEEP and not set("[{'\"\\") & set(written):
        pairs = zip(written.split(","), override.sweep_iterator(), strict=False)
        texts = [f"'{text.strip()}'" if isinstance(read, int | float) else text for text, read in pairs]
        return parse_override(f"{override.get_key_element()}={','.join(texts)}")
    return override


def check_jobs(task: Task, fixed: Sequence[str], swept: Sequence["Override"], *, is_grid: bool) -> Path:
    """Validate every job of a grid, or a sample of a search. Returns the sweep's root."""
    roots: set[Path] = set()
    faults: dict[str, None] = {}
    for job in _jobs(swept, is_grid):
        try:
            roots.add(task.root(validate(task.compose([*fixed, *job]), task.schema)))
        except ConfigError as error:
            faults |= dict.fromkeys(str(error).splitlines())
        if len(faults) > MAX_FAULTS_SHOWN:
            break
    if faults:
        raise ConfigError("\n".join([*faults, "No job was started."]))
    if len(roots) > 1:
        raise ConfigError(
            f"The jobs name different folders, such as {min(roots)} and {max(roots)}. "
            "Name one for the whole sweep; each job gets its own inside it."
        )
    return roots.pop()


def _jobs(swept: Sequence["Override"], is_grid: bool) -> Iterator[Sequence[str]]:
    axes = [_axis(override, is_grid) for override in swept]
    if is_grid:
        if math.prod(map(len, axes)) > MAX_JOBS:
            raise ConfigError(f"This sweep passes the limit of {MAX_JOBS:,} jobs. Try fewer values, or Optuna.")
        yield from itertools.product(*axes)
        return
    first = [axis[0] for axis in axes]
    yield first
    for at, axis in enumerate(axes):
        yield from ([*first[:at], other, *first[at + 1 :]] for other in axis[1:])


def _axis(override: "Override", is_grid: bool) -> list[str]:
    from hydra.core.override_parser.types import IntervalSweep

    key, value = override.get_key_element(), override.value()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if isinstance(value, IntervalSweep):
        if is_grid:
            raise ConfigError("is an interval, which a grid cannot list. Add hydra/sweeper=optuna.", key=key)
        # The middle, since a bound such as 0 may be just outside what the key takes.
        total = (value.start or 0) + (value.end or 0)
        return [f"{key}={total // 2 if isinstance(total, int) else total / 2}"]
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1 if is_grid else 100))
    if not values:
        raise ConfigError("is swept over no values.", key=key)
    return [f"{key}={one}" for one in values]
