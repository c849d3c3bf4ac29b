"""The model that one of a run's checkpoints holds. The run's data and its optimizer's state are not read."""

import hashlib
import json
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from elm.builders.model import ModelPlan
from elm.builders.saving import save_model
from elm.builders.vision import with_trained_vision
from elm.config import LoraConfig, RunConfig
from elm.config.runs import is_checkpoint, run_config_of
from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.models.base import Model
from elm.models.lora import untied_for_lora
from elm.models.quantizer import Quantizer, without_simulation
from elm.runs.steps import being_read, require_whole, step_checksums
from elm.runs.store import open_store
from elm.train.learner import restore_weights
from elm.train.run_directory import RunDirectory


@dataclass(frozen=True, kw_only=True)
class CheckpointPlan(ModelPlan):
    path: Path
    run: RunConfig

    @classmethod
    def of(cls, plan: ModelPlan, checkpoint: str) -> "CheckpointPlan":
        if not is_checkpoint(checkpoint):
            raise ConfigError(f"is {checkpoint}, which is not a RUN/checkpoints/STEP folder.", "model.checkpoint")
        return cls(**_fields_of(plan), path=Path(checkpoint), run=run_config_of(checkpoint))

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory.of_checkpoint(self.path)

    def abstract(self, lora: LoraConfig | None = None) -> Model:
        return replace(self._as_trained(), quantization=self.quantization).abstract(self.run.trainer.lora)

    def build(self, lora: LoraConfig | None = None) -> Model:
        """The base supplies the weights that did not train, so it must be the one that the run began with."""
        trainer, base = self.run.trainer, self._base()
        with being_read(self.path):
            is_checkpoint(self.path)  # Its run may have removed it by now.
            require_whole(self.path)
            if base.fingerprint() != self.directory.record["identity"]["model.fingerprint"]:
                raise CheckpointError(
                    f"{self.config.name_or_path} is not the model that {self.directory.path} began with."
                )
            model = base.build(trainer.lora)
            with open_store(self.path.parent, None) as store:
                restore_weights(model, trainer, store, int(self.path.name))
        model.description = replace(model.description, save=partial(save_model, self.config))
        notice_once(f"Took the trained weights from {self.path}.")
        if base.quantization == self.quantization:
            return model
        return Quantizer(self.quantization).quantize_linears(without_simulation(model))

    def fingerprint(self) -> str:
        parts = self.directory.record["identity"], self.path.name, step_checksums(self.path)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def check_trains_on(self, config: RunConfig) -> None:
        """A new run may start from the checkpoint."""
        if Path(config.trainer.save_directory).resolve() == self.directory.path.resolve():
            raise ConfigError(
                f"holds {self.path}. `elm train {self.directory.path / 'config.yaml'}` resumes that run. "
                "To start a new one from this step, choose another folder.",
                "trainer.save_directory",
            )
        for key in ("lora", "frozen"):
            if getattr(self.run.trainer, key) != getattr(config.trainer, key):
                message = f"differs from that of {self.path}. Give the same, or `elm export` that step and train on it."
                raise ConfigError(message, f"trainer.{key}")

    def _base(self) -> ModelPlan:
        plan = self._as_trained()
        return plan if plan.config.checkpoint is None else self.of(plan, plan.config.checkpoint)

    def _as_trained(self) -> ModelPlan:
        """As the run built it. Adapters go over any quantization, while whole weights are quantized afterwards."""
        trainer, description = self.run.trainer, with_trained_vision(self.description, self.run.trainer)
        if trainer.lora is not None and self.config.adapter is None:
            description = untied_for_lora(description, trainer.lora)
        return replace(
            ModelPlan(**_fields_of(self)),
            config=self.config.model_copy(update={"checkpoint": self.run.model.checkpoint}),
            description=description,
            quantization=self.quantization if trainer.lora else self.run.quantization,
            seed=trainer.seed,
            resize_head=bool(description.labels),
            trains=True,
            frozen=trainer.frozen,
        )


def _fields_of(plan: ModelPlan) -> dict[str, Any]:
    return {field.name: getattr(plan, field.name) for field in fields(ModelPlan)}
