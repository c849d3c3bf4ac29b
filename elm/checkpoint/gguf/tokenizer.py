"""A transformers tokenizer in GGUF's terms. llama.cpp builds its own from them, so only the kinds it has will do."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from elm.errors import CheckpointError
from elm.gguf_file.vocabularies import ENDS_OF_TURN, PRE_TOKENIZERS

# llama.cpp hides control tokens, and its parser of Gemma 4's replies must see these.
_MARKERS = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>')


@dataclass(frozen=True)
class GgufTokenizer:
    tokenizer: Any
    model: dict[str, Any]
    pre_tokenizer: str | None
    """None for a SentencePiece-style vocabulary."""

    @classmethod
    def of(cls, tokenizer: Any, architecture: str) -> "GgufTokenizer":
        """Refuses a tokenizer that llama.cpp would not reproduce."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        content = json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
        model = content["model"]
        if model["type"] != "BPE":
            raise CheckpointError(f"The tokenizer is of the kind {model['type']}, and GGUF export takes only BPE.")
        steps = _steps(content["pre_tokenizer"])
        if model["byte_fallback"] and set(steps) <= {"Metaspace", "spaces"}:
            return cls(tokenizer, model, "gemma4" if architecture == "gemma4" else None)
        if steps not in PRE_TOKENIZERS:
            raise CheckpointError(
                "The tokenizer's pre-tokenizer is not one that elm can name for llama.cpp, so a GGUF file "
                f"would give other token ids. These are known: {', '.join(PRE_TOKENIZERS.values())}."
            )
        name = PRE_TOKENIZERS[steps]
        # These two split text alike, but llama-bpe implies `ignore_merges`.
        return cls(tokenizer, model, "dbrx" if name == "llama-bpe" and not model["ignore_merges"] else name)

    def write(self, writer: GGUFWriter, rows: int, stops: list[int]) -> None:
        """`rows` is the size of the embedding table, and `stops` are the ids that end a generation."""
        tokenizer = self.tokenizer
        by_id = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
        added = tokenizer.added_tokens_decoder
        writer.add_token_list(tokens)
        writer.add_token_types([self._type(by_id.get(index), added.get(index)) for index in range(rows)])
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        if self.pre_tokenizer:
            writer.add_tokenizer_model("gemma4" if self.pre_tokenizer == "gemma4" else "gpt2")
            writer.add_token_merges([" ".join(pair) for pair in self.model["merges"]])
        else:
            writer.add_tokenizer_model("llama")
            # SentencePiece joins the pair with the highest score first, and BPE the one that is listed first.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.model["merges"])))}
            writer.add_token_scores([-float(ranks.get(token, len(self.model["merges"]))) for token in tokens])
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        self._write_special_tokens(writer, tokens, stops)
        if isinstance(template := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
        elif template:
            writer.add_chat_template(template)

    def _write_special_tokens(self, writer: GGUFWriter, tokens: list[str], stops: list[int]) -> None:
        tokenizer = self.tokenizer
        other_stops = [stop for stop in stops if stop != tokenizer.eos_token_id and stop < len(tokens)]
        other_stops.sort(key=lambda stop: tokens[stop] not in ENDS_OF_TURN)
        for add, index in (
            # Without one, llama.cpp takes a default id for BOS, which is an ordinary token here.
            (writer.add_bos_token_id, tokenizer.bos_token_id if tokenizer.bos_token else tokenizer.eos_token_id),
            (writer.add_eos_token_id, tokenizer.eos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False),
        ):
            if index is not None and index < len(tokens):
                add(index)
        probe = tokenizer.encode("a")
        writer.add_add_bos_token(probe[0] == tokenizer.bos_token_id)
        writer.add_add_eos_token(probe[-1] == tokenizer.eos_token_id)

    def _type(self, token: str | None, added: Any) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if added is not None:
            is_marker = self.pre_tokenizer == "gemma4" and _MARKERS.fullmatch(token)
            return TokenType.CONTROL if added.special and not is_marker else TokenType.USER_DEFINED
        is_byte = self.model["byte_fallback"] and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        return TokenType.BYTE if is_byte else TokenType.NORMAL


def _steps(step: dict[str, Any] | None) -> tuple[str, ...]:
    match step:
        case None:
            return ()
        case {"type": "Sequence", "pretokenizers": inner}:
            return tuple(name for each in inner for name in _steps(each))
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": cuts}:
            return ("words" if cuts else "bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return (pattern,)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return (pattern,)
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}:
            return ("spaces",)  # Gemma's, whose normalizer has replaced them all.
    return (step["type"],)
