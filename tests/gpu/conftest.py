"""These tests compile for GPUs that are not here, which takes the `cuda` extra. Nothing runs."""

import json

import pytest

import elm
from elm.parallel.hardware import assuming
from elm.plan import preflight as compiled
from elm.plan.devices import gpus
from elm.plan.preflight import preflight


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """From `config.json`, a count of H100s, and overrides to `elm plan`'s facts, with the step's `hlo`."""
    count_work, programs = compiled.count_work, []
    monkeypatch.setattr(compiled, "count_work", lambda hlo, count: programs.append(hlo) or count_work(hlo, count))

    def run(checkpoint, count, *overrides, overlap=False):
        if not overlap:
            monkeypatch.setattr("elm.parallel.compilation._OVERLAP", {})  # It unrolls loops, and so compiles slowly.
        (tmp_path / "config.json").write_text(json.dumps(checkpoint))
        config = elm.load_config(str(tmp_path), "loader.dtype=bf16", *overrides)
        programs.clear()
        with assuming(gpus("h100", count)):
            facts = preflight(config)
            estimate = preflight(config, compiled=False)["bytes_per_device"]
        assert facts["method"] == "compiled"
        return facts | {"hlo": programs[0], "work": count_work(programs[0], count), "estimate": estimate}

    return run
