"""Planning a merge: the recipe as spans of layers, then each output tensor with its inputs and parameters.

Planning finds the recipe's errors, and reads no tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from elm.config.document import Key, dotted
from elm.config.validation import suggestion
from elm.console import warn
from elm.errors import CheckpointError, ConfigError
from elm.merging import names
from elm.merging.inputs import MergeInput, MergeInputs
from elm.merging.methods import METHODS
from elm.merging.operands import Method, ParameterError, Values
from elm.merging.recipe import Level, Module, Parameters, Recipe, Slice, resolve


@dataclass(frozen=True)
class Member:
    checkpoint: MergeInput
    start: int
    level: Level


@dataclass(frozen=True)
class LayerSpan:
    key: Key
    members: list[Member]
    base: MergeInput | None
    """None if there is no base, or if the method treats it as an ordinary input."""
    length: int
    levels: list[Level]
    """The parameters of the slice, the module and the file."""


class Spans:
    """`stacks` has the spans of each stack of layers. The `donor` gives the result its config and tokenizer."""

    def __init__(self, recipe: Recipe, checkpoints: MergeInputs) -> None:
        if recipe.merge_method not in METHODS:
            hint = suggestion(recipe.merge_method, METHODS) or f" The methods are {', '.join(METHODS)}."
            raise ConfigError(f"{recipe.merge_method} is not a method.{hint}", "merge_method")
        self.recipe, self.checkpoints = recipe, checkpoints
        self.method: Method = METHODS[recipe.merge_method]
        self.levels: dict[Key, Level] = {}
        first = next(iter(recipe.modules.values())) if recipe.modules else recipe
        listed = first.slices[0].sources if first.slices else first.models or []
        self.donor = checkpoints[recipe.base_model or listed[0].model]
        if not self.donor.stacks:
            raise CheckpointError(f"{self.donor.name} has no numbered layers among its tensors.")
        self.stacks = {stack: self._spans(stack, *module) for stack, module in self._modules().items()}

    def outside_spans(self, checkpoint: MergeInput) -> set[str]:
        """Return the tensors that no span covers: a multi-token head, and towers unless `modules` names them."""
        return checkpoint.mtp_tensors if self.recipe.modules else checkpoint.mtp_tensors | checkpoint.towers

    def _modules(self) -> dict[str, tuple[Key, Module]]:
        recipe = self.recipe
        towers = {names.module_of(name) for name in self.outside_spans(self.donor) & self.donor.towers}
        stacks = [stack for stack in self.donor.stacks if names.module_of(stack) not in towers]
        named = {stack: names.module_of(stack) if len(stacks) > 1 else "default" for stack in stacks}
        wanted = ", ".join(dict.fromkeys(named.values()))
        if recipe.modules:
            if set(recipe.modules) != set(named.values()):
                raise ConfigError(f"must name exactly the modules of {self.donor.name}: {wanted}.", "modules")
            return {stack: (("modules", name), recipe.modules[name]) for stack, name in named.items()}
        if recipe.slices and len(stacks) > 1:
            raise ConfigError(f"is ambiguous in a model with several stacks. Put it under modules: {wanted}.", "slices")
        return dict.fromkeys(stacks, ((), recipe))

    def _spans(self, stack: str, key: Key, module: Module) -> list[LayerSpan]:
        levels = [self._level(key, module.parameters), self._level((), self.recipe.parameters)]
        if module.slices:
            return [
                self._slice(stack, (*key, "slices", str(index)), entry, levels)
                for index, entry in enumerate(module.slices)
            ]
        key = (*key, "models")
        members = [
            Member(self.checkpoints[entry.model], 0, self._level((*key, str(index)), entry.parameters))
            for index, entry in enumerate(module.models or [])
        ]
        if self.recipe.base_model and self.donor not in (member.checkpoint for member in members):
            members.append(Member(self.donor, 0, self._level(("base_model",), None)))
        length = len(self.donor.stacks[stack])
        for member in members:
            if (count := len(member.checkpoint.stacks.get(stack, ()))) != length:
                raise CheckpointError(
                    f"{member.checkpoint.name} has {count} layers in `{stack}`, but {self.donor.name} has {length}. "
                    "Models of one architecture but of different depths merge through `slices`."
                )
        return [self._span(key, members, self.recipe.base_model, length, levels)]

    def _slice(self, stack: str, key: Key, given: Slice, levels: list[Level]) -> LayerSpan:
        members, length = [], given.sources[0].layer_range[1] - given.sources[0].layer_range[0]
        for index, source in enumerate(given.sources):
            place, checkpoint = (*key, "sources", str(index)), self.checkpoints[source.model]
            (start, stop), count = source.layer_range, len(checkpoint.stacks.get(stack, ()))
            if not start <= stop <= count:
                message = f"must lie within [0, {count}], the layers of {checkpoint.name}."
                raise ConfigError(message, dotted((*place, "layer_range")))
            if stop - start != length:
                message = f"has {stop - start} layers, but the slice's first source has {length}."
                raise ConfigError(message, dotted((*place, "layer_range")))
            members.append(Member(checkpoint, start, self._level(place, source.parameters)))
        base = given.base_model or self.recipe.base_model
        return self._span((*key, "sources"), members, base, length, [self._level(key, given.parameters), *levels])

    def _span(
        self, key: Key, members: list[Member], base_name: str | None, length: int, levels: list[Level]
    ) -> LayerSpan:
        listed = [member.checkpoint for member in members]
        if twice := next((checkpoint for checkpoint in listed if listed.count(checkpoint) > 1), None):
            raise ConfigError(f"lists {twice.name} twice. Keep one.", dotted(key))
        if base_name is None and self.method.base == "required":
            raise ConfigError(f"is required by {self.recipe.merge_method}.", "base_model")
        base = self.checkpoints[base_name] if base_name and self.method.base != "ordinary" else None
        if base and base not in listed:
            raise ConfigError(f"must list the base, {base.name}, with its layer_range.", dotted(key))
        return LayerSpan(key, members, base, length, levels)

    def _level(self, key: Key, given: Parameters) -> Level:
        if key not in self.levels:
            self.levels[key] = Level(key, given, [*self.method.per_model, *self.method.shared])
        return self.levels[key]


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
    """The inputs other than the base. Empty if a slice holds only the base."""
    per_model: list[Values]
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
        if other := next(
            (member.checkpoint for member in last.members if name not in member.checkpoint.modules.tensors), None
        ):
            warn(f"{other.name} lacks {name}, so the result has that of {spans.donor.name} unmerged.")
            steps.append(TensorMerge(name, Stored(spans.donor, name), [], [], {}))
        else:
            steps.append(_step(spans, last, name, [name] * len(last.members), 0.0))
    return _checked(steps, aligns_tokens=False)


def _checked(steps: list[TensorMerge], aligns_tokens: bool) -> list[TensorMerge]:
    for step in steps:
        first, skipped = step.inputs[0], int(aligns_tokens and step.has_token_rows)
        if other := next((stored for stored in step.inputs if stored.shape[skipped:] != first.shape[skipped:]), None):
            only_rows = step.has_token_rows and other.shape[1:] == first.shape[1:]
            raise CheckpointError(
                f"{first.name} has the shape {list(first.shape)} in {first.checkpoint.name}, but {list(other.shape)} "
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
        for offset in range(span.length):
            position = offset / (span.length - 1) if span.length > 1 else 1.0
            layers = [member.checkpoint.stacks[stack][member.start + offset] for member in span.members]
            for rest in sorted({place.rest for places in layers for place in places}):
                sources = [f"{stored_stack}.{member.start + offset}.{rest}" for member in span.members]
                yield _step(spans, span, f"{stored_stack}.{layer}.{rest}", sources, position)
            layer += 1
    for name in _outside_layers(spans, stack, last, before=False):
        yield _step(spans, last, name, [name] * len(last.members), 0.0)


def _outside_layers(spans: Spans, stack: str, span: LayerSpan, *, before: bool) -> list[str]:
    """Return the tensors before the layers (embeddings) or after them (final norm, lm_head) in the span's models."""
    stored: dict[str, str] = {}
    for member in span.members:
        outside = spans.outside_spans(member.checkpoint)
        stored |= {bare: name for bare, name in member.checkpoint.tensors.items() if name not in outside}
    # What belongs to no stack's module, such as a shared embedding, goes with the decoder.
    owners = {names.module_of(other): other for other in spans.stacks}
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
            member.checkpoint
            for member in span.members
            if not set(map(names.bare, stored)) <= member.checkpoint.tensors.keys()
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
    method, base, models, per_model, keys = spans.method, None, [], [], []
    for member, source in zip(span.members, sources, strict=True):
        stored = Stored(member.checkpoint, member.checkpoint.find(source))
        if member.checkpoint is span.base:
            base = stored
        else:
            values, origins = resolve(method.per_model, [member.level, *span.levels], source, position)
            models.append(stored)
            per_model.append(values)
            keys.append(origins)
    if base and not models and span.key[-1] == "sources":
        return TensorMerge(name, base, [], [], {})
    if span.base and not base:
        message = "must list the base earlier: the head takes only as many sources as the first slice has."
        raise ConfigError(message, dotted(span.key))
    if not method.fewest <= len(models) <= (method.most or len(models)):
        wanted = f"{'exactly' if method.most else 'at least'} {method.fewest}{' beside the base' if base else ''}"
        raise ConfigError(
            f"gives {name} {len(models)} inputs, but {spans.recipe.merge_method} takes {wanted}.", dotted(span.key)
        )
    shared, shared_keys = resolve(method.shared, span.levels, name, position)
    try:
        method.check(per_model, shared)
    except ParameterError as error:
        key = (shared_keys if error.model is None else keys[error.model])[error.parameter]
        raise ConfigError(f"{error} (at {name}).", dotted(key)) from None
    return TensorMerge(name, base, models, per_model, shared)
