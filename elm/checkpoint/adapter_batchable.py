"""Which adapters can share a batch: those that only add low-rank products to the linear layers of the blocks."""

from elm.checkpoint.adapted_base import changes_to_base
from elm.checkpoint.adapter_factors import PlainFactors
from elm.checkpoint.adapter_folder import TASK_TYPES, open_adapter_for
from elm.checkpoint.adapter_tensors import TOKEN_ROWS, factor_name, name_in_base
from elm.checkpoint.source import TensorSource
from elm.data.new_tokens import TOKENS_FILE
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.layers.linear import Linear, Matrix
from elm.layers.moe import ExpertMatrices
from elm.models.base import Model
from elm.models.parameters import Part


def open_batchable(model: Model, repository: Repository) -> PlainFactors:
    """The adapter's factors. It is refused unless each tensor belongs to a layer that can take a bank."""
    name, description = repository.name, model.description
    config, source = open_adapter_for(repository, description)
    if (task := config.get("task_type")) not in (None, TASK_TYPES[model.task]):
        raise CheckpointError(f"{name} is an adapter for {task}, and the model is {model.task}.")
    if config.get("use_dora"):
        raise _cannot_batch(name, "sets use_dora")
    if repository.read_optional_json(TOKENS_FILE) or any(tensor.endswith(TOKEN_ROWS) for tensor in source.tensors):
        raise _cannot_batch(name, "has new or trained tokens")
    factors = PlainFactors(model, source, config)
    for part in (part for part in model.parts() if isinstance(part.module, Matrix)):
        paths = factors.find(part)
        if paths and (obstacle := _obstacle(model, part)) and not _is_untrained_tower(model, paths, source):
            raise _cannot_batch(name, f"adapts {obstacle} ({paths[0]})")
    whole = set(map(name_in_base, changes_to_base(source, description)))
    if replaced := sorted(whole.intersection(tensor for each in model.parameters() for tensor in each.tensors)):
        raise _cannot_batch(name, f"holds {replaced[0]} whole, as modules_to_save and bias do")
    if left := sorted(source.tensors.keys() - factors.used):
        raise CheckpointError(f"{name} holds {left[0]}, which adapts no layer of {description.repository.name}.")
    if not factors.used:
        raise CheckpointError(f"{name} has no factors for {description.repository.name}.")
    return factors


def batchable_parts(model: Model) -> list[Part]:
    return [part for part in model.parts() if _obstacle(model, part) is None]


def _obstacle(model: Model, part: Part) -> str | None:
    if model.description.is_in_tower(part.paths[0]):
        return "a vision tower"
    if part.layers is None:
        return "the token table, the head or another layer outside the blocks"
    if isinstance(part.module, ExpertMatrices):
        return "experts"
    if not isinstance(part.module, Linear):
        return "a router or a gate"
    # Generation folds this weight into the queries, and never multiplies a token by it.
    return "latent attention's expansion" if part.name.endswith(".kv_b_proj") else None


def _is_untrained_tower(model: Model, paths: list[str], source: TensorSource) -> bool:
    """Training on text alone leaves a tower's B factors at zero."""
    names = (factor_name(path, "B") for path in paths)
    is_zero = (name in source.tensors and not source.read(name).any() for name in names)
    return model.description.is_in_tower(paths[0]) and all(is_zero)


def _cannot_batch(name: str, what: str) -> CheckpointError:
    return CheckpointError(f"{name} {what}, and so cannot share a batch. Serve it by itself, as model.adapter.")
