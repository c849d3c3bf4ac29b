import errno
import os
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from elm.data import cache
from elm.data.loading import with_false_labels
from elm.errors import ElmError
from elm.tasks.sequence_classification import LABELLED

ROWS = [{"text": f"row {number}", "label": number % 2} for number in range(8)]

USER_ENCODER = """
from functools import partial
import numpy as np
from elm.data import Example, RowEncoder, Tokens

def encode(length, row, chat, max_length):
    yield Example((Tokens(np.full(length, {token}), np.ones(length, bool)),), dict(text=row["text"]))

ENCODER = RowEncoder("mine", partial(encode, 2), ("text",), imitates=True)
"""


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def content_of(batches):
    return batches[0], batches.values(0), str(batches.summary)


@pytest.fixture
def tokens(tmp_path):
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def read_only(monkeypatch):
    """Permissions do not stop root, so the calls that would write fail as on a read-only mount."""

    def refuse(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    def make_read_only():
        real_open = Path.open
        monkeypatch.setattr(
            Path,
            "open",
            lambda path, mode="r", *a, **k: refuse(path) if "w" in mode else real_open(path, mode, *a, **k),
        )
        monkeypatch.setattr(os, "mkdir", lambda path, *_: refuse(path))

    return make_read_only


@pytest.mark.parametrize("damage", [cut, flip, Path.unlink])
def test_each_damaged_file_is_written_anew(load, tokens, damage, capsys):
    expected = content_of(load(ROWS, encoder=LABELLED).train)
    files = sorted(file for file in tokens.glob("*/*") if file.stat().st_size)
    for file in files:
        damage(file)
        np.testing.assert_equal(content_of(load(ROWS, encoder=LABELLED).train), expected)
    assert capsys.readouterr().err.count("is damaged") == len(files) == 8


def test_a_warm_cache_needs_no_writing_and_a_cold_one_names_the_cause(load, texts, tokens, read_only):
    expected = texts(load(ROWS).train)
    read_only()
    assert texts(load(ROWS).train) == expected
    with pytest.raises(ElmError, match=r"Read-only file system.*ELM_CACHE"):
        load(ROWS[:2])


def test_a_file_system_without_flock(load, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    assert load(ROWS).train.summary.examples == len(ROWS)


def test_what_a_killed_job_left_is_removed(load, tokens):
    load(ROWS)
    (folder,) = (entry for entry in tokens.iterdir() if entry.is_dir())
    shutil.move(folder, tokens / f".{folder.name}.killed")
    load(ROWS)
    assert [entry for entry in tokens.iterdir() if entry.is_dir()] == [folder]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda encoder: encoder,
        lambda encoder: with_false_labels(encoder, "skip"),
        lambda encoder: replace(encoder, encode=lambda *given: encoder.encode(*given)),
    ],
)
def test_editing_an_encoders_file_tokenizes_again(load, tokens, tmp_path, wrap):
    checksums = []
    for token in (7, 8, 7):
        (tmp_path / "rows.py").write_text(USER_ENCODER.format(token=token))
        encoder = wrap(runpy.run_path(str(tmp_path / "rows.py"))["ENCODER"])
        batches = load([{"text": "a"}], encoder=encoder, max_length=8).train
        assert batches[0]["input_ids"][0, 0] == token
        checksums.append(batches.token_checksum)
    assert checksums[0] == checksums[2] != checksums[1]
    assert len(list(tokens.glob("*/ids"))) == 2


def test_the_code_version_covers_the_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    without_tasks = cache._package_checksum.__wrapped__()
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "tagging.py").write_text("WINDOW = 1")
    assert cache._package_checksum.__wrapped__() != without_tasks
