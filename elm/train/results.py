"""What a finished run has written, and whether it is still as it was left."""

from pathlib import Path

from elm.console import notice
from elm.errors import CheckpointError
from elm.files import changed_files, checksums
from elm.hub import Repository
from elm.provenance import record_of

FOLDERS = ("model", "adapter")
_FILES = ("config.yaml", "metrics.jsonl", "samples.json", "report.html")


def result_checksums(run: Path) -> dict[str, str]:
    """Of the files that the run wrote, and of none that the user has put beside them."""
    records = {name: record_of(Repository(str(run / name))) for name in FOLDERS if (run / name).is_dir()}
    inside = {f"{name}/{file}": own for name, each in records.items() if each for file, own in each.files.items()}
    return inside | checksums(run, _FILES)


def check_results(run: Path, expected: dict[str, str]) -> None:
    """Changed weights are an error. Users edit the other files on purpose, so those are only named."""
    for file in changed_files(run, expected):
        fault = f"{file} {'has changed' if file.exists() else 'has gone'} since the run wrote it."
        if file.suffix == ".safetensors":
            raise CheckpointError(f"{fault} If it is damaged, remove it, and the run exports it again.")
        notice(fault)
