"""From a `TrainPlan` to a trainer, with the steps that load its model and write its results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any

from elm.builders import with_trained_model
from elm.builders.card import training_card
from elm.builders.companions import CompanionsLoader, CompanionsPlan
from elm.builders.description import CLASSIFICATION
from elm.builders.engine import EnginePlan
from elm.builders.fit import Fit
from elm.builders.identity import choices_of, run_identity
from elm.builders.model import ModelPlan, resolve_model
from elm.builders.samples import SamplesPlan
from elm.checkpoint.adapter import export_adapter
from elm.checkpoint.export import export_model
from elm.config import RunConfig, dump_config
from elm.console import notice
from elm.data import Chat, Datasets
from elm.data.portable import PortableTokenizer
from elm.data.tokenizer import TEMPLATE_FILE
from elm.errors import ConfigError
from elm.files import write_text
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import plan_of, without_simulation
from elm.parallel.hosts import on_primary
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

    def build(self, callbacks: Sequence[Callback] = ()) -> Trainer:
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
        return Trainer(
            config.trainer,
            self.objective,
            inputs.datasets,
            self.directory,
            RunSettings(identity, choices_of(config), dump_config(config)),
            partial(self._load_model, inputs),
            companions.load,
            partial(self._write_start, inputs),
            partial(self._write_results, inputs),
            tuple(callbacks),
        )

    def _load_model(self, inputs: TrainInputs, is_finished: bool) -> Model:
        if is_finished:
            return resolve_model(with_trained_model(self.config)).build()
        model = self.model.build(self.config.trainer.lora)
        model.description = replace(model.description, save=partial(_save_pretrained, inputs))
        return model

    def _write_start(self, inputs: TrainInputs, model: Model) -> None:
        if inputs.samples is not None:
            inputs.samples.write_before(model, self.directory.path / "samples.json")

    def _write_results(self, inputs: TrainInputs, outcome: Outcome) -> None:
        model, path, quantized = outcome.model, self.directory.path, bool(plan_of(outcome.model))
        portable, stop_ids = inputs.portable, _stop_ids(model.description, inputs)
        if inputs.samples is not None:
            inputs.samples.write_after(model, path / "samples.json")
        if self.config.trainer.lora is not None:
            card = self._card(outcome, "peft")
            export_adapter(
                model, path / "adapter", replace=True, tokenizer=portable.tokenizer, stop_ids=stop_ids, card=card
            )
            template = getattr(portable.tokenizer, "chat_template", None)
            if isinstance(template, str) and template != inputs.chat.tokenizer.chat_template:
                on_primary(partial(write_text, path / "adapter" / TEMPLATE_FILE, template))
            if quantized:
                notice(self._merge_notice())
        elif quantized:
            notice("The weights are saved unrounded. `elm export` with the same `quantization` packs them.")
            model = without_simulation(model)
        on_primary(partial(write_run_report, path, outcome.step, model.description.labels, outcome.confusion))
        export_model(
            model,
            portable.tokenizer,
            path / "model",
            replace=True,
            packed=False,
            stop_ids=stop_ids,
            portable=portable,
            card=self._card(outcome, "transformers"),
        )

    def _card(self, outcome: Outcome, library: str) -> str:
        return training_card(self.config, self.model.description, self.directory.metrics, outcome.step, library)

    def _merge_notice(self) -> str:
        path = self.directory.path
        text = "The adapter is merged into the quantized base that it trained on, unpacked, not the original."
        export = f"elm export {quote(str(path / 'config.yaml'))}"
        base = " model.name_or_path=ORIGINAL" if self.model.description.config.get("quantization_config") else ""
        adapter = quote(f"model.adapter={path / 'adapter'}")
        if self.model.description.repository.is_gguf:
            return f"{text} For llama.cpp's --lora, run `{export} {adapter} --format gguf-lora --out NAME.gguf`."
        command = f"{export}{base} {adapter} quantization=none --out FOLDER"
        return f"{text} To merge it into the original, which often scores better, run `{command}`."


def _save_pretrained(inputs: TrainInputs, model: Model, folder: Path) -> None:
    """With the chat template and the end tokens that the run's own export has."""
    portable, stop_ids = inputs.portable, _stop_ids(model.description, inputs)
    export_model(model, portable.tokenizer, folder, packed=False, stop_ids=stop_ids, portable=portable)


def _stop_ids(description: Description, inputs: TrainInputs) -> frozenset[int]:
    """The tokens with which the model's texts end."""
    if description.task != CLASSIFICATION:
        return inputs.chat.stop_ids if description.is_decoder else frozenset()
    batch = inputs.datasets.train[0]
    rows = (ids[segments > 0] for ids, segments in zip(batch["input_ids"], batch["segment_ids"], strict=True))
    return frozenset(int(ids[-1]) for ids in rows if len(ids))
