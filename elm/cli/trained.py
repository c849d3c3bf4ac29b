"""A training config names the model that its run began with, which is easily taken for the result."""

from pathlib import Path

from elm.config import RunConfig
from elm.console import notice_once


def mention_trained_model(config: RunConfig, verb: str) -> None:
    run, model = Path(config.trainer.save_directory), config.model
    uses_run = any(Path(name).is_relative_to(run) for name in (model.name_or_path, model.adapter) if name)
    if uses_run or model.checkpoint or not (run / "model").is_dir():
        return
    other = f", or model.adapter={run / 'adapter'}" if (run / "adapter").is_dir() else ""
    unset = " model.adapter=null" if model.adapter else ""
    notice_once(
        f"This {verb} the base model, {model.name_or_path}, and not the one trained from this config. "
        f"For that, add model.name_or_path={run / 'model'}{unset}{other}."
    )
