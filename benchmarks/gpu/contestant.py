"""One side of one case, in a process of its own: `PART CASE RESULT DEVICES [OVERRIDE ...]`. CASE may be `PyTorch`."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.cases import PARTS
from benchmarks.harness import stand_for_elm


def main(part: str, case: str, result: str, devices: str, *overrides: str) -> None:
    cases = PARTS[part].cases
    if case == "PyTorch":
        from benchmarks.gpu import with_torch

        figures = with_torch.measure(next(iter(cases.values())))
    else:
        stand_for_elm()
        from benchmarks.gpu import with_elm

        with tempfile.TemporaryDirectory() as folder:
            arguments = cases[case], Path(folder), overrides
            figures = with_elm.plan(*arguments, devices) if devices else with_elm.measure(*arguments)
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
