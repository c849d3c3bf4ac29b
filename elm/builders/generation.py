"""From a `generate` section to a job that answers a file, for `elm generate --input` and the `generate` stage."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from elm.builders.inference import InferencePlan, resolve_inference
from elm.builders.mesh import start_backend
from elm.config import RunConfig
from elm.config.schema.generate import GenerateConfig
from elm.config.schema.sampling import SamplingConfig
from elm.console import counted, notice, showing_progress, warn
from elm.data.rows import Row
from elm.errors import ConfigError, RequestError
from elm.formats.peft.folder import PeftAdapter
from elm.infer.batch import Answerer, TextAnswerer
from elm.infer.batch_files import TABLES, InputFile, input_columns, read_input_file, write_rows
from elm.infer.batch_journal import Journal, journaled_output
from elm.infer.batch_speech import SpeechAnswerer
from elm.infer.capacity import MOST_SEQS
from elm.infer.launch import run_on_hosts
from elm.infer.sampling.params import SamplingParams
from elm.tasks.base import GenerationPlan
from elm.tasks.predictor import PredictorAnswerer, PredictorPlan
from elm.tasks.speech_to_text import TranscriberPlan

_SPEECH_KEYS = ("language", "translate", "timestamps")
_PREDICTED_AT_ONCE = 1024
# A block has this many sequences for each slot of the engine. Slots stand idle at its end, which costs a CPU little.
_CPU_ROUNDS, _ACCELERATOR_ROUNDS = 4, 32


@dataclass(frozen=True)
class BatchPlan:
    config: RunConfig
    generate: GenerateConfig
    inference: InferencePlan
    answerer: Answerer
    inputs: InputFile[Any]
    output: Path
    is_stage: bool

    def run(self) -> dict[str, float]:
        """Write `output`, which must not exist, and continue what a killed run left. Only process 0 gets figures."""
        figures: dict[str, float] = {}
        run_on_hosts(self.config.sharding, self.inference.build, lambda build: figures.update(self._write(build)))
        return figures

    def stand_in_rows(self, count: int) -> list[Row]:
        """Return the output rows of the first `count` input rows, with distinct placeholders for the answers."""
        questions = enumerate(islice(self.inputs.read(), count))
        return [row for index, question in questions for row in self.answerer.stand_in(question, index)]

    def _write(self, build: Callable[[], Any]) -> dict[str, float]:
        size = self.inputs.size
        with journaled_output(self.output, self._identity(), restart=self.is_stage) as journal:
            if journal.size:
                notice(f"Resuming after {journal.size:,} of {counted(size, 'row')}.")
            if journal.size < size:
                self._answer(build(), journal)
            write_rows(partial(_rows_of, journal), journal.draft)
            figures = {"rows": size} | _figures(_rows_of(journal))
        if truncated := figures.get("truncated"):
            warn(f"{truncated:,} of {counted(figures['answers'], 'answer')} reached max_tokens, and are cut off.")
        notice(f"Wrote {counted(figures.get('answers', size) if self.is_stage else size, 'row')} to {self.output}.")
        return dict(figures)

    def _answer(self, engine: Any, journal: Journal) -> None:
        """A row's rounding depends on the rows in its batch, so the engine drains after each block of fixed rows.

        A resumed run repeats the block that it was in, and so forms the batches of an uninterrupted run.
        """
        size, block = self.inputs.size, self._block_size()
        start = journal.size - journal.size % block
        questions = self.inputs.read(start)
        with showing_progress(lambda: f"Generating: {journal.size:,} of {counted(size, 'row')}") as advance:
            for first in range(start, size, block):
                for index, rows in enumerate(self.answerer.answer(engine, islice(questions, block)), first):
                    if index == journal.size:
                        journal.append(rows[0] if len(rows) == 1 else rows)
                    advance()
        if journal.size != size:
            raise ConfigError(f"{self.inputs.path} changed while it was being read.")

    def _block_size(self) -> int:
        if isinstance(self.inference.engine, PredictorPlan):
            return _PREDICTED_AT_ONCE
        on_cpu, config = self.inference.model.layout.platform == "cpu", self.config.inference
        answers = _CPU_ROUNDS * config.seqs if on_cpu else _ACCELERATOR_ROUNDS * (config.max_num_seqs or MOST_SEQS)
        return max(answers // self.generate.n, 1)

    def _identity(self) -> dict[str, Any]:
        """Batch sizes and the mesh are left out, so that a job that ran out of memory can go on with others."""
        inference, checkpoint = self.config.inference, self.inference.model.description.checkpoint
        return {
            **self.inference.identity(),
            **self.generate.model_dump(mode="json"),
            "input": self.inputs.checksum(),
            "data.columns": input_columns(self.config.data),
            "generation_config.json": checkpoint.read_optional_json("generation_config.json"),
            "inference.max_model_len": inference.max_model_len,
            "inference.extra_stops": inference.extra_stops,
            "inference.adapters": {name: PeftAdapter(path).fingerprint for name, path in inference.adapters.items()},
            "task": self.inference.model.description.task.name,
            "stage": self.is_stage,
        }


def resolve_batch(config: RunConfig, generate: GenerateConfig, output: Path) -> BatchPlan:
    """Check the settings and every row of a `generate` stage, whose output has a row for each answer and trains."""
    start_backend(config.sharding)
    return plan_batch(config, resolve_inference(config), generate, output, is_stage=True)


def plan_batch(
    config: RunConfig, inference: InferencePlan, generate: GenerateConfig, output: Path, *, is_stage: bool
) -> BatchPlan:
    if isinstance(generate.json_schema, str):
        generate = generate.replace(json_schema=read_schema(Path(generate.json_schema), "generate.json_schema"))
    if not Path(generate.input).is_file():
        raise ConfigError(f"{generate.input} is not a file.", "generate.input" if is_stage else None)
    answerer = _answerer(inference, generate, output, is_stage)
    columns = input_columns(config.data)
    inputs = read_input_file(Path(generate.input), columns, answerer.read, answerer.media, generate.limit)
    return BatchPlan(config, generate, inference, answerer, inputs, output, is_stage)


def read_schema(path: Path, key: str) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"names {path}, which cannot be read as JSON: {error}.", key) from error
    if not isinstance(schema, dict):
        raise ConfigError(f"names {path}, which must hold a JSON schema as an object.", key)
    return schema


def transcription_fields(settings: Any) -> dict[str, Any]:
    """Return the fields of `TranscriptionParams`, from a `generate` section or from the command's flags."""
    fields = {name: getattr(settings, name) for name in ("language", "temperature", "seed", "max_tokens")}
    return fields | {"task": "translate" if settings.translate else None, "timestamps": settings.timestamps or None}


def _answerer(inference: InferencePlan, generate: GenerateConfig, output: Path, is_stage: bool) -> Answerer:
    engine, description = inference.engine, inference.model.description
    refuse_others = partial(_refuse_others, generate, description.task.name)
    if isinstance(engine, TranscriberPlan):
        refuse_others((*_SPEECH_KEYS, "temperature", "seed", "max_tokens"))
        return SpeechAnswerer(engine.speech, transcription_fields(generate), is_stage)
    if isinstance(engine, PredictorPlan):
        refuse_others(())
        return PredictorAnswerer(engine.reader, description.labels, output.suffix.lower() in TABLES, is_stage)
    assert isinstance(engine, GenerationPlan)
    refuse_others((*SamplingConfig.model_fields, "system", "raw"))
    sampling = {name: getattr(generate, name) for name in SamplingConfig.model_fields}
    if is_stage and (constraint := SamplingParams(**sampling).constraint) is not None:
        try:
            engine.preprocessor.grammars.matcher(constraint)
        except RequestError as error:
            key = "structured_outputs" if generate.json_schema is None else "json_schema"
            raise ConfigError(f"is refused. {error}", f"generate.{key}") from error
    return TextAnswerer(engine.preprocessor, sampling, generate.system, generate.raw, is_stage)


def _refuse_others(generate: GenerateConfig, task: str, used: Collection[str]) -> None:
    for name, field in GenerateConfig.model_fields.items():
        if name not in (*used, "input", "limit") and getattr(generate, name) != field.default:
            raise ConfigError(f"has no use with a model for {task}. Remove it.", f"generate.{name}")


def _rows_of(journal: Journal) -> Iterator[Row]:
    return chain.from_iterable(entry if isinstance(entry, list) else [entry] for entry in journal)


def _figures(rows: Iterator[Row]) -> dict[str, int]:
    figures = Counter[str]()
    for row in rows:
        if "finish_reason" not in row:
            figures.update(answers=1)
            continue
        reasons = row["finish_reason"] if isinstance(row["finish_reason"], list) else [row["finish_reason"]]
        figures.update(answers=len(reasons), truncated=reasons.count("length"), errors=reasons.count("error"))
        if isinstance(row.get("completion_tokens"), int):
            figures.update(tokens=row["completion_tokens"])
    return dict(figures)
