"""A model together with the engine that suits its task."""

from dataclasses import dataclass
from typing import Any

from elm.builders.engine import EnginePlan, resolve_engine
from elm.builders.model import ModelPlan, resolve_model
from elm.builders.predictor import PredictorPlan, predicts, resolve_predictor
from elm.builders.speech import SPEECH, TranscriberPlan, resolve_transcriber
from elm.builders.weights import open_checkpoint
from elm.config import RunConfig
from elm.formats.load import require_head
from elm.formats.peft.folder import PREFIX, open_adapter_for
from elm.hub import Repository
from elm.models.base import Model
from elm.models.detection import HEAD_MODULES


@dataclass(frozen=True)
class InferencePlan:
    model: ModelPlan
    engine: EnginePlan | PredictorPlan | TranscriberPlan

    def build(self) -> Any:
        require_trained_head(self.model)
        return self.engine.build(self.model.build())


def require_trained_head(plan: ModelPlan) -> None:
    """Refuse a classifier that would predict at random. It opens the checkpoint, and so may download it."""
    config, description = plan.config, plan.description
    if description.task not in HEAD_MODULES or config.from_scratch or config.checkpoint is not None:
        return
    in_adapter = () if config.adapter is None else open_adapter_for(Repository(config.adapter), description)[1].tensors
    require_head(plan.abstract(), open_checkpoint(description), {name.removeprefix(PREFIX) for name in in_adapter})


def resolve_inference(config: RunConfig) -> InferencePlan:
    model = resolve_model(config, serves=True)
    return InferencePlan(model, resolve_engine_for(config, model.abstract()))


def resolve_engine_for(config: RunConfig, model: Model) -> EnginePlan | PredictorPlan | TranscriberPlan:
    """`model` may be abstract."""
    if predicts(model.description):
        return resolve_predictor(config, model.description)
    if model.task == SPEECH:
        return resolve_transcriber(config, model)
    return resolve_engine(config, model)
