"""`elm train` with a made-up loss in place of the trainer, so that a sweep's own work can be tested in seconds."""

import json
import os
import signal
import sys
import time

from elm.cli.app import exit_status
from elm.cli.commands.train import TrainCommand
from elm.cli.sweep import JobScore, run_sweep
from elm.config import dump_config
from elm.errors import DataError
from elm.load import load_config

REFUSED, CRASHES, KILLED, WAITS = 1, 2, 3, 4


class Parabola(TrainCommand):
    """Its loss is lowest at a learning rate of 0.3. Some seeds make it misbehave."""

    def run(self, overrides, folder):
        config = load_config(self.config, *overrides)
        folder.mkdir(exist_ok=True)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            (folder / "config.yaml").write_text(dump_config(config))
            with (folder / "starts.jsonl").open("a") as starts:
                print(json.dumps({"pid": os.getpid(), "group": os.environ["WANDB_RUN_GROUP"]}), file=starts)
            print("a job's chatter")
            time.sleep(60 if config.trainer.seed == WAITS else 0)
        except KeyboardInterrupt:
            (folder / "saved").touch()
            raise
        if config.trainer.seed == REFUSED:
            raise DataError("rows.jsonl:3 has no output.")
        if config.trainer.seed == CRASHES:
            raise RuntimeError("a bug")
        if config.trainer.seed == KILLED:
            os.kill(os.getpid(), signal.SIGKILL)
        (folder / "model").mkdir(exist_ok=True)
        return JobScore("eval_loss", (config.trainer.learning_rate - 0.3) ** 2, model=str(folder / "model"))


def main():
    sys.exit(exit_status(lambda: run_sweep(Parabola(sys.argv[1]), sys.argv[2:])))
