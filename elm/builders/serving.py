"""From a config to a running server."""

from threading import Event

from elm.config import RunConfig
from elm.console import notice
from elm.serve import server


def serve_model(config: RunConfig, host: str, port: int, *, no_auth: bool = False) -> None:
    inference = server.resolve_access(config.inference, host, no_auth=no_auth)
    if inference.api_key is None:
        notice(f"The server has no API key, so anyone who can reach {host} can use it.")
    else:
        notice("The server demands an API key.")
    from elm.builders.inference import resolve_inference, served_name
    from elm.builders.mesh import start_backend
    from elm.infer.launch import Build, run_on_hosts
    from elm.serve.app import create_app

    start_backend(config.sharding)
    plan, stop = resolve_inference(config), Event()

    def listen(build: Build) -> None:
        listener = server.bind(host, port)
        engine = build()
        engine.warm_up()
        server.serve(create_app(engine, inference, served_name(config)), listener, host, stop)

    run_on_hosts(config.sharding, plan.build, listen, stop)
