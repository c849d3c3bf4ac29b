"""A decoder with a head over the vocabulary."""

from typing import NamedTuple

import jax
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.layers.linear import Embedding, Linear
from elm.layers.norm import Norm
from elm.layers.stack import LayerStack
from elm.models.base import Model, Tokens
from elm.models.description import Description
from elm.ops.paged_attention import KVCache
from elm.ops.runtime import Runtime


class LogitsOutput(NamedTuple):
    logits: Array


class VocabularyHead(nnx.Module):
    """Hidden states to fp32 logits. It holds no other weights, so that a loss can take its gradient in chunks."""

    def __init__(self, projection: Linear | Embedding) -> None:
        self.projection = projection

    def __call__(self, hidden: Float[Array, "batch seq embed"]) -> Float[Array, "batch seq vocab"]:
        return self.projection.runtime.layout.constrain(self.projection.in_fp32(hidden), "batch", None, "vocab")


class CausalLM(Model):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        architecture = description.architecture
        vocab, hidden, std = architecture.vocab_size, architecture.hidden_size, architecture.init_std
        self.embedding = Embedding(vocab, hidden, runtime, std=std)
        self.layers = LayerStack(architecture, runtime)
        self.norm = Norm(hidden, architecture, runtime)
        self.head = None if architecture.tied_head else Linear(hidden, vocab, ("vocab", "embed"), runtime, std=std)

    def __call__(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> LogitsOutput:
        return LogitsOutput(_logits(self, self.as_tokens(input_ids, attention_mask)))

    def hidden_states(
        self, tokens: Tokens, cache: KVCache | None = None, *, remat: bool = False
    ) -> tuple[Float[Array, "batch seq embed"], KVCache | None]:
        """The one forward pass, for training, scoring and generation."""
        x, cache = self.layers(self.embedding(tokens.ids), tokens.positions, tokens.segment_ids, cache, remat)
        return self.norm(x), cache

    @property
    def tied_table(self) -> Embedding | None:
        return self.embedding if self.head is None else None

    def vocabulary_head(self) -> VocabularyHead:
        return VocabularyHead(self.embedding if self.head is None else self.head)


@jax.jit
def _logits(model: CausalLM, tokens: Tokens) -> Array:
    return model.vocabulary_head()(model.hidden_states(tokens)[0])
