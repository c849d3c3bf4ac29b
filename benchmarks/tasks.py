"""Prompts for editing, extraction, JSON and chat, made of the shared data sets and Python's standard library.

Each function yields tasks in a fixed order. The benchmark takes the first `REPORTED`, and the
speculation policy was tuned on later ones.
"""

import ast
import json
import random
import re
import sysconfig
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import shared_file

REPORTED = 6
MODULES = ("shutil", "textwrap", "calendar", "statistics", "ipaddress", "posixpath", "base64", "gettext", "mimetypes")


class Task(NamedTuple):
    prompt: str
    schema: dict[str, Any] | None = None


def editing() -> Iterator[Task]:
    """Changes to functions, and corrections of prose."""
    requests = (
        "Add type hints to this function.",
        "Rename the parameter `{}` to `value` in this function.",
        "Add a check that raises a ValueError if `{}` is None to this function.",
    )
    for request, (source, name), text in zip(cycle(requests), _functions(), _answers(), strict=False):
        yield Task(f"{request.format(name)} Reply with the whole function.\n\n```python\n{source}\n```")
        yield Task(f"Correct the spelling mistakes in this text, and change nothing else.\n\n{_with_typos(text)}")


def extraction() -> Iterator[Task]:
    requests = (
        "Quote every sentence of this text that mentions a year.",
        "List the events in this text with their dates, one on each line.",
        "Extract the three most important sentences of this text.",
    )
    for request, text in zip(cycle(requests), _paragraphs(), strict=False):
        yield Task(f"{text}\n\n{request}")


def structured() -> Iterator[Task]:
    """Records from an article, and the arguments of a tool call from a conversation, each with its JSON schema."""
    text = {"type": "string"}
    events = {"type": "array", "items": _object(year={"type": "integer"}, description=text), "maxItems": 4}
    record = _object(subject=text, people={"type": "array", "items": text, "maxItems": 4}, events=events)
    for paragraph, (turns, tool) in zip(_paragraphs(start=1), _calls(), strict=False):
        yield Task(f"{paragraph}\n\nDescribe this text as JSON with this schema: {json.dumps(record)}", record)
        schema = _object(name={"const": tool["name"]}, arguments=tool["parameters"] | {"additionalProperties": False})
        yield Task(f"{turns}\n\nWrite the call of this function as JSON: {json.dumps(tool)}", schema)


def chat() -> Iterator[Task]:
    return (Task(row["instruction"]) for row in _alpaca() if not row["input"] and len(row["output"]) > 600)


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _alpaca() -> list[dict[str, str]]:
    return json.loads(shared_file("data/alpaca_en.json").read_text())


def _answers() -> Iterator[str]:
    return (row["output"] for row in _alpaca() if 500 < len(row["output"]) < 900 and "```" not in row["output"])


def _with_typos(text: str) -> str:
    """Swap two letters in one long word of eight."""
    draw = random.Random(0).random
    return re.sub(
        r"\b([a-z]{2})([a-z])([a-z])(?=[a-z]{2})", lambda m: m[1] + m[3] + m[2] if draw() < 1 / 8 else m[0], text
    )


def _functions() -> Iterator[tuple[str, str]]:
    """Yield functions of 15 to 25 lines with their first parameter, from each module in turn."""
    found = []
    for module in MODULES:
        source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text()
        nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef) and node.args.args]
        texts = [(ast.get_source_segment(source, node) or "", node.args.args[0].arg) for node in nodes]
        found += enumerate(pair for pair in texts if 15 <= len(pair[0].splitlines()) <= 25)
    return (pair for _, pair in sorted(found, key=lambda entry: entry[0]))


def _paragraphs(start: int = 0) -> list[str]:
    """Return every other paragraph that mentions a year, without WikiText's spaces around punctuation."""
    lines = shared_file("data/wikitext2_test.txt").read_text().splitlines()
    kept = [line for line in lines if 400 < len(line) < 1400 and re.search(r" (1\d|20)\d\d ", line)]
    return [re.sub(r" @(.)@ | ([,.;:)]|'s)|(\() ", r"\1\2\3", line).strip() for line in kept[start::2]]


def _calls() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each conversation up to its first call, with the tool that it calls."""
    for row in json.loads(shared_file("data/tool_calls.json").read_text()):
        roles = [turn["from"] for turn in row["conversations"]]
        if "function_call" in roles:
            *before, call = row["conversations"][: roles.index("function_call") + 1]
            tool = next(tool for tool in json.loads(row["tools"]) if tool["name"] == json.loads(call["value"])["name"])
            if tool["parameters"].get("properties"):
                yield "\n".join(f"{turn['from']}: {turn['value']}" for turn in before), tool
