"""Serve a model behind the OpenAI API.

It listens on loopback unless --host says otherwise. On SIGTERM or Ctrl-C it answers the requests under way first.

examples:
  elm serve HuggingFaceTB/SmolLM2-135M-Instruct
  elm serve sft.yaml --host 0.0.0.0 --port 8080 'inference.api_key=${oc.env:ELM_API_KEY}'
"""

from argparse import ArgumentParser, Namespace
from threading import Event

from elm.cli.arguments import add_config, open_config
from elm.cli.generation import inference_plan
from elm.config import RunConfig


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes any free one")


def run(arguments: Namespace) -> None:
    with open_config(arguments.config, arguments.overrides) as config:
        serve_model(config, arguments.host, arguments.port)


def serve_model(config: RunConfig, host: str, port: int) -> None:
    plan = inference_plan(config)
    from elm.cli.hosts import Build, run_on_hosts
    from elm.serve.app import create_app
    from elm.serve.server import bind, serve

    stop = Event()

    def listen(build: Build) -> None:
        listener = bind(host, port)
        engine = build()
        engine.warm_up()
        name = config.inference.served_model_name or config.model.checkpoint or config.model.name_or_path
        serve(create_app(engine, config.inference, name), listener, stop)

    run_on_hosts(config.sharding, plan.build, listen, stop)
