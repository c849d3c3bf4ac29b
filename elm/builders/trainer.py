"""From a `TrainPlan` to a trainer, with the steps that load its model and write its results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any

from elm.builders.card import training_card
from elm.builders.commits import Commits
from elm.builders.companions import CompanionsLoader, CompanionsPlan
from elm.builders.description import CLASSIFICATION
from elm.builders.engine import EnginePlan
from elm.builders.fit import Fit
from elm.builders.identity import choices_of, run_identity
from elm.builders.model import ModelPlan, resolve_model
from elm.builders.origin import origin_for
from elm.builders.result import with_result
from elm.builders.samples import SamplesPlan
from elm.builders.weights import open_checkpoint
from elm.config import RunConfig, dump_config
from elm.console import notice
from elm.data import Chat, Datasets
from elm.data.chat.export import PortableTokenizer
from elm.data.tokenizer import template_of
from elm.errors import ConfigError
from elm.formats.hf.export import export_model
from elm.formats.peft.export import export_adapter
from elm.formats.quantized import CONFIG_KEY
from elm.formats.source import fingerprint
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import plan_of, without_simulation
from elm.parallel.hosts import on_primary
from elm.provenance import Source, source_of
from elm.report import write_run_report
from elm.train.loop import Callback
from elm.train.objectives.base import Objective
from elm.train.run_directory import RunDirectory, RunSettings
from elm.train.trainer import Outcome, Trainer


@dataclass(frozen=True)
class TrainInputs:
    """The part of a plan that needs the tokenizer and the data."""

    chat: Chat
    datasets: Datasets
    rollout_engine: EnginePlan | None
    samples: SamplesPlan | None
    portable: PortableTokenizer
    identity: dict[str, Any]
    """What the run's identity holds beside its config."""


@dataclass(frozen=True)
class TrainPlan:
    config: RunConfig
    """With every `auto` decided, as the run's `config.yaml` will hold it."""
    directory: RunDirectory
    objective: Objective
    model: ModelPlan
    companions: CompanionsPlan
    fit: Fit
    inputs: TrainInputs | None
    """None for a dry run without data, which cannot be built."""

    def build(self, callbacks: Sequence[Callback] = (), commits: Commits | None = None) -> Trainer:
        """Import the reward functions and download the weights. They load when the trainer first needs them."""
        config, inputs = self.config, self.inputs
        assert inputs is not None
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise ConfigError("callbacks must be a list of functions, each of a step and its metrics.")
        companions = CompanionsLoader(self.companions, config.trainer, inputs.rollout_engine)
        fingerprints = companions.fingerprints()
        fingerprints |= {"model": self.model.fingerprint(), "data.train": inputs.datasets.train.fingerprint}
        # The labels come from the evaluation data too, which may otherwise change.
        identity = run_identity(config, fingerprints) | {"labels": list(self.model.description.labels)}
        identity |= inputs.identity
        self.directory.check(identity)
        base = self._base((commits or {}).get("model", {}).get("revision"))
        return Trainer(
            config.trainer,
            self.objective,
            inputs.datasets,
            self.directory,
            RunSettings(identity, choices_of(config), dump_config(config), commits or {}),
            partial(self._load_model, inputs, base),
            companions.load,
            partial(self._write_start, inputs),
            partial(self._write_results, inputs, base),
            tuple(callbacks),
        )

    def _base(self, revision: str | None) -> Source:
        description = self.model.description
        weights = None if self.config.model.from_scratch else fingerprint(open_checkpoint(description))
        return source_of(description.repository, weights, revision)

    def _load_model(self, inputs: TrainInputs, base: Source, is_finished: bool) -> Model:
        if is_finished:
            return resolve_model(with_result(self.config, self.directory.path, as_adapter=True)).build()
        model = self.model.build(self.config.trainer.lora)
        model.description = replace(model.description, save=partial(self._save_pretrained, inputs, base))
        return model

    def _save_pretrained(self, inputs: TrainInputs, base: Source, model: Model, folder: Path) -> None:
        """With the chat template and the end tokens that the run's own export has."""
        portable, stop_ids = inputs.portable, _stop_ids(model.description, inputs)
        origin = origin_for(self.config.model, model, base=base, step=self.directory.saved_step or None)
        export_model(
            model, portable.tokenizer, folder, packed=False, stop_ids=stop_ids, portable=portable, origin=origin
        )

    def _write_start(self, inputs: TrainInputs, model: Model) -> None:
        if inputs.samples is not None:
            inputs.samples.write_before(model, self.directory.path / "samples.json")

    def _write_results(self, inputs: TrainInputs, base: Source, outcome: Outcome) -> None:
        config, model, path = self.config, outcome.model, self.directory.path
        portable, stop_ids = inputs.portable, _stop_ids(model.description, inputs)
        if inputs.samples is not None:
            inputs.samples.write_after(model, path / "samples.json")

        def described(kind: str, library: str) -> dict[str, Any]:
            origin = origin_for(config.model, model, kind, base=base, step=outcome.step, run=config)
            card = training_card(config, model.description, origin, self.directory.path, library, inputs.datasets)
            return {"origin": origin, "card": card, "stop_ids": stop_ids, "replace": True}

        if config.trainer.lora is not None:
            template = getattr(portable.tokenizer, "chat_template", None)
            base_template = getattr(inputs.chat.tokenizer, "chat_template", None)
            earlier = config.model.adapter and template_of(Repository(config.model.adapter))
            is_own = isinstance(template, str) and (template != base_template or config.model.chat_template or earlier)
            export_adapter(
                model,
                path / "adapter",
                tokenizer=portable.tokenizer,
                template=template if is_own else None,
                **described("adapter", "peft"),
            )
            if plan_of(model):
                notice(self._packed_base_notice())
        elif plan_of(model):
            notice(f"The weights are saved unrounded. `elm export {quote(str(path))} --out FOLDER` packs them.")
            model = without_simulation(model)
        on_primary(partial(write_run_report, path, outcome.step, model.description.labels, outcome.confusion))
        if self.directory.writes_model(config.trainer):
            options = described("model", "transformers")
            export_model(model, portable.tokenizer, path / "model", packed=False, portable=portable, **options)

    def _packed_base_notice(self) -> str:
        text, adapter = "The result is the packed base with the adapter.", quote(str(self.directory.path / "adapter"))
        if self.model.description.repository.is_gguf:
            return f"{text} For llama.cpp's --lora, run `elm export {adapter} --format gguf-lora --out NAME.gguf`."
        if self.model.description.config.get(CONFIG_KEY):
            return text
        return (
            f"{text} To merge that into the original base, run `elm export {adapter} quantization=none --out FOLDER`."
        )


def _stop_ids(description: Description, inputs: TrainInputs) -> frozenset[int]:
    """The tokens with which the model's texts end."""
    if description.task != CLASSIFICATION:
        return inputs.chat.stop_ids if description.is_decoder else frozenset()
    batch = inputs.datasets.train[0]
    rows = (ids[segments > 0] for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True))
    return frozenset(int(ids[-1]) for ids in rows if len(ids))
