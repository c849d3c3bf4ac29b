"""Run tasks of lm-evaluation-harness."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager

from elm.config import EvalConfig
from elm.config.validation import suggestion
from elm.errors import ConfigError, DataError
from elm.evaluate import Metrics, Results
from elm.process import environment_variable


def run_tasks(model: LM, names: Sequence[str], config: EvalConfig) -> Results:
    with (
        # The harness would fork to bootstrap its standard errors, which can deadlock a process with JAX's threads.
        environment_variable("DISABLE_MULTIPROC", "1"),
        # The harness prints some of its progress.
        redirect_stdout(sys.stderr),
        _restoring_random_state(),
    ):
        report: Any = simple_evaluate(
            model,
            tasks=list(names),
            task_manager=_find_tasks(names, config.include_path),
            num_fewshot=config.num_fewshot,
            limit=config.limit,
            apply_chat_template=config.apply_chat_template,
            log_samples=False,
            bootstrap_iters=1000,
            torch_random_seed=None,  # Any other value imports PyTorch.
        )
    order = dict.fromkeys([*names, *report["results"]])
    return {name: metrics for name in order if (metrics := _metrics(report["results"].get(name, {})))}


@contextmanager
def _restoring_random_state() -> Iterator[None]:
    """The harness seeds the global generators of Python and NumPy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Tasks(TaskManager):
    def load(self, task_list: Any) -> Any:
        try:
            loaded = super().load(task_list)
        except Exception as error:  # A task's file, its templates and its dataset each raise their own types.
            raise DataError(f"{', '.join(task_list)} cannot be loaded: {type(error).__name__}: {error}") from error
        if unsafe := [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
            raise ConfigError(
                f"has {unsafe[0]}, which runs the code that the model writes. elm does not.", "eval.tasks"
            )
        return loaded


def _find_tasks(names: Sequence[str], folder: str | None) -> TaskManager:
    if folder is not None and not Path(folder).is_dir():
        raise ConfigError(f"{folder} is not a folder.", "eval.include_path")
    manager = _Tasks(include_path=folder, include_defaults=False)
    # Listing the harness's own thousands of tasks takes seconds. Only a group can refer to one of them.
    if not set(names) <= set(manager.all_subtasks):
        manager = _Tasks(include_path=folder)
    if unknown := [name for name in names if name not in manager.all_tasks]:
        hint = suggestion(unknown[0], ["perplexity", *manager.all_tasks], 0.7)
        raise ConfigError(f"has {unknown[0]}, which is no task of lm-eval or of eval.include_path.{hint}", "eval.tasks")
    return manager


def _metrics(result: dict[str, Any]) -> Metrics:
    """The harness names each as `metric,filter`. The filter `none` is left out."""
    found = {name: value for name, value in result.items() if "," in name and isinstance(value, Real)}
    return {name.removesuffix(",none"): float(value) for name, value in found.items()}
