"""A sweep from start to end."""

import signal
import uuid
from collections.abc import Sequence
from pathlib import Path

from elm.cli.sweep.job import JobRunner, Record
from elm.cli.sweep.ranking import publish, winner
from elm.cli.sweep.space import check_jobs, spelled_out, without_overruled, without_secrets
from elm.cli.sweep.task import Task
from elm.config.overrides import is_hydras, parse_override
from elm.config.runs import SWEEP_FILE, SWEEP_RECORDS, SWEEP_RUNNING
from elm.config.shapes import Shape
from elm.errors import CheckpointError
from elm.results.record import RUN_FILE


def run_sweep(task: Task, overrides: Sequence[str]) -> int:
    """Run all jobs, print their ranking and return the exit status."""
    from elm.cli.sweep.launch import HydraSweep

    shape = Shape.of(task.schema)
    given = without_secrets([parse_override(line) for line in overrides if not is_hydras(line)], shape)
    given = without_overruled(given)
    # Values that all jobs share bypass Hydra, which would rewrite `1.10` as `1.1`.
    fixed = tuple(str(override.input_line) for override in given if not override.is_sweep_override())
    document = task.compose(fixed)
    hydra = HydraSweep(document.tree.get("hydra") or {}, list(filter(is_hydras, overrides)))
    named = {override.key_or_group for override in given}
    params = without_secrets([parse_override(line) for line in hydra.take_params()], shape)
    swept = [one for one in params if one.key_or_group not in named] + [one for one in given if one.is_sweep_override()]
    swept = [spelled_out(override, shape, document.folder) for override in swept]
    root = check_jobs(task, fixed, swept, is_grid=hydra.is_grid)
    runner = JobRunner(task, fixed, _make_root(hydra.root or root), uuid.uuid4().hex, shows_output=hydra.is_serial)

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
    return 1 if 1 in statuses else max(statuses, default=0)


def _records_of(runner: JobRunner) -> list[Record]:
    found = map(Record.read, sorted((runner.root / SWEEP_RECORDS).glob("*.json")))
    return [record for record in found if record.launch == runner.launch]


def _make_root(root: Path) -> Path:
    # Hydra writes the YAML files. Beside a single run, the report has another name.
    names = [SWEEP_FILE, "multirun.yaml", "optimization_results.yaml"]
    names.append("sweep.html" if (root / RUN_FILE).exists() else "report.html")
    if not (root / SWEEP_RECORDS).exists() and (found := [name for name in names if (root / name).exists()]):
        raise CheckpointError(f"{root} holds a {found[0]} that no sweep wrote. Choose another folder.")
    try:
        (root / SWEEP_RECORDS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"The sweep's folder {root} cannot be made: {error.strerror}.") from error
    return root
