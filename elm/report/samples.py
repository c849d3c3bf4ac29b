"""The values of rows and samples as text to show."""

import json
from typing import Any


def as_text(value: Any) -> str:
    """Write a conversation as a line for each turn, and any other value that is not text as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return "\n".join(f"{turn['role']}: {as_text(turn.get('content') or turn.get('tool_calls'))}" for turn in value)
    return json.dumps(value, ensure_ascii=False, default=str)
