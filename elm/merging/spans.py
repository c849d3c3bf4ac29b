"""A recipe's `models`, `slices` or `modules` in one form: runs of layers, each with its inputs."""

from dataclasses import dataclass

from elm.config.document import Key, dotted
from elm.config.validation import suggestion
from elm.errors import CheckpointError, ConfigError
from elm.merging import names
from elm.merging.inputs import MergeInput, MergeInputs
from elm.merging.methods import METHODS
from elm.merging.methods.base import Method
from elm.merging.recipe import Level, Module, Parameters, Recipe, Slice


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
    """None also where the method treats it as an ordinary input."""
    length: int
    levels: list[Level]
    """The slice's, the module's and the file's."""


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
        """Its tensors that no span covers: a multi-token head, and towers unless `modules` names them."""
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
            return [self._slice(stack, (*key, "slices", str(at)), one, levels) for at, one in enumerate(module.slices)]
        key = (*key, "models")
        members = [
            Member(self.checkpoints[one.model], 0, self._level((*key, str(at)), one.parameters))
            for at, one in enumerate(module.models or [])
        ]
        if self.recipe.base_model and self.donor not in (member.checkpoint for member in members):
            members.append(Member(self.donor, 0, self._level(("base_model",), None)))
        length = len(self.donor.stacks[stack])
        for member in members:
            if (count := len(member.checkpoint.stacks.get(stack, ()))) != length:
                raise CheckpointError(
                    f"{member.checkpoint.name} has {count} layers in `{stack}`, and {self.donor.name} has {length}. "
                    "Models of one architecture but of different depths merge through `slices`."
                )
        return [self._span(key, members, self.recipe.base_model, length, levels)]

    def _slice(self, stack: str, key: Key, given: Slice, levels: list[Level]) -> LayerSpan:
        members, length = [], given.sources[0].layer_range[1] - given.sources[0].layer_range[0]
        for at, source in enumerate(given.sources):
            place, checkpoint = (*key, "sources", str(at)), self.checkpoints[source.model]
            (start, stop), count = source.layer_range, len(checkpoint.stacks.get(stack, ()))
            if not start <= stop <= count:
                message = f"must lie within [0, {count}], the layers of {checkpoint.name}."
                raise ConfigError(message, dotted((*place, "layer_range")))
            if stop - start != length:
                message = f"has {stop - start} layers, and the slice's first source has {length}."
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
