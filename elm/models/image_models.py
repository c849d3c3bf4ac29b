"""Models that give one result for an image: its class, or an embedding to compare with a text's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.data.media.images import SquareFormat
from elm.errors import DataError
from elm.layers.encoders import AttentionPool
from elm.layers.inputs import Inputs, Patches
from elm.layers.linear import Linear
from elm.layers.weights import declare
from elm.models.base import Model
from elm.models.causal_lm import LogitsOutput
from elm.models.classifier import HeadLayer
from elm.models.description import Description
from elm.models.embedder import unit_length
from elm.models.transformer import Forward, Transformer
from elm.models.vision_language import VisionEncoder
from elm.ops.runtime import Runtime


class DualOutput(NamedTuple):
    """The embeddings have unit length. A field is None if its inputs were not given."""

    text_embeds: Array | None
    image_embeds: Array | None
    logits_per_image: Array | None


class ImageClassifier(Model):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        assert description.vision is not None
        spec = description.spec
        self.vision = VisionEncoder(description.vision, runtime)
        self.classifier = HeadLayer(spec.hidden_size, len(description.labels), runtime, std=spec.init_std, bias=True)

    def __call__(self, pixel_values: ArrayLike) -> LogitsOutput:
        """Return `logits` of shape [batch, labels], for the image processor's `pixel_values`.

        Example:
            label = model.labels[model(pixel_values).logits[0].argmax()]
        """
        return LogitsOutput(image_results(self, _patches(self.vision, pixel_values)))

    def forward(self, inputs: Inputs, *, remat: bool = False) -> Forward:
        assert inputs.patches is not None
        return Forward(self.vision.tower(inputs.patches, remat=remat, dropout_keys=inputs.dropout_keys)[0], None, 0.0)

    def read_out(
        self, hidden: Float[Array, "batch seq embed"], _: Inputs | None = None
    ) -> Float[Array, "batch labels"]:
        return self.classifier.in_fp32(hidden[:, 0])

    def of_images(self, patches: Patches) -> Float[Array, "batch labels"]:
        return self.read_out(self.vision.tower(patches)[0])

    def probe(self) -> dict[str, Any]:
        form = self.vision.vision.form
        assert isinstance(form, SquareFormat)
        return {"pixel_values": np.random.default_rng(0).normal(size=(2, 3, form.image_size, form.image_size))}


class Similarity(nnx.Module):
    def __init__(self, bias: bool) -> None:
        self.scale = declare((), jnp.float32, (), "ones")
        self.bias = nnx.data(declare((), jnp.float32, (), "zeros") if bias else None)

    def __call__(self, images: Array, texts: Array) -> Float[Array, "images texts"]:
        logits = jnp.matmul(images, texts.T, precision="highest") * jnp.exp(self.scale.get_value())
        return logits if self.bias is None else logits + self.bias.get_value()


class DualEncoder(Transformer):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        vision, spec = description.vision, description.spec
        assert vision is not None and vision.readout is not None
        self.readout, axes = vision.readout, (None, "embed")
        pools, size = self.readout.end_id is None, self.readout.size
        self.vision = VisionEncoder(vision, runtime)
        self.text_head = Linear(spec.hidden_size, size, axes, runtime, std=spec.init_std, bias=pools)
        self.image_head: Any = (
            AttentionPool(vision.tower, runtime)
            if pools
            else Linear(vision.tower.hidden_size, size, axes, runtime, std=spec.init_std)
        )
        self.similarity = Similarity(bias=pools)

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        pixel_values: ArrayLike | None = None,
    ) -> DualOutput:
        """Embed texts, images or both. With both, also return their scaled similarities.

        Example:
            best_text = model(input_ids, attention_mask, pixel_values).logits_per_image.argmax(1)
        """
        if input_ids is None and pixel_values is None:
            raise DataError("Give input_ids, pixel_values or both.")
        texts = None if input_ids is None else text_vectors(self, self.as_inputs(input_ids, attention_mask))
        images = None if pixel_values is None else image_results(self, _patches(self.vision, pixel_values))
        return DualOutput(texts, images, None if texts is None or images is None else self.similarity(images, texts))

    def of_texts(self, inputs: Inputs) -> Float[Array, "batch size"]:
        hidden = self.forward(inputs).hidden
        real = inputs.segment_ids != 0
        last = (real * jnp.arange(real.shape[1])).argmax(1)
        is_end = real & (inputs.ids == (-1 if self.readout.end_id is None else self.readout.end_id))
        places = jnp.where(is_end.any(1), is_end.argmax(1), last)
        return unit_length(self.text_head.in_fp32(jnp.take_along_axis(hidden, places[:, None, None], axis=1)[:, 0]))

    def of_images(self, patches: Patches) -> Float[Array, "batch size"]:
        hidden = self.vision.tower(patches)[0]
        return unit_length(
            self.image_head(hidden) if self.readout.end_id is None else self.image_head.in_fp32(hidden[:, 0])
        )


def _patches(vision: VisionEncoder, pixel_values: ArrayLike) -> Patches:
    return vision.pack([[tile] for tile in vision.vision.form.tiles({"pixel_values": np.asarray(pixel_values)})])


@jax.jit
def image_results(model: ImageClassifier | DualEncoder, patches: Patches) -> Array:
    return model.of_images(patches)


@jax.jit
def text_vectors(model: DualEncoder, inputs: Inputs) -> Array:
    return model.of_texts(inputs)
