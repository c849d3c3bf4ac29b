"""When a run logs, evaluates and saves, and which checkpoint it keeps."""

import math

from elm.config.convert import reasons
from elm.config.convert.conversion import Conversion

_TRACKERS = ("wandb", "tensorboard")
_STRATEGY = ("eval_strategy", "evaluation_strategy")
_BEST = ("load_best_model_at_end", "metric_for_best_model", "greater_is_better")
_METRICS = {
    "loss": "eval_loss",
    "accuracy": "eval_accuracy",
    "rewards/accuracies": "eval_accuracy",
    "reward": "eval_reward",
}


def has_evaluation(run: Conversion) -> bool:
    return any(key[:2] == ("data", "eval") for key in run.settings)


def evaluation_strategy(run: Conversion) -> str:
    return run.word(run.first(*_STRATEGY))


def translate_held_out(run: Conversion, name: str) -> None:
    if (size := run.number(name) or 0) >= 1:
        run.unsupported("elm holds out a fraction, and no count of rows. Set data.eval to one.", name)
    elif size:
        run.put("data.eval", size, name)
    else:
        run.translated(name)


def translate_logging(run: Conversion) -> None:
    if (steps := run.number("logging_steps") or 0) >= 1:
        run.put("trainer.log_steps", steps, "logging_steps")
    run.no_effect(reasons.LOGGING, "logging_steps")


def translate_trackers(run: Conversion) -> None:
    names = {name.lower() for name in run.words("report_to")}
    run.put("trainer.report_to", [name for name in _TRACKERS if names & {name, "all"}], "report_to")
    if names - {*_TRACKERS, "none", "all"}:
        run.unsupported("elm reports to wandb and tensorboard alone.", "report_to")


def translate_saving(run: Conversion, strategy: str) -> None:
    if strategy == "epoch":
        run.put("trainer.saves_per_epoch", 1, "save_strategy")
        run.no_effect(reasons.OVERRULED, "save_steps")
    elif strategy == "steps":
        _interval(run, "save_steps", "trainer.save_steps", "trainer.saves_per_epoch")
        run.translated("save_strategy")
    run.no_effect(reasons.SAVING, "save_strategy", "save_steps")
    run.put("trainer.save_total_limit", run.number("save_total_limit") or None, "save_total_limit")
    if run.value("resume_from_checkpoint") in (True, False):
        run.no_effect(reasons.SAVING, "resume_from_checkpoint")
    else:
        advice = "elm cannot resume PyTorch's checkpoints. Name it as model.name_or_path or model.adapter."
        run.unsupported(advice, "resume_from_checkpoint")


def translate_evaluation(run: Conversion, strategy: str, *, keeps_best: bool, patience: str | None = None) -> None:
    names = (*_STRATEGY, "eval_steps", *_BEST, *filter(None, [patience]))
    if not has_evaluation(run):
        run.no_effect(reasons.NO_EVALUATION, *names)
        return
    if strategy == "epoch":
        run.put("trainer.evaluations_per_epoch", 1, *_STRATEGY)
    elif strategy == "steps":
        name = "eval_steps" if run.number("eval_steps") else "logging_steps"
        _interval(run, name, "trainer.evaluation_steps", "trainer.evaluations_per_epoch")
        run.translated(*_STRATEGY)
    if patience and run.number(patience):
        run.copy(patience, "trainer.early_stopping_patience")
    if keeps_best:
        _keep_best(run)
    run.no_effect(reasons.EVALUATION, *names)


def _keep_best(run: Conversion) -> None:
    metric = _METRICS.get(run.word("metric_for_best_model").removeprefix("eval_") or "loss")
    if metric is None:
        run.unsupported("elm logs no such metric, and keeps the lowest eval_loss.", "metric_for_best_model")
    elif run.value("greater_is_better") not in (None, metric != "eval_loss"):
        run.unsupported("elm keeps the lowest loss, and the highest of other metrics.", "greater_is_better")
    run.put("trainer.keep_best", metric or "eval_loss", *_BEST)


def _interval(run: Conversion, name: str, in_steps: str, per_epoch: str) -> None:
    """A value below 1 is a share of the whole run."""
    if (steps := run.number(name) or 0) >= 1:
        run.put(in_steps, steps, name)
    elif steps > 0 and (total := run.setting("trainer.max_training_steps")):
        run.put(in_steps, math.ceil(steps * total), name)
    elif steps > 1e-9:
        run.put(per_epoch, max(1, round(1 / steps / (run.setting("trainer.num_train_epochs") or 1))), name)
