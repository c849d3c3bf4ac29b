"""JSON schemas, regular expressions and grammars as masks over the vocabulary, through llguidance."""

import json
from collections.abc import Set
from functools import cached_property
from itertools import groupby
from typing import Any, cast

from tokenizers.pre_tokenizers import ByteLevel

from elm.config.schema.sampling import StructuredOutputs
from elm.data.tokenizer import Tokenizer
from elm.errors import RequestError
from elm.infer.requests.detokenizer import Detokenizer
from elm.infer.requests.reply_syntax import Opening
from elm.infer.sampling.constraints import TokenMatcher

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
            return LLTokenizer(self._definition(), n_vocab=size, eos_token=ends or None)
        except ValueError as error:
            raise RequestError(f"The bytes of this tokenizer's tokens cannot be read: {error}") from error

    def _definition(self) -> str:
        """llguidance reads an added token's characters as bytes too, so those tokens are given in that alphabet."""
        definition, verbatim = self._tokenizer.backend_tokenizer.to_str(), Detokenizer(self._tokenizer).verbatim
        if not verbatim:
            return definition
        parsed, as_bytes = json.loads(definition), ByteLevel(add_prefix_space=False, use_regex=False)
        for token in parsed["added_tokens"]:
            if token["id"] in verbatim and not token["special"]:
                token["content"] = as_bytes.pre_tokenize_str(token["content"])[0][0]
        return json.dumps(parsed)

    def matcher(self, constraint: StructuredOutputs, opening: Opening | None = None) -> TokenMatcher:
        """Compile a constraint. With a reply's `opening`, it applies to the text after any reasoning."""
        from llguidance import LLMatcher, LLParserLimits

        is_schema = constraint.json_schema is not None or constraint.json_object
        name, param = ("The JSON schema", "json_schema") if is_schema else ("structured_outputs",) * 2
        try:
            grammar = _grammar_of(constraint)
            if opening is not None and (lead := self._before_answer(opening)):
                grammar = _after(lead, grammar)
            matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"{name} cannot be used: {str(error)[:500]}", param) from error
        matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"{name} cannot be used: {matcher.get_error()[:500]}", param)
        return matcher

    def _before_answer(self, opening: Opening) -> str:
        """Return lark rules, of which `lead` is all that comes before the answer."""
        if not opening.may_reason:
            return ""
        reasoning = opening.reasoning
        first, *rest = self._terminals(reasoning.close + reasoning.answer)
        # Reasoning ends at its first closer. A special token ends free text anyway, and a text closer needs `lazy`.
        thought = f"thought[lazy]: TEXT {first}" if first.startswith('"') else f"thought: TEXT {first}"
        lead = " ".join(["thought", *rest, "" if reasoning.answer else r"/\n{1,2}/?"])
        if not opening.is_reasoning:
            opener, at_once = (" ".join(self._terminals(text)) for text in (reasoning.open, reasoning.answer_at_once))
            lead = f"{opener} {lead} | {at_once}" if at_once else rf"(/\n/? {opener} {lead})?"
        return f"lead: {lead}\n{thought}\nTEXT: /(?s:.*)/"

    def _terminals(self, text: str) -> list[str]:
        terminals = []
        for is_special, run in groupby(
            self._tokenizer.encode(text, add_special_tokens=False), self.vocabulary.is_special_token
        ):
            ids = list(run)
            terminals += [f"<[{token}]>" for token in ids] if is_special else [json.dumps(self._tokenizer.decode(ids))]
        return terminals


def _grammar_of(constraint: StructuredOutputs) -> str:
    from llguidance import LLMatcher, grammar_from

    kind, value = next((kind, value) for kind, value in constraint if value is not None)
    text = value if isinstance(value, str) else json.dumps({"type": "object"} if value is True else value)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_SCHEMA_CHARACTERS:,} characters.")
    if not kind.startswith("json"):
        return grammar_from(cast(Any, kind), text)
    # If white space is free, small models write nothing else.
    return LLMatcher.grammar_from_json_schema(
        text, {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    )


def _after(lead: str, grammar: str) -> str:
    answer, *others = json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
    whole = {"lark_grammar": f"start: lead @answer\n{lead}"}
    return json.dumps({"grammars": [whole, answer | {"name": "answer"}, *others]})
