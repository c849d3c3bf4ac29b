"""Whether a run's length, evaluations and choice of the best step fit its data and its objective."""

from elm.config import RunConfig
from elm.console import counted, notice, warn
from elm.data import Datasets
from elm.errors import ConfigError
from elm.train.objectives.base import Objective
from elm.train.schedule import Schedule

_FEW_STEPS = 5
_NEED_EVALUATION = ("evaluation_steps", "evaluations_per_epoch", "keep_best", "early_stopping_patience")


def with_schedule_checked(config: RunConfig, objective: Objective, datasets: Datasets) -> RunConfig:
    trainer = config.trainer
    for key in _NEED_EVALUATION:
        if getattr(trainer, key) and datasets.eval is None:
            raise ConfigError("is set, and there is no data.eval to evaluate on.", f"trainer.{key}")
    metrics = [f"eval_{name}" for name in ("loss", *objective.metrics)]
    if trainer.keep_best not in (None, *metrics):
        raise ConfigError(f"is {trainer.keep_best}. This run can use {' or '.join(metrics)}.", "trainer.keep_best")
    schedule = Schedule.of(trainer, datasets.train)
    steps = schedule.total_steps
    # Packing puts a small file into a step or two, and the run then seems to have done nothing.
    if steps < _FEW_STEPS and not trainer.max_training_steps:
        warn(
            f"This run has only {counted(steps, 'step')}, so the model will change little. "
            "Raise trainer.num_train_epochs, or lower total_batch_size or max_length."
        )
    if schedule.warmup_steps >= steps:
        key = "warmup_steps" if trainer.warmup_steps else "warmup_ratio"
        warn(f"trainer.{key} is {getattr(trainer, key)}, so this run ends before it reaches its rate.")
    compares = trainer.keep_best or trainer.early_stopping_patience
    if not compares or trainer.evaluation_steps or trainer.evaluations_per_epoch:
        return config
    notice("Chose trainer.evaluations_per_epoch=1, to have evaluations to compare.")
    return config.model_copy(update={"trainer": trainer.model_copy(update={"evaluations_per_epoch": 1})})
