"""What a PEFT `adapter_config.json` asks for. Each key is honoured, is known to change nothing, or is refused."""

import json
import re
from typing import Any

from elm.console import notice_once
from elm.errors import CheckpointError
from elm.hub import Repository

CONFIG_FILE = "adapter_config.json"
_HONOURED = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_HONOURED |= {"use_dora", "trainable_token_indices", "target_parameters"}
# These chose what was trained. elm reads that from the adapter's tensors instead.
_SHOWN_BY_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying"),
}
# Notes, options of training, and the parameters of features that another key turns on.
_INERT = {
    *("auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "unsloth_fixed"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "init_lora_weights"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Variants that compute something other than `weight + scale * b @ a`.
_VARIANTS = {
    *("use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("megatron_config", "arrow_config", "velora_config", "monteclora_config", "kasa_config"),
}
# Other initializations, such as PiSSA, subtract the initial adapter from the base's weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


def read_adapter_config(repository: Repository) -> dict[str, Any]:
    name, config = repository.name, repository.read_json(CONFIG_FILE)
    if not isinstance(config, dict):
        raise CheckpointError(f"{name}/{CONFIG_FILE} must hold a mapping.")
    if config.get("peft_type") != "LORA":
        raise CheckpointError(f"{name} is a {config.get('peft_type')} adapter, and elm reads only LORA.")
    if (start := config.get("init_lora_weights")) not in _PLAIN_INITS:
        raise CheckpointError(
            f"{name} sets init_lora_weights to {json.dumps(start)}, so it may belong on other weights than its "
            "base's. Merge it with PEFT first, or save it there with path_initial_model_for_weight_conversion."
        )
    others = sorted(config.keys() - _HONOURED - _SHOWN_BY_TENSORS - _INERT)
    if used := [key for key in others if config[key]]:
        raise CheckpointError(f"{name} sets {used[0]}, which elm cannot honour. Merge it with PEFT first.")
    if unknown := [key for key in others if key not in _VARIANTS and config[key] is not None]:
        notice_once(f"{name} has settings that elm does not know, and takes to be off: {', '.join(unknown)}.")
    _check_sizes(name, config)
    _check_lists(name, config)
    return config


def _check_sizes(name: str, config: dict[str, Any]) -> None:
    for key, patterns, kind in (("r", "rank_pattern", int), ("lora_alpha", "alpha_pattern", int | float)):
        by_pattern = config.get(patterns) or {}
        values = [config.get(key), *by_pattern.values()] if isinstance(by_pattern, dict) else [None]
        if not all(isinstance(value, kind) and value > 0 for value in values):  # type: ignore[operator]
            raise CheckpointError(f"{name}/{CONFIG_FILE} needs numbers above 0 for {key} and in {patterns}.")
        for pattern in by_pattern:
            try:
                re.compile(pattern)
            except re.error as error:
                raise CheckpointError(f"{name}: {pattern} in {patterns} is not a regular expression.") from error


def _check_lists(name: str, config: dict[str, Any]) -> None:
    for key in ("target_parameters", "modules_to_save"):
        if not isinstance(paths := config.get(key) or [], list) or not all(isinstance(path, str) for path in paths):
            raise CheckpointError(f"{name}/{CONFIG_FILE} needs a list of paths for {key}.")
    indices = config.get("trainable_token_indices") or []
    for ids in indices.values() if isinstance(indices, dict) else [indices]:
        are_ids = isinstance(ids, list) and all(isinstance(each, int) and each >= 0 for each in ids)
        if not are_ids or len(set(ids)) < len(ids):
            raise CheckpointError(f"{name}/{CONFIG_FILE} needs distinct token ids in trainable_token_indices.")


def rank_and_scale(config: dict[str, Any], path: str | None = None) -> tuple[int, float]:
    """Of the layer at `path`, or with None of those that no pattern names."""

    def setting(key: str, patterns: str) -> Any:
        by_pattern = (config.get(patterns) or {}).items() if path else ()
        return next((value for each, value in by_pattern if re.match(rf"(.*\.)?({each})$", path or "")), config[key])

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    return rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)
