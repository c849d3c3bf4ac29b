import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from elm.errors import CheckpointError
from elm.outputs import file_output, folder_output, write_record
from elm.provenance import Origin

FIRST = {"config.json": "{}", "model.safetensors": "old", "README.md": "card 1", "stale/file.txt": "gone later"}
SECOND = {"config.json": "{}", "model.safetensors": "new", "README.md": "card 2"}


def write(folder, files, **options):
    with folder_output(folder, **options) as draft:
        for name, text in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)
        write_record(draft, Origin(kind="model"))


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "elm.json")
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_writer_is_refused_and_the_first_keeps_its_draft(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with folder_output(out) as draft:
        (draft / "model.safetensors").write_text("A")
        with pytest.raises(CheckpointError, match="is being written by another command"):
            write(out, {"model.safetensors": "B"})
        write_record(draft, Origin(kind="model"))
    assert content(tmp_path) == {"out/model.safetensors": "A"}


def test_a_second_writer_of_a_file_is_refused(tmp_path):
    with file_output(out := tmp_path / "a.gguf") as draft:
        draft.write_text("A")
        with pytest.raises(CheckpointError, match="is being written by another command"), file_output(out):
            pass
    assert content(tmp_path) == {"a.gguf": "A"}


@pytest.mark.parametrize("output", [folder_output, file_output])
def test_what_appears_during_the_work_is_not_overwritten(tmp_path, output):
    out = tmp_path / "out"
    with pytest.raises(CheckpointError, match="already exists"), output(out) as draft:
        draft.touch()
        out.write_text("mine")
    assert content(tmp_path) == {"out": "mine"}


def test_the_working_directory_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path(), SECOND)
    assert sorted(os.listdir()) == sorted([*SECOND, "elm.json"])  # noqa: PTH208 (the process's own directory)


def test_a_mount_point_is_neither_renamed_nor_written_beside(tmp_path, monkeypatch):
    (mount := tmp_path / "mnt").mkdir()
    (mount / "lost+found").mkdir()
    rename = os.rename

    def on_one_device(source, target):
        if not (mount in Path(source).parents and mount in Path(target).parents):
            raise OSError(18, "Invalid cross-device link")
        rename(source, target)

    monkeypatch.setattr(os, "rename", on_one_device)
    write(mount, SECOND)
    assert content(mount) == SECOND


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_writer_leaves_no_model_and_blocks_nobody(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    program = f"""
import os, pathlib, elm.outputs as output
with output.folder_output(pathlib.Path({str(out)!r})) as draft:
    (draft / "config.json").write_text("half")
    os._exit(9)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    assert out.exists() == exists and not (out / "config.json").exists()
    write(out, SECOND)
    assert content(tmp_path) == {f"out/{name}": text for name, text in SECOND.items()}


def test_replacing_keeps_all_that_the_user_added_or_edited(tmp_path):
    write(out := tmp_path / "out", FIRST)
    mine = {"README.md": "my card", "LICENSE": "MIT", ".git/HEAD": "main", "config.json": '{"edited": 1}'}
    for name, text in mine.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(text)
    write(out, SECOND, replace=True)
    assert content(out) == mine | {"model.safetensors": "new", "README.elm.md": "card 2"}
    write(out, SECOND | {"README.md": "card 3"}, replace=True)
    assert content(out) == mine | {"model.safetensors": "new", "README.elm.md": "card 3"}


def test_edited_weights_are_not_replaced(tmp_path):
    write(out := tmp_path / "out", FIRST)
    (out / "model.safetensors").write_text("pruned by hand")
    with pytest.raises(CheckpointError, match="is not as elm wrote it"):
        write(out, SECOND, replace=True)
    assert content(out) == FIRST | {"model.safetensors": "pruned by hand"}


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    write(out := tmp_path / "out", FIRST)
    (tmp_path / "precious").write_text("old")
    record = json.loads((out / "elm.json").read_text())
    record["files"]["../precious"] = record["files"]["model.safetensors"]
    (out / "elm.json").write_text(json.dumps(record))
    write(out, SECOND, replace=True)
    assert (tmp_path / "precious").read_text() == "old"


@pytest.mark.parametrize("moves", range(1, 5))
def test_a_replacement_that_is_interrupted_is_never_a_mix_and_is_completed(tmp_path, monkeypatch, moves):
    write(out := tmp_path / "out", FIRST)
    (out / "LICENSE").write_text("MIT")
    rename, left = os.rename, iter(range(moves))

    def failing(source, target):
        if next(left, None) is None:
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(os, "rename", failing)
        write(out, SECOND, replace=True)
    assert not (out / "config.json").exists() or SECOND.items() <= content(out).items()
    write(out, SECOND, replace=True)
    assert content(out) == SECOND | {"LICENSE": "MIT"}
