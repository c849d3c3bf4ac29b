"""What the commands that generate have in common."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from elm.config import RunConfig

if TYPE_CHECKING:
    from elm.builders.inference import InferencePlan

FLAGS = {
    "max_tokens": (int, "N", "the most tokens in an answer"),
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "draw among the K likeliest tokens"),
    "top_p": (float, "P", "draw among the likeliest tokens that make up P"),
    "seed": (int, "N", "makes sampling repeatable"),
}


def add_sampling(parser: ArgumentParser) -> None:
    for name, (kind, metavar, meaning) in FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=meaning)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    parser.add_argument("--system", metavar="TEXT", help="a system message")


def sampling_fields(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in (*FLAGS, "stop")}


def opening_turns(arguments: Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def inference_plan(config: RunConfig) -> "InferencePlan":
    from elm.data import import_transformers

    import_transformers(without_torch=True)
    from elm.builders.backend import start_backend
    from elm.builders.inference import resolve_inference

    start_backend(config.sharding)
    return resolve_inference(config)
