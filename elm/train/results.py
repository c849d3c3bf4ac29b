"""What a finished run has written, and whether it is still as it was left."""

from pathlib import Path

from elm.checkpoint.checksums import changed_files, checksums
from elm.console import warn
from elm.errors import CheckpointError

FOLDERS = ("model", "adapter")
_FILES = ("metrics.jsonl", "samples.json", "report.html")


def result_checksums(run: Path) -> dict[str, str]:
    return checksums(run, (*FOLDERS, *_FILES))


def check_results(run: Path, expected: dict[str, str]) -> None:
    """Changed weights are an error. Users edit the other files on purpose, so those only draw a warning."""
    for file in changed_files(run, expected):
        fault = f"{file} {'has changed' if file.exists() else 'has gone'} since the run wrote it."
        advice = f"If it is damaged, remove {file.parent} and the run exports it again."
        if file.suffix == ".safetensors":
            raise CheckpointError(f"{fault} {advice}")
        warn(fault if file.parent == run else f"{fault} {advice}")


def require_unchanged_folders(run: Path, expected: dict[str, str]) -> None:
    """Exporting again writes both folders, which must not undo an edit to the one that is left."""
    kept = {name: checksum for name, checksum in expected.items() if (run / name.partition("/")[0]).is_dir()}
    if changed := [file for file in changed_files(run, kept) if file.exists()]:
        raise CheckpointError(
            f"{changed[0]} has changed since the run wrote it, and exporting again would overwrite it. "
            f"Move {changed[0].parent} away first."
        )
