"""A model's weights, matched to the tensors of a Hugging Face checkpoint."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from elm.layers.linear import Linear
from elm.layers.stack import LayerStack, stacked_runs
from elm.layers.weights import stack_shape
from elm.models.description import Description
from elm.models.rules import Rule, Transpose


class Part(NamedTuple):
    """A module that has a `weight`, with its Hugging Face path for each layer and expert that it stacks."""

    module: Any
    paths: tuple[str, ...]
    name: str
    """Its path in elm, with `{layer}` for the layer's number."""
    layers: tuple[int, ...] | None

    def places(self) -> Iterator[tuple[tuple[int, ...], str]]:
        """Yield each index in the stacked weight with its path."""
        return zip(np.ndindex(stack_shape(self.module.weight)), self.paths, strict=True)


class Parameter(NamedTuple):
    """Any array of the base model, with a name for each layer and expert that it stacks."""

    module: Any
    attribute: str
    names: tuple[str, ...]
    rules: Mapping[str, Rule]
    """The rule, by name, for each tensor that is not stored as elm holds it. Each rule names its tensor."""
    name: str
    """Its path in elm, with `{layer}` for the layer's number."""
    layers: tuple[int, ...] | None

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self.module, self.attribute)

    @property
    def tensors(self) -> list[str]:
        """The names under which it is stored, unless it is packed."""
        return [str(self.rules[name].tensor) if name in self.rules else name for name in self.names]


def parts_of(root: nnx.Module, description: Description) -> Iterator[Part]:
    for name, layers, module in _modules(root):
        if hasattr(module, "weight"):
            template = description.hugging_face_path(name)
            paths = tuple(template.format(**place) for place in _places(module.weight, layers))
            yield Part(module, paths, name, layers)


def parameters_of(root: nnx.Module, description: Description) -> Iterator[Parameter]:
    for module_name, layers, module in _modules(root):
        for attribute, variable in vars(module).items():
            if not isinstance(variable, nnx.Param) or isinstance(variable, nnx.LoRAParam):
                continue
            name = f"{module_name}.{attribute}"
            template, rule = description.hugging_face_path(name), description.rule(name)
            if description.spec.transposed and attribute == "weight" and layers and isinstance(module, Linear):
                rule = Rule((Transpose(),))
            places, rules = _places(variable, layers), {}
            for place in places if rule else ():
                assert rule is not None
                tensor = description.in_checkpoint(rule.tensor or template).format(**place)
                expert_rule = rule.for_expert(place["expert"], places[-1]["expert"] + 1)
                rules[template.format(**place)] = replace(expert_rule, tensor=tensor)
            yield Parameter(module, attribute, tuple(template.format(**place) for place in places), rules, name, layers)


def layer_stacks(root: nnx.Module) -> dict[str, LayerStack]:
    """Return the model's layer stacks, by their paths in elm."""
    return {path.rpartition(".runs.")[0]: stack for path, (stack, _) in stacked_runs(root).items()}


def split_runs(root: nnx.Module, description: Description, chosen: Collection[str]) -> None:
    """Restack the layers so that each array has only tensors among the `chosen`, or none of them."""
    labels: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for parameter in parameters_of(root, description):
        if parameter.layers is None:
            continue
        firsts = parameter.names[:: len(parameter.names) // len(parameter.layers)]
        taken = [layer for layer, name in zip(parameter.layers, firsts, strict=True) if name in chosen]
        for layer in taken if len(taken) < len(firsts) else ():
            labels[parameter.name.partition(".{layer}")[0]][layer].add(parameter.name)
    stacks = layer_stacks(root)
    for path, by_layer in labels.items():
        stacks[path].regroup([frozenset(by_layer[layer]) for layer in range(len(stacks[path].blocks))])


def _modules(root: nnx.Module) -> Iterator[tuple[str, tuple[int, ...] | None, Any]]:
    """Yield each module with its path and its run's layers. In the path, `{layer}` stands for the run."""
    runs = stacked_runs(root)
    for path, module in nnx.iter_modules(root):
        names, layers = list(map(str, path)), None
        if "runs" in path[:-1]:
            index = path.index("runs")
            layers = runs[".".join(names[: index + 2])][1]
            names[index : index + 2] = ["{layer}"]
        yield ".".join(names), layers, module


def _places(variable: nnx.Variable, layers: tuple[int, ...] | None) -> list[dict[str, Any]]:
    experts = range(stack_shape(variable)[-1] if "experts" in variable.axes else 1)
    return [{"layer": layer, "expert": expert} for layer in layers or [None] for expert in experts]
