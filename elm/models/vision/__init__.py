"""The description of a model's vision tower. Each other file here reads one kind from `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from elm.data.media.images import ImageFormat
from elm.layers.block import BlockSpec
from elm.layers.encoders import ProjectorSpec, TowerSpec
from elm.layers.mixers.attention import AttentionSpec
from elm.layers.spec import ModelSpec
from elm.models.rules import Rule

MODULE = "vision"


@dataclass(frozen=True)
class Readout:
    """How a dual encoder pools a text or an image into one embedding."""

    size: int
    end_id: int | None
    """A text is read at this token, and an image at its class token.

    With None, a text is padded to full length and read at its end, and an image is pooled by attention.
    """


@dataclass(frozen=True, kw_only=True)
class Vision:
    tower: TowerSpec
    projectors: tuple[ProjectorSpec, ...]
    """A projector for the tower's output, and one for each tap. Tap `k` is added after the text layer `k`."""
    form: ImageFormat
    readout: Readout | None = None
    whole_images: Literal["never", "in_windows", "always"] = "never"
    """In which layers of the text model an image's tokens also see its later ones."""
    filler_id: int = 0
    """The token id whose embedding is looked up in place of an image token."""
    names: Mapping[str, str] = field(compare=False)
    """Maps paths within `VisionEncoder` to those of transformers' modules, as `Family.names` does."""
    rules: Mapping[str, Rule] = field(default_factory=dict, compare=False)
    unused: tuple[str, ...] = field(default=(), compare=False)
    """Patterns for the modules of the wrapper's towers that images do not pass through. An export carries them over."""

    @property
    def tokens_in_one_step(self) -> int:
        """The tokens of an image that must be prefilled in one step: its fixed size, or else a generous guess."""
        if self.whole_images == "never":
            return 0
        return self.tower.fixed_patches // self.form.merge**2 if self.tower.fixed_patches else 320

    def text_spec(self, spec: ModelSpec) -> ModelSpec:
        def seeing(block: BlockSpec) -> BlockSpec:
            mixer = block.mixer
            if not isinstance(mixer, AttentionSpec) or (self.whole_images == "in_windows" and not mixer.window):
                return block
            return replace(block, mixer=replace(mixer, sees_whole_images=True))

        return spec if self.whole_images == "never" else replace(spec, blocks=tuple(map(seeing, spec.blocks)))
