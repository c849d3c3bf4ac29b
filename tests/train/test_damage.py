"""Damaged disks: a rerun equals an unbroken run, or names the file."""

import errno
import os
import random
import shutil
from pathlib import Path

import jax
import pytest

import elm
from elm.cli.app import exit_status
from elm.parallel.compilation import CheckedStore
from elm.runs.steps import saved_steps
from tests.training_runs import assert_same_tensors, logged, train

pytestmark = pytest.mark.usefixtures("one_device")
SETTINGS = "trainer.scheduler=constant", "trainer.save_steps=2"
LONGER = (*SETTINGS, "trainer.max_training_steps=6")


def cut(path, chance):
    path.write_bytes(path.read_bytes()[: chance.randrange(path.stat().st_size)])


def flip(path, chance):
    content = bytearray(path.read_bytes())
    content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
    path.write_bytes(content)


def delete(path, _):
    path.unlink()


def files(folder):
    return sorted((path for path in folder.rglob("*") if path.is_file() and path.stat().st_size), key=str)


def largest(folder):
    return max(files(folder), key=lambda path: path.stat().st_size)


@pytest.fixture(scope="module")
def runs(llama, chats, tmp_path_factory):
    """One of four steps with its token cache, and an unbroken one of six."""
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        train(llama, chats, root / "unbroken", *LONGER)
        patch.setenv("ELM_CACHE", str(root / "stored/cache"))
        train(llama, chats, root / "stored/run", *SETTINGS)
    return root


@pytest.fixture
def run(runs, tmp_path, monkeypatch):
    shutil.copytree(runs / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ELM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "run"


def assert_unbroken(run, runs):
    assert logged(run) == logged(runs / "unbroken")
    assert_same_tensors(run / "model", runs / "unbroken/model")


PLACES = ["run/checkpoints/4", "run/checkpoints", "cache/tokens", "run/run.json", "run/metrics.jsonl", "run/model"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ELM_DAMAGE_SEEDS", 18))))
@pytest.mark.slow_except("0", "1", "2", "9")
def test_any_damage_gives_the_unbroken_run_or_names_the_file(llama, chats, runs, run, seed):
    chance = random.Random(seed)
    place = run.parent / PLACES[seed // 3 % len(PLACES)]
    file = chance.choice(files(place) or [place])
    (cut, flip, delete)[seed % 3](file, chance)
    try:
        train(llama, chats, run, *LONGER)
    except elm.ElmError as error:
        assert file.name == "run.json" and file.name in str(error)
    else:
        assert_unbroken(run, runs)


def test_a_flipped_bit_is_named_and_the_run_goes_on_from_the_checkpoint_before(llama, chats, runs, run, capsys):
    flip(file := largest(run / "checkpoints/4"), random.Random(0))
    train(llama, chats, run, *LONGER)
    messages = capsys.readouterr().err
    assert f"damaged: {file}" in messages and "from step 2" in messages
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["4", "4.damaged", "6"]
    assert_unbroken(run, runs)


def test_with_no_whole_checkpoint_the_run_stops_and_touches_nothing(llama, chats, run):
    (run / "checkpoints/2/checksums.json").unlink()
    cut(largest(run / "checkpoints/4"), random.Random(0))
    with pytest.raises(elm.CheckpointError, match=r"Every checkpoint is damaged: .*/4/.*/2/checksums.json is missing"):
        train(llama, chats, run, *LONGER)
    assert saved_steps(run / "checkpoints") == [2, 4]


def test_old_checkpoints_stay_if_the_new_one_cannot_be_read_back(llama, chats, run, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error", str(path))

    monkeypatch.setattr("elm.runs.steps.checksums", fail)
    with pytest.raises(elm.CheckpointError, match="Input/output error"):
        train(llama, chats, run, *LONGER, "trainer.save_total_limit=1")
    assert saved_steps(run / "checkpoints") == [2, 4]


def test_a_model_that_has_gone_is_exported_again(llama, chats, runs, run):
    shutil.rmtree(run / "model")
    train(llama, chats, run, *SETTINGS)
    assert_same_tensors(run / "model", runs / "stored/run/model")
    assert logged(run, "step") == [1, 2, 3, 4]


@pytest.mark.slow
def test_exporting_again_undoes_no_edit(llama, chats, tmp_path):
    train(llama, chats, tmp_path, "trainer.lora.rank=2")
    shutil.rmtree(tmp_path / "adapter")
    (tmp_path / "model/config.json").write_text("mine")
    train(llama, chats, tmp_path, "trainer.lora.rank=2")
    assert (tmp_path / "model/config.json").read_text() == "mine"
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()


def test_a_finished_run_names_results_that_changed(llama, chats, run, capsys):
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join([lines[0], "{broken\n", *lines[2:]]))
    train(llama, chats, run, *SETTINGS)
    messages = capsys.readouterr().err
    assert "metrics.jsonl has changed" in messages and "Line 2 of" in messages
    flip(run / "model/model.safetensors", random.Random(0))
    with pytest.raises(elm.CheckpointError, match=r"model\.safetensors has changed"):
        train(llama, chats, run, *SETTINGS)


def test_a_disk_that_fills_between_checkpoints_is_named(llama, chats, run, monkeypatch):
    def full_when_appended(path, mode="r", *arguments, real=Path.open, **options):
        return real(Path("/dev/full") if mode == "a" else path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", full_when_appended)
    with pytest.raises(elm.TrainingError, match=r"metrics\.jsonl: No space left on device"):
        train(llama, chats, run, *LONGER)


def test_a_file_system_without_locks_trains_with_a_notice(llama, chats, runs, run, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    assert_unbroken(train(llama, chats, run, *LONGER), runs)
    assert "cannot be locked" in capsys.readouterr().err


def test_a_command_names_any_other_fault_of_storage_in_one_line(capsys):
    def fail():
        raise OSError(errno.EROFS, "Read-only file system", "/home/a")

    assert exit_status(fail) == 2
    assert capsys.readouterr().err == "/home/a cannot be read or written: Read-only file system.\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", [cut, flip])
def test_a_damaged_program_is_compiled_and_stored_again(runs, tmp_path, monkeypatch, damage):
    store = CheckedStore(tmp_path)
    monkeypatch.setattr("jax._src.compilation_cache._cache", store)

    def run():
        with jax._src.config.persistent_cache_min_compile_time_secs(0):
            return jax.jit(lambda x: x * 3 + 1)(2).item()

    assert run() == 7
    [entry] = files(tmp_path)
    damage(entry, random.Random(0))
    assert store.get(entry.name) is None
    assert run() == 7
    assert store.get(entry.name) is not None


def test_a_program_cache_that_cannot_be_written_is_still_read(tmp_path, monkeypatch, capsys):
    store = CheckedStore(tmp_path)
    store.put("old", b"program")

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    store.put("new", b"program")
    assert (store.get("old"), store.get("new")) == (b"program", None)
    assert "Read-only file system" in capsys.readouterr().err
