"""Train a model, or resume the run in trainer.save_directory."""

from argparse import ArgumentParser, Namespace

from elm.cli.arguments import add_config, open_config


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)


def run(arguments: Namespace) -> None:
    with open_config(arguments.config, arguments.overrides) as config:
        from elm.builders import build_trainer

        print(build_trainer(config).train().directory / "model")
