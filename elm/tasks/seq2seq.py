"""`seq2seq`: an encoder-decoder that writes a target for each source."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import cast

import numpy as np
from jaxtyping import Array

from elm.data import Batch, Batches, RowEncoder
from elm.data.batches import bucket
from elm.data.chat.template import Chat
from elm.data.encoders import Example, encode_text, has_ids, is_cut, note_empty_texts, read_source_and_target
from elm.data.rows import Row, is_plain_pair, listing, read_pair, shape_of
from elm.data.tokens import Tokens
from elm.errors import DataError
from elm.models.seq2seq import Seq2Seq
from elm.ops.token_chunks import sum_tokens
from elm.tasks.base import LORA_TRAINING, Starter, Task
from elm.train.auxiliary import DeviceBatch, inputs_of
from elm.train.batch_source import Prepared
from elm.train.objectives.base import Loss, Objective, StepContext, Terms, empty_batch, token_loss


def _encode_translation(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if has_ids(row):
        yield from _encode_tokenized_translation(row, chat, max_length)
        return
    if shape_of(row) == "text" or not is_plain_pair(row):
        raise DataError(f"This row has {listing(row)}. seq2seq reads prompt and completion, or instruction and output.")
    texts = read_pair(row)
    note_empty_texts(*texts)
    source, target = (encode_text(text, chat, max_length) for text in texts)
    if len(source.ids) and len(target.ids):
        cut = any(is_cut(text, chat, max_length) for text in texts)
        yield Example((Tokens(source.ids, ~source.trained), target), cut=cut)


def _encode_tokenized_translation(row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    whole = read_source_and_target(row, chat)
    source, target = (ids[:max_length] for ids in whole)
    if len(source) and len(target):
        sequences = Tokens(source, np.zeros(len(source), bool)), Tokens(target, np.ones(len(target), bool))
        yield Example(sequences, cut=max(map(len, whole)) > max_length)


_FIELDS = ("prompt", "completion", "instruction", "input", "output", "input_ids", "labels", "attention_mask")
TRANSLATIONS = RowEncoder("translations", _encode_translation, _FIELDS, imitates=True)


@dataclass(frozen=True)
class Translation(Objective):
    """The mean negative log-likelihood of the target's tokens."""

    loss: Loss | None = None
    """A custom loss that replaces the cross-entropy."""

    encoder = TRANSLATIONS
    rows_per_example = 2

    def prepare(self, context: StepContext, batches: Batches, step: int) -> Prepared:
        batch, sides = batches[step], Batch()
        for side, prefix in enumerate(("", "target_")):
            length = bucket(np.count_nonzero(batch["segment_ids"][side::2], axis=1).max())
            sides |= {prefix + name: array[side::2, :length] for name, array in batch.items() if name != "trained"}
        sides["labels"] = sides["target_input_ids"]
        sides["target_input_ids"] = np.insert(sides["labels"][:, :-1], 0, cast(Seq2Seq, context.model).start_id, axis=1)
        return Prepared(sides)

    def largest_batch(self, context: StepContext) -> Batch:
        side = {name: array for name, array in empty_batch(context.config).items() if name != "trained"}
        return side | {f"target_{name}": array for name, array in side.items()} | {"labels": side["input_ids"]}

    def weight(self, batch: DeviceBatch) -> Array:
        return (batch["target_segment_ids"] > 0).sum()

    def __call__(self, model: Seq2Seq, batch: DeviceBatch, remat: bool) -> Terms:
        hidden = model.decoder_states(inputs_of(batch), inputs_of(batch, "target_"), remat=remat)
        scored, layout = batch["target_segment_ids"] > 0, model.runtime.layout
        head = model.vocabulary_head()
        return Terms(sum_tokens(token_loss(self.loss), head, hidden, batch["labels"], scored, layout), {})


class SequenceToSequence(Task):
    name = "seq2seq"
    model = Seq2Seq
    objectives = MappingProxyType({"sft": Translation})
    starter = Starter('Rows hold "prompt" and "completion".', LORA_TRAINING)
    class_endings = ("ForConditionalGeneration", "WithLMHeadModel")
    peft_type = "SEQ_2_SEQ_LM"


TASK = SequenceToSequence()
