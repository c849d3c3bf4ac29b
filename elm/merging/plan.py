"""Every tensor of the result, with its inputs and parameters. Making the plan finds the faults, and reads no tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from elm.config.document import dotted
from elm.console import warn
from elm.errors import CheckpointError, ConfigError
from elm.merging import names
from elm.merging.inputs import MergeInput
from elm.merging.methods.base import Refusal, Values
from elm.merging.recipe import resolve
from elm.merging.spans import LayerSpan, Spans


class Stored(NamedTuple):
    checkpoint: MergeInput
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.checkpoint.info(self.name).shape


@dataclass(frozen=True)
class TensorMerge:
    name: str
    base: Stored | None
    models: list[Stored]
    """Empty where a slice holds the base alone."""
    each: list[Values]
    shared: Values

    @property
    def inputs(self) -> list[Stored]:
        return [self.base, *self.models] if self.base else self.models

    @property
    def has_token_rows(self) -> bool:
        return names.has_token_rows(self.name)


def plan_steps(spans: Spans, *, aligns_tokens: bool) -> list[TensorMerge]:
    for checkpoint in spans.checkpoints.opened.values():
        checkpoint.label_rows  # noqa: B018 (it refuses labels that cannot be matched)
    steps = [step for stack in spans.stacks for step in _stack_steps(spans, stack)]
    return _checked([*steps, *_steps_outside_spans(spans)], aligns_tokens)


def module_steps(spans: Spans) -> list[TensorMerge]:
    """An embedder's modules follow its last layer, so they go with the last slice."""
    last, steps = _last_span(spans.stacks[_main_stack(spans)]), []
    for name in spans.donor.modules.tensors:
        if other := next((one.checkpoint for one in last.members if name not in one.checkpoint.modules.tensors), None):
            warn(f"{other.name} lacks {name}, so the result has that of {spans.donor.name} unmerged.")
            steps.append(TensorMerge(name, Stored(spans.donor, name), [], [], {}))
        else:
            steps.append(_step(spans, last, name, [name] * len(last.members), 0.0))
    return _checked(steps, aligns_tokens=False)


def _checked(steps: list[TensorMerge], aligns_tokens: bool) -> list[TensorMerge]:
    for step in steps:
        first, skipped = step.inputs[0], int(aligns_tokens and step.has_token_rows)
        if other := next((one for one in step.inputs if one.shape[skipped:] != first.shape[skipped:]), None):
            only_rows = step.has_token_rows and other.shape[1:] == first.shape[1:]
            raise CheckpointError(
                f"{first.name} has the shape {list(first.shape)} in {first.checkpoint.name}, and {list(other.shape)} "
                f"in {other.checkpoint.name}. "
                + ("Add `tokenizer: {source: union}` to align the rows." if only_rows else "Shapes must agree.")
            )
    return steps


def _last_span(runs: list[LayerSpan]) -> LayerSpan:
    """As in mergekit, what follows the layers takes only as many sources as the first slice has."""
    return replace(runs[-1], members=runs[-1].members[: len(runs[0].members)])


def _stack_steps(spans: Spans, stack: str) -> Iterator[TensorMerge]:
    runs = spans.stacks[stack]
    first, last = runs[0], _last_span(runs)
    if not any(span.length for span in runs):
        raise ConfigError("has no layers. A layer_range runs up to, and without, its second number.", dotted(first.key))
    for name in _outside_layers(spans, stack, first, before=True):
        yield _step(spans, first, name, [name] * len(first.members), 0.0)
    stored_stack, layer = spans.donor.stacks[stack][0][0].stack, 0
    for span in runs:
        for at in range(span.length):
            position = at / (span.length - 1) if span.length > 1 else 1.0
            layers = [member.checkpoint.stacks[stack][member.start + at] for member in span.members]
            for rest in sorted({place.rest for places in layers for place in places}):
                sources = [f"{stored_stack}.{member.start + at}.{rest}" for member in span.members]
                yield _step(spans, span, f"{stored_stack}.{layer}.{rest}", sources, position)
            layer += 1
    for name in _outside_layers(spans, stack, last, before=False):
        yield _step(spans, last, name, [name] * len(last.members), 0.0)


def _outside_layers(spans: Spans, stack: str, span: LayerSpan, *, before: bool) -> list[str]:
    """The embeddings, or else the final norm and the head, that any of the span's models stores for this stack."""
    stored: dict[str, str] = {}
    for member in span.members:
        outside = spans.outside_spans(member.checkpoint)
        stored |= {bare: name for bare, name in member.checkpoint.tensors.items() if name not in outside}
    # What belongs to no stack's module, such as a shared embedding, goes with the decoder.
    owners = {names.module_of(one): one for one in spans.stacks}
    main = _main_stack(spans)
    return [
        spans.donor.tensors.get(bare, name)
        for bare, name in sorted(stored.items())
        if not names.in_layer(name)
        and names.is_before_layers(name) == before
        and owners.get(names.module_of(name), main) == stack
    ]


def _main_stack(spans: Spans) -> str:
    decoders = (stack for stack in spans.stacks if names.module_of(stack) in ("text_decoder", "decoder"))
    return next(decoders, next(iter(spans.stacks)))


def _steps_outside_spans(spans: Spans) -> Iterator[TensorMerge]:
    """Towers go with the first slice, and a multi-token head with the last. What a model there lacks is the donor's."""
    donor, stack = spans.donor, _main_stack(spans)
    runs = spans.stacks[stack]
    last = _last_span(runs)
    added = sum(span.length for span in runs) - len(donor.stacks[stack])
    _warn_of_differences(spans)
    for stored, span in (spans.outside_spans(donor) - donor.mtp_tensors, runs[0]), (donor.mtp_tensors, last):
        lacking = (
            one.checkpoint for one in span.members if not set(map(names.bare, stored)) <= one.checkpoint.tensors.keys()
        )
        if other := next(lacking, None):
            warn(f"{other.name} lacks tensors such as {min(stored)}, so the result has those of {donor.name} unmerged.")
        for source in sorted(stored):
            name, position = source, 0.0
            if (place := names.in_layer(source)) and names.bare(place.stack) == stack:
                name, position = f"{place.stack}.{place.layer + added}.{place.rest}", 1.0
            elif place and source in donor.towers:
                position = place.layer / max(len(donor.stacks[names.bare(place.stack)]) - 1, 1)
            if other:
                yield TensorMerge(name, Stored(donor, source), [], [], {})
            else:
                yield _step(spans, span, name, [source] * len(span.members), position)


def _warn_of_differences(spans: Spans) -> None:
    donor = spans.donor
    for other in spans.checkpoints.opened.values():
        if other.mtp_tensors and not donor.mtp_tensors:
            warn(f"{donor.name} has no multi-token head, so that of {other.name} is left out.")
        if other.text_config is not other.config and donor.text_config is donor.config:
            warn(f"{donor.name} has no towers, so those of {other.name} are left out.")


def _step(spans: Spans, span: LayerSpan, name: str, sources: list[str], position: float) -> TensorMerge:
    method, base, models, each, keys = spans.method, None, [], [], []
    for member, source in zip(span.members, sources, strict=True):
        stored = Stored(member.checkpoint, member.checkpoint.find(source))
        if member.checkpoint is span.base:
            base = stored
        else:
            values, origins = resolve(method.per_model, [member.level, *span.levels], source, position)
            models.append(stored)
            each.append(values)
            keys.append(origins)
    if base and not models and span.key[-1] == "sources":
        return TensorMerge(name, base, [], [], {})
    if span.base and not base:
        message = "must list the base earlier: the head takes only as many sources as the first slice has."
        raise ConfigError(message, dotted(span.key))
    if not method.fewest <= len(models) <= (method.most or len(models)):
        wanted = f"{'exactly' if method.most else 'at least'} {method.fewest}{' beside the base' if base else ''}"
        raise ConfigError(
            f"gives {name} {len(models)} inputs, and {spans.recipe.merge_method} takes {wanted}.", dotted(span.key)
        )
    shared, shared_keys = resolve(method.shared, span.levels, name, position)
    try:
        method.check(each, shared)
    except Refusal as refusal:
        key = (shared_keys if refusal.model is None else keys[refusal.model])[refusal.parameter]
        raise ConfigError(f"{refusal} (at {name}).", dotted(key)) from None
    return TensorMerge(name, base, models, each, shared)
