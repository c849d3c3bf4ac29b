"""EasyDeL's spelling of a config, rewritten into elm's before anything else sees it."""

from pathlib import PurePath
from typing import Any

from elm.config import easydel_keys as keys
from elm.config.document import COMMAND_LINE, Document, Key, Plain, dotted, merged, nested, parse_key
from elm.config.easydel_keys import FILE_TYPES, HUB_TYPES
from elm.config.validation import suggestion
from elm.console import notice_once


def peek(document: Document, key: str) -> Any:
    value: Any = document.tree
    for name in parse_key(key):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def take(document: Document, key: str) -> Any:
    section, _, name = key.rpartition(".")
    holder = peek(document, section) if section else document.tree
    return holder.pop(name, None) if isinstance(holder, dict) else None


def give(document: Document, key: str, value: Any, source: str) -> None:
    """Set `key` to what the user wrote as `source`."""
    old, new = parse_key(source), parse_key(key)
    _refuse_conflicts(document, old, new, value, peek(document, key))
    document.tree = merged(document.tree, nested(new, value))
    moved = {(*new, *at[len(old) :]): origin for at, origin in document.origins.items() if at[: len(old)] == old}
    document.origins |= {new: document.origin(old)} | moved


def _refuse_conflicts(document: Document, old: Key, new: Key, value: Any, existing: Any) -> None:
    if isinstance(value, dict):
        for name, item in value.items() if isinstance(existing, dict) else ():
            # In Python, a setter such as `set_esurge` is meant to replace what a file said. It has no line.
            if document.origin((*old, name)).line:
                _refuse_conflicts(document, (*old, name), (*new, name), item, existing.get(name))
    elif existing is not None and str(existing) != str(value) and document.origin(old) != COMMAND_LINE:
        document.fault(old, f"means {dotted(new)}, which is set to something else. Keep one of them.")


def move(document: Document, source: str, key: str) -> None:
    if (value := take(document, source)) is not None:
        give(document, key, value, source)


def refuse_rest(document: Document, section: str, rest: Any, known: list[str]) -> None:
    """Whatever is left of a section that has been translated is misspelt or unknown."""
    if rest is not None and not isinstance(rest, dict):
        document.fault(parse_key(section), "must be a mapping of keys to values.")
    for name in rest if isinstance(rest, dict) else ():
        document.fault(
            (*parse_key(section), name), f"is not a setting that elm can honour.{suggestion(name, known, cutoff=0.8)}"
        )


def word(value: Any) -> str:
    """A value in lower case, for comparing. Unquoted `yes`, `on`, `no` and `off` become `true` and `false`."""
    text = str(getattr(value, "value", value)).lower()
    synonyms = {"yes": "true", "on": "true", "no": "false", "off": "false", "0.0": "0"}
    return synonyms.get(text, text) if isinstance(value, Plain | float) else text


def translate_actions(document: Document) -> list[str]:
    """Return the keys that were dropped, since they have no effect."""
    actions, idle = document.tree.get("actions"), []
    for at, action in enumerate(actions if isinstance(actions, list) else ()):
        assert isinstance(actions, list)
        if isinstance(action, str):
            action = {action: None}
        if not isinstance(action, dict) or len(action) != 1:
            continue
        ((given, settings),) = action.items()
        name = keys.ACTIONS.get(given, given)
        if isinstance(settings, dict):
            settings = dict(settings)
            inert = keys.INERT_IN_ACTIONS.get(str(name), ())
            idle += [f"actions.{at}.{given}.{key}" for key in inert if settings.pop(key, None) is not None]
            if name == "serve":
                _check_server(document, ("actions", str(at), given), settings)
            elif name in ("to_json", "to_yaml") and settings.keys() == {"path"}:
                settings = settings["path"]
        actions[at] = {name: settings or {}} if settings or name in ("eval", "serve") else name
    return idle


def _check_server(document: Document, key: tuple[str, ...], settings: dict[str, Any]) -> None:
    if word(settings.pop("require_api_key", None)) not in ("none", "false"):
        document.fault((*key, "require_api_key"), "needs the key itself. Set inference.api_key in its place.")


_INFORM_KEYS = ["type", "data_files", "dataset_split_name", "split", "content_field", "num_rows", "format_fields"]
_CHAT_FIELDS = ("messages", "conversations")
_JUDGING = ("dpo", "orpo", "kto", "reward")
_OWN_FIELDS = ("prompt", "chosen", "rejected")


def translate_mixture(document: Document) -> None:
    informs, weights = take(document, "mixture.informs"), take(document, "mixture.mixture_weights")
    refuse_rest(document, "mixture.tokenization", take(document, "mixture.tokenization"), ["max_length"])
    refuse_rest(document, "mixture", take(document, "mixture"), ["informs", "mixture_weights", "seed", "pack_tokens"])
    if not informs:
        return
    if not isinstance(informs, list) or not all(isinstance(inform, dict) for inform in informs):
        return document.fault(("mixture", "informs"), "must be a list of data sets, each with `data_files` or `type`.")
    groups = [_sources(document, f"mixture.informs.{at}", dict(inform)) for at, inform in enumerate(informs)]
    if weights is not None:
        weights = list(weights.values()) if isinstance(weights, dict) else weights
        if not isinstance(weights, list) or len(weights) != len(groups) or any(len(group) > 1 for group in groups):
            return document.fault(
                ("mixture", "mixture_weights"), "needs one weight, and one file or glob, for each inform."
            )
        groups = [
            [source | {"weight": weight} for source in group] for group, weight in zip(groups, weights, strict=True)
        ]
    give(document, "data.train", [source for group in groups for source in group], "mixture.informs")


def _sources(document: Document, key: str, inform: dict[str, Any]) -> list[dict[str, Any]]:
    kind, files, name, split, content, rows, renames = (inform.pop(name, None) for name in _INFORM_KEYS)
    if more := inform.pop("additional_fields", None):
        notice_once(f"{key}.additional_fields has no effect: elm reads every column that the objective uses.")
    refuse_rest(document, key, {name: value for name, value in inform.items() if value is not None}, _INFORM_KEYS)
    if not isinstance(renames, dict | None):
        document.fault((*parse_key(key), "format_fields"), "must map each column to its new name.")
    objective = word(peek(document, "trainer.trainer_type"))
    judges = objective in _JUDGING or (isinstance(more, list) and "rejected" in more)
    if content in _OWN_FIELDS and (judges or (objective, content) == ("grpo", "prompt")):
        content = None  # The objective reads that column by its name.
    elif content is not None and objective == "grpo" and content not in _CHAT_FIELDS and not renames:
        content, renames = None, {content: "prompt"}
    source = {"columns": _columns(content, renames if isinstance(renames, dict) else {}), "num_rows": rows}
    files = [] if files is None else files if isinstance(files, list) else [files]
    if kind is not None and word(kind) not in FILE_TYPES:
        if word(kind) in HUB_TYPES and len(files) != 1:
            document.fault((*parse_key(key), "data_files"), "must name one hub data set. Give each its own inform.")
        elif files and word(kind) not in HUB_TYPES:
            message = f"must be one of {', '.join(FILE_TYPES)} with data_files. Download a hub set's files first."
            document.fault((*parse_key(key), "type"), message)
        return [source | {"path": files[0] if files else kind, "name": name, "split": split}]
    if not files:
        document.fault(parse_key(key), "needs `data_files`.")
    if len(files) > 1 and rows is not None:
        document.fault((*parse_key(key), "num_rows"), "needs one file or glob, and not a list.")
    if split not in (None, "train"):
        document.fault((*parse_key(key), "split"), "applies to hub data sets. Name the split's own file.")
    for file in files if kind else ():
        suffix = PurePath(str(file).lower().removesuffix(".gz")).suffix
        if suffix and not suffix.startswith(FILE_TYPES[word(kind)]):
            document.fault(
                (*parse_key(key), "type"), f"is {kind}, and elm reads {file} by its ending. Make them agree."
            )
    return [source | {"path": file} for file in files]


def _columns(content: Any, renames: dict[str, Any]) -> dict[str, Any]:
    """elm maps each field to its column, and EasyDeL each column to its new name."""
    columns = {str(field): column for column, field in renames.items()}
    if content is None or content in _CHAT_FIELDS or columns.keys() & {"prompt", "chosen", *_CHAT_FIELDS}:
        return columns
    column = columns.pop(str(content), content)
    return {"text": column} | columns


def translate_objective(document: Document) -> None:
    kind = word(peek(document, "trainer.trainer_type"))
    for source, (owner, key) in keys.OF_ONE_OBJECTIVE.items():
        if kind == owner:
            move(document, source, key)
        elif take(document, source) is not None:
            notice_once(f"{source} has no effect: it is for trainer_type {owner}.")
    if kind == "kto" and word(peek(document, "trainer.loss_type")) == "kto":
        take(document, "trainer.loss_type")
    if peek(document, "trainer.num_return_sequences") is not None:
        notice_once("trainer.total_batch_size counts answers in elm, and prompts in EasyDeL.")
    _translate_prompt_length(document, kind)


def _translate_prompt_length(document: Document, kind: str) -> None:
    source, completion = "trainer.max_prompt_length", "trainer.max_completion_length"
    if (prompt := take(document, source)) is None:
        return
    lengths = [str(prompt), str(peek(document, completion))]
    total = sum(map(int, lengths)) if all(map(str.isdecimal, lengths)) else None
    given = peek(document, "trainer.max_length") or peek(document, "trainer.max_sequence_length")
    if total is not None and given is None:
        give(document, "trainer.max_length", total, source)
    if kind != "grpo":
        names = f"{source} has" if take(document, completion) is None else f"{source} and {completion} have"
        notice_once(f"{names} no effect as a limit: a prompt and its reply are cut together, at trainer.max_length.")
    elif total is None or str(given or total) != str(total):
        notice_once(f"{source} has no effect: prompts get what max_completion_length leaves of trainer.max_length.")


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


__all__ = ["is_nested_dialect", "translate", "unwrap"]
