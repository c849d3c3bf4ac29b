"""From a config to a model, a trainer or an engine, in three steps.

`start_backend` sets JAX up and joins the cluster. A `resolve_*` function decides every `auto`, makes every check that
needs no weights, and returns a frozen plan. The plan's `build` loads the weights.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.config import ConfigSource, ModelConfig, load_config
from elm.errors import ConfigError

if TYPE_CHECKING:
    from elm.models.base import Model
    from elm.train.loop import Callback
    from elm.train.objectives.base import Loss
    from elm.train.trainer import Trainer


def build_model(config: ConfigSource, *, base: bool = False) -> "Model":
    """A Flax NNX module, sharded and quantized as configured.

    A config whose run has finished means its result. `base` asks for the model that the run began with.
    """
    from elm.builders.backend import start_backend
    from elm.builders.model import resolve_model
    from elm.builders.result import meant_config

    config = meant_config(config, base=base)
    start_backend(config.sharding)
    return resolve_model(config).build()


def build_tokenizer(config: ConfigSource) -> Any:
    """A transformers tokenizer, with the configured chat template. Of a config whose run has finished, its result's."""
    from elm.data import load_tokenizer

    config = load_config(config)
    if Path(config.trainer.save_directory).is_dir():
        from elm.builders.result import with_meant_model

        with suppress(ConfigError):  # Unlike weights, the tokenizer of an unfinished run is not in doubt.
            config = with_meant_model(config)
    return load_tokenizer(config.model)


def build_trainer(
    config: ConfigSource,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    *,
    callbacks: Sequence["Callback"] = (),
    objective: "Loss | None" = None,
) -> "Trainer":
    """Check the whole run and prepare its data. The data sets replace `data`.

    Each callback is called with a step and its metrics, and may return True to end the run.
    `objective` is a JAX function from logits and labels to a loss for each label.
    """
    from elm.builders.backend import start_backend
    from elm.builders.commits import with_commits_pinned
    from elm.builders.training import resolve_training

    config = load_config(config)
    replaced = {key: None for key, rows in {"train": train_dataset, "eval": eval_dataset}.items() if rows is not None}
    config, commits = with_commits_pinned(config.model_copy(update={"data": config.data.model_copy(update=replaced)}))
    start_backend(config.sharding)
    return resolve_training(config, train_dataset, eval_dataset, loss=objective).build(callbacks, commits)


def build_engine(config: ConfigSource, model: Any = None, *, base: bool = False) -> Any:
    """An engine with `generate`, `stream` and `chat`, or for the other tasks with `classify` and `embed`.

    Given a `model`, it runs on those weights and loads none. Otherwise it loads what `build_model` would.
    """
    from elm.builders.backend import start_backend
    from elm.builders.inference import resolve_engine_for, resolve_inference
    from elm.builders.result import meant_config

    if model is not None:
        return resolve_engine_for(load_config(config), model).build(model)
    config = meant_config(config, base=base)
    start_backend(config.sharding)
    return resolve_inference(config).build()


def detect_task(model: ModelConfig) -> str:
    from elm.builders.description import describe_model

    return describe_model(model).task
