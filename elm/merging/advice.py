"""Where a file does not do what its author probably thinks. None of this changes the result."""

import re
from collections.abc import Iterator, Sequence

from elm.config.document import Document, Key, dotted
from elm.config.faults import suggestion
from elm.merging.parameters import Level
from elm.merging.plan import Step
from elm.merging.spans import Spans


def advise(document: Document, text: str, spans: Spans, steps: Sequence[Step]) -> list[str]:
    """`text` is the file's own, and `steps` is the finished plan, which has marked the entries that it used."""
    tensors = {step.name for step in steps} | {stored.name for step in steps for stored in step.inputs}
    notes = list(_unknown_keys(spans))
    for level in spans.levels.values():
        notes += _idle_parameters(level, spans, tensors)
    located = [f"{document.origin(key)}: {dotted(key)} {message}" for key, message in notes]
    return located + [f"{document.origin(())}:{line}: {message}" for line, message in _decimal_commas(text)]


def _unknown_keys(spans: Spans) -> Iterator[tuple[Key, str]]:
    known = {*spans.method.per_model, *spans.method.shared}
    for key, node in spans.recipe.nodes():
        for name in node.model_extra or ():
            hint = (
                " It belongs under `parameters`." if name in known else suggestion(name, type(node).model_fields, 0.7)
            )
            yield (*key, name), f"is not a key of a merge file, and is ignored.{hint}"


def _idle_parameters(level: Level, spans: Spans, tensors: set[str]) -> Iterator[tuple[Key, str]]:
    method = spans.method
    roles = [
        member.checkpoint is span.base
        for runs in spans.stacks.values()
        for span in runs
        for member in span.members
        if member.level is level
    ]
    for name in level.given:
        key, entries = (*level.key, name), level.settings.get(name)
        if name == "int8_mask":
            yield key, "has no effect: it only saves memory in mergekit."
        elif entries is None:
            hint = suggestion(name, [*method.per_model, *method.shared], 0.7)
            yield key, f"has no effect: {spans.recipe.merge_method} has no such parameter.{hint}"
        elif roles and name in method.shared:
            yield key, "has no effect under a model. Move it to the file's or the slice's `parameters`."
        elif roles and all(roles):
            yield key, "has no effect: this model is the base, whose own parameters are ignored."
        else:
            for entry in (entry for entry in entries if not entry.used):
                if any(map(entry.matches, tensors)):
                    yield entry.key, "has no effect: it decides no tensor. An earlier entry or a nearer level wins."
                else:
                    yield entry.key, f"has the filter `{entry.filter}`, which matches no tensor's name."


def _decimal_commas(text: str) -> Iterator[tuple[int, str]]:
    text = re.sub(r"(?<!\S)#.*", "", text)
    for items in re.finditer(r"\[[-+\d\s.,eE]*\]", text):
        is_spaced = re.search(r",\s", items[0]) is not None
        pairs = re.findall(r"(?<![\d.])\d+,\d+(?![\d.])", items[0])
        if suspects := [pair for pair in pairs if is_spaced or re.search(r",0\d", pair)]:
            listed, meant = ", ".join(f"`{pair}`" for pair in suspects[:3]), suspects[0].replace(",", ".")
            message = f"{listed} may have a decimal comma, which makes two items of the list. Write {meant} for one."
            yield text.count("\n", 0, items.start()) + 1, message
