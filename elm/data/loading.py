"""From the `data` section to batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from elm.config.faults import suggestion
from elm.config.schema.data import DataConfig, SourceConfig, Sources
from elm.config.schema.quantization import CalibrationConfig
from elm.config.schema.trainer import TrainerConfig
from elm.console import counted, notice
from elm.data.batches import Batch, Batches
from elm.data.chat import Chat
from elm.data.encoders import PERPLEXITY, SFT, RowEncoder, with_inputs_trained
from elm.data.image_rows import with_images
from elm.data.mixture import Mixture, hold_out, mix
from elm.data.sources import Rows, Source, key_of, memory_source, open_source
from elm.data.store import load_store
from elm.errors import ConfigError


@dataclass(frozen=True)
class Datasets:
    train: Batches
    eval: Batches | None


def load_datasets(
    data: DataConfig,
    trainer: TrainerConfig,
    chat: Chat,
    encoder: RowEncoder = SFT,
    *,
    train_rows: Rows | None = None,
    eval_rows: Rows | None = None,
    size: int | None = None,
) -> Datasets:
    """`train_rows` and `eval_rows` take the place of `data.train` and `data.eval`, and `size` that of a step's."""
    encoder = _fitted(encoder, data, chat)
    load = partial(_load, chat=chat, encoder=encoder, max_length=trainer.max_length, seed=trainer.seed)
    batches = partial(
        Batches,
        size=size or trainer.total_batch_size * trainer.gradient_accumulation_steps,
        max_length=trainer.max_length,
        packing=trainer.packing and encoder.packs,
        scalars=encoder.scalars,
        images=chat.images,
    )
    fraction = data.eval if isinstance(data.eval, float) and eval_rows is None else None
    train_sources = _sources(data, "train", train_rows)
    has_eval_sources = fraction is None and (data.eval is not None or eval_rows is not None)
    eval_sources = _sources(data, "eval", eval_rows) if has_eval_sources else []
    train, held = load(train_sources, fraction=fraction)
    if eval_sources:
        held, _ = load(eval_sources)
    if encoder.review:
        stores = dict.fromkeys([*train.stores, *(held.stores if held else ())])
        encoder.review(store.values(example) for store in stores for example in range(len(store)))
    datasets = Datasets(
        train=batches(train, seed=trainer.seed if trainer.shuffle_train_dataset else None),
        eval=None if held is None else batches(held),
    )
    notice(f"Training data: {datasets.train.summary}")
    if datasets.eval:
        notice(f"Evaluation data: {datasets.eval.summary}")
    return datasets


def perplexity_windows(
    data: DataConfig, chat: Chat, max_length: int, *, size: int = 4, trainer: TrainerConfig | None = None
) -> Batches:
    """`data.eval` in batches of `size` rows: a text file in whole windows, and other rows as SFT encodes them.

    A fraction is the examples that a run with `trainer` held out, at that run's `max_length`.
    """
    if isinstance(data.eval, float):
        trainer = trainer or TrainerConfig()
        max_length = trainer.max_length
        notice(f"Scoring the examples that training holds out, at trainer.max_length {max_length}.")
        mixture = _held_out(data, chat, _fitted(SFT, data, chat), trainer, data.eval)
    else:
        mixture, _ = _load(_sources(data, "eval"), chat, _fitted(PERPLEXITY, data, chat), max_length, seed=0)
    batches = Batches(mixture, size=size, max_length=max_length, packing=True, images=chat.images)
    notice(f"Evaluation data: {batches.summary}")
    return batches


def calibration_batches(config: CalibrationConfig, chat: Chat, max_length: int, size: int) -> list[Batch]:
    """Packed rows, drawn with a fixed seed."""
    mixture, _ = _load(_open_all(config.data, {}, "calibration"), chat, PERPLEXITY, max_length, seed=0)
    batches = Batches(mixture, size=size, max_length=max_length, packing=True, seed=0)
    if (count := min(config.samples, batches.summary.sequences)) < config.samples:
        notice(f"The calibration data fills only {counted(count, 'sample')} of {max_length} tokens.")
    drawn = [batches[step] for step in range(-(-count // size))]
    drawn[-1]["segment_ids"][count % size or size :] = 0
    return drawn


def _fitted(encoder: RowEncoder, data: DataConfig, chat: Chat) -> RowEncoder:
    encoder = with_inputs_trained(encoder, data.train_on_inputs)
    return with_images(encoder) if chat.images and encoder.takes_images else encoder


def evaluation_batches(
    data: DataConfig, chat: Chat, encoder: RowEncoder, max_length: int, trainer: TrainerConfig | None
) -> Batches:
    """`data.eval`, one example to a row. A fraction is what a run with `trainer` holds out."""
    if trainer is not None and isinstance(data.eval, float):
        max_length = trainer.max_length
        mixture = _held_out(data, chat, encoder, trainer, data.eval)
    else:
        mixture, _ = _load(_sources(data, "eval"), chat, encoder, max_length, seed=0)
    batches = Batches(mixture, size=32, max_length=max_length, packing=False)
    notice(f"Evaluation data: {batches.summary}")
    return batches


def _held_out(data: DataConfig, chat: Chat, encoder: RowEncoder, trainer: TrainerConfig, fraction: float) -> Mixture:
    _, held = _load(_sources(data, "train"), chat, encoder, trainer.max_length, trainer.seed, fraction)
    assert held is not None
    return held


def _sources(data: DataConfig, purpose: str, rows: Rows | None = None) -> list[Source]:
    if rows is not None:
        return [memory_source(f"{purpose}_dataset", rows, data.columns)]
    return _open_all(getattr(data, purpose), data.columns, purpose)


def _open_all(entries: Sources | None, columns: Mapping[str, str], purpose: str) -> list[Source]:
    if not entries:
        raise ConfigError("is not set. Name a file, a glob or a hub data set.", key_of(purpose))
    entries = entries if isinstance(entries, tuple) else (entries,)
    configs = [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]
    if len({config.weight is None for config in configs}) > 1:
        raise ConfigError("has weights on only some sources. Give each a weight, or none.", key_of(purpose))
    return [open_source(config, columns, purpose) for config in configs]


def _load(
    sources: list[Source], chat: Chat, encoder: RowEncoder, max_length: int, seed: int, fraction: float | None = None
) -> tuple[Mixture, Mixture | None]:
    """The sources' mixture, and the `fraction` that was held out of it before any example was repeated."""
    for field in (field for source in sources for field in source.columns if field not in encoder.fields):
        mend = suggestion(field, encoder.fields, 0.6) or f" Write field: column, with {', '.join(encoder.fields)}."
        raise ConfigError(f"names {field}, which is not a field.{mend}", "data.columns")
    stores = [load_store(source, chat, encoder, max_length) for source in sources]
    weights = [source.weight for source in sources if source.weight]
    if fraction is None:
        return mix(stores, [np.arange(len(store)) for store in stores], weights, seed), None
    kept, held = zip(*(hold_out(len(store), fraction, seed) for store in stores), strict=True)
    if not any(map(len, held)):
        raise ConfigError("is a fraction, and data.train has too few rows to hold one out.", "data.eval")
    return mix(stores, kept, weights, seed), mix(stores, held, [], seed)
