"""`elm eval` on the rows of DPO, KTO, ORPO, GRPO or a reward model: the metrics that training logs for them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from elm.builders.companions import CompanionsLoader, resolve_companions
from elm.builders.loader import rounds_activations
from elm.builders.migration import as_run_began
from elm.builders.model import resolve_model
from elm.builders.objective import build_objective, with_objective_settled
from elm.builders.rollouts import resolve_rollouts
from elm.builders.tokenizer import load_chat
from elm.config import AuxiliaryModelConfig, RunConfig
from elm.config.runs import config_of, run_of_model
from elm.data import load_datasets
from elm.errors import CheckpointError, ConfigError
from elm.evaluate import Metrics, with_row_counts
from elm.models.description import Description
from elm.provenance import RUN_FILE
from elm.train.best import objective_metric
from elm.train.evaluation import Evaluator
from elm.train.objectives.base import Stage
from elm.train.run_directory import RunDirectory

OBJECTIVES = ("dpo", "kto", "orpo", "grpo", "reward")


def resolve_objective_scores(
    config: RunConfig, description: Description, load_model: Callable[[], Any] | None
) -> Callable[[], Metrics]:
    """Read the rows now, and return the function that loads the weights and scores them."""
    if config.data.eval is None:
        raise ConfigError("is not set. Name a file, a glob or a hub data set.", "data.eval")
    given, config = config.trainer, with_objective_settled(config)
    trainer, data = config.trainer, config.data
    if not isinstance(data.eval, float):  # A length that was chosen for other rows must not cut these.
        trainer = trainer.model_copy(update={"max_length": given.max_length})
        data = data.model_copy(update={"train": data.eval})
    objective = build_objective(trainer, description.task)
    size = objective.examples_per_step(trainer.total_batch_size * trainer.gradient_accumulation_steps)
    batches = load_datasets(data, trainer, load_chat(config.model, description), objective.encoder, size=size).eval
    assert batches is not None
    trainer = trainer.model_copy(update={"max_length": batches.max_length, "gradient_checkpointing": False})
    reference, recorded = _reference(config) if "reference" in objective.needs else (None, None)
    config = config.model_copy(update={"trainer": trainer, "reference_model": reference})
    policy = replace(resolve_model(config, description), int8_activations=rounds_activations(config, training=True))
    rollouts = resolve_rollouts(config, policy) if "rollout" in objective.needs else None
    plan = resolve_companions(config, objective, policy)
    if reference and recorded and plan.models["reference_model"].fingerprint() != recorded:
        raise CheckpointError(
            f"{reference.name_or_path} has changed since it was the run's reference, so the scores would not be the "
            "run's. Name a reference_model to compare with."
        )
    companions = CompanionsLoader(plan, trainer, rollouts)

    def score() -> Metrics:
        model = (load_model or policy.build)()
        logged = Evaluator(objective, Stage(model, companions.load(model), trainer))(batches).metrics
        metrics = {name.removeprefix("eval_"): float(value) for name, value in logged.items()}
        first = objective_metric(trainer)
        return with_row_counts({first: metrics[first]} | metrics, batches)

    return score


def _reference(config: RunConfig) -> tuple[AuxiliaryModelConfig, str | None]:
    """That of the config's run, or of the run that made the model, with the fingerprint that the run recorded.

    Without either, the model is its own.
    """
    if config.reference_model is not None:
        return config.reference_model, None
    model = config.model
    runs = Path(config.trainer.save_directory), run_of_model(model)
    stored = (as_run_began(config_of(run)) for run in runs if run and (run / RUN_FILE).is_file())
    began = next((each for each in stored if each.trainer.trainer_type == config.trainer.trainer_type), config)
    identity = {} if began is config else RunDirectory(Path(began.trainer.save_directory)).record.get("identity", {})
    if began.reference_model is not None:
        return began.reference_model, identity.get("reference_model.fingerprint")
    start, recorded = began.model, identity.get("model.fingerprint")
    if start.adapter is not None and not began.trainer.conventions.reference_has_adapter:
        start, recorded = start.model_copy(update={"adapter": None}), None
    return AuxiliaryModelConfig(**dict(start), quantization=began.quantization), recorded
