"""A query and a document through a reranker's chat template, as sentence-transformers renders them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from elm.data import Chat
from elm.data.chat.replies import shared_length
from elm.errors import CheckpointError, RequestError
from elm.models.description import Description
from elm.models.sentence_transformers import PairSettings

_PROBES = "first probe", "second probe"


@dataclass(frozen=True)
class PairTemplate:
    tokenizer: Any
    prompt: str
    """It is the system message."""
    variables: Mapping[str, Any]
    takes_parts: bool = False

    @classmethod
    def find(cls, chat: Chat, settings: PairSettings, *, required: bool) -> Self | None:
        """None for a model that reads the two texts as the tokenizer joins them.

        A template for chats may render any role, so unless it is `required`, it must name these two.
        """
        text = str(chat.tokenizer.chat_template).replace("'", '"')
        names_roles = '"query"' in text and '"document"' in text
        if chat.has_template and (required or (settings.uses_template is None and names_roles)):
            plain = cls(chat.tokenizer, settings.prompt, {**settings.template_kwargs, **chat.template_kwargs})
            for template in (plain, replace(plain, takes_parts=True)):
                with suppress(RequestError):
                    if all(probe in template._render(*_PROBES) for probe in _PROBES):
                        return template
        if required:
            raise CheckpointError(
                "This reranker needs a chat template that renders the roles query and document. "
                "Set model.chat_template to its own."
            )
        return None

    def ids(self, query: str, document: str) -> list[int]:
        return self.tokenizer.encode(self._render(query, document), add_special_tokens=False, verbose=False)

    def cut(self, ids: list[int], length: int) -> list[int]:
        """The template's end stays, since the score is read there."""
        ends = [self.ids(text, text)[::-1] for text in ("0", "1 2 3 4")]
        kept = min(shared_length(*ends), length)
        return ids[: length - kept] + ids[len(ids) - kept :]

    def _render(self, query: str, document: str) -> str:
        texts = ({"system": self.prompt} if self.prompt else {}) | {"query": query, "document": document}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.takes_parts else text}
            for role, text in texts.items()
        ]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **self.variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"The chat template failed: {str(error).rstrip('.')}.", "query") from error


def require_plain_pairs(chat: Chat, description: Description) -> None:
    """Rows of `text` and `text_pair` are trained and scored as the tokenizer joins them, and in no other form."""
    if description.task != "sequence-classification" or len(description.labels) != 1:
        return
    settings = PairSettings.read(description.repository)
    template = PairTemplate.find(chat, settings, required=bool(settings.uses_template))
    if template or settings.prompt or settings.lower_case:
        form = "a chat template" if template else "a default prompt" if settings.prompt else "do_lower_case"
        raise CheckpointError(
            f"The cross-encoder {description.repository.name} reads its pairs with {form}. "
            "elm can rerank with it, but cannot train or evaluate it."
        )
