"""The `stages` section of a pipeline."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import model_validator

from elm.config.schema.base import Section, word
from elm.config.schema.generate import FilterConfig, GenerateConfig
from elm.config.schema.model import ModelConfig
from elm.config.schema.run import RunConfig, ServeConfig

StageKind = Literal["generate", "filter", "train", "merge", "eval", "export", "serve"]
GgufType = Literal["f16", "bf16", "q8_0", "q6_k", "q4_k_m", "q4_0"]
GGUF_TYPES = get_args(GgufType)

_MODEL = ("model", "loader", "sharding", "quantization")
_TRAINING = (*_MODEL, "data", "trainer", "inference", "reference_model", "teacher_model", "reward_model")
SECTIONS: dict[str, tuple[str, ...]] = {
    "generate": (*_MODEL, "data", "inference", "generate"),
    "filter": ("model", "loader", "sharding", "data", "filter"),
    "train": _TRAINING,
    "merge": ("merge",),
    "eval": (*_TRAINING, "eval"),
    "export": (*_MODEL, "export"),
    "serve": (*_MODEL, "inference", "serve"),
}
"""The sections that each kind of stage reads."""


class ExportConfig(Section):
    format: Annotated[Literal["hf", "gguf", "gguf-lora"] | None, word()] = None
    """`hf` for a Hugging Face folder, unless `gguf_type` is set. `gguf-lora` is the adapter alone."""
    gguf_type: Annotated[GgufType | None, word()] = None
    """The type of a GGUF file's weights, by default f16."""

    @property
    def chosen_format(self) -> str:
        return self.format or ("gguf" if self.gguf_type else "hf")

    @model_validator(mode="after")
    def _type_is_for_gguf(self) -> Self:
        if self.gguf_type and self.chosen_format != "gguf":
            raise ValueError(f"gguf_type has no use in the format {self.format}. Remove it, or choose gguf.")
        return self


class StageConfig(RunConfig):
    """One stage. Its sections are merged over those at the top of the file."""

    run: Annotated[StageKind, word()]
    """What the stage does."""
    model: ModelConfig | None = None  # type: ignore[assignment]
    generate: GenerateConfig | None = None
    """The prompts and the sampling settings of a `generate` stage."""
    filter: FilterConfig | None = None
    """The rows and the rewards of a `filter` stage."""
    merge: dict[str, Any] | None = None
    """The mergekit recipe of a `merge` stage."""
    export: ExportConfig = ExportConfig()
    """The format of an `export` stage."""
    serve: ServeConfig = ServeConfig()
    """The address of a `serve` stage."""

    @model_validator(mode="after")
    def _has_its_sections(self) -> Self:
        if self.run in ("generate", "filter", "merge") and getattr(self, self.run) is None:
            raise ValueError(f"{self.run} is required in a {self.run} stage.")
        if self.model is None and self.run not in ("filter", "merge"):
            raise ValueError("model.name_or_path is required, in the stage or at the top of the file.")
        return self

    def run_config(self) -> RunConfig:
        """Return the sections that a command would get."""
        given = self.model_fields_set & RunConfig.model_fields.keys()
        return RunConfig.model_construct(**{name: getattr(self, name) for name in given})


class PipelineConfig(RunConfig):
    """The form of a whole pipeline file. It is never validated as one, since each stage is merged first."""

    stages: dict[str, StageConfig] = {}
    """The stages that `elm run` performs in order, by name. `${stage:NAME}` is an earlier stage's rows or model."""
