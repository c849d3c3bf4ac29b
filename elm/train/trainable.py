"""Which weights train."""

from collections.abc import Collection

from flax import nnx

from elm.config import TrainerConfig
from elm.layers.weights import Buffer, Saved, named_weights
from elm.models.base import Model
from elm.parallel.layout import Axes


def trained_axes(model: Model, config: TrainerConfig) -> dict[str, Axes]:
    """The names and logical axes of the weights that train. A classifier's head does under LoRA too."""
    kind = nnx.Param if config.lora is None else (nnx.LoRAParam, Saved)
    head: Collection[str] = getattr(model, "head_weights", tuple)()
    trainable = ((name, weight) for name, weight in named_weights(model) if not isinstance(weight, Buffer))
    trainable = ((name, weight) for name, weight in trainable if not model.description.is_frozen(name))
    return {name: weight.axes for name, weight in trainable if isinstance(weight, kind) or name in head}
