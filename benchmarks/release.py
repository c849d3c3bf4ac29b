"""elm beside an earlier commit of itself: `ELM_BENCH_COMMIT`, by default the first release."""

import gc
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial

from benchmarks.decoding import elm_decode
from benchmarks.generation import elm_batch
from benchmarks.harness import Case, Figures
from benchmarks.training import elm_gsm8k

COMMIT = os.environ.get("ELM_BENCH_COMMIT", "b5e4294")


def at_commit(contestant: Callable[[], Figures]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "archive", "--output", f"{folder}/source.tar", COMMIT, "elm", "conf"], check=True)
        with tarfile.open(f"{folder}/source.tar") as archive:
            archive.extractall(folder, filter="data")
        sys.path.insert(0, folder)
        sys.modules["torch"] = None  # type: ignore[assignment]
        gc.set_threshold(100_000)  # As its commands do.
        import elm

        assert elm.__file__.startswith(folder)
        return contestant()


def beside_commit(unit: str, contestant: Callable[[], Figures]) -> Case:
    return Case(unit, contestant, {COMMIT: partial(at_commit, contestant)})


CASES = {
    "sft": beside_commit("real tokens/s", partial(elm_gsm8k, False)),
    "decode_fp32": beside_commit("output tokens/s", partial(elm_decode, "fp32")),
    "decode_int8": beside_commit("output tokens/s", partial(elm_decode, "int8")),
    "batch_fp32": beside_commit("output tokens/s", partial(elm_batch, "fp32")),
}
