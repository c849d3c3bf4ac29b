"""What the heads over labels share, whether they score a sequence or each token."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.layers.dropout import Dropout
from elm.layers.ffn.mlp import ACTIVATIONS
from elm.layers.inputs import Inputs
from elm.layers.linear import Linear
from elm.layers.norm import normed, optional_norm
from elm.models.causal_lm import LogitsOutput
from elm.models.description import Description
from elm.models.transformer import Transformer
from elm.ops.runtime import Runtime


class HeadLayer(Linear):
    """A layer of a head. It trains in full beside an adapter, so it is always stored in fp32."""

    quantizable = False

    def __init__(self, inputs: int, outputs: int, runtime: Runtime, *, std: float, bias: bool) -> None:
        super().__init__(inputs, outputs, (None, "embed"), _in_fp32(runtime), std=std, bias=bias)
        self.runtime = runtime


class Classifier(Transformer):
    """A subclass adds the last layer, and implements `read_out`."""

    def __init__(self, description: Description, runtime: Runtime, *, pooler: bool) -> None:
        super().__init__(description, runtime)
        hidden, head = description.spec.hidden_size, description.spec.head
        self.pooler: HeadLayer | None = nnx.data(self.head_layer(hidden, bias=head.pooler_bias) if pooler else None)
        self.pooler_norm = optional_norm(head.pooler_norm, hidden, _in_fp32(runtime))

    def head_layer(self, outputs: int, *, bias: bool) -> HeadLayer:
        spec = self.description.spec
        return HeadLayer(spec.hidden_size, outputs, self.runtime, std=spec.init_std, bias=bias)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, token_type_ids: ArrayLike | None = None
    ) -> Any:
        """Return `logits` for each sequence or each token, or `start_logits` and `end_logits` for question answering.

        Example:
            label = model.labels[model(**tokenizer(["Good"], return_tensors="np")).logits[0].argmax()]
        """
        return self.as_output(_scores(self, self.as_inputs(input_ids, attention_mask, token_type_ids)))

    def as_output(self, logits: Array) -> tuple[Array, ...]:
        return LogitsOutput(logits)

    def scores(self, inputs: Inputs) -> Float[Array, "batch ... labels"]:
        """Return the logits of rows that hold one sequence each."""
        return self.read_out(self.forward(inputs).hidden, inputs)

    def read_out(self, hidden: Float[Array, "batch seq embed"], inputs: Inputs) -> Float[Array, "batch ... labels"]:
        raise NotImplementedError

    def through_head(self, name: str, x: Float[Array, "batch ... embed"], inputs: Inputs) -> Array:
        """Apply the pooler, if there is one, and then the last layer, which has this `name`."""
        dropout = Dropout(self.runtime, inputs)
        if self.pooler is not None:
            activation = ACTIVATIONS[str(self.description.spec.head.pooler_activation)]
            x = normed(activation(self.pooler.in_fp32(dropout("pooler", x))), self.pooler_norm)
        return getattr(self, name).in_fp32(dropout(name, x))


def _in_fp32(runtime: Runtime) -> Runtime:
    return replace(runtime, param_dtype=np.dtype(np.float32))


@jax.jit
def _scores(model: Classifier, inputs: Inputs) -> Array:
    return model.scores(inputs)
