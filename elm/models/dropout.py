"""The dropout rates of a `config.json`, for `trainer.dropout`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from elm.console import notice_once
from elm.errors import ConfigError
from elm.models.config_json import config_fields, with_defaults
from elm.models.description import Description
from elm.ops.runtime import DropoutRates

_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
# This rate belongs to the head of a task that elm does not have.
_OTHER_TASKS = {"summary_first_dropout"}


def dropout_rates(description: Description) -> DropoutRates:
    config, name = with_defaults(description.config), description.checkpoint.name
    keys = {site: (key,) if isinstance(key, str) else key for site, key in description.family.dropout.items()}
    rates = {}
    for site, site_keys in keys.items():
        if (key := next((key for key in site_keys if config.get(key) is not None), None)) is None:
            continue
        if not isinstance(rate := config[key], int | float) or not 0 <= rate < 1:
            raise ConfigError(f"needs rates from 0 to below 1, but {name} has {key}={rate}.", "trainer.dropout")
        rates[site] = float(rate)
    _refuse_others(description, config, {key for site_keys in keys.values() for key in site_keys})
    if not any(rates.values()):
        notice_once(f"trainer.dropout has no effect, as all rates of {name} are 0. model.config_overrides sets them.")
    return DropoutRates(**rates)


def _refuse_others(description: Description, config: Mapping[str, Any], applied: set[str]) -> None:
    name, fields = description.checkpoint.name, config_fields(description.family)
    if description.wrapper and description.vision:
        config = {**config, "vision_config": with_defaults(description.checkpoint.config)["vision_config"]}
    others = {key: rate for key, rate in _rates_in(config) if key not in applied | _OTHER_TASKS}
    stray = [key for key in others if fields and "." not in key and key not in fields]
    if stray:
        notice_once(
            f"{name} sets {', '.join(stray)}, which {config['model_type']} does not have, here or in transformers."
        )
    if key := next((key for key in others if key not in stray), None):
        remedy = "Turn trainer.dropout off" if "." in key else f"Set model.config_overrides.{key}=0 to train without it"
        raise ConfigError(f"cannot apply {key}={others[key]} of {name}. {remedy}.", "trainer.dropout")


def _rates_in(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in config.items():
        if isinstance(value, dict) and str(key).endswith("_config"):
            yield from _rates_in(value, f"{prefix}{key}.")
        elif _RATE.search(key) and isinstance(value, int | float) and value:
            yield prefix + key, value
