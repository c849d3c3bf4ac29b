"""Check a config and print it resolved.

It touches neither devices nor network. What it prints is itself a config.

examples:
  elm validate sft.yaml
  elm validate sft.yaml quantization=nf4 trainer.lora.rank=8 > qlora.yaml
"""

from argparse import ArgumentParser, Namespace

from elm.cli.arguments import add_config, open_config
from elm.config import dump_config


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)


def run(arguments: Namespace) -> None:
    with open_config(arguments.config, arguments.overrides) as config:
        print(dump_config(config), end="")
