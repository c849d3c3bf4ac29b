"""Scoring a model, comparing it with a baseline, and gating on the result. Importing this loads nothing heavy."""

from difflib import get_close_matches
from importlib.util import find_spec

from elm.config import RunConfig
from elm.config.schema.eval import EASYDEL_KEYS, LANGUAGE_METRICS, METRICS, EvalConfig
from elm.config.schema.model import REGISTERED_TASKS
from elm.console import notice_once
from elm.errors import ConfigError
from elm.evaluate.results import Evaluation, Metrics, Results, Sample, Scores, save_results

__all__ = ["Evaluation", "Metrics", "Results", "Sample", "Scores", "check_eval", "save_results"]


def check_eval(config: RunConfig) -> None:
    """Refuse what is wrong with an evaluation whatever its model is. This reads no model and no rows."""
    settings = config.eval
    for task in settings.tasks:
        if task in METRICS or REGISTERED_TASKS:
            continue
        # A task of the user's own may have any name.
        if not settings.include_path and (close := get_close_matches(task.lower(), METRICS, n=1, cutoff=0.85)):
            raise ConfigError(f"has {task}, which is not a task. Did you mean {close[0]}?", "eval.tasks")
        if find_spec("lm_eval") is None:
            remedy = f"Tasks other than {', '.join(LANGUAGE_METRICS)} need lm-eval: install elm with its `eval` extra."
            raise ConfigError(f"has {task}. {remedy}", "eval.tasks")
    if config.data.eval is None and METRICS.keys() & set(settings.tasks):
        raise ConfigError("is not set. Name a file, a glob or a hub dataset.", "data.eval")
    if isinstance(config.data.eval, float) and config.data.train is None:
        raise ConfigError("is a fraction of data.train, which is not set.", "data.eval")
    for key in () if settings.rewards else EASYDEL_KEYS:
        if getattr(settings, key) != EvalConfig.model_fields[key].default:
            notice_once(f"eval.{key} has no effect: each task of lm-eval generates with its own settings.")
    if settings.rewards:
        from elm.rewards import check_rewards  # It imports NumPy.

        check_rewards(settings.rewards, "eval.rewards")
