"""Decode token ids into text, whole or as a stream."""

from collections.abc import Callable, Sequence
from itertools import groupby, product

from tokenizers.decoders import ByteLevel

from elm.data.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 6
_CHARACTER_BYTES = 4


class Detokenizer:
    """Decodes token ids. Non-ASCII added tokens bypass a byte-level decoder, which would read `Ü` as one byte."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = backend = tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.verbatim = {
            token_id: token.content
            for token_id, token in added.items()
            if not token.content.isascii()
            # An added token may have the id of one that the vocabulary has, which does stand for bytes.
            and (token.special or backend.model.id_to_token(token_id) is None)
            and backend.decode([token_id], False) == ByteLevel().decode([token.content]) != token.content
        }

    def __call__(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        if not self.verbatim or self.verbatim.keys().isdisjoint(ids):
            return self._decode(ids, skip_special_tokens)
        kept = (token for token in ids if not (skip_special_tokens and token in self.special_ids))
        return "".join(
            "".join(self.verbatim[token] for token in run) if is_verbatim else self._decode(list(run), False)
            for is_verbatim, run in groupby(kept, self.verbatim.__contains__)
        )

    def _decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        if len(ids) > 1024:  # Unlike `decode`, this lets other threads run.
            return self._backend.decode_batch([ids], skip_special_tokens)[0]
        return self._backend.decode(ids, skip_special_tokens)


class TextStream:
    """Decodes a token at a time, and finds stop strings. tokenizers' DecodeStream cannot recover from bad UTF-8."""

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int], stops: Sequence[str]) -> None:
        """`context` is the prompt, without whose end some tokenizers would drop a leading space."""
        self.stopped = ""
        """The stop string that was found."""
        self.may_stop = True
        self._decode, self._stops = decode, stops
        self._window, known = _whole_characters(decode, context)
        self._read = len(self._window)
        self._known = max(len(known), len(decode(self._window).rstrip(REPLACEMENT)))
        self._held = ""

    def add(self, token: int) -> str:
        """Return the text that is now safe to send."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(REPLACEMENT)
        new, self._known = whole[self._known :], max(self._known, len(whole))
        if new and len(whole) == len(text):
            del self._window[: self._read]
            self._read, self._known = len(self._window), len(self._decode(self._window))
        return self._release(self._held + new) if self._stops else new

    def flush(self) -> str:
        """Return the text held back for a stop string that never came. An incomplete character is dropped."""
        held, self._held = self._held, ""
        return held

    def _release(self, text: str) -> str:
        found = [(index + len(stop), index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        if found and self.may_stop:
            _, start, self.stopped = min(found)
            self._held = ""
            return text[:start]
        # A stop string that came too early is text, and must not be found again.
        read = max((text.rfind(stop) + len(stop) for *_, stop in found), default=0)
        safe = max(read, min(partial_match(text, stop) for stop in self._stops))
        self._held = text[safe:]
        return text[:safe]


def _whole_characters(decode: Callable[[list[int]], str], prompt: Sequence[int]) -> tuple[list[int], str]:
    """Return the prompt's last tokens from a character boundary on, and their text without any incomplete end.

    Byte fallback decodes a whole run of bytes as U+FFFD if it begins or ends within a character.
    """
    for cut, extra in product(range(_CHARACTER_BYTES), repeat=2):
        window = list(prompt[-_CONTEXT_TOKENS - extra :])
        if REPLACEMENT not in (text := decode(window[: len(window) - cut])):
            return window, text
    return list(prompt[-_CONTEXT_TOKENS:]), ""


def partial_match(text: str, marker: str) -> int:
    """Return where a suffix of `text` that could begin `marker` starts, or `len(text)` if there is none."""
    start = text.find(marker[0], max(len(text) - len(marker), 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
