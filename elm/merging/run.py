"""A merge from start to end: check everything, then stream the result into a new folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import yaml
from rich.progress import Progress

from elm.config.validation import validate
from elm.config.values import output_path
from elm.console import console, notice, warn
from elm.formats.checkpoint import Checkpoint
from elm.formats.hf.writer import write_weights
from elm.merging.inputs import MergeInputs
from elm.merging.metadata import choose_template, config_files, embedder_files, model_card, tokenizer_files
from elm.merging.plan import TensorMerge, plan_steps
from elm.merging.recipe import Recipe, RecipeSource, Tokenizer, compose_recipe
from elm.merging.spans import Spans
from elm.merging.stream import Merger, size_of
from elm.merging.warnings import advise
from elm.outputs import folder_output, require_vacant, write_record
from elm.provenance import Origin

if TYPE_CHECKING:
    from elm.merging.vocabulary import Vocabulary


def merge(recipe: RecipeSource, out: str | os.PathLike[str], *overrides: str, seed: int | None = None) -> Path:
    """Run a mergekit file, or a dict of its content, with Hydra overrides. `out` must be new or empty."""
    folder = output_path(out)
    require_vacant(folder)
    document = compose_recipe(recipe, [*overrides, *([] if seed is None else [f"seed={seed}"])])
    if isinstance(recipe, Mapping):
        text = yaml.safe_dump(compose_recipe(recipe, ()).tree, sort_keys=False, allow_unicode=True)
    else:
        text = Path(recipe).read_text(encoding="utf-8-sig")

    with document.locating_errors():
        config = validate(document, Recipe)
        spans = Spans(config, MergeInputs(document.folder))
        tokens = Tokenizer(source=config.tokenizer_source) if config.tokenizer_source else config.tokenizer
        steps = plan_steps(spans, aligns_tokens=tokens is not None)
        merger = Merger(spans, None if tokens is None else _vocabulary(tokens, spans, steps))
        models = spans.checkpoints.opened.values()
        for model in models:
            model.lora  # noqa: B018 (opening an adapter checks it)
        template = choose_template(config.chat_template, [model.repository for model in models])
        files = config_files(spans, steps, merger.output_dtype(max(steps, key=size_of)).name, merger.vocabulary)
        files |= embedder_files(spans.donor)
        origin = _origin(spans)
        files |= tokenizer_files(spans.donor, merger.vocabulary, template) | model_card(spans, origin, text, overrides)
    for message in advise(document, text, spans, steps):
        warn(message)

    with folder_output(folder) as draft:
        write_weights(draft, _with_progress(merger, steps))
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        write_record(draft, origin)
    notice(f"Merged {len(steps)} tensors by {config.merge_method} into {folder}.")
    return folder


def _origin(spans: Spans) -> Origin:
    models = spans.checkpoints.opened.values()
    bases = tuple(map(Checkpoint.as_source, dict.fromkeys(model.repository for model in models)))
    adapters = tuple(model.adapter.as_source() for model in models if model.adapter)
    bits = (base.origin.packed_bits for base in bases if base.origin)
    return Origin(kind="merge", bases=bases, adapters=adapters, packed_bits=min(filter(None, bits), default=None))


def _vocabulary(config: Tokenizer, spans: Spans, steps: Sequence[TensorMerge]) -> "Vocabulary":
    from elm.merging.vocabulary import Vocabulary

    vocabulary = Vocabulary(config, spans.checkpoints, spans.donor)
    for step in steps:
        if step.has_token_rows:
            vocabulary.check(step.name, step.inputs[0].shape)
    return vocabulary


def _with_progress(merger: Merger, steps: Sequence[TensorMerge]) -> Iterator[tuple[str, np.ndarray]]:
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Merging", total=sum(map(size_of, steps)))
        for name, value in merger.tensors(steps):
            yield name, value
            progress.advance(bar, value.size)
