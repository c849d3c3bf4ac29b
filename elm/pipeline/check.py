"""Checking stages before the first one starts. Rows and models that do not exist yet have stand-ins.

A trained model's stand-in is its base, with the task, tokens and labels that training will give it. The stand-in of
rows is the first of them, with placeholders for answers.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from elm.builders.inputs import check_files, check_training_inputs, inputs_of
from elm.config import ModelConfig, RunConfig
from elm.config.document import Key, dotted, replaced, walk
from elm.config.interpolation import escape
from elm.config.pipeline import Pipeline, Reference, Stage, ancestors
from elm.config.schema.stages import StageConfig
from elm.config.yaml_file import as_tree
from elm.console import notice_once
from elm.errors import ConfigError, ElmError, GateError
from elm.evaluate.results import EVAL_FILE, SAMPLES_FILE
from elm.pipeline import kinds
from elm.pipeline.kinds import Work
from elm.pipeline.settings import recipe_of
from elm.provenance import ROWS_FILE, RUN_FILE
from elm.runs.folder import RUN_OUTPUTS, absolute_path

Facts = dict[str, float]
_STAND_IN_ROWS = 256
_SHAPING = ("added_tokens", "special_tokens", "num_labels", "config_overrides")
_WRITTEN = {
    "generate": (ROWS_FILE,),
    "filter": (ROWS_FILE,),
    "train": (*RUN_OUTPUTS, RUN_FILE),
    "eval": (EVAL_FILE, SAMPLES_FILE),
}
_GGUF_PACKING = {"q8_0": "int8", "q6_k": "int8", "q4_k_m": "int4", "q4_0": "int4"}


@contextmanager
def naming_errors(stage: Stage) -> Iterator[None]:
    """Give an error its file and line, or else the name of its stage."""
    with stage.document.locating_errors():
        try:
            yield
        except ElmError as error:
            if not isinstance(error, GateError) and not getattr(error, "key", None):
                error.args = (f"Stage {stage.name}: {error}",)
            raise


def check_quickly(stages: list[Stage]) -> None:
    """Make the checks that need neither JAX nor the network, so that a typo is found at once."""
    configs = {stage.name: stage.config() for stage in stages}
    for stage in stages:
        config = configs[stage.name]
        if stage.kind == "merge":
            _check_recipe(stage, config)
        with naming_errors(stage):
            check_files(config, [reference.key for reference in stage.references])
            for reference in stage.references:
                _check_inside(reference, next(other for other in stages if other.name == reference.stage))
                _check_result(reference, config, configs[reference.stage])
            _check_kind(config)
            _notice_single_answers(stage, configs)
            _check_held_out(config, [configs[name] for name in ancestors(stage, stages)])


def _notice_single_answers(stage: Stage, configs: Mapping[str, StageConfig]) -> None:
    """This is no error, since a row may set its own `n`."""
    kept = configs[stage.name].filter
    for name in (reference.stage for reference in stage.references if reference.key == ("filter", "input")):
        if kept and kept.keep == "pairs" and (drafts := configs[name].generate) and drafts.n == 1:
            notice_once(f"The stage {stage.name} keeps pairs, but {name} answers each prompt once. Set its generate.n.")


def check_names(pipeline: Pipeline) -> None:
    """Find the inputs that were probably meant to be a stage's result."""
    for stage in () if pipeline.is_of_actions else pipeline.stages:
        with naming_errors(stage):
            _check_plain_names(stage, pipeline)
        _notice_default_model(stage, pipeline.stages)


def _notice_default_model(stage: Stage, stages: tuple[Stage, ...]) -> None:
    made = [other.name for other in stages[: stages.index(stage)] if other.kind in ("train", "merge")]
    if not made or stage.names_model or stage.kind in ("filter", "merge"):
        return
    # Several stages may train the same base on purpose, and then something reads each result.
    if stage.kind in ("eval", "export", "serve") or not any(made[-1] in other.inputs for other in stages):
        meant = f"For the result of {made[-1]}, set its model.name_or_path to ${{stage:{made[-1]}}}."
        notice_once(f"The stage {stage.name} uses the model at the top of the file. {meant}")


def _check_plain_names(stage: Stage, pipeline: Pipeline) -> None:
    """A stage's folder is moved aside when the stage runs again, so only a reference may lead into it."""
    references = {reference.key for reference in stage.references}
    for key, name in ((key, name) for key, name in inputs_of(stage.config()) if key not in references):
        path = absolute_path(name)
        for other in pipeline.stages:
            meant = f"For the result of {other.name}, write ${{stage:{other.name}}}."
            if path.is_relative_to(other.folder):
                message = f"names {name}, which is in the folder of a stage. {meant} To keep it as it is now, copy it."
                raise ConfigError(message, dotted(key))
            if name == other.name != stage.name:
                notice_once(
                    f"In the stage {stage.name}, {dotted(key)} names {name}, which is read as a hub id. {meant}"
                )
        if path == pipeline.folder and key[-1] in ("name_or_path", "baseline"):
            raise ConfigError("is the pipeline's own folder. Copy its model, or use another folder.", dotted(key))


def _check_inside(reference: Reference, earlier: Stage) -> None:
    first, written = reference.inside.partition("/")[0], _WRITTEN.get(earlier.kind)
    if first and written and first not in written:
        message = f"names {first}, which the stage {earlier.name} does not write. It writes {', '.join(written)}."
        raise ConfigError(message, dotted(reference.key))


def _check_recipe(stage: Stage, config: StageConfig) -> None:
    from elm.merging.recipe import Recipe

    with naming_errors(stage):
        recipe = recipe_of(stage, config)
        try:
            check_files(Recipe.model_validate(recipe), [key for key, name in walk(recipe) if "+" in str(name)[:999]])
        except ConfigError as error:
            raise ConfigError(str(error).partition(" ")[2], f"merge.{error.key}") from error


def _check_result(reference: Reference, config: StageConfig, earlier: StageConfig) -> None:
    """Refuse a stage whose result is a model, but not of the kind that is needed."""
    is_model = reference.key == ("model", "name_or_path")
    has_adapter = earlier.run == "train" and earlier.trainer.lora is not None
    form = earlier.export.chosen_format if earlier.run == "export" else "hf"
    is_packed = earlier.run == "export" and earlier.quantization and earlier.quantization.dtype != "none"
    if (reference.wants_adapter or (is_model and config.export.format == "gguf-lora")) and not has_adapter:
        problem = "which trains no adapter"
    elif form == "gguf-lora" or (form == "gguf" and config.run == "merge"):
        problem = f"whose {form} file is no model for this key"
    elif is_model and config.run == "eval" and "kl" in config.eval.tasks and is_packed:
        problem = "whose weights are packed, but kl needs the original. Name the model before it, and set quantization"
    else:
        return
    raise ConfigError(f"names the stage {reference.stage}, {problem}.", dotted(reference.key))


def _check_held_out(config: StageConfig, earlier: list[StageConfig]) -> None:
    """An export or a merge hides from `elm eval` which rows its model trained on."""
    data = config.data
    for trained in (other.data for other in earlier if other.run == "train" and other.data.train == data.train):
        if config.run == "eval" and isinstance(data.eval, float) and trained.eval != data.eval:
            message = f"is {data.eval:g}, but a stage that made the model trains on those rows. Give both the same."
            raise ConfigError(message, "data.eval")


def _check_kind(config: StageConfig) -> None:
    if config.run == "train":
        check_training_inputs(config)
    elif config.filter:
        from elm.rewards import check_rewards

        check_rewards(config.filter.rewards, "filter.rewards")
    elif config.run == "eval":
        from elm.evaluate import check_eval

        check_eval(config.run_config())
    elif config.run == "serve":
        from elm.serve.server import resolve_access

        resolve_access(config.inference, config.serve.host, no_auth=config.serve.no_auth)


@dataclass
class Checker:
    """Checks stages in order, by the builders' plans. `outputs` and `folders` have the results that exist."""

    scratch: Path
    outputs: dict[str, Path]
    folders: dict[str, Path]
    commits: Mapping[str, str]
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `model` and `quantization` sections that stand in for each future model."""

    def check(self, stage: Stage, resumed: Path | None) -> Facts:
        """Return what the stage will need. `resumed` holds its unfinished work."""
        from elm.builders.mesh import start_backend

        folder = resumed if resumed and stage.kind == "train" else self.scratch / stage.name
        with naming_errors(stage):
            work = kinds.opened(self._with_stand_ins(stage).in_folder(folder), self.outputs, self.folders, self.commits)
            # The hosts have joined already, or one process plans for all of them.
            work = work._replace(config=work.config.replace_in("sharding", distributed=None))
            start_backend(work.config.sharding)
            try:
                return getattr(self, f"_{stage.kind}")(work)
            except ElmError as error:
                error.args = (str(error).replace(f"{self.scratch}/", ""),)
                raise

    def _with_stand_ins(self, stage: Stage) -> Stage:
        tree, left = stage.document.tree, []
        for reference in stage.references:
            key, stand_in = reference.key, self.models.get(reference.stage)
            if reference.stage in self.outputs:
                left.append(reference if reference.stage in self.folders else reference._replace(inside=""))
            elif stand_in is None:  # An evaluation's samples cannot be known.
                raise Unknowable
            elif reference.wants_adapter:
                tree = replaced(tree, key[:2], {}) if key[0] == "inference" else replaced(tree, key, None)
            elif key[0] == "merge":
                tree = replaced(tree, key, escape(str(self._linked(reference))))
            elif key[-1] in ("name_or_path", "baseline"):
                tree = _with_model(tree, reference, stand_in)
            else:
                tree = replaced(tree, key, stand_in["model"]["name_or_path"])
        return replace(stage, document=replace(stage.document, tree=tree), references=tuple(left))

    def _linked(self, reference: Reference) -> Path:
        """Return a folder of links to a stand-in's files. A merge would refuse two inputs in the same folder."""
        from elm.formats.checkpoint import open_checkpoint

        stand_in, folder = self.models[reference.stage], self.scratch / "links" / reference.stage
        if stand_in["quantization"]:
            message = f"names the stage {reference.stage}, whose weights are packed. Merge before quantizing."
            raise ConfigError(message, dotted(reference.key))
        base = open_checkpoint(stand_in["model"]["name_or_path"], stand_in["model"].get("revision"))
        if base.is_gguf or not any(name.endswith(".safetensors") for name in base.files):
            raise Unknowable
        if not folder.exists():
            folder.mkdir(parents=True)
            for name in base.files:
                if "/" not in name and name.endswith((".json", ".safetensors", ".jinja", ".model", ".txt")):
                    (folder / name).symlink_to(base.path(name))
        return folder

    def _generate(self, work: Work) -> Facts:
        from elm.builders.generation import resolve_batch

        assert work.config.generate
        config = work.model_config()
        self._keep_rows(work, resolve_batch(config, work.config.generate, self._rows(work)))
        return _inference_memory(config)

    def _filter(self, work: Work) -> Facts:
        self._keep_rows(work, kinds.plan_filter(work, self._rows(work)))
        return {}

    def _rows(self, work: Work) -> Path:
        work.folder.mkdir()
        return work.folder / ROWS_FILE

    def _keep_rows(self, work: Work, plan: Any) -> None:
        file = self.scratch / f"the stand-in for the rows of {work.stage.name}.jsonl"
        file.write_text("".join(json.dumps(row, default=str) + "\n" for row in plan.stand_in_rows(_STAND_IN_ROWS)))
        self.outputs[work.stage.name] = file

    def _train(self, work: Work) -> Facts:
        from elm.builders.training import resolve_training

        plan = resolve_training(work.config.run_config())
        plan.check_rewards()
        description = plan.model.description
        model = plan.config.model.replace(adapter=None, checkpoint=None, task=description.task.name)
        if description.labels:
            # The base lacks the head, and only a model with random weights may lack it.
            overrides = model.config_overrides | {"id2label": dict(enumerate(description.labels))}
            model = model.replace(config_overrides=overrides, num_labels=len(description.labels), from_scratch=True)
        self._keep_model(work, model)
        memory = plan.fit.memory(remat=plan.config.trainer.gradient_checkpointing is True)
        return {"bytes_per_device": sum(memory), "device_bytes": plan.fit.available}

    def _merge(self, work: Work) -> Facts:
        from elm.merging.run import resolve_merge

        recipe = recipe_of(work.stage, work.config)
        names = {name for key, name in walk(recipe) if key[-1:] in (("model",), ("base_model",))}
        future = {escape(str(self.scratch / "links" / name)): model["model"] for name, model in self.models.items()}
        # The links lack what training changes in the shapes, so the plan holds only if that is the same for all.
        changed = {key for key in _SHAPING if len({str(future.get(name, {}).get(key) or "") for name in names}) > 1}
        aligns = recipe.get("tokenizer") or recipe.get("tokenizer_source")
        if "added_tokens" in changed and names <= future.keys() and not aligns:
            raise ConfigError("has models with different added_tokens. Add `tokenizer: {source: union}`.", "merge")
        if changed or (aligns and any(future.get(name, {}).get("added_tokens") for name in names)):
            raise Unknowable
        donor = resolve_merge(recipe).merger.spans.donor.repository
        model = future.get(escape(donor.name)) or {"name_or_path": escape(donor.name), "revision": donor.revision}
        template = {"chat_template": "chatml"} if recipe.get("chat_template") else {}
        self.models[work.stage.name] = {"model": model | template, "quantization": None}
        return {}

    def _eval(self, work: Work) -> Facts:
        from elm.builders.evaluation import resolve_evaluation

        resolve_evaluation(config := work.model_config())
        return _inference_memory(config)

    def _export(self, work: Work) -> Facts:
        kinds.export(work, dry_run=True)
        config, packing = work.config, None
        if config.export.chosen_format == "hf" and config.quantization and config.quantization.dtype != "none":
            packing = config.quantization.model_dump(include={"dtype", "block_size", "pattern"})
        elif config.export.gguf_type in _GGUF_PACKING:
            packing = {"dtype": _GGUF_PACKING[config.export.gguf_type], "block_size": 32}
        assert config.model
        self._keep_model(work, config.model, packing)
        return _inference_memory(work.model_config())

    def _serve(self, work: Work) -> Facts:
        from elm.builders.inference import resolve_inference

        resolve_inference(config := work.model_config())
        return _inference_memory(config)

    def _keep_model(self, work: Work, model: ModelConfig, quantization: dict[str, Any] | None = None) -> None:
        self.models[work.stage.name] = {"model": as_tree(model, complete=False), "quantization": quantization}


def _with_model(tree: dict[str, Any], reference: Reference, stand_in: dict[str, Any]) -> dict[str, Any]:
    """Put a future model's stand-in where the reference is, beneath the settings that are given there."""
    values, key = dict(walk(tree)), reference.key
    place: Key = key[:-1] if key[-1] == "name_or_path" else key
    given = {name: value for name, value in values[place].items() if name != "name_or_path"} if place != key else {}
    # A reference and a teacher are given text that the trained model's template has written.
    unread = ("chat_template", "chat_template_kwargs") if key[0] in ("reference_model", "teacher_model") else ()
    tree = replaced(
        tree, place, {name: value for name, value in stand_in["model"].items() if name not in unread} | given
    )
    packing = ("quantization",) if place == ("model",) else (*place, "quantization")
    if stand_in["quantization"] is None:
        return tree
    asked = values.get(packing) or {}
    if (dtype := str(asked.get("dtype")).lower()) not in ("none", stand_in["quantization"]["dtype"]):
        packed = f"the result of {reference.stage} is {stand_in['quantization']['dtype']} already"
        raise ConfigError(f"is {dtype}, but {packed}. Leave it out, or name an earlier stage.", dotted(packing))
    return replaced(tree, packing, asked | stand_in["quantization"])


class Unknowable(Exception):
    """An input has no stand-in, so the stage is checked only when it starts."""


def _inference_memory(config: RunConfig) -> Facts:
    from elm.plan.preflight import inference_facts

    facts = inference_facts(config, compiled=False)
    needed, available = facts["bytes_per_device"] - facts["memory"]["kv_pool"], facts["device_bytes"]
    if needed > available:
        sizes = f"needs about {needed / 1e9:,.1f} GB on each device, but each has {available / 1e9:,.1f} GB"
        raise ConfigError(f"{sizes}. {facts['advice'][-1]}", "model")
    return {"bytes_per_device": needed, "device_bytes": available}
