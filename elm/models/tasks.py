"""The model for each task."""

from elm.models.base import Model
from elm.models.causal_lm import CausalLM
from elm.models.classifier import SequenceClassifier
from elm.models.description import Description
from elm.models.embedder import Embedder
from elm.models.image_models import DualEncoder, ImageClassifier
from elm.models.seq2seq import Seq2Seq, SpeechToText
from elm.models.seq2seq_classifier import Seq2SeqClassifier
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
    "speech-to-text": SpeechToText,
}


def model_class(description: Description) -> type[Model]:
    if description.vision and description.vision.readout:
        return DualEncoder
    if description.task == "sequence-classification" and description.spec.encoder is not None:
        return Seq2SeqClassifier
    return _MODELS[description.task]
