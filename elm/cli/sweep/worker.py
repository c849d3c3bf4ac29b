"""The process of one job. JAX's devices, caches and memory start fresh here and end with it."""

import math
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace

from elm.console import notice
from elm.errors import ElmError, TrainingError
from elm.process import own_process
from elm.runs.folder import STOPPED


def _stop_when_input_ends() -> None:
    """The pipe closes when the sweep is interrupted or dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    own_process()
    # The sweep that started this process wrote the pickle.
    task, overrides, root, record = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_when_input_ends, daemon=True).start()
    started = time.monotonic()
    try:
        score = task.run(overrides, root / record.name)
        if not math.isfinite(score.value):
            raise TrainingError(f"Its {score.metric} is {score.value}.")
        record = replace(record, score=score, status=0)
    except ElmError as error:
        notice(str(error))
        record = replace(record, error=str(error), status=2)
    except KeyboardInterrupt:
        record = replace(record, error=STOPPED)
    except Exception as error:
        traceback.print_exc()
        record = replace(record, error=f"{type(error).__name__}: {error}")
    replace(record, seconds=time.monotonic() - started).write(root)


if __name__ == "__main__":
    main()
