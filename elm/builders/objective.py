"""From `trainer.trainer_type` and the model's task to an objective."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from elm.builders.description import CLASSIFICATION, IMAGE_CLASSIFICATION, classifier_task, describe_model
from elm.builders.migration import as_run_began
from elm.config import RunConfig, TrainerConfig
from elm.console import notice
from elm.errors import ConfigError
from elm.models.description import Description
from elm.models.pooling import Pooling
from elm.models.sentence_transformers import EmbeddingSettings
from elm.train.objectives.answering import Answering
from elm.train.objectives.base import Objective
from elm.train.objectives.classification import Classification
from elm.train.objectives.contrastive import Contrastive
from elm.train.objectives.distillation import Distillation
from elm.train.objectives.dpo import Dpo
from elm.train.objectives.grpo import Grpo
from elm.train.objectives.kto import Kto
from elm.train.objectives.orpo import Orpo
from elm.train.objectives.reward import Ranking
from elm.train.objectives.seq2seq import Translation
from elm.train.objectives.sft import Sft
from elm.train.objectives.tagging import Tagging

_OBJECTIVES: dict[str, dict[str, Callable[..., Objective]]] = {
    "causal-lm": {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "kto": Kto, "grpo": Grpo, "distillation": Distillation},
    CLASSIFICATION: {"classification": Classification, "reward": Ranking},
    IMAGE_CLASSIFICATION: {"classification": partial(Classification, images=True)},
    "seq2seq": {"sft": Translation},
    "token-classification": {"sft": Tagging, "classification": Tagging},
    "question-answering": {"sft": Answering},
    "embedding": {"contrastive": Contrastive},
}
# The defaults of TRL's trainers, whose manual advises ten times as much for adapters.
_SUPERVISED_RATE = 2e-5
_RATES = {"reward": 1e-4, **dict.fromkeys(("dpo", "orpo", "kto", "grpo"), 1e-6)}
_PRETRAINING_RATE = 3e-4


def with_objective_settled(config: RunConfig) -> RunConfig:
    """The task and the objective imply one another, and settings get the defaults that suit them."""
    config = as_run_began(config)
    model, trainer = config.model, config.trainer
    if trainer.trainer_type in _OBJECTIVES[CLASSIFICATION] and model.task == "auto":
        model = model.model_copy(update={"task": classifier_task(model)})
    if trainer.trainer_type == "contrastive" and model.task == "auto":
        model = model.model_copy(update={"task": "embedding"})
    description = describe_model(model)
    if description.task == "token-classification":  # With `auto`, the run's labels would ask for a sequence's head.
        model = model.model_copy(update={"task": description.task})
    spec = description.spec
    limit = spec.max_positions
    if spec.embedding.first_position is not None and trainer.max_length != "auto" and trainer.max_length > limit:
        notice(f"Chose trainer.max_length={limit}, as the model has learned only that many positions.")
        trainer = trainer.model_copy(update={"max_length": limit})
    if description.task == IMAGE_CLASSIFICATION:  # Each patch counts as a token.
        trainer = trainer.model_copy(update={"max_length": limit})
    if trainer.trainer_type == "sft" and description.task in (CLASSIFICATION, IMAGE_CLASSIFICATION):
        notice("Chose trainer.trainer_type=classification, as the model is a classifier.")
        trainer = trainer.model_copy(update={"trainer_type": "classification"})
    trainer = trainer.model_copy(update=trainer.objective_settings)
    return config.model_copy(update={"model": model, "trainer": trainer})


def with_learning_rate(config: RunConfig) -> RunConfig:
    trainer = config.trainer
    if trainer.learning_rate != "auto":
        return config
    rate = _RATES.get(trainer.trainer_type, _SUPERVISED_RATE)
    if trainer.lora is not None:
        rate *= 10
    elif config.model.from_scratch:
        rate = _PRETRAINING_RATE
    if trainer.optimizer == "lion":  # Each of its updates has the full size of the rate.
        rate /= 5
    rate = float(f"{rate:.3g}")
    notice(f"Chose trainer.learning_rate={rate:g}.")
    return config.model_copy(update={"trainer": trainer.model_copy(update={"learning_rate": rate})})


def with_router_weight(config: RunConfig, description: Description) -> RunConfig:
    """The checkpoint's own weight was for pretraining, and does not count. One that the user overrides does."""
    key, router, given = "router_aux_loss_coef", description.spec.router, config.trainer.router_aux_loss_coef
    is_default = given == TrainerConfig().router_aux_loss_coef
    if router is None or router.balance_weight is None:
        if given and not is_default:
            raise ConfigError("is set, and this model has no load-balancing loss. Remove it.", f"trainer.{key}")
        return config
    if key not in str(config.model.config_overrides) or given == router.balance_weight:
        return config
    if not is_default:
        raise ConfigError("differs from the one in model.config_overrides. Remove that one.", f"trainer.{key}")
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={key: router.balance_weight})})


def build_objective(trainer: TrainerConfig, task: str) -> Objective:
    kind, kinds = trainer.trainer_type, _OBJECTIVES.get("causal-lm" if task == "image-text-to-text" else task, {})
    if kind not in kinds:
        remedy = f"Choose among {', '.join(kinds)}"
        if task == "embedding":
            remedy = (
                "Choose contrastive; or classification or reward, with model.task auto; "
                "or set model.task to token-classification or question-answering"
            )
        raise ConfigError(f"is {kind}, which does not train a model for {task}. {remedy}.", "trainer.trainer_type")
    return kinds[kind](**trainer.objective_settings)


def for_checkpoint(objective: Objective, description: Description) -> Objective:
    """An embedder trains on the vectors that it will give, so with its checkpoint's pooling and prompts."""
    if not isinstance(objective, Contrastive):
        return objective
    if description.vision is not None:
        raise ConfigError("is contrastive, which trains embedders of text alone.", "trainer.trainer_type")
    style = EmbeddingSettings.read(description.repository).style
    if style.query_prompt or style.document_prompt:
        prompts = f"{style.query_prompt!r:.100}, and the other texts by {style.document_prompt!r:.100}"
        notice(f"As the checkpoint asks, anchors are preceded by {prompts}.")
    return replace(objective, pooling=Pooling.read(description), style=style)
