"""JSON schemas as masks over the vocabulary, through llguidance."""

import json
from collections.abc import Set
from functools import cached_property
from typing import Any

from elm.data.tokenizer import Tokenizer
from elm.errors import RequestError

MAX_SCHEMA_CHARACTERS = 200_000


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Set[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids

    @cached_property
    def vocabulary(self) -> Any:
        """llguidance's view of the tokenizer, which knows each token's bytes."""
        from llguidance import LLTokenizer

        size = max(self._vocab_size, len(self._tokenizer))
        ends = sorted(token for token in self._eos_ids if token < size)
        try:
            return LLTokenizer(self._tokenizer.backend_tokenizer.to_str(), n_vocab=size, eos_token=ends or None)
        except ValueError as error:
            raise RequestError(f"The bytes of this tokenizer's tokens cannot be read: {error}") from error

    def matcher(self, schema: dict[str, Any]) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        try:
            if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
                raise ValueError(f"it is longer than {MAX_SCHEMA_CHARACTERS:,} characters.")
            # Given free white space, small models write nothing else.
            grammar = LLMatcher.grammar_from_json_schema(
                text, {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"The JSON schema cannot be used: {error}", "json_schema") from error
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"The JSON schema cannot be used: {matcher.get_error()[:500]}", "json_schema")
        return matcher
