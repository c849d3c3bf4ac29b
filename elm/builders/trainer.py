"""From a config to a trainer. Whatever can be checked without the weights is checked here."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from elm.builders import build_model, with_trained_model
from elm.builders.companions import CompanionBuilder
from elm.builders.fit import Fit
from elm.builders.identity import choices_of, run_identity, with_choices
from elm.builders.model import CLASSIFICATION, ModelBuilder
from elm.builders.objective import build_objective, with_objective_settled
from elm.builders.rollouts import Samples
from elm.builders.tokenizer import load_chat
from elm.checkpoint.adapter import export_adapter, open_adapter
from elm.checkpoint.export import export_model
from elm.config import LoraConfig, RunConfig, dump_config
from elm.console import counted, notice, warn
from elm.data import Chat, Datasets, load_datasets
from elm.errors import ConfigError
from elm.hub import Repository
from elm.layers.weights import initialize
from elm.models.base import Model
from elm.models.lora import adapted_parts, attach_lora
from elm.models.quantizer import plan_of, without_simulation
from elm.ops.stored import is_stored
from elm.parallel.hosts import on_primary
from elm.report import write_run_report
from elm.train.objectives.classification import choose_labels
from elm.train.run_directory import RunDirectory, RunSettings
from elm.train.state import weights_of
from elm.train.trainer import Trainer, total_steps

_FEW_STEPS = 5


class TrainerBuilder:
    """`chat` and `datasets` load on first use, which only a classifier's labels need at once. No weights load here."""

    def __init__(self, config: RunConfig, train_rows: Any = None, eval_rows: Any = None) -> None:
        self.directory = RunDirectory(Path(config.trainer.save_directory))
        self._rows = {"train_rows": train_rows, "eval_rows": eval_rows}
        config = with_objective_settled(with_choices(config, self.directory.record.get("choices", {})))
        self.models = ModelBuilder.of(config, training=True)
        self.objective = build_objective(config.trainer, self.models.description.task)
        sharding = self.models.resolved_sharding.model_copy(update={"distributed": None})
        self.config = config.model_copy(update={"loader": self.models.resolved_loader, "sharding": sharding})
        if self.models.description.task == CLASSIFICATION:
            self.models = replace(self.models, labels=self._labels())
        self.companions = CompanionBuilder(self.config, self.objective, self.models)
        if config.sharding.axis_dims == "auto" and (self.companions.models or self.objective.rows_per_example > 1):
            self._choose_mesh_again()
        self._check_fit()
        self.config = with_choices(self.config, {"trainer.gradient_checkpointing": self._needs_recomputation()})

    @cached_property
    def chat(self) -> Chat:
        return load_chat(self.config.model, self.models.description)

    @cached_property
    def datasets(self) -> Datasets:
        trainer = self.config.trainer
        size = self.objective.examples_per_step(trainer.total_batch_size * trainer.gradient_accumulation_steps)
        return load_datasets(self.config.data, trainer, self.chat, self.objective.encoder, size=size, **self._rows)

    @property
    def fit(self) -> Fit:
        companions = [frozen.abstract() for frozen in self.companions.models.values()]
        return Fit(self.config, self.models.abstract(adapted=True), companions, self.objective.rows_per_example)

    def check(self) -> None:
        """What the tokenizers and the data can show. No weights are downloaded, and none of the user's code runs."""
        self.companions.check(self.chat)
        trainer, datasets = self.config.trainer, self.datasets
        if trainer.evaluation_steps and datasets.eval is None:
            raise ConfigError("is set, and there is no data.eval to evaluate on.", "trainer.evaluation_steps")
        self._check_steps()
        count = trainer.sample_generations
        self._samples = Samples(self.config, self.models, datasets.train.sample_prompts(count)) if count else None

    def build(self) -> Trainer:
        self.fit.require()
        self.check()
        config, datasets, fingerprints = self.config, self.datasets, self.companions.fingerprints()
        fingerprints |= {"model": self.models.fingerprint(), "data.train": datasets.train.fingerprint}
        # The labels come from the evaluation data too, which may otherwise change.
        identity = run_identity(config, fingerprints) | {"labels": list(self.models.description.labels)}
        settings = RunSettings(identity, choices_of(config), dump_config(config))
        self.directory.check(settings.identity)
        stages = self._load_model, self.companions.build, self._write_results
        return Trainer(config.trainer, self.objective, datasets, self.directory, settings, *stages)

    def _labels(self) -> tuple[str, ...]:
        own = self.models.description.labels
        if self.config.trainer.trainer_type == "reward":
            return own if len(own) == 1 else ("reward",)
        parts = filter(None, (self.datasets.train, self.datasets.eval))
        return choose_labels({label for part in parts for label in part.distinct("label")}, own)

    def _choose_mesh_again(self) -> None:
        """The first choice counted neither the companions nor an example's second sequence."""
        sharding = self.fit.best_mesh(remat=self.config.trainer.gradient_checkpointing is not False)
        if sharding != self.config.sharding:
            notice(f"Chose sharding.axis_dims={list(sharding.axis_dims)} instead, for all that the objective holds.")
            self.config = self.config.model_copy(update={"sharding": sharding})
            self.models = replace(self.models, sharding=sharding)
            self.companions = CompanionBuilder(self.config, self.objective, self.models)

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

    def _check_steps(self) -> None:
        """Packing puts a small file into a step or two, and the run then seems to have done nothing."""
        trainer = self.config.trainer
        if (steps := total_steps(trainer, self.datasets.train)) < _FEW_STEPS and not trainer.max_training_steps:
            warn(
                f"This run has only {counted(steps, 'step')}, so the model will change little. "
                "Raise trainer.num_train_epochs, or lower total_batch_size or max_length."
            )
        if trainer.warmup_steps >= steps:
            warn(f"trainer.warmup_steps is {trainer.warmup_steps}, so this run ends before it reaches its rate.")

    def _needs_recomputation(self) -> bool:
        short = self.fit.needs_recomputation()
        if self.config.trainer.gradient_checkpointing == "auto":
            notice(f"Chose trainer.gradient_checkpointing={str(short).lower()}.")
        return short

    def _load_model(self) -> Model:
        if self.directory.is_finished(total_steps(self.config.trainer, self.datasets.train)):
            return build_model(with_trained_model(self.config))
        model, lora = self.models.build(), self.config.trainer.lora
        if lora is not None and not adapted_parts(model):
            attach_lora(model, lora)
            initialize(model, self.models.layout, self.config.trainer.seed)
        return model

    def _write_results(self, model: Model) -> None:
        path, quantized = self.directory.path, bool(plan_of(model))
        if self._samples is not None:
            self._samples.write(model, path / "samples.json")
        if self.config.trainer.lora is not None:
            export_adapter(model, path / "adapter", replace=True)
            if quantized:
                notice("The adapter is merged into the quantized base that it trained on, unpacked, not the original.")
        elif quantized:
            notice("The weights are saved unrounded. `elm export` with the same `quantization` packs them.")
            model = without_simulation(model)
        on_primary(partial(write_run_report, path))
        export_model(model, self.chat.tokenizer, path / "model", replace=True, packed=False, stop_ids=self._stop_ids())

    def _stop_ids(self) -> frozenset[int]:
        """The tokens with which the model's texts end."""
        task = self.models.description.task
        if task != CLASSIFICATION:
            return self.chat.stop_ids if task == "causal-lm" else frozenset()
        batch = self.datasets.train[0]
        rows = (ids[real > 0] for ids, real in zip(batch["input_ids"], batch["segment_ids"], strict=True))
        return frozenset(int(ids[-1]) for ids in rows if len(ids))


def _check_adapter_trains_on(adapter: str, lora: LoraConfig | None) -> None:
    stored = open_adapter(Repository(adapter))[0]
    rank, alpha, targets = stored["r"], stored["lora_alpha"], set(stored["target_modules"])
    if lora is None or (lora.rank, lora.alpha, set(lora.target_modules or targets)) != (rank, alpha, targets):
        raise ConfigError(
            f"trains on only with a trainer.lora of its own rank {rank}, alpha {alpha} and modules. "
            "For anything else, merge it first with `elm export`.",
            "model.adapter",
        )
