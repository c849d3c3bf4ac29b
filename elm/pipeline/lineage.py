"""The part of an exported model's card that tells how its pipeline made it. It may be published."""

from collections.abc import Mapping
from typing import Any

from elm.config.pipeline import Stage, ancestors
from elm.pipeline.settings import Settings

# Addresses and prompts may be private.
_PRIVATE = {"base_url", "extra_body", "json_schema", "structured_outputs", "chat_template_kwargs"}
_PRIVATE |= {"system", "prompt", "prompt_format", "no_input_format"}


def lineage(stage: Stage, stages: list[Stage], settings: Mapping[str, Settings], figures: Mapping[str, Any]) -> str:
    """Describe the stage and all that it depends on, with their `named_settings` and their metrics."""
    from elm.runs.card import inline_code, yaml_block

    text, needed = "\n## Lineage\n\nThese stages of a pipeline made the model, in order.\n", ancestors(stage, stages)
    for other in (*(other for other in stages if other.name in needed), stage):
        name, inputs = other.name, " and ".join(map(inline_code, other.inputs))
        text += f"\n### {inline_code(name)}: {other.kind}{f', from {inputs}' if inputs else ''}\n\n"
        shown = {key: value for key, value in settings[name].items() if not {"run", *_PRIVATE} & {*key.split(".")}}
        text += yaml_block(shown)
        if values := {metric: value for metric, value in figures.get(name, {}).items() if value is not None}:
            text += "\n" + ", ".join(f"{inline_code(metric)} {value:,.6g}" for metric, value in values.items()) + "\n"
    return text
