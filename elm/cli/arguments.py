"""The arguments that commands share, and opening the config and the model that they name."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.config import RunConfig
from elm.config.document import COMMAND_LINE, Document
from elm.config.pipeline import NAMING_KEYS
from elm.config.validation import output_path
from elm.errors import ConfigError
from elm.load import compose_run, validate_run

if TYPE_CHECKING:
    from elm.builders.inference import InferencePlan

_SAMPLING_FLAGS = {
    "max_tokens": (int, "N", "the most tokens in an answer"),
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "draw among the K likeliest tokens"),
    "top_p": (float, "P", "draw among the likeliest tokens that make up P"),
    "seed": (int, "N", "makes sampling repeatable"),
}


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="a YAML or JSON file, a hub id, or the folder of a model, a run or a checkpoint",
    )
    parser.add_argument(
        "overrides",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="a setting such as trainer.learning_rate=1e-4, or a preset such as quantization=nf4",
    )


def add_model(parser: ArgumentParser) -> None:
    """Add the arguments of a command that uses a model, and so takes a training config to mean its result."""
    add_config(parser)
    parser.add_argument("--base", action="store_true", help="use the model that the config's run began with")


def output_argument(text: str) -> Path:
    try:
        return output_path(text)
    except ConfigError as error:
        raise ArgumentTypeError(str(error)) from error


def add_multirun(parser: ArgumentParser) -> None:
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values given as KEY=A,B")


def add_sampling(parser: ArgumentParser) -> None:
    for name, (kind, metavar, meaning) in _SAMPLING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    parser.add_argument("--system", metavar="TEXT", help="a system message")


def sampling_fields(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in (*_SAMPLING_FLAGS, "stop")}


def opening_turns(arguments: Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


@contextmanager
def open_config(config: str, overrides: Sequence[str]) -> Iterator[RunConfig]:
    """Load a config. A `ConfigError` raised in the block gets the file and line where its key was set."""
    document = compose_run(config, overrides)
    with document.locating_errors():
        yield validate_run(document)


@contextmanager
def open_model(config: str, overrides: Sequence[str], *, base: bool) -> Iterator[RunConfig]:
    """Like `open_config`, but with the model that the command line means."""
    document = compose_run(config, overrides)
    with document.locating_errors():
        yield meant_model(document, validate_run(document), base=base)


def meant_model(document: Document, config: RunConfig, *, base: bool = False, as_adapter: bool = False) -> RunConfig:
    from elm.runs.result import with_meant_model

    given = {key for key in NAMING_KEYS if is_on_command_line(document, "model", key)}
    if "name_or_path" in given and "from_scratch" not in given and config.model.checkpoint is None:
        config = config.replace_in("model", from_scratch=False)
    return with_meant_model(config, base=base, named=bool(given), as_adapter=as_adapter, beside=document.folder)


def inference_plan(config: RunConfig) -> "InferencePlan":
    from elm.data import import_transformers

    import_transformers(without_torch=True)
    from elm.builders.inference import resolve_inference
    from elm.builders.mesh import start_backend

    start_backend(config.sharding)
    return resolve_inference(config)


def is_on_command_line(document: Document, *key: str) -> bool:
    return document.origin(key) == COMMAND_LINE
