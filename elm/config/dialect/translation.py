"""The rewriting itself. It leaves a config in elm's own spelling as it is."""

from elm.config.dialect import keys
from elm.config.dialect.actions import translate_actions
from elm.config.dialect.editing import give, move, peek, refuse_rest, take, word
from elm.config.dialect.mixture import translate_mixture
from elm.config.dialect.objectives import translate_objective
from elm.config.document import Document, parse_key
from elm.config.faults import suggestion
from elm.console import notice_once


def translate(document: Document) -> Document:
    unwrap(document)
    _drop_idle_keys(document)
    translate_objective(document)
    for source, key in keys.RENAMED.items():
        move(document, source, key)
    for section in keys.MODELS:
        extra = f"{section}.extra_kwargs"
        move(document, f"{extra}.num_labels", f"{section}.num_labels")
        refuse_rest(document, extra, take(document, extra), ["num_labels", "trust_remote_code"])
        if (task := word(peek(document, f"{section}.task")).replace("_", "-")) in keys.TASKS:
            document.tree[section]["task"] = keys.TASKS[task]
    if peek(document, "trainer.scheduler") is not None and word(peek(document, "trainer.scheduler")) == "none":
        document.tree["trainer"]["scheduler"] = "constant"
    do_eval = take(document, "trainer.do_eval")
    if do_eval is not None and (word(do_eval) == "true") != (peek(document, "data.eval") is not None):
        notice_once("trainer.do_eval has no effect: elm evaluates when it has data to evaluate on.")
    _translate_base_config(document)
    _translate_quantization(document)
    translate_mixture(document)
    return document


def is_nested_dialect(key: str) -> bool:
    """Whether an override of `key` belongs in the file before that is translated."""
    return key.startswith(keys.NESTED)


def unwrap(document: Document) -> None:
    for wrapper in keys.WRAPPERS:
        if isinstance(document.tree.get(wrapper), dict):
            for name, value in take(document, wrapper).items():
                give(document, name, value, f"{wrapper}.{name}")


def _drop_idle_keys(document: Document) -> None:
    inert = (*keys.INERT, *(f"{section}.extra_kwargs.trust_remote_code" for section in keys.MODELS))
    if idle := [key for key in inert if take(document, key) is not None] + translate_actions(document):
        notice_once(f"These tune only EasyDeL's internals, and have no effect: {', '.join(idle)}.")
    for group, reason in keys.REPLACED.items():
        if given := [key for key in group if take(document, key) is not None]:
            notice_once(f"{' and '.join(given)} {'has' if len(given) == 1 else 'have'} no effect: {reason}.")
    for key, reason in keys.LACKING.items():
        if word(take(document, key)) not in ("none", "0"):
            document.fault(parse_key(key), f"cannot be honoured: {reason}")
    for key, neutral in keys.FIXED.items():
        if (value := take(document, key)) is not None and word(value) != neutral:
            if other := keys.COUNTERPARTS.get(key):
                document.fault(parse_key(key), f"would change the result. In elm, set {other} instead.")
            else:
                document.fault(parse_key(key), f"would change the result, and elm can honour only {neutral}.")


def _translate_base_config(document: Document) -> None:
    key = "base_config.values.attn_mechanism"
    if (mechanism := take(document, key)) is not None:
        forms = {"vanilla": "vanilla", "auto": "auto"} | dict.fromkeys(keys.PAGED_MECHANISMS, "auto")
        forms |= dict.fromkeys(keys.FLASH_MECHANISMS, "flash")
        if word(mechanism) in forms:
            give(document, "loader.attention", forms[word(mechanism)], key)
        else:
            document.fault(parse_key(key), f"has no mechanism {mechanism}.{suggestion(word(mechanism), forms)}")
    key = "base_config.values.gradient_checkpointing"
    if (policy := take(document, key)) is not None:
        if word(policy) not in (known := (*keys.KEEPING_POLICIES, *keys.RECOMPUTING_POLICIES)):
            document.fault(parse_key(key), f"has no policy {policy}.{suggestion(word(policy), known)}")
        give(document, "trainer.gradient_checkpointing", word(policy) not in keys.KEEPING_POLICIES, key)
    move(document, "base_config.values", "model.config_overrides")
    refuse_rest(document, "base_config", take(document, "base_config"), ["values"])


def _translate_quantization(document: Document) -> None:
    section = peek(document, "quantization")
    if not isinstance(section, dict):
        return
    if not (section.keys() & {"model", "apply_quantization"} or isinstance(section.get("kv_cache"), dict)):
        return
    for part in ("quantization.model", "quantization.kv_cache"):
        move(document, f"{part}.quantization_method", f"{part}.dtype")
        move(document, f"{part}.group_size", f"{part}.block_size")
        if word(peek(document, f"{part}.dtype")) == "8bit":
            peek(document, part)["dtype"] = "int8"
    if isinstance(peek(document, "quantization.kv_cache"), dict):
        dtype = take(document, "quantization.kv_cache.dtype")
        refuse_rest(document, "quantization.kv_cache", take(document, "quantization.kv_cache"), ["dtype"])
        if word(dtype) != "none":
            give(document, "quantization.kv_cache", dtype, "quantization.kv_cache.dtype")
    switch = word(take(document, "quantization.apply_quantization"))
    if switch not in ("true", "false", "none"):
        document.fault(("quantization", "apply_quantization"), "must be true or false.")
    if switch == "none" and peek(document, "quantization.model"):
        notice_once("quantization.model has no effect without quantization.apply_quantization: true.")
    if switch == "true" and not (peek(document, "quantization.model") or peek(document, "quantization.dtype")):
        notice_once(
            "quantization.apply_quantization turns on only a quantization.model of its own file, which has none."
        )
    is_off = switch == "false" or (switch == "none" and peek(document, "quantization.model"))
    move(document, "quantization.model", "quantization")
    section = document.tree["quantization"]
    if switch != "true":
        section["dtype"] = "none" if is_off else section.get("dtype", "none")
