"""What each kind of stage does. It calls the builders of the command of the same name."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from elm.builders import build_trainer
from elm.config import RunConfig
from elm.config.pipeline import Reference, Stage
from elm.config.schema.stages import StageConfig
from elm.evaluate.results import EVAL_FILE
from elm.pipeline.commits import at_commits
from elm.provenance import ROWS_FILE
from elm.runs.config import with_runs_opened

if TYPE_CHECKING:
    from elm.builders.filtering import FilterPlan
    from elm.train.loop import Callback
    from elm.train.trainer import Trainer


Watcher = Callable[[Stage, "Trainer"], "Callback"]
"""It gives a callback for the trainer of a stage, as a sweep's pruner does."""


class Work(NamedTuple):
    """A stage with its inputs in place."""

    stage: Stage
    config: StageConfig
    lineage: str = ""
    watchers: Sequence[Watcher] = ()

    @property
    def folder(self) -> Path:
        return Path(self.config.trainer.save_directory)

    def model_config(self) -> RunConfig:
        """Return the config as a command gets it that names the model."""
        from elm.runs.result import as_recorded

        return as_recorded(self.config.run_config())


class Done(NamedTuple):
    output: Path
    metrics: Mapping[str, float | None]


def opened(stage: Stage, outputs: Mapping[str, Path], folders: Mapping[str, Path], commits: Mapping[str, str]) -> Work:
    """Validate the stage, with each reference replaced by the result in `outputs`, which lies in `folders`."""

    def place(reference: Reference) -> Path:
        if inside := reference.inside or ("adapter" if reference.wants_adapter else ""):
            return folders[reference.stage] / inside
        return outputs[reference.stage]

    return Work(stage, with_runs_opened(at_commits(stage, commits).config(place)))


def generate(work: Work) -> Done:
    from elm.builders.generation import resolve_batch

    assert work.config.generate
    rows = work.folder / ROWS_FILE
    return Done(rows, resolve_batch(work.model_config(), work.config.generate, rows).run())


def filter_rows(work: Work) -> Done:
    rows = work.folder / ROWS_FILE
    return Done(rows, plan_filter(work, rows).run())


def plan_filter(work: Work, rows: Path) -> "FilterPlan":
    from elm.builders.filtering import resolve_filter

    config = work.config
    assert config.filter
    settings = config.filter.replace(columns=config.filter.columns or config.data.columns)
    return resolve_filter(config.run_config() if config.model else None, settings, rows)


def train(work: Work) -> Done:
    from elm.report import latest_metrics, read_metrics

    callbacks: list[Callback] = []
    trainer = build_trainer(work.config.run_config(), callbacks=callbacks)
    callbacks += [watcher(work.stage, trainer) for watcher in work.watchers]
    result = trainer.train()
    lines = read_metrics(result.directory / "metrics.jsonl", result.best_step or result.step)
    last = latest_metrics(lines)
    return Done(result.model, {name: last[name] for name in (*trainer.metric_names, "step") if name in last})


def merge(work: Work) -> Done:
    from elm.merging import run
    from elm.parallel.hosts import on_primary
    from elm.pipeline.settings import recipe_of

    on_primary(lambda: run.merge(recipe_of(work.stage, work.config), work.folder))
    return Done(work.folder, {"megabytes": _megabytes(work.folder)})


def evaluate(work: Work) -> Done:
    from elm.builders.evaluation import resolve_evaluation
    from elm.runs.result import lora_run_of, with_result

    config = work.model_config()
    if run := lora_run_of(config.model):  # After QLoRA, `elm eval RUN` scores the packed base with the adapter.
        config = with_result(config, run)
    return Done(work.folder / EVAL_FILE, resolve_evaluation(config).run(work.folder).metrics)


def export(work: Work, *, dry_run: bool = False) -> Done:
    from elm.builders.export import export_gguf, export_gguf_lora, export_hf, keeps_packing
    from elm.runs.result import adapter_section, lora_run_of

    config, folder, wanted = work.model_config(), work.folder, work.config.export
    if wanted.chosen_format == "hf":
        packed = None if keeps_packing(work.config, config) else False
        output = export_hf(config, folder, packed=packed, lineage=work.lineage, dry_run=dry_run)
    elif wanted.chosen_format == "gguf":
        output = export_gguf(config, folder, wanted.gguf_type or "f16", lineage=work.lineage, dry_run=dry_run)
    else:
        model = adapter_section(run) if (run := lora_run_of(config.model)) else config.model
        output = folder if dry_run else export_gguf_lora(config.replace(model=model), folder / "adapter.gguf")
    return Done(output, {"megabytes": _megabytes(folder)})


def serve(work: Work) -> None:
    from elm.builders.serving import serve_model

    config, address = work.model_config(), work.config.serve
    makers = [reference.stage for reference in work.stage.references if reference.key[0] == "model"]
    if config.inference.served_model_name is None and makers:  # A path would tell clients less.
        config = config.replace_in("inference", served_model_name=makers[0])
    serve_model(config, address.host, address.port, no_auth=address.no_auth)


def _megabytes(folder: Path) -> float:
    return round(
        sum(file.stat().st_size for file in folder.glob("*") if file.suffix in (".safetensors", ".gguf")) / 1e6, 1
    )


KINDS: dict[str, Callable[[Work], Done]] = {
    "generate": generate,
    "filter": filter_rows,
    "train": train,
    "merge": merge,
    "eval": evaluate,
    "export": export,
}
