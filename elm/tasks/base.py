"""What a task provides to the builders, and what the tasks share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from elm.config import ModelConfig, RunConfig
from elm.config.conventions import Conventions
from elm.config.schema.eval import METRICS
from elm.data import Batches, Datasets, RowEncoder
from elm.data.chat.template import Chat
from elm.data.media.images import ImageReader
from elm.errors import ConfigError
from elm.evaluate import Metrics, Scores
from elm.formats.checkpoint import Checkpoint
from elm.formats.hf.writer import write_json
from elm.formats.tokenizer import load_tokenizer
from elm.infer.capacity import Capacity
from elm.infer.engine import Engine
from elm.infer.requests.preprocessor import Preprocessor
from elm.models.base import Model
from elm.models.config_json import with_defaults
from elm.models.description import Description, numbered_labels, read_description
from elm.models.sentence_transformers import reranker_files
from elm.tasks import tasks
from elm.train.objectives.base import Objective, unpadded

if TYPE_CHECKING:
    from elm.models.seq2seq import EncoderDecoder
    from elm.models.transformer import CausalLM
    from elm.tasks.predictor import Predictor

USUAL_TRAINING = {"learning_rate": "auto", "num_train_epochs": 1, "total_batch_size": 8, "max_length": "auto"}
LORA_TRAINING = {"trainer_type": "sft", **USUAL_TRAINING, "lora": {"rank": 16, "alpha": 32}}
Scorer = Callable[[Any], Scores | Metrics]
"""Computes a task's metrics with its engine. `Scores` add the samples, from which confidence intervals come."""


class EnginePlan(Protocol):
    def build(self, model: Model) -> "Engine | Predictor":
        """Build the engine on the loaded weights of the model that the plan was resolved for."""


class Loadable(Protocol):
    def build(self) -> Model: ...


@dataclass(frozen=True)
class GenerationPlan:
    """An engine that generates tokens, with everything checked that needs no weights."""

    preprocessor: Preprocessor
    capacity: Capacity
    draft: Loadable | None
    add_adapters: Callable[[Model], Model]

    def build(self, model: Model) -> Engine:
        return Engine(
            cast("CausalLM | EncoderDecoder", self.add_adapters(model)),
            self.preprocessor,
            self.capacity,
            draft=cast("CausalLM | EncoderDecoder", self.draft.build()) if self.draft else None,
        )


ResolveGeneration = Callable[[RunConfig], GenerationPlan]


class Head(NamedTuple):
    """The labels and the objective that a run's data choose."""

    objective: Objective
    labels: tuple[str, ...]
    problem_type: str | None = None
    """It is set only if it differs from the one in `config.json`."""


class Starter(NamedTuple):
    """The starter config that `elm init` writes for a task."""

    rows: str
    """One sentence that describes the task's rows."""
    trainer: dict[str, Any]
    sections: Mapping[str, Any] = {}
    """Other sections, which replace the default ones."""


class Task:
    """What a model is built for: its head, rows, objectives, engine, metrics, routes and starter config.

    A subclass sets the attributes, and overrides the methods whose defaults do not suit it. This base class generates
    tokens. A task that takes one forward pass for each input derives from `PredictionTask`. docs/architecture.md
    describes how to add one.
    """

    name: str
    """The value of `model.task`."""
    model: type[Model]
    objectives: Mapping[str, Callable[..., Objective]]
    """The objective for each `trainer.trainer_type`. It is called with that type's settings."""
    objective_advice = ""
    """The remedy in the error for an unsupported objective. By default, the error lists `objectives`."""
    routes: tuple[str, ...] = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize")
    starter: Starter
    class_endings: tuple[str, ...] = ()
    """The suffixes of its class names in transformers. `model.task: auto` takes the task with the longest match."""
    head: tuple[str, ...] = ()
    """The modules of its head, which a checkpoint for another task may lack. The last one gives the logits."""
    head_names: Mapping[str, str] = MappingProxyType({})
    """The Hugging Face paths of those modules, where the families do not name them."""
    has_labels = False
    is_headless = False
    """True if transformers has the bare model for it, whose tensors' names lack the family's prefix."""
    generates = True
    continues_prompt = False
    reads_text = True
    can_add_tokens = True
    peft_type: str | None = None
    """The `task_type` in an adapter's config."""
    pipeline_tag: str | None = None
    """The model card's `pipeline_tag`."""
    metrics_name: str | None = None
    """The name under which `elm eval` reports the metrics of `scorer`. None if the task has no `scorer`."""

    def __repr__(self) -> str:
        return self.name

    def class_in(self, classes: Mapping[str, str]) -> str | None:
        """Return the name of its class in transformers, among those of a family or a wrapper."""
        return classes.get(self.name)

    def class_name(self, description: Description) -> str | None:
        """Return what `architectures` holds in an export without a wrapper."""
        return self.class_in(description.family.classes)

    def supports(self, description: Description) -> bool:
        return self.class_name(description) is not None

    def describe(self, checkpoint: Checkpoint) -> Description:
        return self.complete(read_description(checkpoint, self))

    def complete(self, description: Description) -> Description:
        """Add what only this task reads from the checkpoint, such as its labels."""
        if not self.has_labels:
            return description
        config = with_defaults(description.config)
        names = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
        stored = tuple(names[number] for number in sorted(names)) or numbered_labels(config.get("num_labels", 2))
        return replace(description, labels=numbered_labels(2) if self.foreign_head(description) else stored)

    def foreign_head(self, description: Description) -> str | None:
        """Return the checkpoint's class if its head may have the name of this task's head, but another meaning."""
        name = (description.config.get("architectures") or [""])[0]
        others = (task for task in tasks().values() if task.head and task is not self)
        endings = (ending for task in others for ending in task.class_endings)
        return name if name.endswith((*endings, "ForMultipleChoice")) else None

    def model_class(self, description: Description) -> type[Model]:
        return self.model

    def load_chat(self, config: ModelConfig, description: Description, conventions: Conventions | None = None) -> Chat:
        """Load the tokenizer and check that it suits the model. `conventions` are those of a stored run."""
        from_file = conventions is None or conventions.tokenizer_from_file
        tokenizer, rows = load_tokenizer(config, description.checkpoint, from_file), description.spec.vocab_size
        # Added tokens may lie beyond the embeddings, as Gemma 3's image token does, and do no harm until they are used.
        if set(range(rows, tokenizer.vocab_size)) - tokenizer.added_tokens_decoder.keys():
            raise ConfigError(f"has {tokenizer.vocab_size} tokens, but the model has only {rows}.", "model.tokenizer")
        images = None
        if description.vision is not None:
            images = ImageReader(description.vision.form, tokenizer, description.checkpoint, config.processor_overrides)
        elif config.processor_overrides and not description.reads_media:
            raise unused_setting(self.name, "model.processor_overrides")
        return Chat(tokenizer, config.chat_template_kwargs, rows, images, description.spec.max_positions)

    def write_files(self, description: Description, folder: Path) -> None:
        """Add to an export the files that other tools need for this task. By default, those of a reranker."""
        if description.is_decoder or len(description.labels) == 1:
            for name, content in reranker_files(description.checkpoint, is_causal=description.is_decoder).items():
                (folder / name).parent.mkdir(exist_ok=True)
                write_json(folder / name, content)

    def extra_tensors(self, model: Model) -> Iterable[tuple[str, np.ndarray]]:
        """Return the tensors that an export needs although the model does not use them."""
        return ()

    def check_export(self, description: Description) -> None:
        """Refuse an export that would lose something, before the weights load."""

    def training_config(self, config: RunConfig, description: Description) -> RunConfig:
        """Return the config with the defaults that suit this task."""
        return config

    def objective(self, config: RunConfig, description: Description) -> Objective:
        self.require_objective(config)
        return self.objectives[config.trainer.trainer_type](**config.trainer.objective_settings)

    def require_objective(self, config: RunConfig) -> None:
        if (kind := config.trainer.trainer_type) not in self.objectives:
            advice = self.objective_advice or f"Choose among {', '.join(self.objectives)}"
            message = f"is {kind}, which does not train a model for {self.name}. {advice}."
            raise ConfigError(message, "trainer.trainer_type")

    def fit_head(
        self, config: RunConfig, description: Description, objective: Objective, chat: Chat, datasets: Datasets
    ) -> Head:
        """Choose the labels from the data."""
        return Head(objective, description.labels)

    def end_ids(self, chat: Chat, batches: Batches) -> frozenset[int]:
        """Return the tokens with which the texts of a run end."""
        return chat.stop_ids if self.continues_prompt else frozenset()

    def resolve_engine(self, config: RunConfig, model: Model, generation: ResolveGeneration) -> EnginePlan:
        """Check the `inference` section against the model, which may be abstract."""
        return generation(config)

    def eval_encoder(self, config: RunConfig, description: Description) -> RowEncoder:
        """Return the encoder for `elm eval`. It must give training's examples, so a fraction holds out the same."""
        return next(iter(self.objectives.values()))().encoder

    def scorer(self, description: Description, chat: Chat, batches: Batches) -> Scorer:
        """Check the examples of `data.eval` before the weights load, and return the function that scores them."""
        raise NotImplementedError

    def metric_names(self, description: Description, batches: Batches) -> Collection[str] | None:
        """Return the metrics that `scorer` gives, if known, to check `eval.require` before the weights load."""
        return METRICS.get(self.metrics_name or "")


def unused_setting(task: str, key: str) -> ConfigError:
    return ConfigError(f"does nothing for the task {task}. Remove it.", key)


def values_of(batches: Batches) -> list[dict[str, Any]]:
    """Return the `values` of every example, in order."""
    return [values for step in range(batches.steps_per_epoch) for values in batches.values(step)]


def sequences_of(batches: Batches) -> Iterator[list[list[int]]]:
    """Yield the token ids of each example's sequences."""
    for batch in batches:
        rows = unpadded(batch)
        examples = (rows[start : start + batches.width] for start in range(0, len(rows), batches.width))
        yield from ([ids for ids in example if ids] for example in examples if example[0])
