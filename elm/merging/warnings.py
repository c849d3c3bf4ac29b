"""Warnings for a recipe that may not do what its author thinks. Clear mistakes are errors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from elm.config.document import Document, Key, KeyLocation, dotted
from elm.config.validation import suggestion
from elm.merging.methods import METHODS
from elm.merging.plan import Spans, TensorMerge
from elm.merging.recipe import Level

_PARAMETERS = {name for method in METHODS.values() for name in (*method.per_model, *method.shared)}
# Published files have these as notes for their readers.
_NOTES = {"name", "description", "license", "tags"}


def advise(document: Document, text: str, spans: Spans, steps: Sequence[TensorMerge]) -> list[str]:
    """Return the warnings. `text` is the file's text, and planning `steps` has marked the entries that were used."""
    tensors = {step.name for step in steps} | {stored.name for step in steps for stored in step.inputs}
    notes = list(_unknown_keys(document, spans))
    for level in spans.levels.values():
        notes += _idle_parameters(document, level, spans, tensors)
    located = [f"{document.origin(key)}: {dotted(key)} {message}" for key, message in notes]
    for line, message, is_certain in _decimal_commas(text):
        origin = replace(document.origin(()), line=line)
        if is_certain and _decides_tensors(document, spans, origin):
            document.errors.append((origin, message))
        located.append(f"{origin}: {message}")
    document.raise_errors()
    return located


def _unknown_keys(document: Document, spans: Spans) -> Iterator[tuple[Key, str]]:
    for key, node in spans.recipe.nodes():
        for name in node.model_extra or ():
            if name in _NOTES:
                yield (*key, name), "is not a key of a merge file, and is ignored."
            elif name in _PARAMETERS:
                document.add_error((*key, name), "is not a key here. It belongs under `parameters`.")
            else:
                hint = suggestion(name, type(node).model_fields, 0.7) or " Remove it."
                document.add_error((*key, name), f"is not a key here.{hint}")


def _idle_parameters(document: Document, level: Level, spans: Spans, tensors: set[str]) -> Iterator[tuple[Key, str]]:
    """Published files often keep the parameters of another method, so those only draw a warning."""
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
        elif name not in _PARAMETERS:
            hint = suggestion(name, [*method.per_model, *method.shared], 0.7) or " Remove it."
            document.add_error(key, f"is not a parameter of any merge method.{hint}")
        elif entries is None:
            yield key, f"has no effect: {spans.recipe.merge_method} has no such parameter."
        elif roles and name in method.shared:
            yield key, "has no effect under a model. Move it to the file's or the slice's `parameters`."
        elif roles and all(roles):
            yield key, "has no effect: this model is the base, whose own parameters are ignored."
        else:
            for entry in (entry for entry in entries if not entry.used):
                if any(map(entry.matches, tensors)):
                    yield entry.key, "has no effect: it decides no tensor. An earlier entry or a nearer level wins."
                elif hint := suggestion(str(entry.filter), set(".".join(tensors).split(".")), 0.85):
                    document.add_error(
                        entry.key, f"has the filter `{entry.filter}`, which matches no tensor's name.{hint}"
                    )
                else:
                    yield entry.key, f"has the filter `{entry.filter}`, which matches no tensor's name."


def _decides_tensors(document: Document, spans: Spans, place: KeyLocation) -> bool:
    """Whether the setting that begins last before this line was used."""
    in_file = {key: origin for key, origin in document.origins.items() if origin.source == place.source}
    before = {key: origin.line for key, origin in in_file.items() if origin <= place}
    last = max(before.values(), default=0)
    settings = (entries for level in spans.levels.values() for entries in level.settings.values())
    used = [entry.key for entries in settings for entry in entries if entry.used]
    return any(key[: len(entry)] == entry for key, line in before.items() if line == last for entry in used)


def _decimal_commas(text: str) -> Iterator[tuple[int, str, bool]]:
    """Yield each suspect's line and message, and whether a leading zero, as in `0,09`, leaves no doubt."""
    text = re.sub(r"(?<!\S)#.*", "", text)
    for items in re.finditer(r"\[[-+\d\s.,eE]*\]", text):
        is_spaced = re.search(r",\s", items[0]) is not None
        pairs = re.findall(r"(?<![\d.])\d+,\d+(?![\d.])", items[0])
        if suspects := [pair for pair in pairs if is_spaced or re.search(r",0\d", pair)]:
            listed, meant = ", ".join(f"`{pair}`" for pair in suspects[:3]), suspects[0].replace(",", ".")
            message = f"{listed} may have a decimal comma, which makes two items of the list. Write {meant} for one."
            yield text.count("\n", 0, items.start()) + 1, message, any(re.search(r",0\d", pair) for pair in suspects)
