"""The model for each task."""

from elm.models.base import Model
from elm.models.causal_lm import CausalLM
from elm.models.classifier import SequenceClassifier
from elm.models.description import Description
from elm.models.embedder import Embedder
from elm.models.seq2seq import Seq2Seq
from elm.models.seq2seq_classifier import Seq2SeqClassifier
from elm.models.speech import SpeechToText

MODELS: dict[str, type[Model]] = {
    "causal-lm": CausalLM,
    "sequence-classification": SequenceClassifier,
    "seq2seq": Seq2Seq,
    "embedding": Embedder,
    "speech-to-text": SpeechToText,
}


def model_class(description: Description) -> type[Model]:
    if description.task == "sequence-classification" and description.spec.encoder is not None:
        return Seq2SeqClassifier
    return MODELS[description.task]
