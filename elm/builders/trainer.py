"""From a config to a trainer. Whatever can be checked without the weights is checked here."""

from functools import partial
from pathlib import Path
from typing import Any

from elm.builders.identity import choices_of, run_identity, with_choices
from elm.builders.model import ModelBuilder
from elm.builders.tokenizer import load_chat
from elm.checkpoint.adapter import export_adapter, open_adapter
from elm.checkpoint.export import export_model
from elm.config import LoraConfig, RunConfig, dump_config
from elm.console import notice, warn
from elm.data import Chat, load_datasets
from elm.errors import ConfigError
from elm.hub import Repository
from elm.layers.weights import initialize
from elm.models.base import Model
from elm.models.lora import adapted_parts, attach_lora
from elm.models.quantizer import plan_of, without_simulation
from elm.ops.stored import is_stored
from elm.parallel.hardware import device_memory
from elm.report import write_run_report
from elm.train.memory import activation_bytes, state_bytes
from elm.train.objectives.base import Objective
from elm.train.objectives.sft import Sft
from elm.train.run_directory import RunDirectory, RunSettings
from elm.train.state import weights_of
from elm.train.trainer import Trainer


class TrainerBuilder:
    def __init__(self, config: RunConfig) -> None:
        self.directory = RunDirectory(Path(config.trainer.save_directory))
        config = with_choices(config, self.directory.record.get("choices", {}))
        self.models = ModelBuilder.of(config, weights_train=config.trainer.lora is None)
        self.objective = _objective(config)
        self.config = config.model_copy(update={"loader": self.models.resolved_loader})
        self._check_fit()
        self.config = with_choices(self.config, {"trainer.gradient_checkpointing": self._needs_recomputation()})

    def build(self, train_rows: Any = None, eval_rows: Any = None) -> Trainer:
        config = self.config
        chat = load_chat(config.model, self.models.description)
        datasets = load_datasets(config.data, config.trainer, chat, train_rows=train_rows, eval_rows=eval_rows)
        if config.trainer.evaluation_steps and datasets.eval is None:
            raise ConfigError("is set, and there is no data.eval to evaluate on.", "trainer.evaluation_steps")
        fingerprints = {"model": self.models.fingerprint(), "data.train": datasets.train.fingerprint}
        settings = RunSettings(run_identity(config, fingerprints), choices_of(config), dump_config(config))
        self.directory.check(settings.identity)
        write_results = partial(self._write_results, chat)
        return Trainer(
            config.trainer, self.objective, datasets, self.directory, settings, self._load_model, write_results
        )

    def _check_fit(self) -> None:
        trainer, layout = self.config.trainer, self.models.layout
        if trainer.max_length > (limit := self.models.description.architecture.max_positions):
            warn(f"trainer.max_length is {trainer.max_length}, and the model was made for {limit} positions.")
        if self.config.model.adapter is not None:
            _check_adapter_trains_on(self.config.model.adapter, trainer.lora)
        if trainer.lora is None and any(map(is_stored, weights_of(self.models.abstract()).values())):
            raise ConfigError(
                "packs the weights, and packed weights cannot train. Add trainer.lora for QLoRA, "
                "or set quantization.simulate for quantization-aware training.",
                "quantization",
            )
        if trainer.total_batch_size % layout.ways("batch"):
            notice(
                f"trainer.total_batch_size {trainer.total_batch_size} does not divide over "
                f"{layout.ways('batch')} devices, so batches are padded with rows of no weight."
            )

    def _needs_recomputation(self) -> bool:
        trainer, model = self.config.trainer, self.models.abstract()
        if trainer.lora is not None:
            attach_lora(model, trainer.lora)
        needed = state_bytes(model, trainer) + activation_bytes(model, trainer, self.objective.rows_per_example)
        short = needed > 0.7 * device_memory(self.models.layout.mesh.local_devices[0])
        if trainer.gradient_checkpointing == "auto":
            notice(f"Chose trainer.gradient_checkpointing={str(short).lower()}.")
        return short

    def _load_model(self) -> Model:
        model, lora = self.models.build(), self.config.trainer.lora
        if lora is not None and not adapted_parts(model):
            attach_lora(model, lora)
            initialize(model, self.models.layout, self.config.trainer.seed)
        return model

    def _write_results(self, chat: Chat, model: Model) -> None:
        path, quantized = self.directory.path, bool(plan_of(model))
        if self.config.trainer.lora is not None:
            export_adapter(model, path / "adapter", replace=True)
            if quantized:
                notice("The adapter is merged into the quantized base that it trained on, unpacked, not the original.")
        elif quantized:
            notice("The weights are saved unrounded. `elm export` with the same `quantization` packs them.")
            model = without_simulation(model)
        write_run_report(path)
        drift = export_model(model, chat.tokenizer, path / "model", replace=True, packed=False)
        notice(f"Saved {path / 'model'}. Read back, its logits are within {drift:.1e} of the trained model's.")


def _check_adapter_trains_on(adapter: str, lora: LoraConfig | None) -> None:
    stored = open_adapter(Repository(adapter))[0]
    rank, alpha, targets = stored["r"], stored["lora_alpha"], set(stored["target_modules"])
    if lora is None or (lora.rank, lora.alpha, set(lora.target_modules or targets)) != (rank, alpha, targets):
        raise ConfigError(
            f"trains on only with a trainer.lora of its own rank {rank}, alpha {alpha} and modules. "
            "For anything else, merge it first with `elm export`.",
            "model.adapter",
        )


def _objective(config: RunConfig) -> Objective:
    if config.trainer.trainer_type != "sft":
        raise ConfigError(f"{config.trainer.trainer_type} is not supported yet.", "trainer.trainer_type")
    for name in ("reference_model", "teacher_model", "reward_model"):
        if getattr(config, name) is not None:
            raise ConfigError("has no use in sft. Remove it.", name)
    return Sft()
