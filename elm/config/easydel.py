"""Translating the config keys of EasyDeL 0.2 and 0.3 into elm's. A key in none of these tables goes to elm's schema."""

from pathlib import PurePath
from typing import Any

from elm.config.document import COMMAND_LINE, Document, Key, Plain, dotted, merged, nested, parse_key
from elm.config.validation import suggestion
from elm.console import notice_once

WRAPPERS = ("config", "elm", "elarge_model")

TASKS = {
    "causal-language-model": "causal-lm",
    "causal-lm": "causal-lm",
    "sequence-to-sequence": "seq2seq",
    "sequence-classification": "sequence-classification",
    "base-module": "embedding",
    "auto-bind": "auto",
}
FLASH_MECHANISMS = ("flash_attn2", "cuda_flash_attn2", "ring", "blocksparse", "splash", "cudnn", "blockwise", "sdpa")
PAGED_MECHANISMS = ("ragged_page_attention_v2", "ragged_page_attention_v3", "unified_attention", "page_attention")
KEEPING_POLICIES = ("", "none", "false", "everything_saveable")
RECOMPUTING_POLICIES = (
    *("true", "nothing_saveable", "dots_saveable", "dots_with_no_batch_dims_saveable"),
    *("checkpoint_dots", "checkpoint_dots_with_no_batch_dims", "save_only_these_names"),
)
_JSON = (".json", ".jsonl", ".ndjson")
FILE_TYPES = {
    "json": _JSON,
    "jsonl": _JSON,
    "parquet": (".parquet",),
    "csv": (".csv", ".tsv"),
    "tsv": (".csv", ".tsv"),
    "txt": (".txt", ".md"),
}
HUB_TYPES = ("huggingface", "hf")

RENAMED = {
    "trainer.max_sequence_length": "trainer.max_length",
    "trainer.shuffle_seed_train": "trainer.seed",
    "trainer.wandb_entity": "trainer.wandb.entity",
    "trainer.wandb_name": "trainer.wandb.name",
    "trainer.dataset_text_field": "data.columns.text",
    "trainer.num_return_sequences": "trainer.num_generations",
    "mixture.seed": "trainer.seed",
    "mixture.pack_tokens": "trainer.packing",
    "mixture.pack_seq_length": "trainer.max_length",
    "mixture.tokenization.max_length": "trainer.max_length",
    "esurge": "inference",
}

# Each of these keys applies to one trainer_type.
OF_ONE_OBJECTIVE = {
    "trainer.group_size": ("grpo", "trainer.num_generations"),
    "trainer.kl_coef": ("grpo", "trainer.beta"),
    "trainer.lambda_orpo": ("orpo", "trainer.beta"),
}
ACTIONS = {"server": "serve", "show": "print", "config": "dump_config", "save_json": "to_json", "save_yaml": "to_yaml"}
INERT_IN_ACTIONS = {
    "eval": ("print_results", "engine"),
    "serve": ("log_level", "workers", "reload", "enable_function_calling", "tool_parser_name", "oai_like_processor"),
}
MODELS = ("model", "reference_model", "teacher_model", "reward_model")

# These mean something only together with the keys around them.
NESTED = (
    *("mixture.informs", "mixture.mixture_weights"),
    *("quantization.model", "quantization.apply_quantization", "quantization.kv_cache."),
)

# These keys tune only EasyDeL's internals.
_INERT = {
    "": "platform",
    "loader": "from_torch verbose device trust_remote_code",
    "sharding": "fsdp_is_ep_bound sp_is_ep_bound use_ring_of_experts partition_axis partition_rules shard_fns",
    "quantization": "platform use_qmm_best_config qmm_platform_override qmm_tpu_path_override",
    "quantization.model": "jax_native",
    "quantization.kv_cache": "block_size group_size jax_native",
    "base_config": "operation_configs",
    "base_config.values": """attn_dtype attn_softmax_dtype kvdtype moe_method fsdp_is_ep_bound sp_is_ep_bound
        use_ring_of_experts use_expert_tensor_mode decode_attn_mechanism blocksize_b blocksize_k blocksize_q backend
        platform partition_axis freq_max_position_embeddings mask_max_position_embeddings precompute_masks scan_layers
        use_scan_mlp scan_mlp_chunk_size scan_ring_attention hardware_abstraction use_sharding_constraint
        use_sharded_kv_caching lmhead_chunksize gradient_checkpointing_targets moe_force_xla_gmm""",
    "esurge": """min_input_pad min_token_pad max_num_seq_buckets use_aot_forward bind_graphstate_for_aot compile_runner
        enable_window_aware_runtime_cap auto_shard_model async_scheduling runner_verbose verbose overlap_execution
        sampler_metrics data_parallelism_axis esurge_name destroy_pages_on_pause detokenizer_max_states silent_mode
        worker_startup_timeout idle_reset_seconds idle_reset_min_interval long_prefill_token_threshold tool_parser
        tool_parser_name tokenizer_endpoint detokenizer_endpoint""",
    "eval": "batch_size use_tqdm cache_requests",
    "mixture.tokenization": "padding",
    "mixture": """streaming cache_dir batch_size shuffle_buffer_size prefetch_workers prefetch_buffer_size prefetch_size
        pack_on_the_fly use_fast_loader use_sharded_source num_workers enable_caching cache_remote_files
        pack_shuffle pack_shuffle_buffer_factor block_mixture mixture_block_size""",
    "trainer": """eval_batch_size dataloader_num_workers dataloader_pin_memory remove_unused_columns use_grain verbose
        offload_dataset dataset_num_proc dataset_batch_size report_steps report_metrics log_all_workers log_grad_norms
        progress_bar_type metrics_to_show_in_rich_pbar weight_distribution_log_steps weight_distribution_pattern backend
        auto_shard_states performance_mode track_memory low_mem_usage model_name trainer_prefix lmhead_chunksize
        do_last_save save_optimizer_state process_zero_is_admin precompute_ref_log_probs logprob_vocab_chunk_size""",
}
INERT = [f"{section}.{key}".lstrip(".") for section, keys in _INERT.items() for key in keys.split()]

# elm does these jobs in a way of its own, which the notice gives.
_REPLACED = {
    "eval.max_new_tokens": "each task of lm-eval generates with its own settings, and rewards with eval.max_tokens",
    "trainer.resume_if_possible": "a run resumes from its own checkpoints, and a new one needs another save_directory",
    "trainer.step_start_point": "a new run and its schedule start at step 0",
    "mixture.pack_eos_token_id": "packed rows end with the tokenizer's own end token",
    "mixture.stop_strategy": "the weights alone decide how often each source is drawn",
    "esurge.auto_cap_new_tokens esurge.strict_context esurge.truncate_mode": "a request that does not fit is refused",
}
REPLACED = {tuple(keys.split()): reason for keys, reason in _REPLACED.items()}

# These keys ask for something that elm lacks.
LACKING = {
    "trainer.center_rewards_coefficient": "elm's reward loss has no term that centres the rewards. Remove it.",
    "mixture.save": "elm keeps tokenized data in its own cache, and writes no dataset. Remove it.",
    "eval.system_instruction": "elm gives tasks no system message. Remove it.",
    **dict.fromkeys(
        ("trainer.quantization_mode", "trainer.quantization_bits", "trainer.quantization_group_size"),
        "elm simulates only its own formats in training. Use `quantization: {dtype: nf4, simulate: true}`.",
    ),
}

# These keys would change the result. Each may be null or have the value here, which is what elm does anyway.
FIXED = {
    "mixture.tokenization.truncation": "true",
    "quantization.model.runtime_dtype": "null",
    "quantization.model.bits": "null",
    "esurge.reasoning_parser": "null",
    "esurge.extra_eos_token_ids": "[]",
    "esurge.auto_truncate_prompt": "false",
    "mixture.text_target_field": "text",
    "trainer.do_train": "true",
    "trainer.learning_rate_end": "0",
    "trainer.train_on_inputs": "false",
    "trainer.is_fine_tuning": "true",
    "trainer.disable_dropout": "true",
    "trainer.reference_free": "false",
    "trainer.sync_ref_model": "false",
    "trainer.extra_optimizer_kwargs": "{}",
    "trainer.loss_config": "{}",
    "trainer.frozen_parameters": "null",
    "trainer.training_time_limit": "null",
}
# For these, elm has the feature under a key of its own.
COUNTERPARTS = {
    "trainer.learning_rate_end": "trainer.min_learning_rate_ratio",
    "trainer.train_on_inputs": "data.train_on_inputs",
    "trainer.disable_dropout": "trainer.dropout",
    "trainer.frozen_parameters": "trainer.frozen",
}

_INFORM_KEYS = ["type", "data_files", "dataset_split_name", "split", "content_field", "num_rows", "format_fields"]
_CHAT_FIELDS = ("messages", "conversations")
_JUDGING = ("dpo", "orpo", "kto", "reward")
_OWN_FIELDS = ("prompt", "chosen", "rejected")


def peek(document: Document, key: str) -> Any:
    value: Any = document.tree
    for name in parse_key(key):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def take(document: Document, key: str) -> Any:
    section, _, name = key.rpartition(".")
    holder = peek(document, section) if section else document.tree
    return holder.pop(name, None) if isinstance(holder, dict) else None


def give(document: Document, key: str, value: object, source: str) -> None:
    """Set `key` to what the user wrote as `source`."""
    old, new = parse_key(source), parse_key(key)
    _refuse_conflicts(document, old, new, value, peek(document, key))
    document.tree = merged(document.tree, nested(new, value))
    moved = {(*new, *path[len(old) :]): origin for path, origin in document.origins.items() if path[: len(old)] == old}
    document.origins |= {new: document.origin(old)} | moved


def _refuse_conflicts(document: Document, old: Key, new: Key, value: Any, existing: Any) -> None:
    if isinstance(value, dict):
        for name, item in value.items() if isinstance(existing, dict) else ():
            # In Python, a setter such as `set_esurge` is meant to replace what a file said. It has no line.
            if document.origin((*old, name)).line:
                _refuse_conflicts(document, (*old, name), (*new, name), item, existing.get(name))
    elif existing is not None and str(existing) != str(value) and document.origin(old) != COMMAND_LINE:
        document.add_error(old, f"means {dotted(new)}, which is set to something else. Keep one of them.")


def move(document: Document, source: str, key: str) -> None:
    if (value := take(document, source)) is not None:
        give(document, key, value, source)


def refuse_rest(document: Document, section: str, rest: object, known: list[str]) -> None:
    """Report the keys that remain in a translated section, which are misspelled or unknown."""
    if rest is not None and not isinstance(rest, dict):
        document.add_error(section, "must be a mapping of keys to values.")
    for name in rest if isinstance(rest, dict) else ():
        hint = suggestion(name, known, cutoff=0.8)
        document.add_error((*parse_key(section), name), f"is not a setting that elm can honour.{hint}")


def word(value: object) -> str:
    """Lower-case a value for comparison. Unquoted `yes`, `on`, `no` and `off` become `true` and `false`."""
    text = str(getattr(value, "value", value)).lower()
    synonyms = {"yes": "true", "on": "true", "no": "false", "off": "false", "0.0": "0"}
    return synonyms.get(text, text) if isinstance(value, Plain | float) else text


def translate_actions(document: Document) -> list[str]:
    """Translate `actions`, and return the keys that were dropped because they have no effect."""
    if not isinstance(actions := document.tree.get("actions"), list):
        return []
    idle = []
    for index, action in enumerate(actions):
        if isinstance(action, str):
            action = {action: None}
        if not isinstance(action, dict) or len(action) != 1:
            continue
        ((given, settings),) = action.items()
        name = ACTIONS.get(given, given)
        if isinstance(settings, dict):
            settings = dict(settings)
            inert = INERT_IN_ACTIONS.get(str(name), ())
            idle += [f"actions.{index}.{given}.{key}" for key in inert if settings.pop(key, None) is not None]
            if name == "serve" and word(settings.pop("require_api_key", None)) not in ("none", "false"):
                message = "needs the key itself. Set inference.api_key in its place."
                document.add_error(("actions", str(index), given, "require_api_key"), message)
            elif name in ("to_json", "to_yaml") and settings.keys() == {"path"}:
                settings = settings["path"]
        actions[index] = {name: settings or {}} if settings or name in ("eval", "serve") else name
    return idle


def translate_mixture(document: Document) -> None:
    informs, weights = take(document, "mixture.informs"), take(document, "mixture.mixture_weights")
    refuse_rest(document, "mixture.tokenization", take(document, "mixture.tokenization"), ["max_length"])
    refuse_rest(document, "mixture", take(document, "mixture"), ["informs", "mixture_weights", "seed", "pack_tokens"])
    if not informs:
        return
    if not isinstance(informs, list) or not all(isinstance(inform, dict) for inform in informs):
        return document.add_error("mixture.informs", "must be a list of datasets, each with `data_files` or `type`.")
    groups = [_sources(document, f"mixture.informs.{index}", dict(inform)) for index, inform in enumerate(informs)]
    if weights is not None:
        weights = list(weights.values()) if isinstance(weights, dict) else weights
        if not isinstance(weights, list) or len(weights) != len(groups) or any(len(group) > 1 for group in groups):
            return document.add_error(
                "mixture.mixture_weights", "needs one weight, and one file or glob, for each inform."
            )
        for group, weight in zip(groups, weights, strict=True):
            group[:] = [source | {"weight": weight} for source in group]
    give(document, "data.train", [source for group in groups for source in group], "mixture.informs")


def _sources(document: Document, key: str, inform: dict[str, Any]) -> list[dict[str, Any]]:
    kind, files, name, split, content, rows, renames = (inform.pop(name, None) for name in _INFORM_KEYS)
    if more := inform.pop("additional_fields", None):
        notice_once(f"{key}.additional_fields has no effect: elm reads every column that the objective uses.")
    refuse_rest(document, key, {name: value for name, value in inform.items() if value is not None}, _INFORM_KEYS)
    if not isinstance(renames, dict | None):
        document.add_error(f"{key}.format_fields", "must map each column to its new name.")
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
            document.add_error(f"{key}.data_files", "must name one hub dataset. Give each its own inform.")
        elif files and word(kind) not in HUB_TYPES:
            message = f"must be one of {', '.join(FILE_TYPES)} with data_files. Download a hub set's files first."
            document.add_error(f"{key}.type", message)
        return [source | {"path": files[0] if files else kind, "name": name, "split": split}]
    if not files:
        document.add_error(key, "needs `data_files`.")
    if len(files) > 1 and rows is not None:
        document.add_error(f"{key}.num_rows", "needs one file or glob, and not a list.")
    if split not in (None, "train"):
        document.add_error(f"{key}.split", "applies to hub datasets. Name the split's own file.")
    for file in files if kind else ():
        suffix = PurePath(str(file).lower().removesuffix(".gz")).suffix
        if suffix and not suffix.startswith(FILE_TYPES[word(kind)]):
            document.add_error(f"{key}.type", f"is {kind}, but elm reads {file} by its ending. Make them agree.")
    return [source | {"path": file} for file in files]


def _columns(content: object, renames: dict[str, Any]) -> dict[str, Any]:
    """elm maps each field to its column, and EasyDeL each column to its new name."""
    columns = {str(field): column for column, field in renames.items()}
    if content is None or content in _CHAT_FIELDS or columns.keys() & {"prompt", "chosen", *_CHAT_FIELDS}:
        return columns
    column = columns.pop(str(content), content)
    return {"text": column} | columns


def translate_objective(document: Document) -> None:
    kind = word(peek(document, "trainer.trainer_type"))
    for source, (owner, key) in OF_ONE_OBJECTIVE.items():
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
    for source, key in RENAMED.items():
        move(document, source, key)
    for section in MODELS:
        extra = f"{section}.extra_kwargs"
        move(document, f"{extra}.num_labels", f"{section}.num_labels")
        refuse_rest(document, extra, take(document, extra), ["num_labels", "trust_remote_code"])
        if (task := word(peek(document, f"{section}.task")).replace("_", "-")) in TASKS:
            document.tree[section]["task"] = TASKS[task]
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
    """Whether an override of `key` must be applied to the file before it is translated."""
    return key.startswith(NESTED)


def unwrap(document: Document) -> None:
    for wrapper in WRAPPERS:
        if isinstance(document.tree.get(wrapper), dict):
            for name, value in take(document, wrapper).items():
                give(document, name, value, f"{wrapper}.{name}")


def _drop_idle_keys(document: Document) -> None:
    inert = (*INERT, *(f"{section}.extra_kwargs.trust_remote_code" for section in MODELS))
    if idle := [key for key in inert if take(document, key) is not None] + translate_actions(document):
        notice_once(f"These tune only EasyDeL's internals, and have no effect: {', '.join(idle)}.")
    for group, reason in REPLACED.items():
        if given := [key for key in group if take(document, key) is not None]:
            notice_once(f"{' and '.join(given)} {'has' if len(given) == 1 else 'have'} no effect: {reason}.")
    for key, reason in LACKING.items():
        if word(take(document, key)) not in ("none", "0"):
            document.add_error(key, f"cannot be honoured: {reason}")
    for key, neutral in FIXED.items():
        if (value := take(document, key)) is not None and word(value) != neutral:
            other = COUNTERPARTS.get(key)
            remedy = f". In elm, set {other} instead" if other else f", and elm can honour only {neutral}"
            document.add_error(key, f"would change the result{remedy}.")


def _translate_base_config(document: Document) -> None:
    key = "base_config.values.attn_mechanism"
    if (mechanism := take(document, key)) is not None:
        forms = {"vanilla": "vanilla", "auto": "auto"} | dict.fromkeys(PAGED_MECHANISMS, "auto")
        forms |= dict.fromkeys(FLASH_MECHANISMS, "flash")
        if word(mechanism) in forms:
            give(document, "loader.attention", forms[word(mechanism)], key)
        else:
            document.add_error(key, f"has no mechanism {mechanism}.{suggestion(word(mechanism), forms)}")
    key = "base_config.values.gradient_checkpointing"
    if (policy := take(document, key)) is not None:
        if word(policy) not in (known := (*KEEPING_POLICIES, *RECOMPUTING_POLICIES)):
            document.add_error(key, f"has no policy {policy}.{suggestion(word(policy), known)}")
        give(document, "trainer.gradient_checkpointing", word(policy) not in KEEPING_POLICIES, key)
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
        document.add_error("quantization.apply_quantization", "must be true or false.")
    if switch == "none" and peek(document, "quantization.model"):
        notice_once("quantization.model has no effect without quantization.apply_quantization: true.")
    if switch == "true" and not (peek(document, "quantization.model") or peek(document, "quantization.dtype")):
        notice_once("quantization.apply_quantization needs a quantization.model in the same file, but there is none.")
    is_off = switch == "false" or (switch == "none" and peek(document, "quantization.model"))
    move(document, "quantization.model", "quantization")
    section = document.tree["quantization"]
    if switch != "true":
        section["dtype"] = "none" if is_off else section.get("dtype", "none")
