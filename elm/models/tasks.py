"""The model for each task."""

from elm.models.base import Model
from elm.models.causal_lm import CausalLM
from elm.models.classifier import SequenceClassifier
from elm.models.description import Description
from elm.models.embedder import Embedder
from elm.models.image_models import DualEncoder, ImageClassifier
from elm.models.seq2seq import Seq2Seq
from elm.models.token_heads import QuestionAnswerer, TokenClassifier
from elm.models.vision_language import VisionLanguageModel

_MODELS: dict[str, type[Model]] = {
    "causal-lm": CausalLM,
    "image-classification": ImageClassifier,
    "image-text-to-text": VisionLanguageModel,
    "sequence-classification": SequenceClassifier,
    "seq2seq": Seq2Seq,
    "embedding": Embedder,
    "token-classification": TokenClassifier,
    "question-answering": QuestionAnswerer,
}


def model_class(description: Description) -> type[Model]:
    return DualEncoder if description.vision and description.vision.readout else _MODELS[description.task]
