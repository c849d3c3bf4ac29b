"""A run's `checkpoints/STEP`, opened as a model."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from elm.config import RunConfig
from elm.errors import ConfigError
from elm.files import checksum
from elm.formats.checkpoint import Checkpoint
from elm.models.base import Model
from elm.runs.config import config_of
from elm.runs.folder import RunDirectory, absolute_path, is_checkpoint
from elm.runs.migration import as_run_began
from elm.runs.steps import being_read, require_whole, step_checksums


class RunStep(Checkpoint):
    """A step holds only the trained weights, in elm's layout, so it is restored onto the run's base model."""

    @cached_property
    def run(self) -> RunDirectory:
        if not is_checkpoint(self.name):
            raise ConfigError(f"is {self.name}, which is not a RUN/checkpoints/STEP folder.", "model.checkpoint")
        return RunDirectory(absolute_path(self.name).parents[1])

    @property
    def number(self) -> int:
        return int(Path(self.name).name)

    @cached_property
    def run_config(self) -> RunConfig:
        """The run's config, with the defaults that it began with."""
        return as_run_began(config_of(self.run.path), self.run)

    @cached_property
    def fingerprint(self) -> str:
        return checksum([self.run.identity, str(self.number), step_checksums(Path(self.name))])

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.run.identity.get("labels", ()))

    def restore(self, build: Callable[[], Model]) -> Model:
        """Build the run's base model, and give it this step's weights. A live run cannot delete the step meanwhile."""
        from elm.runs.store import open_store, restore_weights

        with being_read(path := Path(self.name)):
            is_checkpoint(path)  # Its run may have removed it by now.
            require_whole(path)
            model = build()
            with open_store(path.parent, None) as store:
                restore_weights(model, self.run_config.trainer, store, self.number)
        return model
