"""The tokenizer keys of a GGUF file, read and written. Both directions give llama.cpp's token ids."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from elm.errors import CheckpointError

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WITH_MARKS = (
    _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each pre-tokenizer, by its steps.
# A step is a regex to split by, `digits`, `bytes` (ByteLevel), or `words` (ByteLevel with GPT-2's regex).
PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_WITH_MARKS, "bytes"): "qwen35",
    (_TEKKEN, "bytes"): "tekken",
    (_O200K, "bytes"): "gpt-4o",
}
ENDS_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>")


Keys = dict[str, Any]
"""A file's keys. `_tokenizer_keys` and `GgufTokenizer.keys` omit the `tokenizer.ggml.` that begins each."""

_ALIASES = {
    "gpt-2": ("olmo", "mpt", "phi-2"),
    "smollm": ("starcoder", "refact", "command-r"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "dbrx", "smaug-bpe"),
    "qwen2": ("deepseek-r1-qwen",),
    "tekken": ("pixtral",),
}
_STEPS = {alias: steps for steps, name in PRE_TOKENIZERS.items() for alias in (name, *_ALIASES.get(name, ()))}
# These begin a text with BOS unless the file says otherwise, and take a word that is in the vocabulary whole.
_LIKE_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3", "tekken", "pixtral")
_ROLE_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
# The keys for further tokens that end a generation.
_STOP_KEYS = ("eot_token_id", "eom_token_id")
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_TEMPLATE = "tokenizer.chat_template"

# llama.cpp hides control tokens, and its parser of Gemma 4's replies must see these.
_MARKERS = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>')


def tokenizer_of(metadata: Keys) -> Tokenizer:
    keys = _tokenizer_keys(metadata)
    if keys["model"] not in ("gpt2", "llama", "gemma4"):
        raise CheckpointError(f"its tokenizer is of the kind {keys['model']}. Set model.tokenizer to the original's.")
    tokenizer = _byte_level(keys) if keys["model"] == "gpt2" else _with_byte_fallback(keys)
    # No key says that Phi-3's markers swallow the space after them. llama.cpp goes by the model's name.
    is_phi3 = bool(re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE))
    added = []
    for token, kind in zip(keys["tokens"], keys["token_type"], strict=True):
        if kind in _ADDED:
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, rstrip=strips, normalized=False, special=kind != TokenType.USER_DEFINED))
    tokenizer.add_tokens(added)
    tokenizer.post_processor = _post_processor(keys)
    return tokenizer


def tokenizer_config_of(metadata: Keys) -> dict[str, Any]:
    keys = _tokenizer_keys(metadata)
    roles = {role: keys["tokens"][keys[key]] for role, key in _ROLE_KEYS.items() if key in keys}
    templates = [
        {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": text}
        for key, text in metadata.items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    ]
    template = templates if len(templates) > 1 else metadata.get(_TEMPLATE)
    return roles | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}


def generation_config_of(metadata: Keys) -> dict[str, Any]:
    keys = _tokenizer_keys(metadata)
    named = [keys[key] for key in ("eos_token_id", *_STOP_KEYS) if key in keys]
    # Many files name only the end of the text, as llama.cpp knows the end of a turn by its text.
    by_text = [index for index, token in enumerate(keys.get("tokens", ())) if token in ENDS_OF_TURN]
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in names.items()}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    return sampling | ({"do_sample": True} if sampling else {}) | {"eos_token_id": list(dict.fromkeys(named + by_text))}


def _tokenizer_keys(metadata: Keys) -> Keys:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def _vocabulary(keys: Keys) -> dict[str, int]:
    return {token: index for index, token in enumerate(keys["tokens"])}


def _listed_merges(keys: Keys) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in keys["merges"])
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _scored_merges(keys: Keys) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, those with the highest score first."""
    ranked = sorted(zip(keys["tokens"], keys["scores"], strict=True), key=lambda entry: -entry[1])
    known = set(keys["tokens"])
    pairs = ((token[:cut], token[cut:]) for token, _ in ranked for cut in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in pairs if left in known and right in known]


def _byte_level(keys: Keys) -> Tokenizer:
    if (name := keys.get("pre", "default")) not in _STEPS:
        raise CheckpointError(f"elm does not know its pre-tokenizer {name!r}. Set model.tokenizer to the original's.")
    tokenizer = Tokenizer(models.BPE(_vocabulary(keys), _listed_merges(keys), ignore_merges=name in _LIKE_LLAMA3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(map(_step, _STEPS[name])))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _step(name: str) -> pre_tokenizers.PreTokenizer:
    if name in ("words", "bytes"):
        return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == "words")
    if name == "digits":
        return pre_tokenizers.Digits(individual_digits=True)
    return pre_tokenizers.Split(Regex(name), "isolated")


def _with_byte_fallback(keys: Keys) -> Tokenizer:
    is_scored = keys["model"] == "llama"
    merges = _scored_merges(keys) if is_scored else _listed_merges(keys)
    tokenizer = Tokenizer(models.BPE(_vocabulary(keys), merges, byte_fallback=True))
    prefixed = is_scored and keys.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefixed, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *[decoders.Strip(" ", 1)] * prefixed]
    )
    return tokenizer


def _post_processor(keys: Keys) -> processors.PostProcessor:
    begins = keys.get("add_bos_token", keys["model"] == "llama" or keys.get("pre") in _LIKE_LLAMA3)
    wanted = {"bos": begins or keys["model"] == "gemma4", "eos": keys.get("add_eos_token")}
    ids = {end: keys[f"{end}_token_id"] for end, is_added in wanted.items() if is_added}
    single = [part for part in ("bos", "$A", "eos") if part in ("$A", *ids)]
    return processors.TemplateProcessing(
        single=single,
        pair=[*single, *("$B" if part == "$A" else part for part in single)],
        special_tokens=[{"id": end, "ids": [index], "tokens": [keys["tokens"][index]]} for end, index in ids.items()],
    )


@dataclass(frozen=True)
class GgufTokenizer:
    tokenizer: Any
    model: dict[str, Any]
    pre_tokenizer: str | None
    """None for a SentencePiece-style vocabulary."""

    @classmethod
    def of(cls, tokenizer: object, architecture: str) -> "GgufTokenizer":
        """Refuse a tokenizer that llama.cpp would not reproduce."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        content = json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
        model = content["model"]
        if model["type"] != "BPE":
            raise CheckpointError(f"The tokenizer is of the kind {model['type']}, but GGUF export takes only BPE.")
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

    def keys(self, vocab_size: int, stops: list[int]) -> Keys:
        """`vocab_size` is the size of the embeddings, and `stops` are the ids that end a generation."""
        tokenizer, merges = self.tokenizer, self.model["merges"]
        by_id = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(vocab_size)]
        added, probe = tokenizer.added_tokens_decoder, tokenizer.encode("a")
        keys = self._special_ids(tokens, stops) | {
            "tokens": tokens,
            "token_type": [self._type(by_id.get(index), added.get(index)) for index in range(vocab_size)],
            "pre": self.pre_tokenizer or "default",
            "add_bos_token": probe[0] == tokenizer.bos_token_id,
            "add_eos_token": probe[-1] == tokenizer.eos_token_id,
        }
        if self.pre_tokenizer:
            model = "gemma4" if self.pre_tokenizer == "gemma4" else "gpt2"
            return keys | {"model": model, "merges": [" ".join(pair) for pair in merges]}
        # SentencePiece joins the pair with the highest score first, and BPE the one that is listed first.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        has_prefix = tokenizer.tokenize("a")[0].startswith("▁")
        return keys | {"model": "llama", "scores": scores, "add_space_prefix": has_prefix}

    def _special_ids(self, tokens: list[str], stops: list[int]) -> Keys:
        ids = {key: getattr(self.tokenizer, f"{role}_id") for role, key in _ROLE_KEYS.items()}
        if not self.tokenizer.bos_token:  # llama.cpp would take a default id, which is an ordinary token here.
            ids["bos_token_id"] = ids["eos_token_id"]
        others = [stop for stop in stops if stop != ids["eos_token_id"] and stop < len(tokens)]
        others.sort(key=lambda stop: tokens[stop] not in ENDS_OF_TURN)
        ids |= zip(_STOP_KEYS, others, strict=False)
        return {key: index for key, index in ids.items() if index is not None and index < len(tokens)}

    def _type(self, token: str | None, added: AddedToken | None) -> TokenType:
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
            return tuple(name for part in inner for name in _steps(part))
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
