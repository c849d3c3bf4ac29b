"""The tokenizer that a GGUF file's keys describe. It gives llama.cpp's ids, so that an adapter works there."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from elm.errors import CheckpointError
from elm.gguf_file.vocabularies import ENDS_OF_TURN, PRE_TOKENIZERS

Keys = dict[str, Any]
"""Without `tokenizer.ggml.` before each."""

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
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_TEMPLATE = "tokenizer.chat_template"


def tokenizer_of(metadata: dict[str, Any]) -> Tokenizer:
    keys = _own(metadata)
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
    tokenizer.post_processor = _around_each_text(keys)
    return tokenizer


def tokenizer_config_of(metadata: dict[str, Any]) -> dict[str, Any]:
    keys = _own(metadata)
    roles = {role: keys["tokens"][keys[f"{key}_token_id"]] for role, key in _ROLES.items() if f"{key}_token_id" in keys}
    templates = [
        {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": text}
        for key, text in metadata.items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    ]
    template = templates if len(templates) > 1 else metadata.get(_TEMPLATE)
    return roles | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}


def generation_config_of(metadata: dict[str, Any]) -> dict[str, Any]:
    keys = _own(metadata)
    named = [keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys]
    # Many files name only the end of the text, as llama.cpp knows the end of a turn by its spelling.
    spelled = [index for index, token in enumerate(keys.get("tokens", ())) if token in ENDS_OF_TURN]
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    sampling = {name: metadata.get(f"general.sampling.{key}") for name, key in names.items()}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    return sampling | ({"do_sample": True} if sampling else {}) | {"eos_token_id": list(dict.fromkeys(named + spelled))}


def _own(metadata: dict[str, Any]) -> Keys:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def _vocabulary(keys: Keys) -> dict[str, int]:
    return {token: index for index, token in enumerate(keys["tokens"])}


def _listed_merges(keys: Keys) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in keys["merges"])
    return [(merge[:at], merge[at + 1 :]) for merge, at in cuts]


def _scored_merges(keys: Keys) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, those with the highest score first."""
    ranked = sorted(zip(keys["tokens"], keys["scores"], strict=True), key=lambda entry: -entry[1])
    known = set(keys["tokens"])
    pairs = ((token[:at], token[at:]) for token, _ in ranked for at in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in pairs if left in known and right in known]


def _byte_level(keys: Keys) -> Tokenizer:
    if (name := keys.get("pre", "default")) not in _STEPS:
        raise CheckpointError(
            f"its pre-tokenizer is {name!r}, which elm does not know. Set model.tokenizer to the original's."
        )
    tokenizer = Tokenizer(models.BPE(_vocabulary(keys), _listed_merges(keys), ignore_merges=name in _LIKE_LLAMA3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(map(_step, _STEPS[name])))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _step(name: str) -> Any:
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


def _around_each_text(keys: Keys) -> Any:
    begins = keys.get("add_bos_token", keys["model"] == "llama" or keys.get("pre") in _LIKE_LLAMA3)
    wanted = {"bos": begins or keys["model"] == "gemma4", "eos": keys.get("add_eos_token")}
    ids = {end: keys[f"{end}_token_id"] for end, is_added in wanted.items() if is_added}
    single = [part for part in ("bos", "$A", "eos") if part in ("$A", *ids)]
    return processors.TemplateProcessing(
        single=single,
        pair=[*single, *("$B" if part == "$A" else part for part in single)],
        special_tokens=[{"id": end, "ids": [index], "tokens": [keys["tokens"][index]]} for end, index in ids.items()],
    )
