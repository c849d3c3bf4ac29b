"""Merge checkpoints as a mergekit file describes.

The folder of the result is printed on stdout. With -m, each job gets a folder inside --out.

examples:
  elm merge ties.yaml --out merged
  elm merge ties.yaml --out merged models.0.parameters.density=0.3 --seed 7
  elm merge slerp.yaml --out merges -m parameters.t=0.25,0.5,0.75
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from elm.cli.arguments import add_multirun, output_argument
from elm.cli.sweep import JobScore, SweptCommand, run_sweep
from elm.config.document import Document
from elm.merging.recipe import Recipe, compose_recipe


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="MERGE.yaml", help="a merge file in mergekit's format")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as parameters.t=0.3")
    parser.add_argument("--out", type=output_argument, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--seed", type=int, metavar="N", help="for the random pruning of DARE and DELLA; default: 0")
    add_multirun(parser)


def run(arguments: Namespace) -> int | None:
    from elm.merging.run import merge

    if arguments.multirun:
        seed = [] if arguments.seed is None else [f"seed={arguments.seed}"]
        return run_sweep(MergeCommand(arguments.file, arguments.out.absolute()), [*arguments.overrides, *seed])
    print(merge(arguments.file, arguments.out, *arguments.overrides, seed=arguments.seed))
    return None


@dataclass(frozen=True)
class MergeCommand(SweptCommand[Recipe]):
    """`elm merge` as the command of a sweep."""

    file: str
    out: Path
    schema = Recipe

    def compose(self, overrides: Sequence[str]) -> Document:
        return compose_recipe(self.file, overrides)

    def root(self, config: Recipe) -> Path:
        return self.out

    def run(self, overrides: Sequence[str], folder: Path) -> JobScore:
        from elm.merging.run import merge

        # A merge has no score, so its metric has no name.
        return JobScore("", 0.0, model=str(merge(self.file, folder, *overrides)))
