"""The library leaves its host process as it found it. Only the commands tune theirs."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from elm.config import dump_config
from tests.conftest import ONE_DEVICE
from tests.training_runs import run_config


@pytest.fixture
def changes_after(llama, chats, tmp_path):
    (tmp_path / "run.yaml").write_text(dump_config(run_config(llama, chats, tmp_path / "run")))

    def run(*actions, **variables):
        report = tmp_path / "changes.json"
        command = [sys.executable, "-m", "tests.host_program", tmp_path / "run.yaml", report, *actions]
        subprocess.run(command, env=ONE_DEVICE | variables, cwd=Path(__file__).parent.parent, check=True)
        return json.loads(report.read_text())

    return run


@pytest.mark.slow
def test_the_library_changes_nothing_but_the_compile_cache(changes_after):
    cache = ["jax.jax_compilation_cache_dir", "jax.jax_persistent_cache_min_compile_time_secs"]
    assert changes_after("model", "engine", "train") == {"model": cache, "engine": cache, "train": cache, "malloc": []}


@pytest.mark.slow
def test_the_users_own_compile_cache_is_left_alone(changes_after, tmp_path):
    assert changes_after("model", JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache")) == {"model": [], "malloc": []}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.slow
def test_a_command_tunes_its_process(changes_after):
    changes = changes_after("command")
    assert "gc" in changes["command"]
    assert changes["malloc"] == ["one_arena", "fixed_threshold"]
