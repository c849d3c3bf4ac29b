"""Hydra's side of a sweep: the values to try, checking them before any job starts, and the sweeper and launcher.

Hydra composes only its own `hydra` node, and hands each job its overrides as text.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version as installed
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, ValueType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import SecretStr

from elm.cli.sweep.job import SweptCommand
from elm.config.compose import is_hydras, parse_override, presets
from elm.config.document import MAX_ERRORS_SHOWN, merged, parse_key
from elm.config.interpolation import escape
from elm.config.shapes import Shape
from elm.config.validation import output_path, untyped_tree
from elm.errors import ConfigError
from elm.runs.folder import SWEEP_RECORDS

_NAME = "elm_sweep"
_QUIET = {"hydra/hydra_logging": "disabled", "hydra/job_logging": "disabled"}
_ELM_SETTINGS = {"sweep": {"dir": "", "subdir": SWEEP_RECORDS}, "output_subdir": None, "job": {"chdir": False}}

MAX_JOBS = 10_000


class _Loader(ConfigLoaderImpl):
    def load_configuration(self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any) -> Any:
        config = super().load_configuration(config_name, list(filter(is_hydras, overrides)), *args, **kwargs)
        config.hydra.overrides.task = [line for line in overrides if not is_hydras(line)]
        return config


@dataclass(frozen=True)
class _TaskFunction:
    job: Callable[[list[str]], float]

    def __call__(self, _: DictConfig) -> float:
        overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task)
        return self.job(overrides)


class HydraSweep:
    def __init__(self, node: object, overrides: Sequence[str]) -> None:
        """`node` is the file's `hydra:` section, and `overrides` are those that begin with `hydra`."""
        if not isinstance(node, dict):
            raise ConfigError("takes a mapping with keys such as sweeper and launcher.", key="hydra")
        node = untyped_tree(node)
        choices = [{f"override {group}": name} for group, name in (_QUIET | node.pop("defaults", {})).items()]
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "elm")
        with _hydra_errors():
            ConfigStore.instance().store(
                _NAME, {"defaults": ["_self_", *choices], "hydra": merged(_ELM_SETTINGS, node)}
            )
            self.loader = _Loader(create_config_search_path(None))
            self.config = self.loader.load_configuration(_NAME, list(overrides), RunMode.MULTIRUN)
            hydra = self.config.hydra
            if OmegaConf.to_container(hydra.sweep)["subdir"] != SWEEP_RECORDS or hydra.job.chdir:  # type: ignore[index, call-overload]
                raise ConfigError("elm names each job's folder itself. Remove hydra.sweep.subdir and hydra.job.chdir.")
            self.is_grid = hydra.runtime.choices["hydra/sweeper"] == "basic"
            self.is_serial = hydra.runtime.choices["hydra/launcher"] == "basic"
            self.root = output_path(hydra.sweep.dir).absolute() if hydra.sweep.dir else None

    def take_params(self) -> list[str]:
        """Remove `hydra.sweeper.params`, and return them as overrides for the caller to pass to `run`."""
        if not (params := self.config.hydra.sweeper.get("params")):
            return []
        with _hydra_errors():
            overrides = [f"{key}={value}" for key, value in params.items()]
        self.config.hydra.sweeper.params = {}
        return overrides

    def run(self, job: Callable[[list[str]], float], swept: Sequence[str], root: Path) -> None:
        hydra = self.config.hydra
        hydra.sweep.dir = escape(str(root))
        # Launchers compose each job's config again from these.
        hydra.overrides.hydra.append("hydra.sweep.dir='{}'".format(escape(str(root)).replace("'", "\\'")))
        sampler = hydra.sweeper.get("sampler") or {}
        if "seed" in sampler and sampler.get("seed") is None and not hydra.sweeper.get("storage"):
            # A rerun then proposes the same trials, and finds them finished.
            hydra.sweeper.sampler.seed = 0
        if hydra.sweeper.get("storage") and installed("optuna").startswith("2.") and installed("sqlalchemy")[0] != "1":
            raise ConfigError(
                "needs SQLAlchemy 1.4 with Optuna 2. Run `pip install 'sqlalchemy<2' alembic`.", "hydra.sweeper.storage"
            )
        callbacks = Callbacks(self.config)
        context = HydraContext(config_loader=self.loader, callbacks=callbacks)
        with _hydra_errors():
            sweeper = Plugins.instance().instantiate_sweeper(
                config=self.config, hydra_context=context, task_function=_TaskFunction(job)
            )
        callbacks.on_multirun_start(config=self.config, config_name=_NAME)
        sweeper.sweep(arguments=list(swept))
        callbacks.on_multirun_end(config=self.config, config_name=_NAME)


@contextmanager
def _hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise ConfigError(
            f"Hydra has no {error.missing_cfg_file}. Installed: {', '.join(error.options or ['none'])}. "
            "`pip install 'elm-jax[sweeps]'` adds joblib, submitit and Optuna."
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        causes = [str(cause).splitlines()[0] for cause in (error, error.__cause__) if cause and str(cause)]
        raise ConfigError(f"The settings under `hydra` are refused: {' '.join(causes)}") from error


def without_secrets(overrides: Sequence[Override], shape: Shape) -> list[Override]:
    """Drop secrets. No job needs one, and launchers write their overrides to disk."""
    kept = []
    for override in overrides:
        target, value = shape.at(parse_key(override.key_or_group)), str(override.input_line).partition("=")[2]
        if target.allows(SecretStr):
            continue
        if any(key[-1] in value for key, inner in target.settings() if inner.allows(SecretStr)):
            raise ConfigError("holds a secret, which a sweep would save. Leave it out.", key=override.key_or_group)
        kept.append(override)
    return kept


def without_overruled(overrides: Sequence[Override]) -> list[Override]:
    """Keep only the last override of a swept key. Other overrides all apply in order, as in a single run."""
    keys = [override.get_key_element().lstrip("+") for override in overrides]
    swept = {key for key, override in zip(keys, overrides, strict=True) if override.is_sweep_override()}
    return [override for i, override in enumerate(overrides) if keys[i] not in swept or keys[i] not in keys[i + 1 :]]


def expanded(override: Override, shape: Shape, beside: Path | None) -> Override:
    """Turn `glob(*)` into its presets, and quote text such as `1.10` that a sweeper would hand back as a number."""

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


def check_jobs(command: SweptCommand, fixed: Sequence[str], swept: Sequence[Override], *, is_grid: bool) -> Path:
    """Validate every job of a grid, or a sample of a search. Return the sweep's root folder."""
    roots: set[Path] = set()
    errors: dict[str, None] = {}
    for job in _jobs(swept, is_grid):
        try:
            roots.add(command.root(command.load([*fixed, *job])))
        except ConfigError as error:
            errors |= dict.fromkeys(str(error).splitlines())
        if len(errors) > MAX_ERRORS_SHOWN:
            break
    if errors:
        raise ConfigError("\n".join([*errors, "No job was started."]))
    if len(roots) > 1:
        raise ConfigError(
            f"The jobs name different folders, such as {min(roots)} and {max(roots)}. "
            "Name one for the whole sweep; each job gets its own inside it."
        )
    return roots.pop()


def _jobs(swept: Sequence[Override], is_grid: bool) -> Iterator[Sequence[str]]:
    axes = [_axis(override, is_grid) for override in swept]
    if is_grid:
        if math.prod(map(len, axes)) > MAX_JOBS:
            raise ConfigError(f"This sweep passes the limit of {MAX_JOBS:,} jobs. Try fewer values, or Optuna.")
        yield from itertools.product(*axes)
        return
    first = [axis[0] for axis in axes]
    yield first
    for index, axis in enumerate(axes):
        yield from ([*first[:index], other, *first[index + 1 :]] for other in axis[1:])


def _axis(override: Override, is_grid: bool) -> list[str]:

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
    return [f"{key}={choice}" for choice in values]
