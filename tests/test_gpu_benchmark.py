"""`make bench-gpu` must not pass when a kernel has fallen back."""

import json
import sys

import pytest

from benchmarks.gpu import __main__ as benchmark

NOTICE = "The paged attention kernel failed its self-check, so a slower form takes its place: it is off."
KERNELS = ["Mosaic GPU paged attention", "fused packed product"]


@pytest.mark.parametrize(
    ("printed", "kernels", "failures"),
    [
        ("", KERNELS, []),
        (NOTICE, KERNELS, [NOTICE]),
        ("", KERNELS[:1], ["No kernel for `product` ran."]),
        ("", [*KERNELS, "batched XLA paged attention"], ["It fell back to batched XLA paged attention."]),
    ],
)
def test_a_fallback_is_shown_and_saved_and_fails_the_run(tmp_path, monkeypatch, capsys, printed, kernels, failures):
    def contestant(command, stderr, **_):
        case, result = command[5:7]
        figures = {"rate": {"bf16": 100, "int4": 250}[case], "kernels": kernels, "has_kernels": True}
        (tmp_path / result).write_text(json.dumps(figures))
        stderr.write(printed)
        return benchmark.subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(benchmark.subprocess, "run", contestant)
    monkeypatch.setattr(sys, "argv", ["", "decode_1", "--no-peer", "--out", str(tmp_path)])
    with pytest.raises(SystemExit) as ending:
        benchmark.main()
    saved = json.loads((tmp_path / "decode_1.json").read_text())["int4"]
    assert (ending.value.code, saved["failures"], saved["of_bf16"]) == (bool(failures), failures, 2.5)
    assert printed in capsys.readouterr().out
