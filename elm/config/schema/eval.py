"""The `eval` section."""

from typing import Annotated, Literal

from pydantic import Field

from elm.config.schema.base import InputPath, Section


class EvalConfig(Section):
    tasks: tuple[str, ...] = Field(("perplexity",), min_length=1)
    """`perplexity` and `kl` read `data.eval`. Other names are tasks, groups or tags of lm-evaluation-harness.

    A model that is not a causal-lm is scored on `data.eval` by its own task's metrics. By default, so are the rows of
    dpo, kto, orpo, grpo and reward by their objective's, which can also be named here.
    """
    max_length: Annotated[int, Field(ge=2)] | Literal["auto"] = "auto"
    """The window length of `perplexity` and `kl`. `auto` keeps rows whole, and cuts plain text every 512 tokens.

    Other tasks use `inference.max_model_len`.
    """
    include_path: InputPath | None = None
    """A folder of your own lm-eval task files."""
    num_fewshot: int | None = Field(None, ge=0)
    """The number of few-shot examples for lm-eval tasks. By default each task's own."""
    limit: int | None = Field(None, ge=1)
    """Score only this many questions of each lm-eval task."""
    apply_chat_template: bool = False
    """Apply the chat template to the questions of lm-eval tasks."""
