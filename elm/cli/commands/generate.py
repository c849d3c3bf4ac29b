"""Complete one prompt, or a file of them.

The completion alone is printed on stdout. --input is read as training data is, with data.columns, and a row may have
sampling fields such as `max_tokens`. --output gets the same rows in the same order, with `completion` and
`finish_reason`, in the format of its suffix. After a kill, the same command resumes and writes the same file.
A classifier or an embedder prints its result as JSON.

examples:
  elm generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?" --temperature 0
  elm generate HuggingFaceTB/SmolVLM-256M-Instruct --image photo.jpg --prompt "What is this?"
  elm generate sft.yaml --raw --prompt "Once upon a time" --max-tokens 64
  elm generate sft.yaml --input prompts.jsonl --output answers.jsonl
  elm generate sft.yaml --input reviews.csv --output labels.parquet --schema label.json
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
    output_argument,
    sampling_fields,
)
from elm.cli.transcription import SPEECH_FLAGS, TEXT_FLAGS, add_speech, refuse_flags, transcribe
from elm.config import RunConfig
from elm.config.schema.generate import GenerateConfig
from elm.console import notice_once
from elm.errors import ElmError

if TYPE_CHECKING:
    from elm.builders.inference import InferencePlan
    from elm.infer.sampling.params import SamplingParams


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
    parser.add_argument("--schema", type=Path, metavar="FILE", help="a JSON schema that each answer follows")
    parser.add_argument("-n", "--n", type=int, metavar="N", help="the number of answers to each row of --input")
    parser.add_argument("--limit", type=int, metavar="N", help="answer only the first N rows of --input")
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
    if arguments.input is None:
        refuse_flags(arguments, ("n", "limit"), "goes only with --input")
    if arguments.limit is not None and arguments.limit < 1:
        raise ElmError("--limit must be at least 1.")
    params = SamplingParams(**sampling_fields(arguments), n=arguments.n)
    with open_model(arguments.config, arguments.overrides, base=arguments.base) as config:
        plan = inference_plan(config)
        from elm.builders.generation import read_schema
        from elm.infer.launch import run_on_hosts

        _check_flags(plan, arguments)
        if arguments.schema is not None:
            params = params.replace(json_schema=read_schema(arguments.schema, "--schema"))
        if arguments.input is not None:
            return _answer_file(config, plan, params, arguments)
        run_on_hosts(config.sharding, plan.build, lambda build: _answer_one(plan, build, params, arguments))


def _check_flags(plan: "InferencePlan", arguments: Namespace) -> None:
    from elm.tasks.predictor import PredictorPlan
    from elm.tasks.speech_to_text import TranscriberPlan

    reads_context = isinstance(plan.engine, PredictorPlan) and plan.engine.reader.reads_context
    if arguments.context is not None and (arguments.input or not reads_context):
        raise ElmError("--context goes with --prompt, for a question-answering model.")
    if isinstance(plan.engine, TranscriberPlan):
        return refuse_flags(arguments, TEXT_FLAGS, "is not for a speech model, which reads --audio or --input")
    refuse_flags(arguments, SPEECH_FLAGS, "applies only to speech models")
    if isinstance(plan.engine, PredictorPlan):
        flags = (*sampling_fields(arguments), "system", "schema", "n")
        refuse_flags(arguments, flags, "is for models that write text, but this one does not")
        if arguments.raw:
            notice_once("--raw has no effect: it is for models that write text.")
            arguments.raw = False


def _answer_file(config: RunConfig, plan: "InferencePlan", params: "SamplingParams", arguments: Namespace) -> None:
    from elm.builders.generation import plan_batch
    from elm.infer.batch_files import require_new_file

    require_new_file(arguments.output)
    flags = {name: getattr(arguments, name) for name in ("system", "raw", "limit", *SPEECH_FLAGS[1:])}
    generate = GenerateConfig(input=str(arguments.input), **flags, **params.model_dump(exclude_unset=True))
    plan_batch(config, plan, generate, arguments.output, is_stage=False).run()


def _answer_one(
    plan: "InferencePlan", build: Callable[[], Any], params: "SamplingParams", arguments: Namespace
) -> None:
    from elm.data.answers import split_prompt
    from elm.infer.batch import engine_prompt, with_system
    from elm.tasks.base import GenerationPlan
    from elm.tasks.predictor import PredictorPlan
    from elm.tasks.speech_to_text import TranscriberPlan

    if isinstance(plan.engine, TranscriberPlan):
        return transcribe(plan.engine.speech, build, arguments)
    if isinstance(plan.engine, PredictorPlan):
        encoded = plan.engine.reader.read_flags(arguments.prompt, arguments.context, arguments.image)
        return print(json.dumps(build().results([encoded])[0], ensure_ascii=False))
    assert isinstance(plan.engine, GenerationPlan)
    preprocessor, text = plan.engine.preprocessor, arguments.prompt or ""
    given = with_system(split_prompt({"text": text}), arguments.system, preprocessor.chat, raw=arguments.raw)
    prompt = engine_prompt(given, preprocessor.chat, raw=arguments.raw)
    if arguments.image:
        if preprocessor.chat.images is None or isinstance(prompt, str):
            raise ElmError("--image needs a model that reads images, and its chat template.")
        images = [{"type": "image", "path": path} for path in arguments.image]
        prompt[-1]["content"] = [*images, {"type": "text", "text": text}]
    request = preprocessor.request(prompt, params, folder=Path())
    for piece in build().follow(request):
        print(piece.text, end="", flush=True)
    print()
