"""Which settings of `eval` apply to a model that is no causal-lm."""

from elm.config.schema.run import EvalConfig
from elm.errors import ConfigError

HARNESS_KEYS = ("include_path", "num_fewshot", "limit", "apply_chat_template")
# The config.yaml of a run of elm 0.1 spells this out.
_STORED_DEFAULTS = {"max_length": 512}


def check_own_metrics(config: EvalConfig, task: str, own_name: str) -> None:
    """`own_name` is what `eval.tasks` may call the metrics of `task`."""
    # `perplexity` is the default, which a run's config.yaml spells out.
    if others := [name for name in config.tasks if name not in ("perplexity", own_name)]:
        raise ConfigError(f"has {others[0]}, and a model for {task} is scored only by `{own_name}`.", "eval.tasks")
    for key in (*HARNESS_KEYS, "max_length"):
        if getattr(config, key) not in (EvalConfig.model_fields[key].default, _STORED_DEFAULTS.get(key)):
            raise ConfigError(f"does nothing for the task {task}. Remove it.", f"eval.{key}")
