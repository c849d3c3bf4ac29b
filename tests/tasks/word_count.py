"""A task from outside the package: the number of words in a text."""

import jax.numpy as jnp
import numpy as np

from elm.data import Example, RowEncoder
from elm.data.encoders import encode_text
from elm.models.transformer import Classifier
from elm.tasks.base import Starter, sequences_of, values_of
from elm.tasks.inputs import Encoded
from elm.tasks.predictor import PredictionTask, Predictor
from elm.train.auxiliary import inputs_of
from elm.train.objectives.base import Objective, Terms


class WordCounter(Classifier):
    def __init__(self, description, runtime):
        super().__init__(description, runtime, pooler=False)
        self.counter = self.head_layer(1, bias=True)

    def read_out(self, hidden, inputs):
        return (self.counter.in_fp32(hidden)[..., 0] * (inputs.segment_ids > 0)).sum(1, keepdims=True)


def encode(row, chat, max_length):
    yield Example((encode_text(row["text"], chat, max_length),), {"count": row["count"]})


class SquaredError(Objective):
    encoder = RowEncoder("word counts", encode, ("text", "count"), scalars=("count",))

    def weight(self, batch):
        return batch["segment_ids"].any(1).sum()

    def __call__(self, model, batch, remat):
        return Terms(jnp.square(model.scores(inputs_of(batch))[:, 0] - batch["count"]).sum(), {})


class CountPredictor(Predictor):
    def results(self, inputs):
        return [{"count": float(count)} for (count,) in self.run(inputs)]


class WordCount(PredictionTask):
    name = metrics_name = "word-count"
    model = WordCounter
    head, head_names = ("counter",), {"counter": "counter"}
    class_endings = ("ForWordCount",)
    objectives = {"sft": SquaredError}  # noqa: RUF012
    predictor = CountPredictor
    routes = ("/count",)
    starter = Starter('Rows hold "text" and "count".', {"learning_rate": 1e-3})

    def class_in(self, classes):
        return classes["embedding"].removesuffix("Model") + "ForWordCount"

    def scorer(self, description, chat, batches):
        inputs = [Encoded(ids) for (ids,) in sequences_of(batches)]
        counts = [values["count"] for values in values_of(batches)]
        return lambda predictor: {"mae": float(np.abs(predictor.run(inputs)[:, 0] - counts).mean())}
