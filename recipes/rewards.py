"""The reward functions of demo.yaml and synthetic_data.yaml. Each gets a list for every column, as in TRL."""

import json
import re


def _text(completion: str | list[dict]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def right_event(completions: list, completion: list[str], **_: object) -> list[bool]:
    """All fields of the row's own `completion` are right. Prose around the JSON, or a missing brace, costs nothing."""
    given = (dict(re.findall(r'"(\w+)":\s*"([^"]*)"', _text(answer))) for answer in completions)
    return [json.loads(wanted).items() <= fields.items() for fields, wanted in zip(given, completion, strict=True)]


def has_fact(completions: list, fact: list[str], **_: object) -> list[bool]:
    return [wanted in _text(completion) for completion, wanted in zip(completions, fact, strict=True)]


def uses_both_words(completions: list, words: list[list[str]], **_: object) -> list[bool]:
    """The answer is one sentence of 5 to 20 words that uses both words, and does not only quote them."""

    def passes(text: str, wanted: list[str]) -> bool:
        sentence = text.strip().removeprefix('"').removesuffix('"')
        is_one_sentence = re.fullmatch(r'[A-Z][^.!?:"\n]*[.!?]', sentence) and 5 <= len(sentence.split()) <= 20
        return bool(is_one_sentence) and all(re.search(rf"\b{word}(e?s)?\b", sentence.lower()) for word in wanted)

    return [passes(_text(completion), wanted) for completion, wanted in zip(completions, words, strict=True)]
