"""`eLargeModel`: a config that is changed by setters, with builders on it."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from elm import builders
from elm.config import ConfigSource, RunConfig, values
from elm.config.dialect import unwrap
from elm.config.dialect.editing import peek
from elm.config.document import Document, Plain, map_leaves, merged
from elm.config.dump import save_config
from elm.config.load import compose_document, read_source
from elm.config.validation import validate
from elm.config.values import untyped
from elm.easydel.names import as_settings
from elm.evaluate import Results, save_results
from elm.results.output import require_new_file

PathLike = str | os.PathLike[str]


class eLargeModel:
    """Takes a config in EasyDeL's spelling or elm's. Setters return the object, and drop what they outdate."""

    def __init__(self, config: ConfigSource) -> None:
        self._document = read_source(as_settings(config) if isinstance(config, Mapping) else config)
        unwrap(self._document)
        self._source = config
        self._model: Any = None
        self._tokenizer: Any = None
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
        """A copy of the settings, as they were spelled."""
        return map_leaves(lambda _, leaf: untyped(leaf) if isinstance(leaf, Plain) else leaf, self._document.tree)

    @property
    def model_name(self) -> str:
        return os.fspath(peek(self._document, "model.name_or_path"))

    @property
    def task(self) -> str:
        return builders.detect_task(self._resolved().model)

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
        """Without `content_field`, rows are recognised by their fields."""
        inform = {"data_files": data_files, "type": dataset_type, "content_field": content_field, "split": split}
        return self._set("mixture", informs=[*(peek(self._document, "mixture.informs") or ()), inform | keys])

    def validate(self) -> None:
        self._resolved()

    def to_dict(self) -> dict[str, Any]:
        return self.config

    def to_yaml(self, path: PathLike) -> None:
        """Save the resolved config, in elm's spelling and without the API key."""
        save_config(self._resolved(), values.output_path(path), as_json=False, replace=True)

    def to_json(self, path: PathLike) -> None:
        save_config(self._resolved(), values.output_path(path), as_json=True, replace=True)

    def build_model(self, force_rebuild: bool = False) -> Any:
        if self._model is None or force_rebuild:
            from elm.builders.backend import start_backend
            from elm.builders.model import resolve_model

            config = self._after_training(self._resolved())
            start_backend(config.sharding)
            self._model = resolve_model(config).build()
        return self._model

    def build_tokenizer(self, force_rebuild: bool = False) -> Any:
        if self._tokenizer is None or force_rebuild:
            self._tokenizer = builders.build_tokenizer(self._resolved())
        return self._tokenizer

    def build_trainer(self, train_dataset: Any = None, eval_dataset: Any = None) -> Any:
        return builders.build_trainer(self._resolved(), train_dataset, eval_dataset)

    def build_esurge(self) -> Any:
        return builders.build_engine(self._resolved(), self.build_model())

    def train(self, train_dataset: Any = None, eval_dataset: Any = None) -> Any:
        """Afterwards `build_model`, `build_esurge` and `eval` use the trained weights, until `set_model`."""
        self._model = None
        result = self.build_trainer(train_dataset, eval_dataset).train()
        self._finished_run = result.directory
        return result

    def eval(
        self, tasks: str | Sequence[str], num_fewshot: int | None = None, output_path: PathLike | None = None
    ) -> dict[str, Results]:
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
        from elm.builders.result import as_recorded, with_result

        # EasyDeL's scripts build the model and then train or resume, so only this object's own run counts.
        return as_recorded(config if self._finished_run is None else with_result(config, self._finished_run))

    def _set(self, section: str, **keys: Any) -> Self:
        return self.update_config({section: {name: value for name, value in keys.items() if value is not None}})

    def _resolved(self, extra: dict[str, Any] | None = None) -> RunConfig:
        document = copy.deepcopy(self._document)
        document.merge(Document(extra or {}))
        return validate(compose_document(document, self._source, ()), RunConfig)
