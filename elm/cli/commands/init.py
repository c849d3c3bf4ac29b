"""Write a starter config for a model, or convert another tool's.

A starter is fitted to the model's task. --from takes a config of Axolotl, LLaMA-Factory or TRL. A key that elm does
not support would change the result, so it stops the conversion unless you accept it. No file is ever overwritten.

examples:
  elm init HuggingFaceTB/SmolLM2-135M-Instruct
  elm init ./my-checkpoint --out sft.yaml
  elm init --from axolotl.yml --devices 4
  elm init --from axolotl.yml --accept neftune_noise_alpha
"""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.cli.arguments import output_argument
from elm.config import RunConfig
from elm.config.document import Key
from elm.config.shapes import Shape
from elm.config.yaml_file import inline
from elm.console import counted, notice, warn
from elm.convert import Conversion, Fate, as_yaml, convert, unsupported_lines
from elm.convert.conversion import shown
from elm.convert.trl import OBJECTIVES
from elm.errors import ConfigError
from elm.files import expand_home
from elm.load import load_config

if TYPE_CHECKING:
    from elm.tasks.base import Task


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a checkpoint folder")
    parser.add_argument(
        "--out", type=output_argument, default=Path("elm.yaml"), metavar="FILE", help="default: elm.yaml"
    )
    parser.add_argument("--from", dest="original", type=Path, metavar="FILE", help="another tool's config")
    parser.add_argument("--devices", type=int, metavar="N", help="with --from: how many devices that run used")
    parser.add_argument("--trainer-type", choices=OBJECTIVES, help="with --from: which of TRL's commands read it")
    keys = parser.add_mutually_exclusive_group()
    keys.add_argument(
        "--accept",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="with --from: unsupported keys to go without, or all",
    )
    keys.add_argument("--strict", action="store_true", help="with --from: accept no unsupported key (the default)")


def run(arguments: Namespace) -> None:
    path: Path = arguments.out
    if (arguments.model is None) == (arguments.original is None):
        raise ConfigError("Name either a MODEL or, with --from, another tool's config.")
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"--out {path} must end in .yaml or .yml.")
    if path.exists():
        raise ConfigError(f"{path} already exists. Name another file with --out.")
    if arguments.original is not None:
        _convert(arguments, path)
    elif arguments.devices is not None or arguments.trainer_type or arguments.accept or arguments.strict:
        raise ConfigError("--devices, --trainer-type, --accept and --strict have a use only with --from.")
    else:
        _start(arguments.model, path)
    print(path)


def _start(name: str, path: Path) -> None:
    model = load_config({"model": {"name_or_path": name}}).model
    from elm.builders.description import describe_model

    task = describe_model(model).task
    _write(path, starter_config(model.name_or_path, task, path.name))
    notice(f"Wrote a starter config for this {task.name} model. Its first lines say what to run next.")


def starter_config(model: str, task: "Task", file_name: str) -> str:
    """Return the YAML text, with the schema's descriptions as its comments."""
    about, trainer, sections = task.starter
    settings = {"data": {"train": "train.jsonl", "eval": 0.05, "columns": {}}, "trainer": trainer, **sections}
    tree = {"model": {"name_or_path": model, "task": task.name}, "loader": {"dtype": "auto"}, **settings}
    command = f"elm train {shlex.quote(file_name)}"
    heading = f"# Set data.train, then run: {command}\n# {about}\n# `elm schema --markdown` lists all keys."
    return "\n\n".join([heading, *("\n".join(_lines((name,), value)) for name, value in tree.items())]) + "\n"


def _lines(key: Key, value: Any) -> list[str]:
    indent = "  " * (len(key) - 1)
    about = Shape.of(RunConfig).at(key[:-1]).fields[key[-1]].description
    comment = [f"{indent}# {line}" for line in (about or "").splitlines()]
    if isinstance(value, dict) and value:
        inner = [line for name, item in value.items() for line in _lines((*key, name), item)]
        return [*comment, f"{indent}{key[-1]}:", *inner]
    return [*comment, f"{indent}{key[-1]}: {inline(value)}"]


def _convert(arguments: Namespace, path: Path) -> None:
    if arguments.devices is not None and arguments.devices < 1:
        raise ConfigError("--devices must be 1 or more.")
    conversion = convert(expand_home(arguments.original), arguments.devices, arguments.trainer_type)
    unsupported = unsupported_lines(conversion)
    _require_accepted(conversion, arguments.accept or [])
    _write(path, as_yaml(conversion))
    if idle := conversion.with_fate(Fate.NO_EFFECT):
        notice(f"No effect in elm: {', '.join(map(shown, idle))}.")
    for difference in conversion.differences:
        notice(difference)
    for line in unsupported:
        warn(line)
    notice(
        f"Converted {counted(len(conversion.fates), 'key')} of {conversion.tool}: "
        f"{len(conversion.with_fate(Fate.TRANSLATED))} translated, {len(idle)} with no effect, "
        f"{len(unsupported)} unsupported. The top of the file has the same account."
    )


def _require_accepted(conversion: Conversion, accepted: list[str]) -> None:
    keys = list(dict.fromkeys(map(shown, conversion.with_fate(Fate.UNSUPPORTED))))
    if strays := [key for key in accepted if key not in (*keys, "all")]:
        raise ConfigError(
            f"--accept names {strays[0]}, which is not among the unsupported keys: {', '.join(keys) or 'none'}."
        )
    if "all" not in accepted and (lines := unsupported_lines(conversion, accepted)):
        advice = (
            f"Nothing was written, as the run would differ. To go without these keys, add --accept {shlex.join(keys)}"
        )
        raise ConfigError("\n".join([*lines, advice]))


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from error
