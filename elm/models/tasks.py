"""The model for each task."""

from elm.models.base import Model
from elm.models.causal_lm import CausalLM
from elm.models.classifier import SequenceClassifier
from elm.models.embedder import Embedder
from elm.models.seq2seq import Seq2Seq
from elm.models.token_heads import QuestionAnswerer, TokenClassifier
from elm.models.vision_language import VisionLanguageModel

MODELS: dict[str, type[Model]] = {
    "causal-lm": CausalLM,
    "image-text-to-text": VisionLanguageModel,
    "sequence-classification": SequenceClassifier,
    "seq2seq": Seq2Seq,
    "embedding": Embedder,
    "token-classification": TokenClassifier,
    "question-answering": QuestionAnswerer,
}
