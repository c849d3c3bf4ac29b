"""Running a pipeline's stages in order, and saying beforehand which of them would run."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from elm.config.document import Document
from elm.config.pipeline import Pipeline, Stage, has_stages, read_pipeline
from elm.config.validation import suggestion
from elm.console import console, notice, notice_once, quietly
from elm.errors import ConfigError, GateError
from elm.evaluate.results import EVAL_FILE, Evaluation
from elm.evaluate.tables import metrics_table
from elm.files import write_text
from elm.load import ConfigSource, compose_run, validate_run
from elm.outputs import require_new_file
from elm.pipeline import kinds
from elm.pipeline.actions import pipeline_of_actions, show_config
from elm.pipeline.check import Checker, Facts, Unknowable, check_names, check_quickly, naming_errors
from elm.pipeline.commits import pinned_commits
from elm.pipeline.kinds import Watcher, Work
from elm.pipeline.lineage import lineage
from elm.pipeline.settings import Settings, named_settings, settings_of
from elm.pipeline.store import SETTINGS_FILE, Decision, PipelineRecord, StageRecord, Store
from elm.process import launcher
from elm.provenance import PIPELINE_FILE, STAGE_FILE
from elm.runs.folder import STOPPED, SWEEP_FILE

Entry = dict[str, Any]
"""A stage in `pipeline.json`."""


def run(config: ConfigSource, *overrides: str, until: str | None = None) -> list[Entry]:
    """Run the stages of a pipeline that are not up to date, and return the content of its `pipeline.json`.

    That is a dict for each stage, with `name`, `status` (`done`, `cached` or `skipped`), `output` and `metrics`.

    Args:
        config: A YAML or JSON file, a dict, or what `load_config` returned for one.
        overrides: Settings as on the command line, such as `stages.sft.trainer.seed=1`.
        until: The name of the last stage to run.

    Raises:
        GateError: A condition of `eval.require` is not met. Its `stages` has the list, with that stage as `failed`.

    Example:
        stages = elm.run("support.yaml", until="small")
        engine = elm.build_engine(stages[-1]["output"])
    """
    document = compose_run(config, overrides)
    with document.locating_errors():
        return Runner(open_pipeline(document, performs=True), until).run()


def open_pipeline(document: Document, *, performs: bool = False) -> Pipeline:
    """Read `stages`, or else `actions`. With `performs`, the actions that only show the config are carried out."""
    if has_stages(document):
        return read_pipeline(document)
    config = validate_run(deepcopy(document))
    pipeline = pipeline_of_actions(document, config)
    if performs:
        show_config(config)
    return pipeline


@dataclass
class Runner:
    pipeline: Pipeline
    until: str | None = None
    sweep: Path | None = None
    """The folder of the sweep, if this is one of its jobs. A job serves nothing."""
    watchers: Sequence[Watcher] = ()
    entries: dict[str, Entry] = field(default_factory=dict, init=False)
    settings: dict[str, Settings] = field(default_factory=dict, init=False)
    """Each stage's `named_settings`, once its inputs exist."""

    def __post_init__(self) -> None:
        stages, names = self.pipeline.stages, [stage.name for stage in self.pipeline.stages]
        if self.until not in (None, *names):
            hint = suggestion(str(self.until), names) or f" The stages are {', '.join(names)}."
            raise ConfigError(f"--until names {self.until}, which is not a stage.{hint}")
        wanted = stages[: names.index(self.until) + 1] if self.until else stages
        self.stages = [stage for stage in wanted if not (self.sweep and stage.kind == "serve")]
        self.store = Store(self.pipeline.folder, self.sweep or self.pipeline.folder)
        self.has_hosts = False
        self.commits: dict[str, str] = {}

    def plan(self) -> list[dict[str, Any]]:
        """Check every stage, and say which would run and why. Nothing is written to the pipeline's folder."""
        check_names(self.pipeline)
        check_quickly(self.stages)
        self.store.check(self.pipeline)
        decisions, facts = self._checked()
        return [
            {"name": stage.name, "run": stage.kind, "runs": decision.output is None, "reason": decision.reason}
            | facts.get(stage.name, {})
            for stage, decision in zip(self.stages, decisions.values(), strict=True)
        ]

    def run(self) -> list[Entry]:
        if not self.stages:
            return []
        check_names(self.pipeline)
        check_quickly(self.stages)
        self._join_hosts()
        self.store.check(self.pipeline)
        outputs: dict[str, Path] = {}
        with self._held(self.store.claimed()):
            self._checked()
            self._begin()
            try:
                for stage in self.stages:
                    with self._recording_failure(stage), naming_errors(stage):
                        work = kinds.opened(stage, outputs, self._folders(outputs), self.commits)
                        self.settings[stage.name] = named_settings(stage, work.config, self.store.folder)
                        if stage.kind != "serve":
                            outputs[stage.name] = self._bring_up_to_date(work)
                            self._publish()
                if stage.kind == "serve":
                    assert work.config.model
                    self.entries[stage.name] |= {"status": "done", "output": work.config.model.name_or_path}
            finally:
                self._publish(with_report=True)
            # The lock stays, since a second command would move the model aside while it loads.
            if stage.kind == "serve":
                with self._recording_failure(stage, publishes=True), naming_errors(stage):
                    kinds.serve(work)
        return list(self.entries.values())

    def _folders(self, outputs: dict[str, Path]) -> dict[str, Path]:
        return {stage.name: stage.folder for stage in self.stages if stage.name in outputs}

    def _checked(self) -> tuple[dict[str, Decision], dict[str, Facts]]:
        """Decide what each stage would do, and check those that would run."""
        if not self.pipeline.is_of_actions:  # Their run may be older than the pipeline, and has its own commit.
            self.commits = pinned_commits(self.stages, self.store.commits)
        decisions: dict[str, Decision] = {}
        outputs, folders = dict[str, Path](), dict[str, Path]()
        for stage in self.stages:
            if stage.kind == "serve":
                decision = Decision("run", "it serves until it is stopped")
            elif waiting := [name for name in stage.inputs if name not in outputs]:
                decision = Decision("run", f"it depends on {' and '.join(waiting)}")
            else:
                with naming_errors(stage):
                    work = kinds.opened(stage, outputs, folders, self.commits)
                    decision = self.store.decide(stage, settings_of(stage, work.config))
            if decision.output and decision.source:
                outputs[stage.name], folders[stage.name] = decision.output, decision.source
            decisions[stage.name] = decision
            self._require_scores_file_free(stage)
        self._require_own_folder(decisions)
        facts = {}
        with TemporaryDirectory(prefix="elm-check-") as scratch:
            checker = Checker(Path(scratch).resolve(), outputs, folders, self.commits)
            for stage in (stage for stage in self.stages if decisions[stage.name].output is None):
                notice(f"Checking the stage {stage.name}.")
                try:
                    with quietly():  # A stage says what it has chosen when it runs.
                        facts[stage.name] = checker.check(stage, decisions[stage.name].source)
                except Unknowable:
                    notice(f"An input of {stage.name} cannot be foreseen, so it is checked when it starts.")
        return decisions, facts

    def _require_own_folder(self, decisions: dict[str, Decision]) -> None:
        """Refuse to replace the results of another file that still exists, or of wholly other stages."""
        known, file = self.store.record, self._file()
        if not known.stages or self.pipeline.is_of_actions or (known.file and known.file == file):
            return
        if file and known.file and (other := Path(os.path.normpath(self.store.folder / known.file))).exists():
            is_same = all(decisions[name].action == "keep" for name in known.stages if name in decisions)
            if not (is_same and decisions.keys() & {*known.stages}):
                raise self.store.error(f"holds another pipeline, that of {other}.")
        elif not any(stage.name in known.stages for stage in self.pipeline.stages):
            raise self.store.error(f"holds another pipeline, with the stages {', '.join(known.stages)}.")

    def _file(self) -> str | None:
        return self.pipeline.file and os.path.relpath(self.pipeline.file, self.store.folder)

    def _begin(self) -> None:
        stages = self.pipeline.stages
        names = [stage.name for stage in stages if stage.kind != "serve"]
        self._on_primary(lambda: self.store.save(PipelineRecord(file=self._file(), stages=names, commits=self.commits)))
        for stage in stages:
            self.entries[stage.name] = {
                **{"name": stage.name, "run": stage.kind, "status": "skipped", "output": None, "metrics": {}},
                **{"seconds": 0.0, "reason": None, "inputs": stage.inputs, "error": None},
            }
        self._publish()

    def _bring_up_to_date(self, work: Work) -> Path:
        stage, settings = work.stage, settings_of(work.stage, work.config)
        entry, file = self.entries[stage.name], stage.folder / STAGE_FILE
        with self._held(self.store.sharing(settings)):
            decision = self.store.decide(stage, settings)
            verb = {"keep": "is skipped", "take": "is not run", "resume": "runs", "run": "runs"}[decision.action]
            notice(f"Stage {stage.name} {verb}, since {decision.reason}.")
            entry["reason"] = decision.reason
            self._on_primary(lambda: self.store.prepare(stage, settings, decision))
            record = decision.record or self._perform(work, settings)
            assert record.output is not None
            entry |= {"output": str(stage.folder / record.output), "metrics": record.metrics, "seconds": record.seconds}
            failures = self._judge(work, record) if stage.kind == "eval" else []
            if record.files is None or stage.kind == "eval":
                self._on_primary(lambda: record.sealed(stage.folder).write(file))
        if failures:
            raise GateError("\n".join([f"The gate of the stage {stage.name} is not passed.", *failures]))
        entry["status"] = "cached" if decision.record else "done"
        return stage.folder / record.output

    def _perform(self, work: Work, settings: Settings) -> StageRecord:
        from elm.parallel.heap import free_memory

        stage, began = work.stage, time.monotonic()
        notice_once.cache_clear()
        if stage.kind == "export":
            figures = {name: entry["metrics"] for name, entry in self.entries.items()}
            work = work._replace(lineage=lineage(stage, self.stages, self.settings, figures))
        output, metrics = kinds.KINDS[stage.kind](work._replace(watchers=self.watchers))
        record = StageRecord(
            settings=settings,
            output=output.relative_to(stage.folder).as_posix(),
            metrics={
                name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()
            },
            seconds=round(time.monotonic() - began, 1),
        )
        # Checksums take long, and a result must not be lost if the process is killed meanwhile.
        self._on_primary(lambda: record.write(stage.folder / STAGE_FILE))
        free_memory()
        return record

    def _judge(self, work: Work, record: StageRecord) -> list[str]:
        """Apply today's conditions to the stored scores, and return those that are not met."""
        stage = work.stage
        stored = Evaluation.read(stage.folder)
        judged = stored.judged(work.config.eval.require)
        if judged != stored:
            self._on_primary(lambda: record.model_copy(update={"files": None}).write(stage.folder / STAGE_FILE))
            self._on_primary(lambda: judged.write(stage.folder))
        for line in (metrics_table(judged), *(verdict.sentence for verdict in judged.gate if verdict.passed)):
            notice(line)
        if stage.scores_file:
            self._on_primary(lambda: write_text(Path(str(stage.scores_file)), _scores(stage.folder)))
        return judged.failures

    def _require_scores_file_free(self, stage: Stage) -> None:
        """An action's `output_path` may be replaced only while it is a copy of what the stage's folder holds."""
        if stage.scores_file and (file := Path(stage.scores_file)).exists():
            is_copy = (stage.folder / EVAL_FILE).is_file() and file.read_bytes() == _scores(stage.folder).encode()
            if not is_copy:
                require_new_file(file)

    @contextmanager
    def _recording_failure(self, stage: Stage, *, publishes: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and stage.kind == "serve":
                raise
            cause = str(error) or STOPPED
            self.entries[stage.name] |= {"status": "failed", "error": cause}
            if isinstance(error, GateError):
                error.stages = list(self.entries.values())
            if publishes:
                self._publish(with_report=True)
            raise

    def _publish(self, *, with_report: bool = False) -> None:
        from elm.report import write_pipeline_report, write_sweep_report

        folder = self.store.folder
        if console.quiet:  # Only the first host writes.
            return
        write_text(folder / PIPELINE_FILE, json.dumps(list(self.entries.values()), indent=2) + "\n")
        if with_report and not self.pipeline.is_of_actions:
            if (folder / SWEEP_FILE).exists() and not (folder / "sweep.html").exists():
                write_sweep_report(folder)  # It was report.html until now.
            write_text(folder / SETTINGS_FILE, yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))
            notice(f"The pipeline's report is {write_pipeline_report(folder)}")

    def _join_hosts(self) -> None:
        shardings = [stage.config().sharding for stage in self.stages]
        sharding = next((sharding for sharding in shardings if sharding.distributed), shardings[0])
        if sharding.distributed or launcher():
            from elm.builders.mesh import start_backend

            start_backend(sharding)
            self.has_hosts = True

    def _on_primary(self, action: Callable[[], object]) -> None:
        """On one host JAX is not imported, which keeps a pipeline with nothing to do quick."""
        if not self.has_hosts:
            action()
            return
        from elm.parallel.hosts import on_primary

        on_primary(action)

    def _held(self, lock: AbstractContextManager[None]) -> AbstractContextManager[None]:
        if not self.has_hosts:
            return lock
        from elm.parallel.hosts import held_by_primary

        return held_by_primary(lock)


def _scores(folder: Path) -> str:
    return Evaluation(Evaluation.read(folder).results).as_json()
