"""Check a config and print it resolved, or check a pipeline and say which stages would run.

A training config gets the checks of `elm train`, on its files, reward functions, model and rows. That uses neither an
accelerator nor the network, so it leaves the mesh, the memory and a model that is not downloaded to `elm plan`.
What it prints is itself a config. A pipeline is checked as `elm plan` checks it.

examples:
  elm validate sft.yaml
  elm validate sft.yaml --quick quantization=nf4 trainer.lora.rank=8 > qlora.yaml
"""

from argparse import ArgumentParser, Namespace

from elm.cli.arguments import add_config
from elm.config import dump_config
from elm.load import compose_run, validate_run


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--quick", action="store_true", help="check only the keys and values, and open no other file")


def run(arguments: Namespace) -> None:
    document = compose_run(arguments.config, arguments.overrides)
    with document.locating_errors():
        config = validate_run(document)
        if config.pipeline is not None:
            from elm.cli.commands.plan import print_stages

            return None if arguments.quick else print_stages(document)
        if not arguments.quick and (config.data.train is not None or config.trainer.trainer_type != "sft"):
            from elm.builders.inputs import check_training

            check_training(config)
        print(dump_config(config), end="")
