"""Carry out the config's `actions:` in order.

An action is validate, print, dump_config, train, `to_yaml: PATH`, `to_json: PATH`,
`eval: {tasks, num_fewshot, output_path}` or `serve: {host, port}`. Those after train use the trained model.

examples:
  elm run pipeline.yaml
  elm run pipeline.yaml 'actions=[validate,train]' trainer.learning_rate=1e-4
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from elm.cli.arguments import add_config, meant_model
from elm.cli.commands.eval import print_results
from elm.cli.commands.serve import serve_model
from elm.cli.commands.train import train_model
from elm.config import RunConfig, dump_config
from elm.config.schema.run import Action, EvalAction
from elm.config.yaml_file import save_config
from elm.console import notice
from elm.errors import ConfigError
from elm.load import compose_run, validate_run
from elm.outputs import require_new_file


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)


def run(arguments: Namespace) -> None:
    document = compose_run(arguments.config, arguments.overrides)
    with document.locating_errors():
        config = validate_run(document)
        if not config.actions:
            raise ConfigError("is empty, so there is nothing to run. Add a list such as [validate, train].", "actions")
        for action in config.actions:
            if isinstance(action, Action) and action.eval and action.eval.output_path:
                require_new_file(Path(action.eval.output_path))
            if isinstance(action, Action) and action.serve:
                from elm.serve.server import resolve_access

                resolve_access(config.inference, action.serve.host, no_auth=action.serve.no_auth)
        trained = None

        def current() -> RunConfig:
            """Before `train`, actions use the model that it begins with."""
            from elm.runs.result import as_recorded

            return trained or (as_recorded(config) if "train" in config.actions else meant_model(document, config))

        for action in config.actions:
            if action == "train":
                trained = _train(config)
            elif action == "validate":
                notice("The config is valid.")
            elif isinstance(action, str):
                print(dump_config(config), end="")
            elif path := action.to_yaml or action.to_json:
                save_config(config, Path(path), as_json=action.to_json is not None, replace=False)
            elif action.eval:
                _evaluate(current(), action.eval)
            elif action.serve:
                serve_model(current(), action.serve.host, action.serve.port, no_auth=action.serve.no_auth)


def _train(config: RunConfig) -> RunConfig:
    directory = train_model(config)
    from elm.runs.result import with_result

    return with_result(config, directory)


def _evaluate(config: RunConfig, action: EvalAction) -> None:
    from elm.builders.evaluation import evaluate

    settings = action.model_dump(exclude={"output_path"}, exclude_none=True)
    results = evaluate(config.replace_in("eval", **settings))
    print_results(results, Path(action.output_path) if action.output_path else None)
