"""EasyDeL's `actions` as stages."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from elm.config import RunConfig, dump_config
from elm.config.document import Document
from elm.config.interpolation import escape
from elm.config.pipeline import Pipeline, read_pipeline
from elm.config.yaml_file import save_config
from elm.console import notice
from elm.errors import ConfigError
from elm.runs.folder import run_in


def pipeline_of_actions(document: Document, config: RunConfig) -> Pipeline:
    """Return the stages. `train` runs in the pipeline's own folder, so that the config means its result as before."""
    if not config.actions:
        raise ConfigError(
            "is not set, so there is nothing to run. To train with this config, use `elm train`.", "stages"
        )
    folder, stages, copies = Path(config.trainer.save_directory), dict[str, Any](), {}
    run = None if "train" in config.actions else run_in(folder)
    model = {"name_or_path": escape(str(run))} if run else {}
    for action in config.actions:
        if action == "train":
            stages["train"], model = {"run": "train"}, {"name_or_path": "${stage:train}"}
        elif isinstance(action, str):
            continue
        elif action.eval:
            name = f"eval-{count + 1}" if (count := sum(key.startswith("eval") for key in stages)) else "eval"
            settings = action.eval.model_dump(mode="json", exclude={"output_path"}, exclude_none=True)
            stages[name], copies[name] = {"run": "eval", "model": model, "eval": settings}, action.eval.output_path
        elif action.serve:
            served = {"served_model_name": escape(config.inference.served_model_name or config.model.name_or_path)}
            stages["serve"] = {"run": "serve", "model": model, "inference": served, "serve": action.serve.model_dump()}
    if not stages:
        return Pipeline(config, ())
    tree = {name: value for name, value in deepcopy(document.tree).items() if name != "actions"}
    pipeline = read_pipeline(replace(document, tree=tree | {"stages": stages}))
    placed = (stage.in_folder(folder) if stage.kind == "train" else stage for stage in pipeline.stages)
    with_copies = tuple(replace(stage, scores_file=copies.get(stage.name)) for stage in placed)
    return replace(pipeline, stages=with_copies, is_of_actions=True)


def show_config(config: RunConfig) -> None:
    """Perform the actions that only print or save the config."""
    for action in config.actions:
        if action == "validate":
            notice("The config is valid.")
        elif action in ("print", "dump_config"):
            print(dump_config(config), end="")
        elif not isinstance(action, str) and (path := action.to_yaml or action.to_json):
            save_config(config, Path(path), as_json=action.to_json is not None, replace=False)
