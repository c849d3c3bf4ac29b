"""Read the answers that a filter chooses among, from generated rows or from any rows of prompts and replies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from elm.data.answers import ANSWER_COLUMNS, folded, portable_prompt, prompt_row, reward_columns, with_columns
from elm.data.chat.messages import is_blank, read_text
from elm.data.rows import Row, TrackedRow, as_turns, has_prompt, is_turns, listing, parse_turns, parsed_cell
from elm.errors import DataError
from elm.files import checksum


class Candidate(NamedTuple):
    key: str
    """Answers to the same prompt have the same key."""
    columns: Row
    """The row as rewards read it."""
    prompt: Row
    """The output row without the answer."""
    answer: Row
    """The answer's own `ANSWER_COLUMNS`. Its `completion` is text or turns."""
    text: str
    ends_conversation: bool
    """True if the answer was the last turn of the row's `messages`."""

    def sft_row(self, reward: float) -> Row:
        row = with_columns(self.prompt, self.answer | {"reward": reward})
        if self.ends_conversation:
            row["messages"] = row.pop("prompt") + row.pop("completion")
        return row


def pair_row(chosen: Candidate, chosen_reward: float, rejected: Candidate, rejected_reward: float) -> Row:
    earlier = folded(chosen.prompt)
    pair = {f"reference_{name}": earlier[name] for name in ("chosen", "rejected") if earlier.get(name)}
    pair |= {"chosen": chosen.answer["completion"], "rejected": rejected.answer["completion"]}
    pair |= {"chosen_reward": chosen_reward, "rejected_reward": rejected_reward}
    return with_columns(chosen.prompt, pair, without=("reward",))


def read_candidates(written: Mapping[str, Any], fields: TrackedRow, number: int) -> list[Candidate]:
    """Return the answers of the file's row `number`."""
    own = folded(written)
    prompt, images = portable_prompt(fields, reads_images=True)
    # Where a row was generated, a mapped `completion` is only the reference.
    is_generated = "completion" in own and not is_blank(own.get("finish_reason"))
    ends_conversation = prompt.reply is not None and not is_generated and not prompt.is_text and "prompt" not in fields
    field = "completion" if own.get(fields.renamed.get("completion", "completion")) is not None else "output"
    source = "completion" if is_generated else fields.renamed.get(field, field)
    given = own.get(source)
    if prompt.reply and (ends_conversation or field == "output"):
        field, source, given = "completion", "completion", [prompt.reply]
    if given is None:
        raise DataError(
            f"This row has {listing(written)}, but no answer. It needs a completion, an output, or messages that end "
            "with a reply. filter.columns can name another column, as in {completion: response}."
        )
    answers = _answers(own | {"completion": given}, is_text=prompt.is_text)
    base = prompt_row(written, fields, prompt, images)
    if source != "completion" and not is_blank(own.get("completion")) and "reference" not in own:
        base["reference"] = own["completion"]  # The scored answer takes that column.
    if source == "output" and not fields.renamed:
        base = with_columns(base, {}, without=(source,))
    if not has_prompt(fields):
        base["use_chat_template"] = False
    # A reward must not find the scored answer under any name, or it would compare the answer with itself.
    hidden = {source, field, *ANSWER_COLUMNS}
    others = {name: value for name, value in (own | folded(base) | fields).items() if name not in hidden}
    present = {name: value for name, value in others.items() if value is not None}
    values = reward_columns(others, present, prompt._replace(reply=prompt.reply if is_generated else None))
    group = own.get("prompt_index", number if len(answers) > 1 else None)
    key = checksum(repr([group, prompt.turns, images, fields.get("tools")]))
    return [Candidate(key, values, base, answer, _text(answer["completion"]), ends_conversation) for answer in answers]


def _answers(row: Row, *, is_text: bool) -> list[Row]:
    """Split the lists that `elm generate` writes when `n` is above 1. A table holds them as JSON."""
    answer = {name: row[name] for name in ANSWER_COLUMNS if row.get(name) not in (None, "") or name == "completion"}
    if isinstance(parsed_cell(answer.get("finish_reason")), list):
        answer = {name: parsed_cell(value) for name, value in answer.items()}
    elif not is_text and "finish_reason" not in answer:
        answer["completion"] = parse_turns(answer["completion"], "completion")
    texts = answer["completion"]
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        return [answer]
    lists = {name: values for name, values in answer.items() if isinstance(values, list)}
    if any(len(values) != len(texts) for values in lists.values()):
        raise DataError(f"{' and '.join(lists)} must be lists of the same length.")
    return [answer | {name: values[index] for name, values in lists.items()} for index in range(len(texts))]


def _text(completion: Any) -> str:
    if is_turns(completion):
        return as_turns(completion, "completion", "assistant")[-1]["content"]
    return read_text(completion, "completion")
