"""Tell that a text is too long without tokenizing all of it, which takes seconds and gigabytes."""

from elm.data.tokenizer import Tokenizer
from elm.data.tokens import require_unicode

PIECE = 1 << 15
# A cut through a word changes the tokens around it, by far fewer than this.
_TOKENS_PER_CUT = 64


def start_beyond(tokenizer: Tokenizer, text: str, limit: int) -> str | None:
    """A start of `text` that surely has more than `limit` tokens. None if the text may fit, or is short."""
    count = 0
    for end in range(PIECE, len(text), PIECE):
        ids = tokenizer.encode(require_unicode(text[end - PIECE : end]), add_special_tokens=False, verbose=False)
        count += max(0, len(ids) - _TOKENS_PER_CUT)
        if count > limit:
            return text[:end]
    return None
