"""Loading the `data` section as batches, for training, evaluation and calibration."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from elm.config.schema.data import DataConfig, Sources
from elm.config.schema.model import CalibrationConfig
from elm.config.schema.trainer import TrainerConfig
from elm.config.validation import suggestion
from elm.console import counted, notice
from elm.data.batches import Batch, Batches, Mixture, Subset, hold_out_end, hold_out_examples, hold_out_rows, mix
from elm.data.cache import default_window, load_store, whole_rows
from elm.data.chat.messages import BOOLEANS
from elm.data.chat.template import Chat
from elm.data.encoders import PERPLEXITY, SFT, Example, RowEncoder, with_inputs_trained
from elm.data.media.image_rows import with_images
from elm.data.notes import note
from elm.data.rows import Row
from elm.data.sources import Rows, RowSource, key_of, memory_source, open_source
from elm.data.sources.hub import source_configs
from elm.errors import ConfigError, DataError

# The attention kernels work in blocks of this many tokens.
_MULTIPLE = 128

# The column that marks a bad reply in TRL and ms-swift, and in LLaMA-Factory.
_LABEL_COLUMNS = ("label", "kto_tag")

_PERPLEXITY_WINDOW = 512


def fitted_length(sources: Iterable[RowSource], chat: Chat, encoder: RowEncoder, least: int, key: str) -> int:
    """Return the `max_length` that cuts no row, and is at least `least`. `key` is the setting that errors name."""
    limit = chat.max_positions
    if encoder.truncates and least == limit:
        return least
    source_stats = (whole_rows(source, chat, encoder, least) for source in sources)
    longest, place = max((stats.longest, stats.longest_place) for stats in source_stats)
    if limit is not None and longest > limit and not encoder.truncates:
        answer = f", {encoder.reserved:,} of them for its answer" if encoder.reserved else ""
        raise DataError(
            f"{place}: This row needs {longest:,} tokens{answer}, but the model has {limit:,} positions. "
            f"Shorten such rows, or set {key}={limit} to have them cut or dropped."
        )
    length = least if longest <= least else longest + -longest % _MULTIPLE
    return min(length, limit or length)


def with_false_labels(encoder: RowEncoder, policy: str) -> RowEncoder:
    """Refuse or skip rows whose label is false. `policy` is `data.on_false_label`."""
    if policy == "train" or not encoder.imitates:
        return encoder
    encode = partial(_encode_if_good, encoder, policy)
    return replace(encoder, name=f"{encoder.name} {policy} false", encode=encode)


def _encode_if_good(encoder: RowEncoder, policy: str, row: Row, chat: Chat, max_length: int) -> Iterator[Example]:
    if (column := next((name for name in _LABEL_COLUMNS if _is_false(row, name)), None)) is None:
        yield from encoder.encode(row, chat, max_length)
    elif policy == "skip":
        for field in list(row):  # They count as read, so that the note below is the only one about this row.
            row.get(field)
        note(f"Rows with {column}: false are left out, as data.on_false_label asks.")
    else:
        raise DataError(
            f"This row has {column}: {row[column]}, which marks a bad reply, and sft would teach it. "
            "Set data.on_false_label=skip to leave such rows out, or use trainer_type kto to learn from them. "
            "If the column means something else, set data.on_false_label=train."
        )


def _is_false(row: Row, column: str) -> bool:
    """Plain text has no reply to judge, and a column that `data.columns` maps to a field is no verdict."""
    is_plain = "text" in row and not row.keys() & {"messages", "conversations", "completion", "output"}
    if is_plain or column in getattr(row, "renamed", {}).values():
        return False
    return BOOLEANS.get(str(dict(row).get(column)).strip().lower()) is False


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
    """Read, tokenize and batch the training and evaluation data. Tokens come from the cache where possible.

        datasets = load_datasets(config.data, config.trainer, Chat(load_tokenizer(config.model)))
        batch = datasets.train[0]

    `trainer` gives the length, packing, batch size and seed. `train_rows` and `eval_rows` replace `data.train` and
    `data.eval` with rows in memory, and `size` replaces the rows in a step. A bad row raises `DataError` with its
    file and line.
    """
    encoder = _configured(encoder, data, chat)
    fraction = data.eval if isinstance(data.eval, float) and eval_rows is None else None
    train_sources = open_sources(data, "train", train_rows, trainer)
    has_eval_sources = fraction is None and (data.eval is not None or eval_rows is not None)
    eval_sources = open_sources(data, "eval", eval_rows, trainer) if has_eval_sources else []
    max_length = _training_length([*train_sources, *eval_sources], chat, encoder, trainer)
    if trainer.max_length == "auto":
        notice(f"Chose trainer.max_length={max_length}.")
    batches = partial(
        Batches,
        size=size or trainer.total_batch_size * trainer.gradient_accumulation_steps,
        max_length=max_length,
        packing=trainer.packing and encoder.packs,
        scalars=encoder.scalars,
        images=chat.images,
    )
    load = partial(_load, chat=chat, encoder=encoder, max_length=max_length, seed=trainer.seed)
    if fraction is None:
        train, held = load(train_sources), load(eval_sources) if eval_sources else None
    else:
        train, held = _split(train_sources, chat, encoder, max_length, trainer, fraction)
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
    data: DataConfig, chat: Chat, max_length: int | None, *, size: int = 4, trainer: TrainerConfig | None = None
) -> Batches:
    """Batch `data.eval` for perplexity: a text file in whole windows, and other rows as SFT encodes them.

    Without `max_length` no row is cut. A fraction is what a run with `trainer` held out, at that run's `max_length`.
    """
    if isinstance(data.eval, float):
        mixture, max_length = _held_out(data, chat, _configured(SFT, data, chat), trainer or TrainerConfig(), data.eval)
        notice(f"Scoring the examples that training holds out, at trainer.max_length {max_length}.")
    else:
        window = default_window(chat, _PERPLEXITY_WINDOW)
        mixture, max_length = _evaluated(data, chat, _configured(PERPLEXITY, data, chat), max_length, window)
    batches = Batches(mixture, size=size, max_length=max_length, packing=True, images=chat.images)
    notice(f"Evaluation data: {batches.summary}")
    return batches


def calibration_batches(config: CalibrationConfig, chat: Chat, max_length: int, size: int) -> list[Batch]:
    """Return packed rows of the calibration data, drawn with a fixed seed."""
    sources = _open_all(config.data, {}, "calibration")
    _check_columns(sources, PERPLEXITY)
    mixture = _load(sources, chat, PERPLEXITY, max_length, seed=0)
    batches = Batches(mixture, size=size, max_length=max_length, packing=True, seed=0)
    if (count := min(config.samples, batches.summary.sequences)) < config.samples:
        notice(f"The calibration data fills only {counted(count, 'sample')} of {max_length} tokens.")
    drawn = [batches[step] for step in range(-(-count // size))]
    drawn[-1]["segment_ids"][count % size or size :] = 0
    return drawn


def _configured(encoder: RowEncoder, data: DataConfig, chat: Chat) -> RowEncoder:
    """Wrap an encoder for the `data` section's settings and the model's images."""
    if data.language is not None and "audio" not in encoder.media_fields:
        raise ConfigError("applies only to speech models. Remove it.", "data.language")
    if data.on_false_label == "skip" and not encoder.imitates:
        raise ConfigError("applies only to sft and distillation on text. Remove it.", "data.on_false_label")
    encoder = with_false_labels(with_inputs_trained(encoder, data.train_on_inputs), data.on_false_label)
    return with_images(encoder) if chat.images and encoder.takes_images else encoder


def evaluation_batches(
    data: DataConfig, chat: Chat, encoder: RowEncoder, max_length: int | None, trainer: TrainerConfig | None
) -> Batches:
    """Batch `data.eval` without packing. A fraction selects the rows that a run with `trainer` holds out."""
    encoder = with_false_labels(encoder, data.on_false_label)
    if trainer is not None and isinstance(data.eval, float):
        mixture, max_length = _held_out(data, chat, encoder, trainer, data.eval)
    else:
        mixture, max_length = _evaluated(data, chat, encoder, max_length, default_window(chat))
    batches = Batches(mixture, size=32, max_length=max_length, packing=False)
    notice(f"Evaluation data: {batches.summary}")
    return batches


def _evaluated(
    data: DataConfig, chat: Chat, encoder: RowEncoder, max_length: int | None, window: int
) -> tuple[Mixture, int]:
    sources = open_sources(data, "eval")
    _check_columns(sources, encoder)
    max_length = max_length or fitted_length(sources, chat, encoder, window, "eval.max_length")
    return _load(sources, chat, encoder, max_length, seed=0, window=window), max_length


def _held_out(
    data: DataConfig, chat: Chat, encoder: RowEncoder, trainer: TrainerConfig, fraction: float
) -> tuple[Mixture, int]:
    sources = open_sources(data, "train", trainer=trainer)
    max_length = _training_length(sources, chat, encoder, trainer)
    return _split(sources, chat, encoder, max_length, trainer, fraction)[1], max_length


def _training_length(sources: list[RowSource], chat: Chat, encoder: RowEncoder, trainer: TrainerConfig) -> int:
    _check_columns(sources, encoder)
    if trainer.max_length != "auto":
        return trainer.max_length
    return fitted_length(sources, chat, encoder, default_window(chat), "trainer.max_length")


def open_sources(
    data: DataConfig, purpose: str, rows: Rows | None = None, trainer: TrainerConfig | None = None
) -> list[RowSource]:
    if rows is not None:
        return [memory_source(f"{purpose}_dataset", rows, data.columns)]
    cells_as_text = trainer is None or trainer.conventions.csv_cells_are_text
    return _open_all(getattr(data, purpose), data.columns, purpose, cells_as_text)


def _open_all(
    entries: Sources | None, columns: Mapping[str, str], purpose: str, cells_as_text: bool = True
) -> list[RowSource]:
    if not (configs := source_configs(entries)):
        raise ConfigError("is not set. Name a file, a glob or a hub dataset.", key_of(purpose))
    if len({config.weight is None for config in configs}) > 1:
        raise ConfigError("has weights on only some sources. Give each a weight, or none.", key_of(purpose))
    return [open_source(config, columns, purpose, cells_as_text) for config in configs]


def _check_columns(sources: list[RowSource], encoder: RowEncoder) -> None:
    for field in (field for source in sources for field in source.columns if field not in encoder.fields):
        hint = suggestion(field, encoder.fields, 0.6) or f" Write field: column, with {', '.join(encoder.fields)}."
        raise ConfigError(f"names {field}, which is not a field.{hint}", "data.columns")


def _load(
    sources: list[RowSource], chat: Chat, encoder: RowEncoder, max_length: int, seed: int, window: int | None = None
) -> Mixture:
    stores = [load_store(source, chat, encoder, max_length, window) for source in sources]
    parts = [Subset(np.arange(len(store)), store.stats.dropped) for store in stores]
    return mix(stores, parts, _weights(sources), seed)


def _split(
    sources: list[RowSource], chat: Chat, encoder: RowEncoder, max_length: int, trainer: TrainerConfig, fraction: float
) -> tuple[Mixture, Mixture]:
    """Return the training and evaluation mixtures. `fraction` is held out before any example is repeated."""
    stores = [load_store(source, chat, encoder, max_length) for source in sources]
    if not trainer.conventions.split_by_rows:
        parts = [hold_out_examples(store, fraction, trainer.seed) for store in stores]
    elif len(stores) == 1 and stores[0].stats.rows == 1 and stores[0].stats.has_windows and len(stores[0]) > 1:
        notice(f"{sources[0].name} is one document, so its end is held out.")
        parts = [hold_out_end(stores[0], fraction)]
    else:
        parts = [hold_out_rows(store, fraction) for store in stores]
    kept, held = zip(*parts, strict=True)
    if not any(len(part.examples) for part in held):
        raise ConfigError("is a fraction, but data.train has too few rows to hold one out.", "data.eval")
    return mix(stores, kept, _weights(sources), trainer.seed), mix(stores, held, [], trainer.seed)


def _weights(sources: list[RowSource]) -> list[float]:
    return [source.weight for source in sources if source.weight]
