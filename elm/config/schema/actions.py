"""The `actions` list, which `elm run` carries out."""

from typing import Literal, Self

from pydantic import Field, model_validator

from elm.config.schema.base import OutputPath, Section


class EvalAction(Section):
    tasks: tuple[str, ...] | None = None
    """In place of `eval.tasks`."""
    num_fewshot: int | None = Field(None, ge=0)
    """In place of `eval.num_fewshot`."""
    output_path: OutputPath | None = None
    """A new file for the scores, as JSON."""


class ServeAction(Section):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on."""
    no_auth: bool = False
    """Serve beyond loopback with no API key."""


class Action(Section):
    to_yaml: OutputPath | None = None
    """Save the resolved config in this file."""
    to_json: OutputPath | None = None
    """The same, as JSON."""
    eval: EvalAction | None = None
    """Score the model."""
    serve: ServeAction | None = None
    """Serve the model until stopped."""

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("must be exactly one action.")
        return self


Actions = tuple[Literal["validate", "print", "dump_config", "train"] | Action, ...]
