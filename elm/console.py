"""Notices, warnings and progress. They go to stderr, so that stdout holds only results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console

LOG_SECONDS = 10

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def notice(message: str) -> None:
    console.print(message)


def warn(message: str) -> None:
    console.print(f"warning: {message}", style="yellow")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def columns(rows: list[list[str]], numbers_from: int | None = None) -> str:
    """Format plain columns that are never wrapped or cut, so that a path can be copied. Numbers align on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    texts = len(widths) if numbers_from is None else numbers_from
    cells = ([*map(str.ljust, row[:texts], widths), *map(str.rjust, row[texts:], widths[texts:])] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)


@cache
def notice_once(message: str) -> None:
    notice(message)


@contextmanager
def quietly() -> Iterator[None]:
    was_quiet, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = was_quiet


@contextmanager
def showing_progress(describe: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Show the progress of work of unknown length, which must call the yielded function as it goes.

    A terminal shows one transient line. A log gets a line every `LOG_SECONDS`.
    """
    from rich.live import Live
    from rich.text import Text

    due = time.monotonic() + LOG_SECONDS

    def advance() -> None:
        nonlocal due
        if time.monotonic() >= due:
            notice(describe())
            due = time.monotonic() + LOG_SECONDS

    if not console.is_interactive or console.quiet:
        yield advance
        return
    with Live(console=console, get_renderable=lambda: Text(describe()), transient=True, redirect_stdout=False):
        yield lambda: None
