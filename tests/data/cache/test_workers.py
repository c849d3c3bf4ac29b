import importlib
import json
import os
import pickle
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import asdict, replace

import pytest

from elm.config.schema.data import SourceConfig
from elm.data import SFT, Chat
from elm.data.cache import load_store
from elm.data.cache import workers as tokenizing
from elm.data.cache.encoding import EncodingJob
from elm.data.cache.workers import Workers
from elm.data.loading import with_false_labels
from elm.data.rows import PromptStyle
from elm.data.sources import memory_source, open_source
from elm.errors import DataError
from tests.data.cache.test_store import USER_ENCODER

ROWS = [{"prompt": f"count {n}", "completion": "one " * (n % 7), f"extra{n % 60}": n} for n in range(90)]


@pytest.fixture(scope="module")
def pool(tokenizer_folder):
    """Two real workers, which all of these tests share, as each takes seconds to start."""
    from elm.config import ModelConfig
    from elm.formats.tokenizer import load_tokenizer

    chat = Chat(load_tokenizer(ModelConfig(name_or_path=tokenizer_folder)))
    workers = Workers()
    workers.start(EncodingJob(chat, SFT, 64, {}, PromptStyle()), 2)
    while workers.ready < 2 and not workers.has_failed:
        time.sleep(0.02)
    yield workers
    Workers.close(workers)
    assert None not in [process.poll() for process in workers._processes]


@pytest.fixture
def both(pool, tokenizer, tmp_path, monkeypatch):
    """What a file gives alone and with workers, and the chunks that those did."""

    def outcome(path, cache):
        monkeypatch.setenv("ELM_CACHE", str(tmp_path / cache))
        try:
            store = load_store(open_source(SourceConfig(path=str(path)), {}, "train"), Chat(tokenizer), SFT, 64)
        except DataError as error:
            return str(error)
        files = {file.name: file.read_bytes() for file in (tmp_path / cache).glob("tokens/*/*")}
        return store.fingerprint, asdict(store.stats), files

    def both(lines):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
        monkeypatch.setenv("ELM_THREADS", "1")
        alone, futures = outcome(path, "alone"), []
        monkeypatch.setattr(tokenizing, "CHUNK_ROWS", 4)
        monkeypatch.setattr(tokenizing, "Workers", lambda: pool)
        monkeypatch.setattr(pool, "close", lambda: None)
        monkeypatch.setattr(pool, "submit", lambda rows: futures.append(Workers.submit(pool, rows)) or futures[-1])
        return alone, outcome(path, "shared"), sum(future.result() is not None for future in futures)

    return both


def test_workers_write_the_same_bytes_and_statistics(both):
    lines = [*map(json.dumps, ROWS), '{"text": "a", "text": "' + "a long text " * 40 + '"}']
    alone, shared, chunks = both(lines[-1:] + lines)
    assert shared == alone
    assert (alone[1]["rows"], len(alone[1]["notes"]), chunks) == (92, 51, 23)


@pytest.mark.parametrize(("first", "second"), [('{"prompt": "no reply"}', "{broken"), ("{broken", '{"prompt": "x"}')])
def test_the_first_error_is_raised_whoever_meets_it(both, first, second):
    lines = list(map(json.dumps, ROWS))
    lines[41], lines[46] = first, second
    alone, shared, chunks = both(lines)
    assert shared == alone
    assert "rows.jsonl:42: " in alone and chunks >= 10


def test_a_killed_worker_loses_no_row(both, pool, capsys):
    for process in pool._processes:
        process.kill()
    alone, shared, chunks = both(list(map(json.dumps, ROWS)))
    assert (shared, chunks) == (alone, 0)
    assert "did it alone" in capsys.readouterr().err


def test_small_data_start_no_process(load, monkeypatch):
    monkeypatch.setenv("ELM_THREADS", "4")
    monkeypatch.setattr(Workers, "start", lambda *_: pytest.fail("Workers were started."))
    assert load(ROWS[:5]).train.source_stats[0].rows == 5


def test_an_encoder_that_cannot_be_sent_runs_here(tokenizer, monkeypatch):
    monkeypatch.setenv("ELM_THREADS", "2")
    monkeypatch.setattr(tokenizing, "ALONE_SECONDS", 0)
    encoder = replace(SFT, encode=lambda *given: SFT.encode(*given))
    assert len(load_store(memory_source("rows", ROWS, {}), Chat(tokenizer), encoder, 64)) == 90


@pytest.mark.slow
def test_workers_run_a_wrapped_encoder_from_a_users_module(tokenizer, tmp_path, monkeypatch):
    (tmp_path / "rows_for_workers.py").write_text(USER_ENCODER.format(token=7))
    monkeypatch.syspath_prepend(tmp_path)
    encoder = with_false_labels(importlib.import_module("rows_for_workers").ENCODER, "skip")
    with closing(Workers()) as workers:
        workers.start(EncodingJob(Chat(tokenizer), encoder, 64, {}, PromptStyle()), 1)
        while not workers.ready and not workers.has_failed:
            time.sleep(0.02)
        assert not workers.has_failed
        [([example], _)] = workers.submit([pickle.dumps(("row", {"text": "a"}))]).result()
    assert example.sequences[0].ids.tolist() == [7, 7]


SCRIPT = """
import os, signal, sys
from elm.config import ModelConfig
from elm.data import SFT, Chat
from elm.formats.tokenizer import load_tokenizer
from elm.data.cache import load_store, workers as tokenizing
from elm.data.sources import RowSource

print("started")
tokenizing.ALONE_SECONDS = 0
tokenizing.Workers = lambda workers=tokenizing.Workers(): workers

def rows():
    while not tokenizing.Workers().ready:
        yield "row", {"text": "waiting"}
    yield from [("row", {"text": "shared"})] * 300
    os.killpg(0, signal.SIGINT)

try:
    load_store(RowSource("rows", rows, "", {}), Chat(load_tokenizer(ModelConfig(name_or_path=sys.argv[1]))), SFT, 64)
except KeyboardInterrupt:
    print([process.returncode for process in tokenizing.Workers()._processes])
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_and_ctrl_c_ends_its_workers(tokenizer_folder, tmp_path):
    (tmp_path / "script.py").write_text("import signal; signal.signal(2, signal.default_int_handler)" + SCRIPT)
    command, environment = (
        [sys.executable, tmp_path / "script.py", tokenizer_folder],
        {**os.environ, "ELM_THREADS": "2"},
    )
    done = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True, timeout=120)
    assert done.stdout == "started\n[-9, -9]\n"
    assert "Traceback" not in done.stderr
    assert [path.suffix for path in (tmp_path / "cache/tokens").iterdir()] == [".lock"]
