"""Configs of Axolotl, LLaMA-Factory and TRL into elm's. Nothing here touches a device or the network."""

from pathlib import Path

from elm.config.convert import axolotl, axolotl_keys, llama_factory, llama_factory_v1, trl
from elm.config.convert.conversion import Conversion, Fate
from elm.config.convert.writing import as_yaml, unsupported_lines
from elm.config.other_tools import AXOLOTL, LLAMA_FACTORY, LLAMA_FACTORY_V1, TRL, tool_of
from elm.config.reading import read_document, read_text
from elm.config.schema.run import RunConfig
from elm.config.validation import validate
from elm.errors import ConfigError

__all__ = ["Conversion", "Fate", "as_yaml", "convert", "unsupported_lines"]

_TABLES = {
    AXOLOTL: axolotl_keys.TABLES,
    LLAMA_FACTORY: llama_factory.TABLES,
    LLAMA_FACTORY_V1: llama_factory_v1.TABLES,
    TRL: trl.TABLES,
}
_TRANSLATORS = {
    AXOLOTL: axolotl.translate,
    LLAMA_FACTORY: llama_factory.translate,
    LLAMA_FACTORY_V1: llama_factory_v1.translate,
}


def convert(path: Path, devices: int | None = None, trainer_type: str | None = None) -> Conversion:
    """`devices` is the count that the original ran on. The result is a valid config."""
    document = read_document(path)
    document.raise_faults()
    if (tool := tool_of(document.tree)) is None:
        raise ConfigError(
            f"{path} is no training config of Axolotl, LLaMA-Factory or TRL, which have base_model or "
            "model_name_or_path at their top level."
        )
    run = Conversion(tool, document, _TABLES[tool])
    if tool == TRL:
        trl.translate(run, devices, trainer_type)
    elif trainer_type:
        raise ConfigError(f"--trainer-type is for TRL's files. {path} is {tool}'s, and decides its own.")
    else:
        _TRANSLATORS[tool](run, devices)
    if run.setting("model.name_or_path") is None:
        run.refuse("base_model" if tool == AXOLOTL else "model_name_or_path", "is not set. Add it to the file.")
    run.finish()
    _check(run, path)
    return run


def _check(run: Conversion, path: Path) -> None:
    """Validate the very text that will be written. Faults get the lines of the original."""
    written = read_text(as_yaml(run), path.with_suffix(".yaml"))
    written.origins = {key: run.document.origin(each.keys[0]) for key, each in run.settings.items() if each.keys}
    written.origins[()] = run.document.origin(())
    try:
        validate(written, RunConfig)
    except ConfigError as error:
        raise ConfigError(f"{path} would give settings that elm refuses:\n{error}") from error
