"""`-m`: Hydra's sweeper and launcher drive a command's `Task`, with a folder and a fresh process for each job."""

from elm.cli.sweep.run import run_sweep
from elm.cli.sweep.task import Score, Task

__all__ = ["Score", "Task", "run_sweep"]
