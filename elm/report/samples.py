"""The values of rows and samples as text to show."""

import json
from typing import Any

_KEPT_CHARACTERS = 500


def as_text(value: Any) -> str:
    """Write a conversation as a line for each turn, and any other value that is not text as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return "\n".join(f"{turn['role']}: {as_text(turn.get('content') or turn.get('tool_calls'))}" for turn in value)
    return json.dumps(value, ensure_ascii=False, default=str)


def shortened(value: Any) -> Any:
    """Cut the middle out of each long text in the value."""
    if isinstance(value, dict):
        return {key: shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(shortened, value))
    is_long = isinstance(value, str) and len(value) > 3 * _KEPT_CHARACTERS
    return f"{value[:_KEPT_CHARACTERS]} […] {value[-_KEPT_CHARACTERS:]}" if is_long else value
