"""The model that one of a run's checkpoints holds. The run's data are not read."""

from dataclasses import dataclass
from pathlib import Path

from elm.builders.description import describe_model
from elm.builders.mesh import initial_layout
from elm.builders.model import resolve_on_layout
from elm.builders.objective import build_objective
from elm.builders.trainable import build_trainable
from elm.builders.vision import with_trained_vision
from elm.checkpoint.run_store import open_store
from elm.checkpoint.steps import require_whole
from elm.config import RunConfig
from elm.errors import CheckpointError
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import without_simulation
from elm.train.learner import Learner
from elm.train.run_directory import RunDirectory


@dataclass(frozen=True)
class RunCheckpoint:
    directory: RunDirectory
    step: int

    @classmethod
    def at(cls, name: str) -> "RunCheckpoint | None":
        """None unless `name` has the form RUN/checkpoints/STEP."""
        path = Path(name).expanduser()
        directory = RunDirectory(path.parent.parent)
        if path.parent.name != "checkpoints" or not path.name.isdecimal() or not directory.record:
            return None
        if not path.is_dir():
            raise CheckpointError(f"{path} does not exist. The run's last checkpoint is {directory.saved_step}.")
        return cls(directory, int(path.name))

    @property
    def config_file(self) -> Path:
        return self.directory.path / "config.yaml"

    def describe(self, config: RunConfig) -> Description:
        description = describe_model(config.model, tuple(self.directory.record["identity"]["labels"]) or None)
        return with_trained_vision(description, config.trainer)

    def load(self, config: RunConfig, description: Description) -> Model:
        """The base supplies the weights that did not train, so it must be the one that the run began with."""
        require_whole(self.directory.checkpoints / str(self.step))
        trainer = config.trainer
        plan = resolve_on_layout(config, description, initial_layout(config.sharding), training=True)
        if plan.fingerprint() != self.directory.record["identity"]["model.fingerprint"]:
            raise CheckpointError(
                f"{config.model.name_or_path} is not the model that {self.directory.path} began with."
            )
        model = build_trainable(plan, trainer)
        with open_store(self.directory.checkpoints, None) as store:
            Learner(model, build_objective(trainer, description.task), trainer).restore(store, self.step)
        return model if trainer.lora is not None else without_simulation(model)
