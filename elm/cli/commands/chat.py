"""Chat with a model in the terminal.

/clear starts afresh, and /exit or Ctrl-D leaves. Ctrl-C stops an answer.

examples:
  elm chat HuggingFaceTB/SmolLM2-135M-Instruct
  elm chat runs/sft/model --system "Answer in one sentence." --temperature 0.3
"""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

from elm.cli.arguments import add_model, add_sampling, inference_plan, open_model, opening_turns, sampling_fields
from elm.console import notice
from elm.errors import ConfigError, DataError, RequestError

if TYPE_CHECKING:
    from elm.infer.engine import Engine
    from elm.infer.sampling.params import SamplingParams


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_sampling(parser)


def run(arguments: Namespace) -> None:
    from elm.infer.sampling.params import SamplingParams

    params = SamplingParams(**sampling_fields(arguments))
    with open_model(arguments.config, arguments.overrides, base=arguments.base) as config:
        plan = inference_plan(config)
        from elm.infer.launch import run_on_hosts
        from elm.tasks.base import GenerationPlan

        if not isinstance(plan.engine, GenerationPlan):
            raise ConfigError("is not one that writes text. `elm generate` prints the model's result.", "model.task")
        if not plan.engine.preprocessor.chat.has_template:
            raise ConfigError("is needed, as the tokenizer has none: chatml, llama3 or a file.", "model.chat_template")
        run_on_hosts(config.sharding, plan.build, lambda build: _converse(build(), params, arguments))


def _converse(engine: "Engine", params: "SamplingParams", arguments: Namespace) -> None:
    notice("/clear starts afresh, /exit leaves.")
    turns = opening_turns(arguments)
    while (line := _read_line()) != "/exit":
        if line == "/clear":
            turns = opening_turns(arguments)
        elif line:
            question, answer = {"role": "user", "content": line}, ""
            try:
                with suppress(KeyboardInterrupt):
                    for piece in engine.stream([*turns, question], params):
                        answer += piece.text
                        print(piece.text, end="", flush=True)
            except (RequestError, DataError) as error:
                notice(f"{error} /clear starts afresh.")
                continue
            print(flush=True)
            turns += [question, {"role": "assistant", "content": answer}]


def _read_line() -> str:
    if sys.stdin.isatty():
        import readline  # noqa: F401  It gives `input` editing and history.
    try:
        return input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
    except EOFError:
        return "/exit"
