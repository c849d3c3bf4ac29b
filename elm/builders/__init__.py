"""From a config to a model, a trainer or an engine, in three steps.

`start_backend` sets JAX up and joins the cluster. A `resolve_*` function decides every `auto`, makes every check that
needs no weights, and returns a frozen plan. The plan's `build` loads the weights.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.config import RunConfig
from elm.errors import ConfigError
from elm.load import ConfigSource, load_config

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from elm.data.sources import Rows
    from elm.infer.engine import Engine
    from elm.infer.transcriber import Transcriber
    from elm.models.base import Model
    from elm.tasks.predictor import Predictor
    from elm.train.loop import Callback
    from elm.train.objectives.base import Loss
    from elm.train.trainer import Trainer


def build_model(config: ConfigSource, *, base: bool = False) -> "Model":
    """Load a model as a Flax NNX module, sharded and quantized as configured.

    Args:
        config: Anything that `load_config` takes. A config whose run has finished means that run's result.
        base: Load the model that the run began with instead.

    Example:
        model = elm.build_model("HuggingFaceTB/SmolLM2-135M")
        logits = model([[1, 504, 2455]]).logits
    """
    from elm.builders.model import resolve_model

    return resolve_model(_started(config, base)).build()


def build_tokenizer(config: ConfigSource) -> "PreTrainedTokenizerBase":
    """Load a transformers tokenizer with the configured chat template and added tokens.

    For a config whose run has finished, it is the tokenizer of that run's result.

    Example:
        ids = elm.build_tokenizer("HuggingFaceTB/SmolLM2-135M")("Hello").input_ids
    """
    from elm.formats.tokenizer import load_tokenizer

    config = load_config(config)
    if Path(config.trainer.save_directory).is_dir():
        from elm.runs.result import with_meant_model

        with suppress(ConfigError):  # Unlike its weights, the tokenizer of an unfinished run is not in doubt.
            config = with_meant_model(config)
    return load_tokenizer(config.model)


def build_trainer(
    config: ConfigSource,
    train_dataset: "Rows | None" = None,
    eval_dataset: "Rows | None" = None,
    *,
    callbacks: Sequence["Callback"] = (),
    objective: "Loss | None" = None,
    rewards: Sequence[Callable[..., Any]] = (),
) -> "Trainer":
    """Check the whole run and tokenize its data. The weights load when the trainer first needs them.

    Args:
        config: Anything that `load_config` takes.
        train_dataset: Rows in place of `data.train`: a list of dicts, a dataset or a DataFrame.
        eval_dataset: Rows in place of `data.eval`.
        callbacks: Each is called with a step and its metrics, and may return True to end the run.
        objective: A JAX function from logits and labels to a loss for each label, in place of the usual loss.
        rewards: For GRPO, plain or async reward functions, in addition to those of `trainer.rewards`.

    Example:
        rows = [{"prompt": "2 + 2 =", "completion": " 4"}] * 64
        result = elm.build_trainer("sft.yaml", rows).train()
    """
    from elm.builders.mesh import start_backend
    from elm.builders.training import resolve_training
    from elm.runs.identity import with_commits_pinned

    if not isinstance(rewards, Sequence) or not all(map(callable, rewards)):
        raise ConfigError("rewards must be a list of functions.")
    replaced = {key: None for key, rows in {"train": train_dataset, "eval": eval_dataset}.items() if rows is not None}
    config, commits = with_commits_pinned(load_config(config).replace_in("data", **replaced))
    start_backend(config.sharding)
    plan = resolve_training(config, train_dataset, eval_dataset, loss=objective, rewards=tuple(rewards))
    return plan.build(callbacks, commits)


def build_engine(
    config: ConfigSource, model: "Model | None" = None, *, base: bool = False
) -> "Engine | Transcriber | Predictor":
    """Build the engine that suits the model's task.

    That is an `Engine` with `generate`, `stream` and `chat`; a `Transcriber` with `transcribe`; or a `Predictor` with
    `classify`, `embed`, `rerank`, `tag` or `answer`.

    Args:
        config: Anything that `load_config` takes. A config whose run has finished means that run's result.
        model: Run on these weights, and load none.
        base: Load the model that the run began with instead.

    Example:
        engine = elm.build_engine("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(engine.chat([{"role": "user", "content": "Hi"}])[0].outputs[0].text)
    """
    from elm.builders.inference import resolve_engine, resolve_inference

    if model is not None:
        return resolve_engine(load_config(config), model).build(model)
    return resolve_inference(_started(config, base)).build()


def _started(source: ConfigSource, base: bool) -> RunConfig:
    """Return the config with the model that it means, once JAX is set up. Only a file is known to have no overrides."""
    from elm.builders.mesh import start_backend
    from elm.runs.result import is_training_config, with_meant_model

    config = load_config(source)
    is_file = isinstance(source, str | os.PathLike) and is_training_config(config)
    beside = Path(source).absolute().parent if is_file and Path(source).is_file() else None  # type: ignore[arg-type]
    config = with_meant_model(config, base=base, named=False if is_file else None, beside=beside)
    start_backend(config.sharding)
    return config
