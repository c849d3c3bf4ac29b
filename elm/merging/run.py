"""Running a merge: check everything, then stream the result into a new folder."""

import math
import os
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import safetensors.numpy
import yaml
from rich.progress import Progress

from elm.config.validation import output_path, validate
from elm.console import console, notice, warn
from elm.errors import CheckpointError
from elm.formats.checkpoint import Checkpoint
from elm.formats.hf.writer import write_weights
from elm.formats.source import checked_cast, require_finite
from elm.merging.inputs import MergeInputs
from elm.merging.metadata import choose_template, config_files, embedder_files, model_card, tokenizer_files
from elm.merging.operands import Operands
from elm.merging.plan import Spans, TensorMerge, module_steps, plan_steps
from elm.merging.recipe import Recipe, RecipeSource, Tokenizer, compose_recipe
from elm.merging.warnings import advise
from elm.outputs import folder_output, require_vacant, write_record
from elm.provenance import Origin

if TYPE_CHECKING:
    from elm.merging.vocabulary import Vocabulary

# Beyond this the disk is the limit, and each thread holds tensors.
_MAX_THREADS = 4


@dataclass(frozen=True)
class Merger:
    """Computes the tensors of a plan on a few threads, and holds only those that are in progress."""

    spans: Spans
    vocabulary: "Vocabulary | None"

    def input_dtype(self, step: TensorMerge) -> np.dtype:
        stored = {item.checkpoint.info(item.name).dtype for item in step.inputs}
        common = stored.pop() if len(stored) == 1 else np.dtype(f"f{max(4, *(item.itemsize for item in stored))}")
        return np.dtype(self.spans.recipe.dtype or common)

    def output_dtype(self, step: TensorMerge) -> np.dtype:
        dtype = self.input_dtype(step)
        widened = self.spans.method.widens and dtype.itemsize < 4
        return np.dtype(self.spans.recipe.out_dtype or (np.float32 if widened else dtype))

    def tensors(self, steps: Sequence[TensorMerge]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield tensors in plan order. The threads run ahead of the consumer by about the largest tensor's size."""
        room = 2 * max(map(size_of, steps))
        pending: deque[tuple[TensorMerge, Future[np.ndarray]]] = deque()
        pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
        try:
            for step in steps:
                while size_of(step) > room:
                    room += size_of(pending[0][0])
                    yield pending[0][0].name, pending.popleft()[1].result()
                pending.append((step, pool.submit(self.merge, step)))
                room -= size_of(step)
            while pending:
                yield pending[0][0].name, pending.popleft()[1].result()
        finally:
            pool.shutdown(cancel_futures=True)

    def merge(self, step: TensorMerge) -> np.ndarray:
        dtype, recipe = self.input_dtype(step), self.spans.recipe
        arrays = [
            checked_cast(np.atleast_1d(stored.checkpoint.read(stored.name)), dtype, stored.name)
            for stored in step.inputs
        ]
        if self.vocabulary and step.has_token_rows:
            base = step.base.checkpoint if step.base else self.spans.donor if recipe.base_model else None
            arrays = self.vocabulary.aligned(step.name, [stored.checkpoint for stored in step.inputs], arrays, base)
        result = arrays[0]
        # Some towers store clipping bounds, which may be infinite. Arithmetic would make NaN of those.
        is_bound = result.size == 1 and any(np.isinf(array).all() for array in arrays)
        if step.models and not is_bound:
            # Each tensor draws from its own stream, so that the order in which threads finish does not matter.
            seed = (recipe.seed, zlib.crc32(step.name.encode()))
            operands = Operands(arrays.pop(0) if step.base else None, arrays, step.per_model, step.shared, seed)
            try:
                result = self.spans.method.merge(operands)
            except CheckpointError as error:
                raise CheckpointError(f"{step.name} cannot be merged: {error}") from error
        if not self.spans.method.widens:
            result = checked_cast(result, dtype, step.name)
        result = checked_cast(result, self.output_dtype(step), step.name)
        shape = result.shape if step.inputs[0].shape else ()
        return require_finite(result.reshape(shape), step.name, "The merged model")


def size_of(step: TensorMerge) -> int:
    return math.prod(step.inputs[0].shape)


def merge(recipe: RecipeSource, out: str | os.PathLike[str], *overrides: str, seed: int | None = None) -> Path:
    """Merge checkpoints as a mergekit recipe describes, and return the new Hugging Face folder.

        folder = elm.merge("ties.yaml", "merged", "parameters.lambda=0.8", seed=7)

    Args:
        recipe: The path of a mergekit YAML file, or its content as a dict.
        out: The output folder. It must be new or empty, and appears whole or not at all.
        overrides: `KEY=VALUE` changes to the recipe, in Hydra's grammar.
        seed: Replaces the recipe's seed for random pruning. The same inputs and seed give the same bytes.

    Raises:
        ConfigError: The recipe is invalid.
        CheckpointError: The models do not fit together, or a tensor is NaN or infinite.
    """
    folder = output_path(out)
    require_vacant(folder)
    plan = resolve_merge(recipe, overrides, seed)
    with folder_output(folder) as draft:
        write_weights(draft, _with_progress(plan.merger, plan.steps))
        for name, content in plan.files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        write_record(draft, plan.origin)
    notice(f"Merged {len(plan.steps)} tensors by {plan.merger.spans.recipe.merge_method} into {folder}.")
    return folder


class MergePlan(NamedTuple):
    merger: Merger
    steps: list[TensorMerge]
    files: dict[str, bytes]
    origin: Origin


def resolve_merge(recipe: RecipeSource, overrides: Sequence[str] = (), seed: int | None = None) -> MergePlan:
    """Check the recipe against its models' configs, tokenizers and tensor shapes."""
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
        files |= _module_weights(spans) | embedder_files(spans.donor)
        origin = _origin(spans)
        files |= tokenizer_files(spans.donor, merger.vocabulary, template) | model_card(spans, origin, text, overrides)
    for message in advise(document, text, spans, steps):
        warn(message)
    return MergePlan(merger, steps, files, origin)


def _module_weights(spans: Spans) -> dict[str, bytes]:
    """Merge the weights of an embedder's modules, which are small."""
    merger, modules = Merger(spans, None), defaultdict[str, dict[str, np.ndarray]](dict)
    for step in module_steps(spans):
        file, _, tensor = step.name.partition(":")
        modules[file][tensor] = merger.merge(step).copy(order="C")
    return {file: safetensors.numpy.save(tensors, {"format": "pt"}) for file, tensors in modules.items()}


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
