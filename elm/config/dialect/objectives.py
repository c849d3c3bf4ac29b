"""EasyDeL's trainer keys whose meaning depends on the objective."""

from elm.config.dialect import keys
from elm.config.dialect.editing import give, move, peek, take, word
from elm.config.document import Document
from elm.console import notice_once


def translate_objective(document: Document) -> None:
    kind = word(peek(document, "trainer.trainer_type"))
    for source, (owner, key) in keys.OF_ONE_OBJECTIVE.items():
        if kind == owner:
            move(document, source, key)
        elif take(document, source) is not None:
            notice_once(f"{source} has no effect: it is for trainer_type {owner}.")
    if kind == "kto" and word(peek(document, "trainer.loss_type")) == "kto":
        take(document, "trainer.loss_type")
    if peek(document, "trainer.num_return_sequences") is not None:
        notice_once("trainer.total_batch_size counts answers in elm, and prompts in EasyDeL.")
    _translate_prompt_length(document, kind)


def _translate_prompt_length(document: Document, kind: str) -> None:
    source, completion = "trainer.max_prompt_length", "trainer.max_completion_length"
    if (prompt := take(document, source)) is None:
        return
    lengths = [str(prompt), str(peek(document, completion))]
    total = sum(map(int, lengths)) if all(map(str.isdecimal, lengths)) else None
    given = peek(document, "trainer.max_length") or peek(document, "trainer.max_sequence_length")
    if total is not None and given is None:
        give(document, "trainer.max_length", total, source)
    if kind != "grpo":
        names = f"{source} has" if take(document, completion) is None else f"{source} and {completion} have"
        notice_once(f"{names} no effect as a limit: a prompt and its reply are cut together, at trainer.max_length.")
    elif total is None or str(given or total) != str(total):
        notice_once(f"{source} has no effect: prompts get what max_completion_length leaves of trainer.max_length.")
