"""The part of an exported model's card that tells how its pipeline made it. It may be published."""

from collections.abc import Mapping
from typing import Any

from elm.config.pipeline import Stage
from elm.pipeline.settings import Settings

# Addresses and prompts may be private.
_PRIVATE = {"base_url", "extra_body", "system", "prompt", "json_schema", "structured_outputs", "prompt_format"}


def lineage(
    stage: Stage, stages: Mapping[str, Stage], settings: Mapping[str, Settings], figures: Mapping[str, Any]
) -> str:
    """Describe the stage and all that it depends on, with their `named_settings` and their metrics."""
    from elm.runs.card import inline_code, yaml_block

    needed = [stage.name]
    for name in needed:
        needed += [other for other in stages[name].inputs if other not in needed]
    text = "\n## Lineage\n\nThese stages of a pipeline made the model, in order.\n"
    for name in (name for name in stages if name in needed):
        inputs = " and ".join(map(inline_code, stages[name].inputs))
        text += f"\n### {inline_code(name)}: {stages[name].kind}{f', from {inputs}' if inputs else ''}\n\n"
        shown = {key: value for key, value in settings[name].items() if not {"run", *_PRIVATE} & {*key.split(".")}}
        text += yaml_block(shown)
        if values := {metric: value for metric, value in figures.get(name, {}).items() if value is not None}:
            text += "\n" + ", ".join(f"{inline_code(metric)} {value:,.6g}" for metric, value in values.items()) + "\n"
    return text
