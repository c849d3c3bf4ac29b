"""Hydra's side of a sweep. It composes only its own `hydra` node, and hands each job its overrides as text."""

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
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from elm.config.document import merged
from elm.config.interpolation import escape
from elm.config.overrides import is_hydras
from elm.config.values import output_path, untyped_tree
from elm.errors import ConfigError
from elm.runs.folder import SWEEP_RECORDS

_NAME = "elm_sweep"
_QUIET = {"hydra/hydra_logging": "disabled", "hydra/job_logging": "disabled"}
_OWN = {"sweep": {"dir": "", "subdir": SWEEP_RECORDS}, "output_subdir": None, "job": {"chdir": False}}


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
    def __init__(self, node: Any, overrides: Sequence[str]) -> None:
        """`node` is the file's `hydra:` section, and `overrides` are those that begin with `hydra`."""
        if not isinstance(node, dict):
            raise ConfigError("takes a mapping with keys such as sweeper and launcher.", key="hydra")
        node = untyped_tree(node)
        choices = [{f"override {group}": name} for group, name in (_QUIET | node.pop("defaults", {})).items()]
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "elm")
        with _named_faults():
            ConfigStore.instance().store(_NAME, {"defaults": ["_self_", *choices], "hydra": merged(_OWN, node)})
            self.loader = _Loader(create_config_search_path(None))
            self.config = self.loader.load_configuration(_NAME, list(overrides), RunMode.MULTIRUN)
            hydra = self.config.hydra
            if OmegaConf.to_container(hydra.sweep)["subdir"] != SWEEP_RECORDS or hydra.job.chdir:  # type: ignore[index, call-overload]
                raise ConfigError("elm names each job's folder itself. Remove hydra.sweep.subdir and hydra.job.chdir.")
            self.is_grid = hydra.runtime.choices["hydra/sweeper"] == "basic"
            self.is_serial = hydra.runtime.choices["hydra/launcher"] == "basic"
            self.root = output_path(hydra.sweep.dir).absolute() if hydra.sweep.dir else None

    def take_params(self) -> list[str]:
        """`hydra.sweeper.params` as overrides. They come back through `run`, with those of the command line."""
        if not (params := self.config.hydra.sweeper.get("params")):
            return []
        with _named_faults():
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
        with _named_faults():
            sweeper = Plugins.instance().instantiate_sweeper(
                config=self.config, hydra_context=context, task_function=_TaskFunction(job)
            )
        callbacks.on_multirun_start(config=self.config, config_name=_NAME)
        sweeper.sweep(arguments=list(swept))
        callbacks.on_multirun_end(config=self.config, config_name=_NAME)


@contextmanager
def _named_faults() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise ConfigError(
            f"Hydra has no {error.missing_cfg_file}. Installed: {', '.join(error.options or ['none'])}. "
            "`pip install 'elm-jax[sweeps]'` adds joblib, submitit and Optuna."
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        causes = [str(one).splitlines()[0] for one in (error, error.__cause__) if one and str(one)]
        raise ConfigError(f"The settings under `hydra` are refused: {' '.join(causes)}") from error
