"""A model together with the engine that suits its task."""

from dataclasses import dataclass
from typing import Any

from elm.builders.engine import EnginePlan, resolve_engine
from elm.builders.model import ModelPlan, resolve_model
from elm.builders.predictor import PREDICTOR_TASKS, PredictorPlan, resolve_predictor
from elm.builders.speech import SPEECH, TranscriberPlan, resolve_transcriber
from elm.config import RunConfig
from elm.models.base import Model


@dataclass(frozen=True)
class InferencePlan:
    model: ModelPlan
    engine: EnginePlan | PredictorPlan | TranscriberPlan

    def build(self) -> Any:
        return self.engine.build(self.model.build())


def resolve_inference(config: RunConfig) -> InferencePlan:
    model = resolve_model(config, serves=True)
    return InferencePlan(model, resolve_engine_for(config, model.abstract()))


def resolve_engine_for(config: RunConfig, model: Model) -> EnginePlan | PredictorPlan | TranscriberPlan:
    """`model` may be abstract."""
    if model.task in PREDICTOR_TASKS:
        return resolve_predictor(config, model.description)
    if model.task == SPEECH:
        return resolve_transcriber(config, model)
    return resolve_engine(config, model)
