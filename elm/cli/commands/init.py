"""Write a commented starter config for a model.

The file is fitted to the model's task. An existing file is never overwritten.

examples:
  elm init HuggingFaceTB/SmolLM2-135M-Instruct
  elm init ./my-checkpoint --out sft.yaml
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from elm.cli.arguments import output_argument
from elm.config import load_config
from elm.config.starter import starter_config
from elm.console import notice
from elm.errors import ConfigError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a checkpoint folder")
    parser.add_argument(
        "--out", type=output_argument, default=Path("elm.yaml"), metavar="FILE", help="default: elm.yaml"
    )


def run(arguments: Namespace) -> None:
    path: Path = arguments.out
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"--out {path} must end in .yaml or .yml.")
    if path.exists():
        raise ConfigError(f"{path} already exists. Name another file with --out.")
    model = load_config({"model": {"name_or_path": arguments.model}}).model
    from elm.builders import detect_task

    task = detect_task(model)
    text = starter_config(model.name_or_path, task, path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from error
    notice(f"Wrote a starter config for this {task} model. Its first lines say what to run next.")
    print(path)
