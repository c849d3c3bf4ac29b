"""Serve a model behind the OpenAI API.

It listens on loopback unless --host says otherwise, and then needs an API key: ELM_API_KEY or inference.api_key.
On SIGTERM or Ctrl-C it answers the requests under way first.

examples:
  elm serve HuggingFaceTB/SmolLM2-135M-Instruct
  ELM_API_KEY=KEY elm serve sft.yaml --host 0.0.0.0 --port 8080
"""

from argparse import ArgumentParser, Namespace

from elm.cli.arguments import add_model, open_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes any free one")
    parser.add_argument("--no-auth", action="store_true", help="serve beyond loopback with no API key")


def run(arguments: Namespace) -> None:
    with open_model(arguments.config, arguments.overrides, base=arguments.base) as config:
        from elm.builders.serving import serve_model
        from elm.data import import_transformers

        import_transformers(without_torch=True)
        serve_model(config, arguments.host, arguments.port, no_auth=arguments.no_auth)
