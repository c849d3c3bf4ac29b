"""The `model` and `loader` sections."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import PositiveInt, field_validator

from elm.config.schema.base import DType, InputPath, Section, word

Task = Literal[
    "causal-lm",
    "sequence-classification",
    "seq2seq",
    "embedding",
    "image-text-to-text",
    "image-classification",
    "speech-to-text",
    "token-classification",
    "question-answering",
]

TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# transformers' old and new names for the special tokens that have no role.
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


class ModelConfig(Section):
    name_or_path: InputPath
    """A hub id, a model's folder, a GGUF file, or a run's `checkpoints/STEP`."""
    checkpoint: InputPath | None = None
    """A `checkpoints/STEP` of a run that began with this model. Naming one as the model or the config sets it."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    tokenizer: InputPath | None = None
    """A hub id or folder to take the tokenizer from, in place of the model's own."""
    chat_template: InputPath | None = None
    """`chatml`, `llama3` or a Jinja file, in place of the tokenizer's own. Exports keep it."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables handed to the chat template."""
    added_tokens: tuple[str, ...] = ()
    """New tokens. The table grows, and their rows train, under LoRA too."""
    special_tokens: dict[str, str | tuple[str, ...]] = {}
    """Tokens by role, such as `{pad_token: "<pad>"}`. Those that the tokenizer lacks are added."""
    config_overrides: dict[str, Any] = {}
    """Values that replace those of `config.json`. Exports keep them."""
    processor_overrides: dict[str, Any] = {}
    """Settings of the image processor, such as `{do_image_splitting: false}`. Exports keep them."""
    task: Annotated[Literal["auto", Task], word()] = "auto"
    """What the model is built for. `auto` reads it from `config.json`."""
    num_labels: PositiveInt | None = None
    """Build a classifier with so many outputs; 1 gives a reward model. A head of another size is made new."""
    adapter: InputPath | None = None
    """A PEFT LoRA folder or hub id."""
    from_scratch: bool = False
    """Random weights in the checkpoint's architecture."""

    @field_validator("added_tokens")
    @classmethod
    def _are_distinct(cls, tokens: tuple[str, ...]) -> tuple[str, ...]:
        if "" in tokens:
            raise ValueError("has an empty token.")
        if repeated := [token for token, count in Counter(tokens).items() if count > 1]:
            raise ValueError(f"has {repeated[0]!r} twice.")
        return tokens

    @field_validator("special_tokens")
    @classmethod
    def _have_roles(cls, tokens: dict[str, Any]) -> dict[str, Any]:
        for role, value in tokens.items():
            if role not in (*TOKEN_ROLES, *TOKEN_LISTS):
                raise ValueError(f"has the role {role}. The roles are {', '.join((*TOKEN_ROLES, *TOKEN_LISTS))}.")
            if isinstance(value, str) != (role in TOKEN_ROLES):
                raise ValueError(f"needs {'one token' if role in TOKEN_ROLES else 'a list of tokens'} for {role}.")
            if "" in ([value] if isinstance(value, str) else value):
                raise ValueError(f"has an empty token for {role}.")
        return tokens


class LoaderConfig(Section):
    dtype: DType = "auto"
    """The type of the arithmetic. `auto` is bf16 where the hardware has units for it, else fp32."""
    param_dtype: DType = "auto"
    """The type that weights are stored in. `auto` is fp32 for weights that train, else `dtype`.

    Outside training, if `dtype` is `auto` too, a bf16 checkpoint stays bf16 on any CPU.
    """
    precision: Annotated[Literal["default", "high", "highest"], word(fastest="default")] = "default"
    """How exactly accelerators multiply fp32 matrices."""
    attention: Annotated[Literal["auto", "vanilla", "flash"], word()] = "auto"
    """`flash` needs memory linear in the length; `vanilla` builds the whole score matrix."""
