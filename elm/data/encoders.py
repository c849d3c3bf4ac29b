"""Row encoders, which turn a row into examples, and the built-in ones for text, conversations and token ids."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from elm.data.chat.messages import read_text
from elm.data.chat.template import Chat, note_empty
from elm.data.labels import class_numbers
from elm.data.media import Media
from elm.data.notes import note
from elm.data.rows import (
    PROMPT_FIELDS,
    SHAPES,
    Row,
    has_prompt,
    is_plain_pair,
    is_tokenized,
    is_turns,
    listing,
    read_conversation,
    read_list,
    read_pair,
    read_prompt,
    require,
    shape_of,
    tools_of,
    with_own_answer,
)
from elm.data.sources.text import TextFile
from elm.data.tokens import PIECE, Tokens, head_of, require_unicode, tokenize, tokenize_spans, tokenize_stream, windows
from elm.errors import ConfigError, DataError

IGNORED = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks")
TOKENIZED_FIELDS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS)

ALPACA_GAP = "\n\n"
"""Separates an instruction from its reply where there is no chat template."""

TEXT_FIELDS = (*(name for fields in SHAPES.values() for name in fields), "input", "system", "history", "tools")
_SFT_FIELDS = (*TEXT_FIELDS, *TOKENIZED_FIELDS)


def read_tokens(row: Row, chat: Chat) -> Tokens:
    """Read a row without its padding. Labels are not shifted, and without labels every token is trained."""
    ids = _read_integers(row, "input_ids")
    labels = _read_integers(row, "labels", len(ids)) if "labels" in row else ids
    trained = labels != IGNORED
    for name in _LOSS_MASKS:
        trained &= _read_mask(row, name, len(ids))
    kept = _unpadded(row, len(ids))
    if np.count_nonzero(trained[kept]) < np.count_nonzero(trained) and "labels" in row:
        note("Some labels stand where attention_mask is 0. They are padding, and are not trained.")
    if len(wrong := np.flatnonzero(trained & kept & (labels != ids))):
        index = wrong[0]
        raise DataError(
            f"labels[{index}] is {labels[index]}, but input_ids[{index}] is {ids[index]}. "
            f"A label must be its own token or {IGNORED}. Do not shift the labels: elm does that."
        )
    return Tokens(_in_vocabulary(ids[kept], "input_ids", chat), trained[kept])


def read_source_and_target(row: Row, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
    """Read a seq2seq row, whose `labels` are the target, padded with -100."""
    if "labels" not in row:
        raise DataError("This row has input_ids but no labels. A seq2seq model reads its target from labels.")
    ids, labels = _read_integers(row, "input_ids"), _read_integers(row, "labels")
    target = labels[: np.count_nonzero(labels != IGNORED)]
    if IGNORED in target:
        raise DataError(f"labels has {IGNORED} before its end. A seq2seq target may only be padded with it.")
    return _in_vocabulary(ids[_unpadded(row, len(ids))], "input_ids", chat), _in_vocabulary(target, "labels", chat)


def _unpadded(row: Row, length: int) -> np.ndarray:
    kept = _read_mask(row, "attention_mask", length)
    if (np.diff(np.flatnonzero(kept)) > 1).any():
        raise DataError("attention_mask has a 0 between tokens. It may only mark padding, at either end.")
    return kept


def _read_mask(row: Row, field: str, length: int) -> np.ndarray:
    if field not in row:
        return np.ones(length, bool)
    mask = _read_integers(row, field, length)
    if len(others := mask[(mask != 0) & (mask != 1)]):
        raise DataError(f"{field} must hold 0 and 1 alone, but holds {others[0]}.")
    return mask == 1


def _read_integers(row: Row, field: str, length: int | None = None) -> np.ndarray:
    items: list[Any] = read_list(row[field], field)
    if not set(map(type, items)) <= ({int, bool} if "mask" in field else {int}):
        items = [_as_integer(item, field) for item in items]
    if length is not None and len(items) != length:
        raise DataError(f"{field} has {len(items):,} entries, but input_ids has {length:,}. They must match.")
    try:
        return np.array(items, np.int64)
    except OverflowError as error:
        raise DataError(f"{field} holds a number that is too large for a token's id.") from error


def _as_integer(item: object, field: str) -> int:
    if isinstance(item, bool) or not isinstance(item, int | float | np.integer | np.floating) or item % 1:
        raise DataError(f"{field} must be one flat list of whole numbers, but holds {item!r:.40}.")
    return int(item)


def _in_vocabulary(ids: np.ndarray, field: str, chat: Chat) -> np.ndarray:
    size = chat.vocab_size or len(chat.tokenizer)
    if len(outside := ids[(ids < 0) | (ids >= size)]):
        raise DataError(
            f"{field} holds {outside[0]}, but the model's ids run from 0 to {size - 1}. "
            "Tokenize the data with this model's tokenizer."
        )
    return ids.astype(np.int32)


@dataclass(frozen=True)
class Example:
    """One training example, such as `Example((Tokens(ids, trained),), {"label": 1})`.

    Attributes:
        sequences: One or more token sequences, each of at most `max_length` tokens.
        values: Anything that JSON can hold, such as a label or the columns that a reward function reads.
        cut: True if tokens beyond `max_length` were left out.
        media: The example's images or audio, not decoded.
    """

    sequences: tuple[Tokens, ...]
    values: Mapping[str, Any] = field(default_factory=dict)
    cut: bool = False
    media: tuple[Media, ...] = ()


@dataclass(frozen=True)
class RowEncoder:
    """Turns a row into examples. Pass one to `load_datasets`.

    def encode(row, chat, max_length):
        tokens = encode_text(row["text"], chat, max_length)
        yield Example((tokens,), {"score": float(row["score"])})

    SCORES = RowEncoder("scores", encode, fields=("text", "score"), scalars=("score",))
    """

    name: str
    """Part of the token cache's key, so it must change with any setting that changes the examples."""
    encode: Callable[[Row, Chat, int], Iterator[Example]]
    """Takes a row, the `Chat` and `max_length`. It raises `DataError` for a bad row, or yields nothing to drop it."""
    fields: tuple[str, ...]
    """The fields that `data.columns` may name."""
    scalars: tuple[str, ...] = ()
    """The numeric `values` that batches carry, as one array each."""
    packs: bool = False
    """Whether examples may be packed into one row. They must then have one sequence and no scalars."""
    review: Callable[[Iterator[Mapping[str, Any]]], None] | None = None
    """Receives the `values` of all examples, to report problems that no single row shows."""
    media_fields: tuple[str, ...] = ()
    """The `MEDIA_FIELDS` that the encoder reads. A row with any other is refused."""
    takes_images: bool = False
    """Whether conversations may contain images, if the model reads them."""
    splits: Callable[[Row], bool] | bool = False
    """Whether a row is split into as many windows as it needs, instead of being cut at `max_length`."""
    truncates: bool = False
    """Whether the model truncates a text that exceeds its positions, in inference too."""
    reserved: int = 0
    """The number of tokens that must stay free after each example."""
    imitates: bool = False
    """Whether the model learns to write each row's reply."""


def has_ids(row: Row) -> bool:
    return is_tokenized(row, getattr(row, "renamed", {}))


def _is_plain_text(row: Row) -> bool:
    return "text" in row and not has_ids(row) and shape_of(row) == "text"


def _encode_sft(row: Row, chat: Chat, max_length: int, whole: Collection[str] = ()) -> Iterator[Example]:
    """Rows of the shapes in `whole` are trained on their prompts too."""
    if has_ids(row):
        yield from _cut(read_tokens(row, chat), max_length)
        return
    if "chosen" in row and "rejected" in row and not row.keys() & {"messages", "completion", "output", "text"}:
        raise DataError(
            "This row has chosen and rejected, which trainer_type dpo, orpo and reward read. "
            "sft reads text, messages, conversations, prompt and completion, or instruction and output."
        )
    if shape_of(row) == "text":
        yield from _encode_document(row["text"], chat, max_length)
        return
    if not chat.has_template and is_plain_pair(row):
        ids, trained = _encode_pair(row, chat, max_length)
    else:
        messages = read_conversation(row)
        if not any(message["role"] == "assistant" for message in messages):
            raise DataError("This conversation has no assistant turn to train on. Add one, or remove the row.")
        ids, trained = chat.encode(messages, tools_of(row), max_length)
    if shape_of(row) in whole:
        # Image tokens are not predicted.
        trained = ids != (chat.images.form.image_id if chat.images else -1)
    yield from _cut(Tokens(ids, trained), max_length)


def _cut(tokens: Tokens, max_length: int) -> Iterator[Example]:
    ids, trained = tokens
    if trained[1:max_length].any():
        yield Example((Tokens(ids[:max_length], trained[:max_length]),), cut=bool(trained[max_length:].any()))


def _encode_pair(row: Row, chat: Chat, max_length: int) -> Tokens:
    prompt, reply = read_pair(row)
    note_empty_texts(prompt, reply)
    return encode_plain(prompt + (ALPACA_GAP if shape_of(row) == "alpaca" else ""), reply, chat, max_length)


def note_empty_texts(prompt: str, *replies: str) -> None:
    if not prompt.strip():
        note_empty("user")
    if not all(reply.strip() for reply in replies):
        note_empty("assistant")


def encode_text(text: str, chat: Chat, max_length: int | None = None) -> Tokens:
    """Tokenize with the tokenizer's special tokens, such as BOS and EOS. A cut at `max_length` keeps them."""
    text = head_of(chat.tokenizer, text, max_length)
    encoded = chat.tokenizer(require_unicode(text), return_special_tokens_mask=True, verbose=False)
    ids, content = np.array(encoded["input_ids"], np.int32), np.flatnonzero(np.equal(encoded["special_tokens_mask"], 0))
    if max_length is not None and len(ids) > max_length:
        ids = np.delete(ids, content[max_length - len(ids) :])[:max_length]
    return Tokens(ids, np.ones(len(ids), bool))


def is_cut(text: str, chat: Chat, max_length: int) -> bool:
    return len(encode_text(text, chat, max_length + 1).ids) > max_length


def encode_plain(prompt: str, reply: str, chat: Chat, max_length: int | None = None) -> Tokens:
    """Join a prompt and a reply without a template. The reply and its EOS are trained."""
    ids, trained = tokenize_spans(chat.tokenizer, prompt + reply, [(len(prompt), len(prompt + reply))], max_length)
    before, after = _missing_start(ids, chat), _missing_end(ids, chat)
    mask = np.concatenate([np.zeros(len(before), bool), trained, np.ones(len(after), bool)])
    return Tokens(np.concatenate([before, ids, after]), mask)


def _encode_document(text: object, chat: Chat, max_length: int) -> Iterator[Example]:
    previous = np.empty(0, np.int32)
    for window in windows(_framed(text, chat), max_length):
        # A last window of one token would predict nothing, so it repeats the token before it.
        previous = window if len(window) > 1 else np.concatenate([previous[-1:], window])
        if 1 < len(previous) <= max_length:
            yield _all_trained(previous)


def _framed(text: object, chat: Chat) -> Iterator[np.ndarray]:
    """Yield the text's ids in parts, between BOS and EOS."""
    last = None
    for ids in filter(len, tokenize_stream(chat.tokenizer, _pieces(text))):
        if last is None:
            yield _missing_start(ids, chat)
        yield (last := ids)
    if last is not None:
        yield _missing_end(last, chat)


def _encode_perplexity(row: Row, chat: Chat, max_length: int, whole: Collection[str] = ()) -> Iterator[Example]:
    """Each window of a text starts with BOS, where the tokenizer has one. Gemma's predictions are noise without it."""
    leading = np.array(chat.leading_ids, np.int32)
    room = max_length - len(leading)
    if has_ids(row) or shape_of(row) != "text" or room < 1:
        yield from _encode_sft(row, chat, max_length, whole)
    elif isinstance(text := row["text"], TextFile):
        full = (window for window in windows(tokenize_stream(chat.tokenizer, text), room) if len(window) == room)
        yield from (_all_trained(np.concatenate([leading, window])) for window in full)
    elif len(leading):
        for window in windows(_without_start(_framed(text, chat), len(leading)), room):
            yield _all_trained(np.concatenate([leading, window]))
    else:
        yield from _encode_document(text, chat, max_length)


def _without_start(parts: Iterator[np.ndarray], count: int) -> Iterator[np.ndarray]:
    for part in parts:
        yield part[count:]
        count = max(0, count - len(part))


def _pieces(text: object) -> Iterator[str]:
    if isinstance(text, TextFile):
        return iter(text)
    whole = read_text(text, "text")
    return (whole[start : start + PIECE] for start in range(0, len(whole), PIECE))


def _missing_start(ids: np.ndarray, chat: Chat) -> np.ndarray:
    leading = chat.leading_ids
    return np.array([] if ids[: len(leading)].tolist() == leading else leading, np.int32)


def _missing_end(ids: np.ndarray, chat: Chat) -> np.ndarray:
    if (eos := chat.tokenizer.eos_token_id) is None:
        raise DataError("The tokenizer has no EOS token to end this text. Set model.tokenizer to one that has.")
    return np.array([] if ids[-1:].tolist() == [eos] else [eos], np.int32)


def _all_trained(ids: np.ndarray) -> Example:
    return Example((Tokens(ids, np.ones(len(ids), bool)),))


SFT = RowEncoder("sft", _encode_sft, _SFT_FIELDS, packs=True, takes_images=True, splits=_is_plain_text, imitates=True)
PERPLEXITY = replace(SFT, name="perplexity", encode=_encode_perplexity)


def with_inputs_trained(encoder: RowEncoder, which: bool | str) -> RowEncoder:
    """Also train on prompts. `which` is `data.train_on_inputs`."""
    if not which:
        return encoder
    if encoder not in (SFT, PERPLEXITY):
        raise ConfigError("applies only to sft and distillation of a causal model.", "data.train_on_inputs")
    whole = ("chat",) if which == "conversations" else tuple(SHAPES)
    encode: Callable[..., Iterator[Example]] = encoder.encode
    return replace(encoder, name=f"{encoder.name} whole {whole}", encode=partial(encode, whole=whole))


def _encode_prompt(room: int, columns: tuple[str, ...], row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if not has_prompt(row) and is_turns(row.get("chosen")):
        row["prompt"] = row["chosen"]  # A preference pair's prompt is its turns before the reply.
    if not has_prompt(row):
        raise DataError(
            f"This row has {listing(row)}. grpo reads prompt, messages, conversations or instruction. "
            "Name your column in data.columns, such as {prompt: question}."
        )
    turns, reply = read_prompt(row), None
    while turns and turns[-1]["role"] == "assistant":
        reply = turns.pop()
    # As in TRL, reward functions get every column, and a class as its number.
    values = with_own_answer({field: class_numbers(row[field]) for field in row}, reply)
    require(values, columns, "trainer.rewards names that column")
    is_text = len(turns) == 1 and not (is_turns(row.get("prompt")) or row.keys() & {"messages", "conversations"})
    if is_text and not chat.has_template:
        leading, text = chat.leading_ids, turns[0]["content"]
        note_empty_texts(text)
    else:
        leading, text = [], chat.prompt_text(turns, tools_of(row))
    ids = leading + tokenize(chat.tokenizer, head_of(chat.tokenizer, text, max_length))[0].tolist()
    # A function may take a column that is null in all of a step's rows.
    values = dict.fromkeys(getattr(row, "nulls", ())) | values | {"prompt": turns[0]["content"] if is_text else turns}
    if 0 < len(ids) <= max_length - room:
        yield Example((Tokens(np.array(ids, np.int32), np.zeros(len(ids), bool)),), values)


def prompt_encoder(room: int, columns: tuple[str, ...]) -> RowEncoder:
    """Encode prompts that leave `room` tokens for an answer. Rows must have `columns`, and keep all their values."""
    encode, fields = partial(_encode_prompt, room, columns), (*PROMPT_FIELDS, "completion", *columns)
    return RowEncoder(f"prompts {room} {columns}", encode, fields, reserved=room)
