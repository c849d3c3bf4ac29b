"""Models that read images: vision-language decoders, image classifiers and dual encoders."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from elm.data import Batch
from elm.data.media.images import SquareFormat, Tile, grid_positions, tiles_by_token, tiles_in
from elm.errors import DataError
from elm.layers.encoders import AttentionPool, Projector, Tower
from elm.layers.inputs import Inputs, Patches, States
from elm.layers.linear import Linear
from elm.layers.weights import declare
from elm.models.base import Model
from elm.models.description import Description
from elm.models.embedder import unit_length
from elm.models.transformer import CausalLM, Embeddings, Forward, HeadLayer, LogitsOutput, Transformer, logits_of
from elm.models.vision import Vision
from elm.ops.runtime import Runtime
from elm.parallel.hosts import to_host

_TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")
_FEWEST_TOKENS = 16


class VisionEncoder(nnx.Module):
    def __init__(self, vision: Vision, runtime: Runtime) -> None:
        self.vision, self.runtime = vision, runtime
        self.tower = Tower(vision.tower, runtime)
        self.projectors = nnx.List([Projector(spec, runtime, vision.tower.init_std) for spec in vision.projectors])

    def __call__(self, patches: Patches, *, remat: bool = False) -> Float[Array, "rows tokens width"]:
        """Return the outputs of all projectors, concatenated."""
        rows, spec = len(patches.pixels), self.vision.tower
        if count := spec.fixed_patches:
            patches = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[2:]), patches)
        outputs = zip(self.projectors, self.tower(patches, remat=remat), strict=True)
        features = jnp.concatenate([projector(x[:, int(spec.class_token) :]) for projector, x in outputs], axis=-1)
        return features.reshape(rows, -1, features.shape[-1])

    @property
    def width(self) -> int:
        return sum(spec.sizes[-1] for spec in self.vision.projectors)

    def padded_count(self, patches: int) -> int:
        """Round tokens or tiles up to a power of two, or 1.5 times one, so that few shapes are compiled."""
        fixed = self.vision.tower.fixed_patches
        unit = fixed or self.vision.form.merge**2
        units = max(-(-patches // unit), 1 if fixed else _FEWEST_TOKENS)
        step = 1 << max((units - 1).bit_length() - 2, 0)
        return -(-units // step) * step * unit

    def pack(self, rows: Sequence[Sequence[Tile]]) -> Patches:
        count = self.padded_count(max(sum(len(tile.pixels) for tile in row) for row in rows))
        pixels: Any = np.zeros((len(rows), count, self.vision.tower.patch_values), self.runtime.dtype)
        places: Any = np.zeros((len(rows), count, 5), np.int32)
        segment_ids: Any = np.zeros((len(rows), count), np.int32)
        for row, tiles in enumerate(rows):
            end = 0
            for segment, tile in enumerate(tiles, 1):
                start, end = end, end + len(tile.pixels)
                pixels[row, start:end], places[row, start:end] = tile.pixels, tile.places
                segment_ids[row, start:end] = segment
        return Patches(pixels, places, segment_ids)

    def features(self, tiles: Sequence[Tile]) -> list[np.ndarray]:
        """Encode tiles without gradients. Each tile has a row to itself, and is cached for these weights."""
        layout, weights = self.runtime.layout, tuple(map(id, jax.tree.leaves(self)))
        missing = [tile for tile in dict.fromkeys(tiles) if weights not in tile.features]
        size, pending = layout.ways("batch"), []
        missing.sort(key=lambda tile: len(tile.pixels))
        for _, alike in groupby(missing, lambda tile: self.padded_count(len(tile.pixels))):
            group = list(alike)
            for start in range(0, len(group), size):
                chunk = group[start : start + size]
                patches = self.pack([[tile] for tile in chunk] + [[]] * (size - len(chunk)))
                pending.append((chunk, _features(self, jax.tree.map(lambda x: layout.put(x, "batch"), patches))))
        for chunk, outputs in pending:
            for tile, output in zip(chunk, to_host(outputs), strict=False):
                tile.features[weights] = output
        return [tile.features[weights] for tile in tiles]

    def as_features(self, by_token: np.ndarray) -> dict[str, np.ndarray]:
        """Return the fields of `Inputs` for a batch of `tiles_by_token`. Their shapes do not depend on the images."""
        found = [(row, *entry) for row, tiles in enumerate(by_token) for entry in tiles_in(tiles)]
        media = np.zeros((*by_token.shape, self.width), self.runtime.exchange_dtype)
        for (row, _, columns, places), output in zip(found, self.features([entry[1] for entry in found]), strict=True):
            media[row, columns] = output[places]
        index = np.where(by_token.astype(bool), np.arange(by_token.shape[1], dtype=np.int32), -1)
        return {"media": media, "media_index": index}

    def as_patches(self, by_token: np.ndarray) -> dict[str, np.ndarray]:
        """Like `as_features`, but for a forward pass that runs the tower itself, and so can train it."""
        index, rows = np.full(by_token.shape, -1, np.int32), []
        for row, found in enumerate(map(tiles_in, by_token)):
            tiles: list[Tile] = []
            for tile, columns, places in found:
                index[row, columns] = places + sum(earlier.tokens for earlier in tiles)
                tiles.append(tile)
            rows.append(tiles)
        return {f"patch_{name}": array for name, array in self.pack(rows)._asdict().items()} | {"media_index": index}


class VisionLanguageModel(CausalLM):
    def __init__(self, description: Description, runtime: Runtime) -> None:
        super().__init__(description, runtime)
        assert description.vision is not None
        self.vision = VisionEncoder(description.vision, runtime)

    def __call__(
        self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None, **images: ArrayLike | None
    ) -> LogitsOutput:
        """Return `logits`. `images` are the processor's other outputs, such as `pixel_values`, under its names.

        Example:
            logits = model(**processor(text=text, images=images, return_tensors="np")).logits
        """
        if not (arrays := {name: np.asarray(value) for name, value in images.items() if value is not None}):
            return super().__call__(input_ids, attention_mask)
        vision = self.vision.vision
        is_image = np.asarray(input_ids) == vision.form.image_id
        inputs = self.as_inputs(np.where(is_image, vision.filler_id, input_ids), attention_mask)
        if not (tiles := self._tiles(arrays, is_image)):
            return super().__call__(input_ids, attention_mask)
        by_token = tiles_by_token(is_image, tiles)
        fields = self.vision.as_patches(by_token)
        patches = Patches._make(fields[f"patch_{name}"] for name in Patches._fields)
        inputs = inputs._replace(patches=patches, media_index=jnp.asarray(fields["media_index"]))
        if vision.form.grid_positions:
            positions = np.zeros((*is_image.shape, 3), np.int32)
            mask = np.ones_like(is_image) if attention_mask is None else np.not_equal(attention_mask, 0)
            for row, real in enumerate(mask):
                grids = [tile.grid for tile, *_ in tiles_in(by_token[row])]
                positions[row, real] = grid_positions(is_image[row, real], grids)
            inputs = inputs._replace(rope_positions=jnp.asarray(positions))
        return LogitsOutput(logits_of(self, inputs))

    def forward(self, inputs: Inputs, states: States | None = None, *, remat: bool = False) -> Forward:
        if inputs.patches is not None:
            inputs = inputs._replace(media=self.vision(inputs.patches, remat=remat), patches=None)
        return super().forward(inputs, states, remat=remat)

    def embed(self, inputs: Inputs) -> Embeddings:
        if inputs.media_index is not None:
            # The image token's id may lie beyond the embeddings.
            inputs = inputs._replace(ids=jnp.where(inputs.media_index >= 0, self.vision.vision.filler_id, inputs.ids))
        return super().embed(inputs)

    def _tiles(self, arrays: Mapping[str, np.ndarray], is_image: np.ndarray) -> list[Tile]:
        form = self.vision.vision.form
        if unknown := sorted(arrays.keys() - {*form.inputs, *form.optional_inputs, *_TYPE_INPUTS}):
            cause = "elm reads no video" if "video" in unknown[0] else f"It reads {', '.join(form.inputs)}"
            raise DataError(f"The model does not take {unknown[0]}. {cause}.")
        for name in arrays.keys() & _TYPE_INPUTS:
            if arrays[name].shape != is_image.shape or (arrays[name][is_image] != 1).any() or (arrays[name] > 1).any():
                raise DataError(f"{name} must be 1 at each image token, and mark no video or audio.")
        if arrays.keys() <= {*_TYPE_INPUTS}:
            return []
        if missing := [name for name in form.inputs if name not in arrays]:
            raise DataError(f"Images need {missing[0]} too.")
        return form.tiles(arrays)


@jax.jit
def _features(encoder: VisionEncoder, patches: Patches) -> Array:
    return encoder.runtime.layout.constrain(encoder(patches), None, None, None)


def with_image_arrays(model: Any, batch: Batch, *, trains: bool = False) -> Batch:
    """Replace a batch's tiles by arrays. A frozen tower runs here, once for each image. One that trains runs later."""
    if "tiles" not in batch:
        return batch
    rest = {name: array for name, array in batch.items() if name != "tiles"}
    in_step = trains and (model.train_vision or not model.description.is_decoder)
    by_token: np.ndarray = batch["tiles"]
    return rest | (model.vision.as_patches if in_step else model.vision.as_features)(by_token)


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
