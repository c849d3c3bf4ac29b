"""From a `TrainPlan` to a trainer, with the steps that load its model and write its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any, Literal

from elm.builders.auxiliary import AuxiliaryLoader, AuxiliaryPlan, SamplesPlan
from elm.builders.mesh import Fit
from elm.builders.model import ModelPlan, resolve_model
from elm.builders.rewards import resolve_rewards
from elm.config import RunConfig, dump_config
from elm.console import notice
from elm.data import Datasets
from elm.data.chat.export import PortableTokenizer
from elm.data.chat.template import Chat
from elm.data.tokenizer import template_of
from elm.errors import ConfigError
from elm.formats.hf.export import export_model
from elm.formats.peft.export import export_adapter
from elm.formats.quantized import CONFIG_KEY
from elm.models.base import Exporter, Model
from elm.models.quantizer import plan_of, without_simulation
from elm.parallel.hosts import on_primary
from elm.provenance import Source
from elm.report import write_run_report
from elm.runs.card import training_card
from elm.runs.folder import RunDirectory, RunSettings
from elm.runs.identity import Commits, check_identity, choices_of, run_identity
from elm.runs.result import origin_for, with_result
from elm.tasks.base import EnginePlan
from elm.train.loop import Callback
from elm.train.objectives.base import Objective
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
    """The part of the run's identity that is not in its config."""


@dataclass(frozen=True)
class TrainPlan:
    config: RunConfig
    """The config with every `auto` decided, as the run's `config.yaml` will hold it."""
    directory: RunDirectory
    objective: Objective
    model: ModelPlan
    auxiliary: AuxiliaryPlan
    fit: Fit
    inputs: TrainInputs | None
    """None for a dry run without data, which cannot be built."""

    def build(self, callbacks: Sequence[Callback] = (), commits: Commits | None = None) -> Trainer:
        """Import the reward functions and download the weights. They load when the trainer first needs them."""
        config, inputs = self.config, self.inputs
        assert inputs is not None
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise ConfigError("callbacks must be a list of functions, each of a step and its metrics.")
        auxiliary = AuxiliaryLoader(self.auxiliary, config, inputs.rollout_engine)
        auxiliary.rewards.check_columns(inputs.datasets.train)
        fingerprints = auxiliary.fingerprints()
        fingerprints |= {"model": self.model.fingerprint(), "data.train": inputs.datasets.train.fingerprint}
        # The labels come from the evaluation data too, which may otherwise change.
        identity = run_identity(config, fingerprints) | {"labels": list(self.model.description.labels)}
        identity |= inputs.identity
        check_identity(self.directory, identity)
        base = self._base((commits or {}).get("model", {}).get("revision"))
        return Trainer(
            config.trainer,
            self.objective,
            inputs.datasets,
            self.directory,
            RunSettings(identity, choices_of(config), dump_config(config), commits or {}),
            partial(self._load_model, inputs, base),
            auxiliary.load,
            partial(self._write_start, inputs),
            partial(self._write_results, inputs, base),
            callbacks,
        )

    def check_rewards(self) -> None:
        """Import the reward functions, plan the judges, and check both as `build` would. No weights are read."""
        assert self.inputs is not None
        rewards = resolve_rewards(self.config.trainer.rewards or (), self.config, "trainer.rewards")
        rewards.check_columns(self.inputs.datasets.train)

    def check_folder(self) -> None:
        """Refuse a folder that holds other files, or a run with other settings or rows. No weights are read."""
        assert self.inputs is not None
        identity = run_identity(self.config, {"data.train": self.inputs.datasets.train.fingerprint})
        check_identity(self.directory, identity | self.inputs.identity)

    def _base(self, revision: str | None) -> Source:
        checkpoint = self.model.description.checkpoint
        return checkpoint.as_source(None if self.config.model.from_scratch else checkpoint.fingerprint, revision)

    def _load_model(self, inputs: TrainInputs, base: Source, is_finished: bool) -> Model:
        if is_finished:
            return resolve_model(with_result(self.config, self.directory.path, as_adapter=True)).build()
        model = self.model.build(self.config.trainer.lora)
        model.exporter = Exporter(partial(self._save_pretrained, inputs, base))
        return model

    def _save_pretrained(self, inputs: TrainInputs, base: Source, model: Model, folder: Path) -> None:
        """Export with the same chat template and end tokens as the run's own result."""
        origin = origin_for(self.config.model, model, base=base, step=self.directory.saved_step or None)
        self._export(inputs, model, folder, origin=origin)

    def _export(self, inputs: TrainInputs, model: Model, folder: Path, **options: Any) -> None:
        options |= {"stop_ids": self._end_ids(inputs), "processor_overrides": self.config.model.processor_overrides}
        export_model(model, inputs.portable.tokenizer, folder, packed=False, portable=inputs.portable, **options)

    def _end_ids(self, inputs: TrainInputs) -> frozenset[int]:
        return self.model.description.task.end_ids(inputs.chat, inputs.datasets.train)

    def _write_start(self, inputs: TrainInputs, model: Model) -> None:
        if inputs.samples is not None:
            inputs.samples.write_before(model, self.directory.path / "samples.json")

    def _write_results(self, inputs: TrainInputs, base: Source, outcome: Outcome) -> None:
        config, model, path = self.config, outcome.model, self.directory.path
        portable, stop_ids = inputs.portable, self._end_ids(inputs)
        if inputs.samples is not None:
            inputs.samples.write_after(model, path / "samples.json")

        def described(kind: Literal["model", "adapter"], library: str) -> dict[str, Any]:
            origin = origin_for(config.model, model, kind, base=base, step=outcome.step, run=config)
            card = training_card(config, model.description, origin, self.directory.path, library, inputs.datasets)
            return {"origin": origin, "card": card, "stop_ids": stop_ids, "replace": True}

        if config.trainer.lora is not None:
            template = getattr(portable.tokenizer, "chat_template", None)
            base_template = getattr(inputs.chat.tokenizer, "chat_template", None)
            earlier = model.description.adapter and template_of(model.description.adapter)
            is_new = isinstance(template, str) and (template != base_template or config.model.chat_template or earlier)
            template, options = template if is_new else None, described("adapter", "peft")
            export_adapter(model, path / "adapter", tokenizer=portable.tokenizer, template=template, **options)
            if plan_of(model):
                notice(self._packed_base_notice())
        elif plan_of(model):
            notice(f"The weights are saved unrounded. `elm export {quote(str(path))} --out FOLDER` packs them.")
            model = without_simulation(model)
        on_primary(partial(write_run_report, path, outcome.step, model.description.labels, outcome.confusion))
        if self.directory.writes_model(config.trainer):
            self._export(inputs, model, path / "model", **described("model", "transformers"))

    def _packed_base_notice(self) -> str:
        text, adapter = "The result is the packed base with the adapter.", quote(str(self.directory.path / "adapter"))
        if self.model.description.checkpoint.is_gguf:
            return f"{text} For llama.cpp's --lora, run `elm export {adapter} --format gguf-lora --out NAME.gguf`."
        if self.model.description.config.get(CONFIG_KEY):
            return text
        command = f"elm export {adapter} quantization=none --out FOLDER"
        return f"{text} To merge that into the original base, run `{command}`."
