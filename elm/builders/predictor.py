"""From a config to the engine of a classifier or an embedder. All but the weights is checked when it is resolved."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from elm.builders.tokenizer import load_chat
from elm.config import InferenceConfig, RunConfig
from elm.errors import ConfigError
from elm.infer.capacity import longest_request
from elm.infer.causal_reranker import CausalReranker
from elm.infer.image_predictor import ImageInputReader, ImagePredictor
from elm.infer.inputs import InputReader
from elm.infer.predictor import Predictor
from elm.models.description import Description
from elm.models.pooling import Pooling
from elm.models.sentence_transformers import is_causal_reranker, score_tokens
from elm.process import cpu_count

PREDICTOR_TASKS = (
    "sequence-classification",
    "embedding",
    "token-classification",
    "question-answering",
    "image-classification",
)
BATCHED_TOKENS = 8192
# A CPU is at full speed with this many. Small passes stay in its cache, and leave few rows empty.
_PACKED_TOKENS_PER_CORE = 256


@dataclass(frozen=True)
class PredictorPlan:
    reader: InputReader
    pooling: Pooling | None
    max_num_seqs: int
    max_num_batched_tokens: int | None
    score_tokens: tuple[int, ...] = ()
    """Those of a causal reranker."""

    def build(self, model: Any) -> Predictor:
        tokens = BATCHED_TOKENS
        if self.pooling is not None and model.runtime.layout.platform == "cpu":
            tokens = min(tokens, _PACKED_TOKENS_PER_CORE * cpu_count())
        kind: Any = ImagePredictor if isinstance(self.reader, ImageInputReader) else Predictor
        if self.score_tokens:
            kind = partial(CausalReranker, self.score_tokens)
        return kind(model, self.reader, self.pooling, self.max_num_seqs, self.max_num_batched_tokens or tokens)


def predicts(description: Description) -> bool:
    """Whether the model gives scores or vectors, and no text."""
    return description.task in PREDICTOR_TASKS or (
        description.is_decoder and is_causal_reranker(description.repository)
    )


def resolve_predictor(config: RunConfig, description: Description) -> PredictorPlan:
    if (hosts := jax.process_count()) > 1:
        raise ConfigError(
            f"A model for {description.task} runs on one host, and this job has {hosts}. Start one on each."
        )
    _refuse_generation_settings(config, "reranking" if description.is_decoder else description.task)
    inference = config.inference
    pooling = Pooling.read(description) if description.task == "embedding" and not description.vision else None
    max_length = longest_request(inference, description.spec)
    chat, reads_images = load_chat(config.model, description), description.vision and not description.is_decoder
    reader = (ImageInputReader if reads_images else InputReader)(chat, description, max_length)
    tokens = score_tokens(description.repository, chat.tokenizer) if description.is_decoder else ()
    return PredictorPlan(reader, pooling, inference.max_num_seqs, inference.max_num_batched_tokens, tokens)


def _refuse_generation_settings(config: RunConfig, task: str) -> None:
    for key in ("speculation", "decode_steps", "num_pages", "hbm_utilization", "page_size", "extra_stops"):
        if getattr(config.inference, key) != InferenceConfig.model_fields[key].default:
            raise ConfigError(f"does nothing for the task {task}. Remove it.", f"inference.{key}")
    if config.inference.adapters:
        raise ConfigError(
            f"is for models that continue a prompt, and this is {task}. Use model.adapter.", "inference.adapters"
        )
    if config.quantization is not None and config.quantization.kv_cache is not None:
        raise ConfigError(f"does nothing for the task {task}. Remove it.", "quantization.kv_cache")
