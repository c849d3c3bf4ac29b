"""The arguments that commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from elm.config import RunConfig
from elm.config.load import compose_run, validate_run
from elm.config.values import output_path
from elm.errors import ConfigError


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a YAML or JSON file, a hub id, a model's folder or a run's checkpoint"
    )
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="a setting such as trainer.learning_rate=1e-4, or a preset such as quantization=nf4",
    )


def output_argument(text: str) -> Path:
    try:
        return output_path(text)
    except ConfigError as error:
        raise ArgumentTypeError(str(error)) from error


def add_multirun(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values given as KEY=A,B")


@contextmanager
def open_config(config: str, overrides: Sequence[str]) -> Iterator[RunConfig]:
    """Load a config. A `ConfigError` raised in the block gets the file and line where its key was set."""
    document = compose_run(config, overrides)
    with document.locating_errors():
        yield validate_run(document)
