"""A JAX profile of the steps that `trainer.profile_steps` names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax

from elm.console import notice


class Profiler(ExitStack):
    """Steps that follow one another share a trace. Leaving the context ends one that is under way."""

    def __init__(self, steps: tuple[int, ...], folder: Path) -> None:
        super().__init__()
        self._steps, self._folder, self._tracing = steps, folder, False

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        if step in self._steps and not self._tracing:
            self.callback(notice, f"Wrote a profile. View it with `xprof {self._folder}`.")
            self.enter_context(jax.profiler.trace(self._folder))
            self._tracing = True
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step + 1 not in self._steps:
            self.close()
            self._tracing = False
