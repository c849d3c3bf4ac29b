"""`-m`: Hydra's sweeper and launcher drive a `SweptCommand`, with a folder and a fresh process for each job."""

import json
import signal
import uuid
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from elm.cli.app import GATE_FAILED
from elm.cli.sweep.job import JobRecord, JobRunner, JobScore, SweptCommand
from elm.config.compose import is_hydras, parse_override
from elm.config.easydel import peek
from elm.config.shapes import Shape
from elm.console import columns, notice
from elm.errors import CheckpointError, ConfigError
from elm.files import write_text
from elm.provenance import PIPELINE_FILE, RUN_FILE
from elm.runs.folder import SWEEP_FILE, SWEEP_RECORDS, SWEEP_RUNNING

__all__ = ["JobScore", "SweptCommand", "run_sweep"]


def run_sweep(command: SweptCommand, overrides: Sequence[str]) -> int:
    """Run all jobs, print their ranking and return the exit status."""
    from elm.cli.sweep.launch import HydraSweep, check_jobs, expanded, without_overruled, without_secrets

    shape = Shape.of(command.schema)
    given = without_secrets([parse_override(line) for line in overrides if not is_hydras(line)], shape)
    given = without_overruled(given)
    # Values that all jobs share bypass Hydra, which would rewrite `1.10` as `1.1`.
    fixed = tuple(str(override.input_line) for override in given if not override.is_sweep_override())
    document = command.compose(fixed)
    hydra = HydraSweep(document.tree.get("hydra") or {}, list(filter(is_hydras, overrides)))
    named = {override.key_or_group for override in given}
    params = without_secrets([parse_override(line) for line in hydra.take_params()], shape)
    swept = [override for override in params if override.key_or_group not in named]
    swept += [override for override in given if override.is_sweep_override()]
    swept = [expanded(override, shape, document.folder) for override in swept]
    if peek(document, "sweep.pruner") not in (None, "none") and find_spec("optuna") is None:
        raise ConfigError("needs Optuna. `pip install 'elm-jax[sweeps]'` adds it.", "sweep.pruner")
    root = check_jobs(command, fixed, swept, is_grid=hydra.is_grid)
    runner = JobRunner(command, fixed, _make_root(hydra.root or root), uuid.uuid4().hex, shows_output=hydra.is_serial)

    (runner.root / SWEEP_RUNNING).touch()
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        hydra.run(runner, [str(override.input_line) for override in swept], runner.root)
        if best := winner(_records_of(runner)):
            runner.finish_winner(best)
    finally:
        signal.signal(signal.SIGTERM, handler)
        if records := _records_of(runner):
            publish(records, runner.root)
    (runner.root / SWEEP_RUNNING).unlink(missing_ok=True)
    statuses = {record.status for record in records}
    if any(record.score for record in records):  # A gate is there to turn some jobs away.
        statuses.discard(GATE_FAILED)
    return 1 if 1 in statuses else max(statuses, default=0)


def publish(records: list[JobRecord], root: Path) -> None:
    from elm.report import write_sweep_report

    ranked = _ranked(records)
    write_text(root / SWEEP_FILE, json.dumps([_entry(record) for record in ranked], indent=2) + "\n")
    notice(f"The sweep's report is {write_sweep_report(root)}")
    for record in ranked:
        if record.error:
            notice(f"Job {record.name} {'has no score' if record.is_pruned else 'failed'}: {record.error}")
    print(_table(ranked))
    if (best := winner(records)) and best.score:
        print(f"\nBest model: {best.score.model}" if best.score.model else f"\nBest job: {root / best.name}")
    elif len(metrics := _metrics(records)) > 1:
        listed = " and ".join(metrics)
        notice(f"No job is the best, since {listed} do not compare. trainer.keep_best names one for all.")


def winner(records: list[JobRecord]) -> JobRecord | None:
    """Return the best job, or None unless all finished jobs were scored by the same metric."""
    return _ranked(records)[0] if len(_metrics(records)) == 1 else None


def _metrics(records: list[JobRecord]) -> list[str]:
    return sorted({record.score.metric for record in records if record.score and record.score.metric})


def _ranked(records: list[JobRecord]) -> list[JobRecord]:
    """Sort the jobs by metric, best first, with the failed ones last."""

    def place(record: JobRecord) -> tuple[float | str, ...]:
        return (0, score.metric, score.cost, -score.tiebreak) if (score := record.score) else (1,)

    return sorted(records, key=place)


def _entry(record: JobRecord) -> dict[str, object]:
    score = record.score
    return {
        "folder": record.name,
        "settings": _settings(record),
        "metric": score.metric if score and score.metric else None,
        "value": score.value if score and score.metric else None,
        "model": score and score.model,
        "error": record.error,
        "pruned": record.is_pruned,
        "seconds": round(record.seconds, 1),
    }


def _settings(record: JobRecord) -> dict[str, str]:
    return dict(line.lstrip("+").partition("=")[::2] for line in record.overrides)


def _table(ranked: list[JobRecord]) -> str:
    keys = list(dict.fromkeys(key for record in ranked for key in _settings(record)))
    metrics = _metrics(ranked)
    rows = [["rank", *metrics, *keys, "folder"]]
    for rank, record in enumerate(ranked, 1):
        score = record.score
        values = [f"{score.value:.4f}" if score and score.metric == metric else "-" for metric in metrics]
        settings = [_settings(record).get(key, "-") for key in keys]
        rows.append(
            [str(rank) if score else "pruned" if record.is_pruned else "failed", *values, *settings, record.name]
        )
    return columns(rows)


def _records_of(runner: JobRunner) -> list[JobRecord]:
    found = map(JobRecord.read, sorted((runner.root / SWEEP_RECORDS).glob("*.json")))
    return [record for record in found if record.launch == runner.launch]


def _make_root(root: Path) -> Path:
    # Hydra writes the YAML files. Beside a single run, the report has another name.
    names = [SWEEP_FILE, "multirun.yaml", "optimization_results.yaml"]
    names.append("sweep.html" if (root / RUN_FILE).exists() or (root / PIPELINE_FILE).exists() else "report.html")
    if not (root / SWEEP_RECORDS).exists() and (found := [name for name in names if (root / name).exists()]):
        raise CheckpointError(f"{root} holds a {found[0]} that no sweep wrote. Choose another folder.")
    try:
        (root / SWEEP_RECORDS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"The sweep's folder {root} cannot be made: {error.strerror}.") from error
    return root
