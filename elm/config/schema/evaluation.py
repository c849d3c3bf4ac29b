"""The `eval` section."""

from pydantic import Field

from elm.config.schema.base import InputPath, Section


class EvalConfig(Section):
    tasks: tuple[str, ...] = Field(("perplexity",), min_length=1)
    """`perplexity` and `kl` read `data.eval`. Other names are tasks, groups or tags of lm-evaluation-harness.

    A model that is no causal-lm is scored on `data.eval` by its own task's metrics.
    """
    max_length: int = Field(512, ge=2)
    """Tokens in a window of `perplexity` and `kl`. Other tasks have `inference.max_model_len`."""
    include_path: InputPath | None = None
    """A folder of your own lm-eval task files."""
    num_fewshot: int | None = Field(None, ge=0)
    """Examples before each question of an lm-eval task, in place of the task's own count."""
    limit: int | None = Field(None, ge=1)
    """Score only this many questions of each lm-eval task."""
    apply_chat_template: bool = False
    """Put the questions of lm-eval tasks through the chat template."""
