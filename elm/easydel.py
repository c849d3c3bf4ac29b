"""EasyDeL's names for what elm does: `import elm.easydel as ed`. `docs/easydel.md` lists them."""

import copy
import os
from collections.abc import Mapping, Sequence
from enum import Enum, StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from elm import builders
from elm.builders import build_model
from elm.config import QuantizationConfig, RunConfig
from elm.config import validation as values
from elm.config.document import Document, Key, Plain, map_leaves, merged
from elm.config.easydel import peek, unwrap
from elm.config.validation import suggestion, untyped, validate
from elm.config.yaml_file import save_config
from elm.data.sources import Rows
from elm.data.tokenizer import Tokenizer
from elm.errors import ConfigError
from elm.evaluate import Results, save_results
from elm.infer.sampling.params import SamplingParams
from elm.load import ConfigSource, compose_document, read_source
from elm.models.base import AnyModel, Model
from elm.models.quantizer import Quantizer
from elm.outputs import require_new_file

if TYPE_CHECKING:
    pass

if TYPE_CHECKING:
    from elm.train.trainer import Trainer, TrainResult

PathLike = str | os.PathLike[str]


_KEYS = {
    "revision": "model.revision",
    **{name: f"loader.{name}" for name in ("dtype", "param_dtype", "precision", "from_torch", "verbose", "device")},
    "trust_remote_code": "loader.trust_remote_code",
    **{f"sharding_{name}": f"sharding.{name}" for name in ("axis_names", "axis_dims", "dcn_axis_dims")},
    **{name: f"sharding.{name}" for name in ("auto_shard_model", "partition_axis", "partition_rules", "shard_fns")},
    **{name: f"platform.{name}" for name in ("backend", "platform")},
    "config_kwargs": "base_config.values",
    "quantization_config": "quantization.model",
    "apply_quantization": "quantization.apply_quantization",
}
_DEFAULTS = QuantizationConfig()


class AttentionMechanisms(StrEnum):
    """The values of `attn_mechanism`. VANILLA selects plain attention, and the memory-saving ones select flash."""

    AUTO = "auto"
    VANILLA = "vanilla"
    FLASH_ATTN2 = "flash_attn2"
    CUDA_FLASH_ATTN2 = "cuda_flash_attn2"
    RING = "ring"
    SPLASH = "splash"
    BLOCKSPARSE = "blocksparse"
    BLOCKWISE = "blockwise"
    CUDNN = "cudnn"
    SDPA = "sdpa"
    PAGED_ATTENTION = "page_attention"
    RAGGED_PAGE_ATTENTION_V2 = "ragged_page_attention_v2"
    RAGGED_PAGE_ATTENTION_V3 = "ragged_page_attention_v3"
    UNIFIED_ATTENTION = "unified_attention"


class MoEMethods(StrEnum):
    """The values of `moe_method`. They are accepted, but elm chooses its own kernels."""

    FUSED_MOE = "fused_moe"
    STANDARD_MOE = "standard_moe"
    DENSE_MOE = "dense_moe"


class QuantizationType(StrEnum):
    """The weight formats that `EasyDeLQuantizationConfig` takes as `dtype`."""

    NF4 = "nf4"
    MXFP4 = "mxfp4"
    INT8 = "int8"
    TERNARY = "ternary"
    BINARY = "binary"


class EasyDeLBaseConfigDict(dict[str, Any]):
    """The `config_kwargs` of `from_pretrained`, such as `EasyDeLBaseConfigDict(attn_mechanism="vanilla")`."""


class PartitionAxis(dict[str, Any]):
    """It is accepted as `partition_axis` but has no effect, as elm's own rules shard each array."""


class AutoEasyDeLModelForCausalLM:
    """Loads a causal language model from EasyDeL's arguments.

    Example:
        model = ed.AutoEasyDeLModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=jnp.bfloat16)
    """

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: PathLike, **options: Any) -> Model:
        """Load the model. As in EasyDeL, both dtypes default to fp32. An unknown option raises `ConfigError`."""
        config: dict[str, Any] = {
            "model": {"name_or_path": pretrained_model_name_or_path, "task": "causal-lm"},
            "loader": {"dtype": "fp32", "param_dtype": "fp32"},
        }
        for name, value in options.items():
            if name not in _KEYS:
                raise ConfigError(f"from_pretrained has no argument {name}.{suggestion(name, _KEYS)}")
            if value is not None:
                section, key = _KEYS[name].split(".")
                config.setdefault(section, {})[key] = dict(value) if isinstance(value, QuantizationConfig) else value
        return build_model(as_settings(config))


class eLargeModel:
    """A config in EasyDeL's format or elm's, with methods that build, train and evaluate its model.

    The model and the tokenizer are cached. Setters return the object, and drop any cache that they make stale.

    Example:
        large = ed.eLargeModel.from_pretrained("HuggingFaceTB/SmolLM2-135M").set_esurge(max_model_len=512)
        engine = large.build_esurge()
    """

    def __init__(self, config: ConfigSource) -> None:
        self._document = read_source(as_settings(config) if isinstance(config, Mapping) else config)
        unwrap(self._document)
        self._source = config
        self._model: Model | None = None
        self._tokenizer: Tokenizer = None
        self._finished_run: Path | None = None

    @classmethod
    def from_pretrained(cls, model_name_or_path: PathLike, task: str | None = None, **sections: Any) -> Self:
        return cls(merged(sections, {"model": {"name_or_path": model_name_or_path} | ({"task": task} if task else {})}))

    @classmethod
    def from_yaml(cls, path: PathLike) -> Self:
        return cls(path)

    from_json = from_yaml

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the settings, as they were written."""
        return map_leaves(lambda _, leaf: untyped(leaf) if isinstance(leaf, Plain) else leaf, self._document.tree)

    @property
    def model_name(self) -> str:
        return os.fspath(peek(self._document, "model.name_or_path"))

    @property
    def task(self) -> str:
        from elm.builders.description import describe_model

        return describe_model(self._resolved().model).task.name

    def update_config(self, updates: Mapping[str, Any]) -> Self:
        changes = read_source(as_settings(updates))
        unwrap(changes)
        self._document.merge(Document(changes.tree))
        if changes.tree.keys() & {"model", "loader", "sharding", "quantization", "base_config"}:
            self._model = self._tokenizer = None
        if peek(changes, "model.name_or_path"):
            self._finished_run = None
        return self

    def set_model(self, model_name_or_path: PathLike) -> Self:
        return self._set("model", name_or_path=model_name_or_path)

    def set_reference_model(self, model_name_or_path: PathLike) -> Self:
        return self._set("reference_model", name_or_path=model_name_or_path)

    def set_teacher_model(self, model_name_or_path: PathLike) -> Self:
        return self._set("teacher_model", name_or_path=model_name_or_path)

    def set_dtype(self, dtype: Any) -> Self:
        return self._set("loader", dtype=dtype, param_dtype=dtype)

    def set_sharding(
        self, axis_dims: Sequence[int] | None = None, axis_names: Sequence[str] | None = None, **keys: Any
    ) -> Self:
        return self._set("sharding", axis_dims=axis_dims, axis_names=axis_names, **keys)

    def set_quantization(self, method: str | None = None, group_size: int = 128, **keys: Any) -> Self:
        kv_cache = peek(self._document, "quantization.kv_cache")
        self._document.tree.pop("quantization", None)
        return self._set(
            "quantization",
            model={"dtype": method, "group_size": group_size} if method else None,
            apply_quantization=method is not None,
            **{"kv_cache": kv_cache} | keys,
        )

    def set_esurge(self, **keys: Any) -> Self:
        return self._set("esurge", **keys)

    def set_trainer(self, trainer_type: str, **keys: Any) -> Self:
        return self.update_config({"trainer": {"trainer_type": trainer_type, **keys}})

    def add_dataset(
        self,
        data_files: Any,
        dataset_type: str | None = None,
        content_field: str | None = None,
        split: str = "train",
        **keys: Any,
    ) -> Self:
        """Add a dataset to the training mixture. Without `content_field`, rows are recognised by their fields."""
        inform = {"data_files": data_files, "type": dataset_type, "content_field": content_field, "split": split}
        return self._set("mixture", informs=[*(peek(self._document, "mixture.informs") or ()), inform | keys])

    def validate(self) -> None:
        self._resolved()

    def to_dict(self) -> dict[str, Any]:
        return self.config

    def to_yaml(self, path: PathLike) -> None:
        """Save the resolved config, in elm's format and without the API key."""
        save_config(self._resolved(), values.output_path(path), as_json=False, replace=True)

    def to_json(self, path: PathLike) -> None:
        save_config(self._resolved(), values.output_path(path), as_json=True, replace=True)

    def build_model(self, force_rebuild: bool = False) -> Model:
        if self._model is None or force_rebuild:
            from elm.builders.mesh import start_backend
            from elm.builders.model import resolve_model

            config = self._after_training(self._resolved())
            start_backend(config.sharding)
            self._model = resolve_model(config).build()
        return self._model

    def build_tokenizer(self, force_rebuild: bool = False) -> Tokenizer:
        if self._tokenizer is None or force_rebuild:
            self._tokenizer = builders.build_tokenizer(self._resolved())
        return self._tokenizer

    def build_trainer(self, train_dataset: Rows | None = None, eval_dataset: Rows | None = None) -> "Trainer":
        return builders.build_trainer(self._resolved(), train_dataset, eval_dataset)

    def build_esurge(self) -> Any:
        return builders.build_engine(self._resolved(), self.build_model())

    def train(self, train_dataset: Rows | None = None, eval_dataset: Rows | None = None) -> "TrainResult":
        """Train the model. `build_model`, `build_esurge` and `eval` then use the trained weights, until `set_model`."""
        self._model = None
        result = self.build_trainer(train_dataset, eval_dataset).train()
        self._finished_run = result.directory
        return result

    def eval(
        self, tasks: str | Sequence[str], num_fewshot: int | None = None, output_path: PathLike | None = None
    ) -> dict[str, Results]:
        """Score the model, and return each task's metrics under the key `results`."""
        from elm.builders.evaluation import evaluate

        settings: dict[str, Any] = {"tasks": [tasks] if isinstance(tasks, str) else list(tasks)}
        if num_fewshot is not None:
            settings["num_fewshot"] = num_fewshot
        if output_path is not None:
            require_new_file(values.output_path(output_path))
        config = self._resolved({"eval": settings})
        if "kl" in config.eval.tasks:  # It loads the unquantized model that the config names.
            config = self._after_training(config)
        results = evaluate(config, self.build_model)
        if output_path is not None:
            save_results(results, values.output_path(output_path))
        return {"results": results}

    def _after_training(self, config: RunConfig) -> RunConfig:
        from elm.runs.result import as_recorded, with_result

        # EasyDeL's scripts build the model and then train or resume, so only this object's own run counts.
        return as_recorded(config if self._finished_run is None else with_result(config, self._finished_run))

    def _set(self, section: str, **keys: Any) -> Self:
        return self.update_config({section: {name: value for name, value in keys.items() if value is not None}})

    def _resolved(self, extra: dict[str, Any] | None = None) -> RunConfig:
        document = copy.deepcopy(self._document)
        document.merge(Document(extra or {}))
        return validate(compose_document(document, self._source, ()), RunConfig)


class EasyDeLQuantizationConfig(QuantizationConfig):
    """A `QuantizationConfig` with EasyDeL's arguments. `group_size` is another name for `block_size`."""

    def __init__(
        self,
        dtype: str = _DEFAULTS.dtype,
        block_size: int | None = None,
        simulate: bool = False,
        use_kernel: bool = True,
        pattern: str = _DEFAULTS.pattern,
        *,
        group_size: int | None = None,
    ) -> None:
        given = {"dtype": dtype, "pattern": pattern, "simulate": simulate, "use_kernel": use_kernel}
        if (size := group_size or block_size) is not None:
            given["block_size"] = size
        super().__init__(**dict(_checked(given)))


class EasyQuantizer(Quantizer):
    """Quantizes a model's linear layers whose paths match a pattern.

    Example:
        config = ed.EasyDeLQuantizationConfig(dtype=ed.QuantizationType.NF4, block_size=64)
        model = ed.EasyQuantizer(config).quantize_linears(model)
    """

    def __init__(self, quantization_config: QuantizationConfig | None = None) -> None:
        super().__init__(quantization_config)

    @property
    def pattern(self) -> str:
        return (self.config or _DEFAULTS).pattern

    def quantize_linears(
        self, model: AnyModel, /, *, quantization_pattern: str | None = None, verbose: bool = True
    ) -> AnyModel:
        config = self.config and _checked({**dict(self.config), "pattern": quantization_pattern or self.pattern})
        return Quantizer(config).quantize_linears(model, verbose=verbose)


def as_settings(values: Any) -> Any:
    """Return a copy with dtypes, enumerations and JAX's precisions as the strings that a file would hold."""

    def as_text(_: Key, leaf: Any) -> Any:
        if isinstance(leaf, Enum):
            return leaf.value if isinstance(leaf.value, str) else leaf.name.lower()
        return np.dtype(leaf).name if isinstance(leaf, type | np.dtype) else leaf

    return map_leaves(as_text, values)


def _checked(settings: dict[str, Any]) -> QuantizationConfig:
    return validate(Document(as_settings(settings)), QuantizationConfig)


__all__ = [
    "AttentionMechanisms",
    "AutoEasyDeLModelForCausalLM",
    "EasyDeLBaseConfigDict",
    "EasyDeLQuantizationConfig",
    "EasyQuantizer",
    "MoEMethods",
    "PartitionAxis",
    "QuantizationType",
    "SamplingParams",
    "eLargeModel",
]
