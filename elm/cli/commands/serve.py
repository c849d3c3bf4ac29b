"""Serve a model behind the OpenAI API.

It listens on loopback unless --host says otherwise, and then needs an API key: ELM_API_KEY or inference.api_key.
On SIGTERM or Ctrl-C it answers the requests under way first.

examples:
  elm serve HuggingFaceTB/SmolLM2-135M-Instruct
  ELM_API_KEY=KEY elm serve sft.yaml --host 0.0.0.0 --port 8080
"""

from argparse import ArgumentParser, Namespace
from threading import Event

from elm.cli.arguments import add_model, inference_plan, open_model
from elm.config import RunConfig
from elm.console import notice


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes any free one")
    parser.add_argument("--no-auth", action="store_true", help="serve beyond loopback with no API key")


def run(arguments: Namespace) -> None:
    with open_model(arguments.config, arguments.overrides, base=arguments.base) as config:
        serve_model(config, arguments.host, arguments.port, no_auth=arguments.no_auth)


def serve_model(config: RunConfig, host: str, port: int, *, no_auth: bool = False) -> None:
    from elm.serve.server import resolve_access

    inference = resolve_access(config.inference, host, no_auth=no_auth)
    if inference.api_key is None:
        notice(f"The server has no API key, so anyone who can reach {host} can use it.")
    else:
        notice("The server demands an API key.")
    plan = inference_plan(config)
    from elm.builders.inference import served_name
    from elm.infer.launch import Build, run_on_hosts
    from elm.serve.app import create_app
    from elm.serve.server import bind, serve

    stop = Event()

    def listen(build: Build) -> None:
        listener = bind(host, port)
        engine = build()
        engine.warm_up()
        serve(create_app(engine, inference, served_name(config)), listener, host, stop)

    run_on_hosts(config.sharding, plan.build, listen, stop)
