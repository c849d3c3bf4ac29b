"""A decoder with a head over the vocabulary."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.layers.inputs import Inputs
from elm.layers.linear import Embedding, Linear
from elm.layers.spec import HeadSpec, ModelSpec
from elm.models.description import Description
from elm.models.transformer import Transformer
from elm.ops.runtime import Runtime


class LogitsOutput(NamedTuple):
    logits: Array


class VocabularyHead(nnx.Module):
    """The `lm_head`, with fp32 logits. It holds no other weights, so that a loss can take its gradient in chunks."""

    def __init__(self, projection: Linear | Embedding, spec: HeadSpec) -> None:
        self.projection = projection
        self.scale, self.cap = spec.scale, spec.soft_cap or None

    @jax.named_scope("head")
    def __call__(self, hidden: Float[Array, "batch seq embed"]) -> Float[Array, "batch seq vocab"]:
        logits = self.projection.in_fp32(hidden if self.scale == 1 else hidden * self.scale)
        logits = self.projection.runtime.layout.constrain(logits, "batch", "seq", "vocab")
        return logits if self.cap is None else self.cap * jnp.tanh(logits / self.cap)


def untied_head(spec: ModelSpec, runtime: Runtime) -> Linear | None:
    if spec.head.tied:
        return None
    return Linear(
        spec.hidden_size, spec.vocab_size, ("vocab", "embed"), runtime, std=spec.init_std, bias=spec.head.bias
    )


class CausalLM(Transformer):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        self.head = untied_head(description.spec, runtime)

    def __call__(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> LogitsOutput:
        """Return `logits` of shape [batch, seq, vocab]. The batch may be padded on either side.

        Example:
            next_token = model([[1, 504, 2455]]).logits[0, -1].argmax()
        """
        return LogitsOutput(logits_of(self, self.as_inputs(input_ids, attention_mask)))

    def vocabulary_head(self) -> VocabularyHead:
        return VocabularyHead(self.embedding if self.head is None else self.head, self.description.spec.head)


@jax.jit
def logits_of(model: CausalLM, inputs: Inputs) -> Array:
    return model.vocabulary_head()(model.forward(inputs).hidden)
