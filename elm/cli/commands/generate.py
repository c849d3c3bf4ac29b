"""Complete one prompt, or a file of them.

The completion alone is printed on stdout. --input is read as training data is, with data.columns, and a row may have
sampling fields such as `max_tokens`. --output gets the same rows in the same order, with `completion` and
`finish_reason`, in the format of its suffix. A classifier or an embedder prints its result as JSON.

examples:
  elm generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?" --temperature 0
  elm generate HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg --prompt "What is this?"
  elm generate sft.yaml --raw --prompt "Once upon a time" --max-tokens 64
  elm generate sft.yaml --input prompts.jsonl --output answers.jsonl
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.cli.arguments import (
    add_model,
    add_sampling,
    inference_plan,
    open_model,
    opening_turns,
    output_argument,
    sampling_fields,
)
from elm.cli.transcription import SPEECH_FLAGS, add_speech, refuse_flags, transcribe
from elm.config.schema.data import DataConfig
from elm.console import notice_once
from elm.errors import ElmError

if TYPE_CHECKING:
    from elm.builders.inference import InferencePlan
    from elm.infer.sampling.params import SamplingParams
    from elm.tasks.predictor import Predictor, PredictorPlan


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--audio", metavar="FILE", help="an audio file for a speech model to transcribe")
    source.add_argument("--input", type=Path, metavar="FILE", help="rows in JSON Lines, JSON, CSV or Parquet")
    parser.add_argument(
        "--output", type=output_argument, metavar="FILE", help="a new .jsonl, .json, .csv, .tsv or .parquet file"
    )
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="show it; may be repeated")
    parser.add_argument("--context", metavar="TEXT", help="question answering: the text that answers --prompt")
    parser.add_argument("--raw", action="store_true", help="skip the chat template")
    add_sampling(parser)
    add_speech(parser)


def run(arguments: Namespace) -> None:
    from elm.infer.sampling.params import SamplingParams

    if (arguments.prompt, arguments.input, arguments.audio) == (None, None, None) and not arguments.image:
        raise ElmError("Give --prompt, --input, --image or --audio.")
    if (arguments.input is None) != (arguments.output is None):
        raise ElmError("--input and --output go together.")
    if arguments.image and (arguments.input or arguments.audio):
        raise ElmError("--image goes only with --prompt. The rows of --input name their own, in `images`.")
    params = SamplingParams(**sampling_fields(arguments))
    with open_model(arguments.config, arguments.overrides, base=arguments.base) as config:
        plan = inference_plan(config)
        from elm.infer.launch import run_on_hosts

        run_on_hosts(config.sharding, plan.build, lambda build: _generate(plan, build, config.data, params, arguments))


def _generate(
    plan: "InferencePlan", build: Callable[[], Any], data: DataConfig, params: "SamplingParams", arguments: Namespace
) -> None:
    from elm.tasks.base import GenerationPlan
    from elm.tasks.predictor import PredictorPlan
    from elm.tasks.speech_to_text import TranscriberPlan

    reads_context = isinstance(plan.engine, PredictorPlan) and plan.engine.reader.reads_context
    if arguments.context is not None and (arguments.input or not reads_context):
        raise ElmError("--context goes with --prompt, for a question-answering model.")
    if isinstance(plan.engine, TranscriberPlan):
        return transcribe(plan.engine.speech, build, data, arguments)
    refuse_flags(arguments, SPEECH_FLAGS, "applies only to speech models")
    if isinstance(plan.engine, PredictorPlan):
        return _predict(plan.engine, build, data, arguments)
    assert isinstance(plan.engine, GenerationPlan)
    preprocessor = plan.engine.preprocessor

    def as_prompt(text: str) -> Any:
        if preprocessor.chat.has_template and not arguments.raw:
            return [*opening_turns(arguments), {"role": "user", "content": text}]
        if arguments.system is not None:
            raise ElmError("--system needs the chat template, but this prompt is sent without one.")
        if not arguments.raw:
            notice_once("The tokenizer has no chat template, so the prompt is continued as it is.")
        return text

    if arguments.input is not None:
        from elm.infer.batch import Prompting, read_batch, write_answers

        prompting = Prompting(as_prompt, opening_turns(arguments))
        batch = read_batch(arguments.input, arguments.output, data, preprocessor, params, prompting)
        write_answers(build(), batch, arguments.output)
        return
    prompt = as_prompt(arguments.prompt or "")
    if arguments.image:
        if preprocessor.chat.images is None or isinstance(prompt, str):
            raise ElmError("--image needs a model that reads images, and its chat template.")
        images = [{"type": "image", "path": path} for path in arguments.image]
        prompt[-1]["content"] = [*images, {"type": "text", "text": arguments.prompt or ""}]
    request = preprocessor.request(prompt, params, folder=Path())
    for piece in build().follow(request):
        print(piece.text, end="", flush=True)
    print()


def _predict(plan: "PredictorPlan", build: Callable[[], "Predictor"], data: DataConfig, arguments: Namespace) -> None:
    from elm.tasks.predictor import predict_file

    flags = sampling_fields(arguments) | {"system": arguments.system}
    if given := [name for name, value in flags.items() if value is not None]:
        raise ElmError(f"--{given[0].replace('_', '-')} is for models that write text, but this one does not.")
    if arguments.raw:
        notice_once("--raw has no effect: it is for models that write text.")
    if arguments.input is not None:
        return predict_file(plan, build, data, arguments.input, arguments.output)
    encoded = plan.reader.read_flags(arguments.prompt, arguments.context, arguments.image)
    print(json.dumps(build().results([encoded])[0], ensure_ascii=False))
