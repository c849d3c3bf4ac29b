"""Token ids to text, with each added token as it was written."""

from collections.abc import Sequence
from itertools import groupby

from tokenizers.decoders import ByteLevel

from elm.data.tokenizer import Tokenizer


class Detokenizer:
    """A byte-level decoder takes the `Ü` of an added token for one byte, so such tokens go around the decoder."""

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
