"""How a chat template opens and ends a reply, found by rendering small conversations."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from elm.data.messages import REASONING_FIELDS, Message
from elm.data.spelling import ARGUMENT, CALL, PROBE, RESULT, RETURNED, Render
from elm.errors import DataError

_ASKED, _ANSWERED = "\ufdd0asked", "\ufdd0answered"
_QUESTION, _ANSWER = {"role": "user", "content": _ASKED}, {"role": "assistant", "content": _ANSWERED}


@dataclass(frozen=True)
class ReplyFormat:
    header: str
    """What comes before every reply."""
    prefill: str
    """What the generation prompt adds after the header, such as an empty `<think>` block."""
    final_endings: tuple[str, ...]
    """What may close the conversation's last reply."""
    endings: tuple[str, ...]
    """What may close any reply, the longest first."""
    stops: tuple[str, ...]
    """The tokens among the endings that never occur inside a reply."""
    missing_end: str
    """What to add after a last reply that the template leaves open, as GLM's does."""
    missing_call_end: str

    @classmethod
    def probe(cls, render: Render, special_tokens: Collection[str], eos: str | None) -> "ReplyFormat":
        def specials(text: str) -> list[str]:
            found = (token for token in special_tokens if token.strip() and token in text)
            return sorted(found, key=lambda token: (text.find(token), -len(token)))

        def tried(messages: list[Message]) -> str:
            try:
                return render(messages)
            except DataError:
                return ""

        between, found, rest = render([_QUESTION, _ANSWER, _QUESTION]).partition(_ASKED)[2].partition(_ANSWERED)
        if not found:
            raise DataError("The chat template does not write the turns' text. Set model.chat_template to another.")
        header, prefill = _opening(render, between)
        tail, middle = render([_QUESTION, _ANSWER]).partition(_ANSWERED)[2], rest.partition(_ASKED)[0]
        after_call = tried([_QUESTION, CALL])

        final = _closers(tail, specials(tail)) or [tail.strip() or tail]
        # A call may end with a token of its own, as in Llama 3.1.
        call_ends = [token for token in specials(after_call) if after_call.rstrip().endswith(token)]
        final_endings = tuple(dict.fromkeys(filter(None, [*final, *call_ends, eos])))

        # A reply that is not the last may end otherwise: with another token, or with the next turn's header.
        others = _closers(middle, specials(middle))
        missing_end = missing_call_end = ""
        if not tail.strip():
            before_result = tried([_QUESTION, CALL, RESULT]).partition(RETURNED)[0]
            next_tokens = specials(before_result.removeprefix(after_call)) if ARGUMENT in after_call else []
            missing_end = others[-1] if others else "" if tail else eos or ""
            missing_call_end = next_tokens[0] if others and next_tokens else missing_end
            call_ends = [missing_call_end] if others else call_ends
        # Apertus's turn goes on after a result, so a call ends with its own closing token alone.
        after_arguments = tried([_QUESTION, CALL, RESULT]).partition(RETURNED)[0].partition(ARGUMENT)[2]
        if not any(end in after_arguments for end in filter(None, [*final, *others, *call_ends, eos])):
            call_ends += specials(after_arguments)[:1]
        # Some templates close a reply with two tokens in a row.
        ending, tokens = final[0], final[-1:]
        for token in specials(tail)[1:]:
            if all(text.lstrip().startswith(ending + token) for text in (tail, middle)) and token not in header:
                ending, tokens = ending + token, [*tokens, token]

        endings = list(dict.fromkeys(filter(None, [ending, *final, *tokens, *others, *call_ends, eos])))
        thinking = tried([_QUESTION, {**_ANSWER, **dict.fromkeys(REASONING_FIELDS, PROBE)}])
        inside = thinking.partition(PROBE)[2].partition(_ANSWERED)[0] if _ANSWERED in thinking else ""
        stops = tuple(token for token in endings if token in special_tokens and token.strip() and token not in inside)
        endings.sort(key=len, reverse=True)
        return cls(header, prefill, final_endings, tuple(endings), stops, missing_end, missing_call_end)


def _opening(render: Render, between: str) -> tuple[str, str]:
    """The header and the prefill. `between` is what stands between a question and its reply."""
    plain = render([_QUESTION]).partition(_ASKED)[2]
    prompt = render([_QUESTION], add_generation_prompt=True).partition(_ASKED)[2]
    shared = shared_length(prompt, between)
    header = prompt[shared_length(plain, prompt[:shared]) : shared]
    if not header.strip():  # There is no generation prompt, as in Mistral's templates.
        return between.rstrip(" "), ""
    return header, prompt[shared:]


def _closers(text: str, specials: list[str]) -> list[str]:
    """The text up to its first special token, and that token alone."""
    return [text[: text.find(specials[0])].lstrip() + specials[0], specials[0]] if specials else []


def shared_length(first: Sequence[Any], *others: Sequence[Any]) -> int:
    """Of the beginning that all have in common."""
    shortest = min(map(len, (first, *others)))
    return next((at for at in range(shortest) if any(other[at] != first[at] for other in others)), shortest)
