"""An export's model card. It may be published, so it names files and folders without their paths."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from elm.config import ModelConfig, RunConfig
from elm.config.schema.data import SourceConfig
from elm.console import counted
from elm.data import Datasets
from elm.formats.checkpoint import Checkpoint
from elm.formats.hf.writer import CARD
from elm.models.description import Description
from elm.provenance import RECORD_FILE, Origin, Source
from elm.report import latest_metrics, read_metrics

_MARK = "\nMade with elm from "
# The hub refuses a card whose metadata have any other form.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SHOWN_MODEL_KEYS = {"revision", "chat_template", "added_tokens", "special_tokens", "adapter", "from_scratch"}
_HIDDEN_TRAINER_KEYS = {
    "save_directory",
    "save_merged",
    "report_to",
    "use_wandb",
    "wandb",
    "profile_steps",
    "peak_tflops",
    "log_steps",
}
_ALWAYS_SHOWN = {"trainer_type", "learning_rate", "optimizer", "scheduler", "total_batch_size", "max_length", "seed"}


def training_card(
    config: RunConfig, description: Description, origin: Origin, run: Path, library: str, rows: Datasets | None = None
) -> str:
    """Return the card for the weights of `origin.step`. `run` is the run's folder, and `rows` its datasets."""
    assert origin.step is not None
    data = {purpose: list(_data_paths(getattr(config.data, purpose))) for purpose in ("train", "eval")}
    datasets = [path for path in data["train"] if _is_on_hub(path) and "." not in path.rpartition("/")[2]]
    text = _opening(description, origin, library, datasets)
    names = ", ".join(inline_code(_name(path)) for path in data["train"]) or "rows given from Python"
    text += f"\n## Training\n\nTrained for {counted(origin.step, 'step')} on {names}."
    if data["eval"]:
        text += f" Evaluated on {', '.join(inline_code(_name(path)) for path in data['eval'])}."
    elif isinstance(config.data.eval, float):
        text += f" Evaluated on {config.data.eval * 100:g}% of the rows, held out."
    if rows is not None and (rows.train.summary.cut or rows.train.summary.dropped):
        text += f" `max_length` cut {rows.train.summary.cut:,} examples and dropped {rows.train.summary.dropped:,}."
    table = _metrics_table(read_metrics(run / "metrics.jsonl", origin.step))
    return f"{text}\n\n{yaml_block(_training_settings(config))}{table}"


def export_card(config: RunConfig, description: Description, origin: Origin, *, packed: bool) -> str:
    """Extend the card of the checkpoint's run, or one that elm wrote for the model or the adapter."""
    model, library = config.model, "elm" if packed else "transformers"
    settings = _changed(config, "loader", *(["quantization"] if packed else []))
    if description.step is not None:
        run = description.step.run_config
        text = training_card(run, description, origin, description.step.run.path, library)
        if not packed and settings == _changed(run, "loader"):
            return text
    elif earlier := _card_by_elm(description.adapter or description.checkpoint):
        text = re.sub(r"(?m)^library_name: .*$", f"library_name: {library}", earlier, count=1)
    else:
        text = _opening(description, origin, library, [])
        settings |= _model_settings(model)
    note = "The weights are packed in elm's own format, which transformers does not load.\n\n" if packed else ""
    return f"{text}\n## Export\n\n{note}{yaml_block(settings) if settings else ''}" if settings or note else text


def gguf_card(description: Description, origin: Origin) -> str:
    return _opening(description, origin, "gguf", [])


def _card_by_elm(repository: Checkpoint) -> str | None:
    """Return the card that elm wrote. It is `README.elm.md` if a run was extended after its card was edited."""
    may_be_elms = repository.is_local or RECORD_FILE in repository.files
    cards = [name for name in ("README.elm.md", CARD) if may_be_elms and name in repository.files]
    text = repository.path(cards[0]).read_text("utf-8", "replace") if cards else ""
    return text if _MARK in text else None


def _opening(description: Description, origin: Origin, library: str, datasets: list[str]) -> str:
    bases = [name for name in origin.hub_bases if _HUB_ID.fullmatch(name)]
    metadata = {
        "library_name": library,
        "pipeline_tag": description.task.pipeline_tag,
        "base_model": bases[0] if len(bases) == 1 else bases,
        # The hub would otherwise list it as an adapter for that model, and it belongs on an earlier stage.
        "base_model_relation": "finetune" if library == "peft" and bases and not origin.bases[0].commit else None,
        "datasets": datasets,
        "tags": ["elm"],
    }
    front_matter = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    source = _described(origin.bases[0]) + (" with random weights" if origin.from_scratch else "")
    return f"---\n{front_matter}---\n\n# Model card\n{_MARK}{source}, for {description.task.name}.\n"


def _described(source: Source) -> str:
    """Name the source, and what elm made it from, since a folder name such as `model` says little."""
    origin = source.origin
    if source.commit or origin is None or not origin.bases:
        return inline_code(source.name)
    verb = "merged" if origin.kind == "merge" else "exported" if origin.step is None else "trained"
    return f"{inline_code(source.name)} ({verb} from {' and '.join(map(_described, origin.bases))})"


def _training_settings(config: RunConfig) -> dict[str, Any]:
    trainer = config.trainer
    shown = trainer.model_dump(mode="json", include=_ALWAYS_SHOWN)
    shown |= trainer.model_dump(mode="json", exclude=_HIDDEN_TRAINER_KEYS, exclude_defaults=True)
    if trainer.lora is not None:
        shown["lora"] = {"rank": trainer.lora.rank, "alpha": trainer.lora.alpha} | shown["lora"]
    for reward in shown.get("rewards", ()):
        if "function" in reward:
            reward["function"] = Path(reward["function"]).name
        if judge := reward.get("judge"):  # Its address and its prompt may be private.
            reward["judge"] = judge.get("name") or _name(judge["model"]["name_or_path"])
    auxiliary = {
        name: _name(section.name_or_path)
        for name, section in config
        if name != "model" and isinstance(section, ModelConfig)
    }
    return _model_settings(config.model) | _changed(config, "loader", "quantization") | {"trainer": shown} | auxiliary


def _model_settings(model: ModelConfig) -> dict[str, Any]:
    shown = model.model_dump(mode="json", include=_SHOWN_MODEL_KEYS, exclude_defaults=True)
    shown |= {key: _name(shown[key]) for key in ("chat_template", "adapter") if key in shown}
    if model.checkpoint is not None:
        shown["checkpoint"] = "/".join(Path(model.checkpoint).parts[-3:])
    return {"model": shown} if shown else {}


def _changed(config: RunConfig, *sections: str) -> dict[str, Any]:
    shown = config.model_dump(mode="json", include=set(sections), exclude_defaults=True)
    if config.quantization is not None:
        shown["quantization"] = {"dtype": config.quantization.dtype} | shown.get("quantization", {})
        if (calibration := config.quantization.calibration) is not None:
            shown["quantization"]["calibration"]["data"] = [_name(path) for path in _data_paths(calibration.data)]
    return shown


def _metrics_table(lines: list[dict[str, Any]]) -> str:
    """Show each metric's value before training and its last value."""
    last = latest_metrics(lines)
    start = lines[0] if lines and not lines[0]["step"] else {}
    names = [name for name in last if name in ("loss", "reward") or name.startswith("eval_")]
    rows = "".join(f"| {inline_code(name)} | {_number(start.get(name))} | {_number(last[name])} |\n" for name in names)
    return f"\n| Metric | Before | After |\n|---|---|---|\n{rows}" if rows else ""


def _data_paths(sources: object) -> Iterator[str]:
    for source in sources if isinstance(sources, tuple) else (sources,):
        if isinstance(source, SourceConfig | str):
            yield source if isinstance(source, str) else source.path


def _is_on_hub(name: str) -> bool:
    """Whether it is a hub id. A config's local paths are absolute."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def _name(name_or_path: str) -> str:
    return name_or_path if _is_on_hub(name_or_path) else Path(name_or_path).name


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def yaml_block(settings: Mapping[str, object]) -> str:
    text = yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
    fence = _backticks(text, 3)
    return f"{fence}yaml\n{text}{fence}\n"


def inline_code(text: str) -> str:
    """Format a name as inline code, whatever Markdown or HTML it holds."""
    fence, space = _backticks(text, 1), " " * ("`" in text)
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"


def _backticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
