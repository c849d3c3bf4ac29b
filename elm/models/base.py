"""What models of every task have in common, and a model's weights by name."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from elm.config import TrainerConfig
from elm.errors import CheckpointError, DataError
from elm.files import expand_home
from elm.layers.inputs import Inputs
from elm.layers.linear import Embedding
from elm.layers.weights import Buffer, Saved, named_weights, weight_sharding
from elm.models.description import Description
from elm.models.parameters import Parameter, Part, parameters_of, parts_of
from elm.models.vision import MODULE
from elm.ops.runtime import Runtime
from elm.parallel.mesh import Axes, Layout

VOCABULARY_MODULES = ("embedding", "head", "per_layer.table")


def rounded_up(length: int, least: int = 32) -> int:
    """Round up to a power of two, so that few shapes are compiled."""
    return max(1 << (length - 1).bit_length(), least)


def padded_batch(rows: Sequence[Sequence[int]]) -> Inputs:
    """Pad the rows on the right, and add empty rows up to a power of two."""
    arrays: Any = np.zeros((2, 1 << (len(rows) - 1).bit_length(), rounded_up(max(map(len, rows)))), np.int32)
    ids, mask = arrays
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    return Inputs(ids, (mask.cumsum(-1, np.int32) - 1).clip(0), mask)


@dataclass(frozen=True)
class Exporter:
    """What `save_pretrained` calls. All exporters compare equal, so that models share their compiled programs."""

    write: Callable[["Model", Path], object] = field(compare=False)


class Model(nnx.Module):
    """A Flax NNX module for one task, as `elm.build_model` returns it.

    Calling it takes the arguments of the transformers model for the same task, and returns a named tuple of fp32
    arrays such as `logits`. It may be passed through `jax.jit` and `jax.grad`.

    Example:
        model = elm.build_model("HuggingFaceTB/SmolLM2-135M")
        logits = model([[1, 504, 2455]]).logits
    """

    def __init__(self, description: Description, runtime: Runtime) -> None:
        self.description = description
        self.runtime = runtime
        self.saved_modules: tuple[str, ...] = ()
        """The Hugging Face paths of the modules that its adapter holds in full."""
        self.train_vision: bool | str = False
        """As `trainer.train_vision`."""
        self.exporter: Exporter | None = None

    if TYPE_CHECKING:  # Each task's model has its own arguments.

        def __call__(self, *arguments: Any, **options: Any) -> Any: ...

    @property
    def task(self) -> str:
        """The task's name, such as `causal-lm`."""
        return self.description.task.name

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, in the order of its outputs."""
        return self.description.labels

    @property
    def has_vocabulary_head(self) -> bool:
        return self.description.generates

    @property
    def tied_table(self) -> Embedding | None:
        """The embeddings, if they are also the `lm_head`."""
        return getattr(self, "embedding", None) if self.description.has_tied_head else None

    def head_parts(self) -> list[Part]:
        """Return the layers that a checkpoint made for another task may lack."""
        return [part for part in self.parts() if part.name in self.description.task.head]

    def is_frozen(self, path: str) -> bool:
        """Whether the module or weight at this path is in a part of the vision tower that does not train."""
        frozen = {False: f"{MODULE}.", "projector": f"{MODULE}.tower."}.get(self.train_vision)
        return self.description.wrapper is not None and frozen is not None and path.startswith(frozen)

    def probe(self) -> dict[str, Any]:
        """Return the arguments of a small call, with which an export is compared with its model."""
        spec = self.description.spec
        # A reward model has one logit in a row, which may by chance be near 0.
        shape = 8 if self.description.labels else 1, min(16, spec.max_positions)
        return {"input_ids": np.random.default_rng(0).integers(spec.vocab_size, size=shape)}

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write a Hugging Face folder with the tokenizer. It must be new or empty.

        Any adapter is merged in and packed weights are unpacked, so that transformers loads it.

        Example:
            elm.build_model("runs/sft/adapter").save_pretrained("merged")
        """
        if self.exporter is None:
            raise CheckpointError("This model has no weights to save. Build one with elm.build_model.")
        self.exporter.write(self, expand_home(folder))

    def vocabulary_parts(self) -> list[Part]:
        """Return the embeddings and `lm_head`, which have a row for each token."""
        return [part for part in self.parts() if part.name in VOCABULARY_MODULES]

    def set_runtime(self, **changes: Any) -> None:
        runtime = replace(self.runtime, **changes)
        self.set_attributes(runtime=runtime, raise_if_not_found=False)

    def parts(self) -> Iterator[Part]:
        return parts_of(self, self.description)

    def parameters(self) -> Iterator[Parameter]:
        return parameters_of(self, self.description)

    def as_inputs(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None, token_type_ids: ArrayLike | None = None
    ) -> Inputs:
        """Check and convert a caller's batch, which may be padded on either side."""
        spec = self.description.spec
        if not isinstance(input_ids, jax.core.Tracer):
            input_ids = np.asarray(input_ids)
            if input_ids.ndim != 2 or input_ids.size == 0 or input_ids.dtype.kind not in "iu":
                found = f"{input_ids.dtype} {list(input_ids.shape)}"
                raise DataError(f"input_ids must be integers of shape [batch, length], not {found}.")
            if (outside := input_ids[(input_ids < 0) | (input_ids >= spec.vocab_size)]).size:
                raise DataError(f"The token id {outside[0]} is outside the model's vocabulary of {spec.vocab_size}.")
        ids = jnp.asarray(input_ids, jnp.int32)
        mask = jnp.ones_like(ids) if attention_mask is None else jnp.asarray(attention_mask, jnp.int32)
        if mask.shape != ids.shape:
            raise DataError(f"attention_mask has the shape {mask.shape}, but input_ids has {ids.shape}.")
        if attention_mask is not None and not isinstance(mask, jax.core.Tracer):
            if not np.isin(mask, (0, 1)).all():
                raise DataError("attention_mask must be 1 for tokens and 0 for padding.")
            if (np.diff(np.asarray(mask), prepend=0) == 1).sum(-1).max() > 1:
                raise DataError("attention_mask has a gap between tokens. Pad at the left or the right only.")
        if spec.embedding.first_position is not None and ids.shape[1] > spec.max_positions:
            raise DataError(f"input_ids has {ids.shape[1]} columns, but the model has {spec.max_positions} positions.")
        return Inputs(ids, (mask.cumsum(-1) - 1).clip(0), mask, self._token_types(token_type_ids, ids.shape))

    def _token_types(self, token_type_ids: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
        if token_type_ids is None:
            return None
        types, count = jnp.asarray(token_type_ids, jnp.int32), max(self.description.spec.embedding.token_types, 1)
        outside = not isinstance(types, jax.core.Tracer) and not np.isin(types, range(count)).all()
        if outside or types.shape != shape:
            raise DataError(f"token_type_ids must have the shape of input_ids, and values from 0 to {count - 1}.")
        return types


AnyModel = TypeVar("AnyModel", bound=Model)


def shallow_copy(model: AnyModel) -> AnyModel:
    """Return new modules and variables that share the model's arrays."""
    return jax.tree.map(lambda leaf: leaf, model)


Weights = dict[str, Any]


def weights_of(model: Model) -> Weights:
    return {name: weight.get_value() for name, weight in named_weights(model)}


def assign(model: Model, weights: Weights) -> Model:
    for name, weight in named_weights(model):
        if name in weights:
            weight.set_value(weights[name])
    return model


def with_weights(model: Model, weights: Weights) -> Model:
    """Return a copy of the model's structure that holds `weights` instead of its current ones."""
    return assign(shallow_copy(model), weights)


def trained_axes(model: Model, config: TrainerConfig) -> dict[str, Axes]:
    """Return the names and logical axes of the trainable weights. A classifier's head trains under LoRA too."""
    kind = nnx.Param if config.lora is None else (nnx.LoRAParam, Saved)
    head = model.description.task.head
    return {
        name: weight.axes
        for name, weight in named_weights(model)
        if not isinstance(weight, Buffer) and not model.is_frozen(name)
        if isinstance(weight, kind) or name.partition(".")[0] in head
    }


def shards(model: Model, layout: Layout) -> list[tuple[str, int, int]]:
    """List each array's weight name, its number of values on one device, and the bytes of each value."""
    return [
        (name, math.prod(weight_sharding(weight, layout).shard_shape(part.shape)), part.dtype.itemsize)
        for name, weight in named_weights(model)
        for part in jax.tree.leaves(weight)
    ]


def weight_bytes(model: Model, layout: Layout) -> int:
    return sum(count * size for _, count, size in shards(model, layout))
