"""Read a reply's text as the server does, in pieces."""

import random

from elm.infer.requests.reply_syntax import CONTENT, REASONING
from elm.serve.reply_reader import ReplyReader, Text
from elm.serve.tool_calls import Call

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "object"}}
PROPERTIES = {name: schema | {"description": name} for name, schema in PROPERTIES.items()}
WEATHER = {"name": "get_weather", "description": "Forecast", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": WEATHER}]


def splits(text):
    """Whole, by characters, and at random."""
    chance = random.Random(0)
    yield [text]
    yield list(text)
    for _ in range(5):
        cuts = sorted(chance.choices(range(len(text) + 1), k=len(text) // 6))
        yield [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def read(syntax, pieces, prompt="", tools=TOOLS, begun=None, is_cut=False, **options):
    """The reasoning, the content, and each call's name and arguments."""
    reader = ReplyReader(syntax, syntax.opening(prompt, begun), tools, **options)
    parts = [part for piece in pieces for part in reader.feed(piece)] + reader.finish(is_cut=is_cut)
    texts = ("".join(p.text for p in parts if isinstance(p, Text) and p.field == kind) for kind in (REASONING, CONTENT))
    return *texts, [(part.name, part.arguments) for part in parts if isinstance(part, Call)]
