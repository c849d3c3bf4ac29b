"""From a config to the engine of a classifier or an embedder. All but the weights is checked before they load."""

from typing import Any

from elm.builders.engine import refuse_settings, require_one_host
from elm.builders.model import ModelBuilder
from elm.builders.tokenizer import load_chat
from elm.config import RunConfig
from elm.infer.capacity import longest_request
from elm.infer.inputs import InputReader
from elm.infer.predictor import Predictor
from elm.models.pooling import Pooling

TASKS = ("sequence-classification", "embedding")
BATCHED_TOKENS = 8192


class PredictorBuilder:
    def __init__(self, config: RunConfig, models: ModelBuilder, model: Any = None) -> None:
        self.config, self._model, self._models = config.inference, model, models
        description = (model or self._models).description
        require_one_host()
        refuse_settings(config, description.task, "extra_stops")
        self._pooling = Pooling.read(description) if description.task == "embedding" else None
        length = longest_request(self.config, description.architecture)
        self.reader = InputReader(load_chat(config.model, description), description, length)

    def build(self) -> Predictor:
        tokens = self.config.max_num_batched_tokens or BATCHED_TOKENS
        return Predictor(
            self._model or self._models.build(), self.reader, self._pooling, self.config.max_num_seqs, tokens
        )
