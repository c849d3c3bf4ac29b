"""The `inference` section."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt, SecretStr, ValidationInfo, field_validator

from elm.config.interpolation import EnvironmentSecret
from elm.config.schema.base import InputPath, Section, word


def _origin(text: str) -> str:
    """Normalize an origin as browsers do: lower case, with no path and no default port."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|([a-z][a-z0-9+.-]*://)?([\w.-]+|\[[\da-f:.]+\])(:\d+)?", origin):
        raise ValueError("must be an origin such as http://localhost:3000, a host name, or `*`.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


class SpeculationConfig(Section):
    method: Annotated[Literal["auto", "ngram"], word()] = "auto"
    """`ngram` looks draft tokens up in the text so far. `auto` does that unless there is a `draft_model`."""
    tokens: Annotated[int, Field(ge=1, le=16)] | None = None
    """The most draft tokens for a sequence in one step. By default 15, or 3 with a draft model or a recurrent state."""
    draft_model: InputPath | None = None
    """A smaller model with the same tokenizer, which drafts `tokens` tokens in each step."""

    @field_validator("draft_model")
    @classmethod
    def _suits_method(cls, model: str | None, info: ValidationInfo) -> str | None:
        if model is not None and info.data.get("method") == "ngram":
            raise ValueError("is not used by the method ngram. Remove one.")
        return model


class InferenceConfig(Section):
    max_model_len: PositiveInt | None = None
    """The most prompt and output tokens in one request. By default the model's context length, capped by memory."""
    max_num_seqs: PositiveInt | None = None
    """The most sequences that run at once. By default 32, or for generation on an accelerator up to 256."""
    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in one step. A longer prompt takes several steps. By default 256 on a CPU and 2048 elsewhere."""
    page_size: PositiveInt | None = None
    """The tokens in one page of the KV cache. By default 16, or 64 on Ampere and Ada unless `num_pages` is set."""
    hbm_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """The KV cache's largest share of the memory that the model leaves. By default 0.25 on a CPU, else 0.95."""
    num_pages: PositiveInt | None = None
    """The exact number of pages in the KV cache. It replaces `hbm_utilization`."""
    enable_prefix_caching: bool = True
    """Reuse the KV cache between prompts that have a common prefix."""
    extra_stops: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Stop strings that are added to every request."""
    speculation: SpeculationConfig | None = SpeculationConfig()
    """Speculative decoding, which does not change the output. null turns it off."""
    decode_steps: Annotated[int, Field(ge=1, le=64)] | None = None
    """The most steps that run before the host reads their tokens. By default up to 8 on a CPU, and 2 elsewhere."""
    adapters: dict[Annotated[str, Field(min_length=1)], InputPath] = {}
    """LoRA adapters by name, each a PEFT folder or a hub id. A request's `model` picks one, or the base."""
    served_model_name: str | None = None
    """The model name that clients use. By default `model.name_or_path`."""
    api_key: SecretStr | None = None
    """The bearer token that the server requires. By default `ELM_API_KEY`. Saved configs hold only a reference."""
    allowed_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = ()
    """Web origins that may call the server, and host names by which a proxy may reach it on loopback. `*` is any."""
    max_queued_requests: PositiveInt = 1024
    """The most sequences that may wait beside the running ones. Beyond that the server answers 429."""

    @property
    def seqs(self) -> int:
        """`max_num_seqs`, or its default on a CPU."""
        return self.max_num_seqs or 32

    @field_validator("extra_stops", mode="before")
    @classmethod
    def _one_or_many(cls, stops: object) -> object:
        return () if stops is None else (stops,) if isinstance(stops, str) else stops

    @field_validator("decode_steps")
    @classmethod
    def _suits_speculation(cls, steps: int | None, info: ValidationInfo) -> int | None:
        if (steps or 1) > 1 and (speculation := info.data.get("speculation")) and speculation.draft_model:
            raise ValueError("must be 1 with a draft model, which must read each step's tokens. Keep one.")
        return steps

    @field_validator("api_key")
    @classmethod
    def _is_not_blank(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not isinstance(key, EnvironmentSecret) and not key.get_secret_value().strip():
            raise ValueError("is empty. Give a key, or null for none.")
        return key
