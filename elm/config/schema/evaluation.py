"""The `eval` section."""

from pydantic import Field

from elm.config.schema.base import Section


class EvalConfig(Section):
    tasks: tuple[str, ...] = Field(("perplexity",), min_length=1)
    """`perplexity` reads `data.eval`."""
    max_length: int = Field(512, ge=2)
    """Tokens in a window."""
