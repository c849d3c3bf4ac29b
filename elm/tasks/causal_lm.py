"""`causal-lm`: a decoder that continues its prompt. Some such checkpoints are rerankers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from jaxtyping import Array

from elm.config import RunConfig
from elm.layers.inputs import Inputs
from elm.models.base import Model
from elm.models.sentence_transformers import is_causal_reranker, score_tokens
from elm.models.transformer import CausalLM, end_token
from elm.tasks.base import LORA_TRAINING, EnginePlan, ResolveGeneration, Starter, Task
from elm.tasks.inputs import InputReader
from elm.tasks.predictor import Predictor, resolve_predictor
from elm.train.objectives.grpo import Grpo
from elm.train.objectives.preference import Dpo, Kto, Orpo
from elm.train.objectives.sft import Distillation, Sft


class CausalReranker(Predictor):
    """Scores a pair by the logits of the next token, such as `yes` against `no`."""

    def __init__(self, tokens: tuple[int, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._score_tokens = tokens

    def results(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        return [{"score": score} for score in self.relevance(self.run(inputs)).tolist()]

    def _forward(self, batch: Inputs) -> np.ndarray:
        return self._call(_score, batch, self._score_tokens)


def _score(model: CausalLM, inputs: Inputs, tokens: tuple[int, ...]) -> Array:
    last = end_token(model.forward(inputs).hidden, inputs, last=True)
    logits = model.vocabulary_head()(last[:, None])[:, 0, np.array(tokens)]
    return logits[:, :1] - logits[:, 1:].sum(-1, keepdims=True)


class CausalLanguageModeling(Task):
    name = "causal-lm"
    model: type[Model] = CausalLM
    objectives = MappingProxyType(
        {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "kto": Kto, "grpo": Grpo, "distillation": Distillation}
    )
    starter = Starter(
        'Rows hold "messages", or "prompt" and "completion", or "text"; as JSON Lines, JSON, CSV or Parquet.',
        LORA_TRAINING,
    )
    class_endings: tuple[str, ...] = ("ForCausalLM", "HeadModel")
    continues_prompt = True
    peft_type = "CAUSAL_LM"
    pipeline_tag = "text-generation"

    def resolve_engine(self, config: RunConfig, model: Model, generation: ResolveGeneration) -> EnginePlan:
        checkpoint = model.description.checkpoint
        if not is_causal_reranker(checkpoint):
            return generation(config)
        plan = resolve_predictor(config, model.description, CausalReranker, InputReader)
        return replace(plan, predictor=partial(CausalReranker, score_tokens(checkpoint, plan.reader.chat.tokenizer)))


TASK = CausalLanguageModeling()
