"""Print the config's JSON Schema, for completion in editors.

examples:
  elm schema > elm.schema.json     then begin a config with: # yaml-language-server: $schema=elm.schema.json
  elm schema --markdown            every key and preset, as a page
"""

import json
from argparse import ArgumentParser, Namespace

from elm.config.schema_docs import json_schema, markdown_reference


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--markdown", action="store_true", help="print the reference of all keys instead")


def run(arguments: Namespace) -> None:
    print(markdown_reference() if arguments.markdown else json.dumps(json_schema(), indent=2))
