"""Converting LLaMA-Factory's configs and `dataset_info.json`. The defaults are those of its version 0.9."""

from pathlib import Path

from elm.config.document import Document
from elm.config.validation import suggestion
from elm.convert import trainer
from elm.convert.conversion import Conversion, Reason, Tables, read_valid
from elm.convert.sources import CONTENT_FIELDS, ROLE_FIELDS, ROLE_NAMES, check_word, name_columns, new_source

_INFO = "dataset_info.json"
_ALPACA = {"instruction": "prompt", "input": "query", "output": "response", "history": "history"}
_SHARED = {"system": "system", "tools": "tools", "images": "images"}
_JUDGED = {"dpo": {"chosen": "chosen", "rejected": "rejected"}, "kto": {"label": "kto_tag"}}
_TAGS = {
    "role_tag": ROLE_FIELDS,
    "content_tag": CONTENT_FIELDS,
    "user_tag": ROLE_NAMES["user"],
    "assistant_tag": ROLE_NAMES["assistant"],
    "system_tag": ROLE_NAMES["system"],
    "observation_tag": ROLE_NAMES["tool"],
    "function_tag": ("function_call",),
}

TABLES = trainer.TABLES | Tables(
    defaults={
        "stage": "sft",
        "finetuning_type": "lora",
        "cutoff_len": 2048,
        "dataset_dir": "data",
        "train_on_prompt": False,
        "moe_aux_loss_coef": 0,
        "lora_rank": 8,
        "lora_dropout": 0.0,
        "lora_target": "all",
        "pref_beta": 0.1,
        "pref_loss": "sigmoid",
        "image_max_pixels": 768 * 768,
        "freeze_vision_tower": True,
        "freeze_multi_modal_projector": True,
    },
    renamed={
        "cutoff_len": "trainer.max_length",
        "train_from_scratch": "model.from_scratch",
        "enable_thinking": "model.chat_template_kwargs.enable_thinking",
        "moe_aux_loss_coef": "trainer.router_aux_loss_coef",
    },
    no_effect={
        Reason.SPEED: "flash_attn enable_liger_kernel use_unsloth* use_v1_kernels use_reentrant_gc upcast_* "
        "disable_gradient_checkpointing use_kv_cache use_kt kt_cpu_activation *_fusion moe_grouped_gemm "
        "recompute_granularity",
        Reason.DEVICES: "ray_* resources_per_worker placement_strategy *_parallel_size sequence_parallel "
        "use_distributed_optimizer overlap_* moe_token_dispatcher_type quantization_device_map offload_folder",
        Reason.LOADING: "preprocessing_* overwrite_cache buffer_size low_cpu_mem_usage use_fast_tokenizer "
        "data_shared_file_system resize_vocab dataset_info.*.ms_hub_url dataset_info.*.om_hub_url",
        Reason.LOGGING: "plot_loss *swanlab* print_param_status include_effective_tokens_per_second compute_accuracy",
        Reason.HUB: "*_hub_token",
        Reason.EVALUATION: "eval_on_each_dataset",
        Reason.DOUBLE_QUANTIZATION: "double_quantization",
        "elm refuses rows with video.": "video_*",
    },
    unsupported={
        Reason.LOSS: "pref_ftx pref_bco_weight ld_alpha use_*_loss asft_* eaft_*",
        Reason.ADAPTER: "loraplus_* pissa_* oft_* create_new_adapter use_llama_pro",
        Reason.OPTIMIZER: "use_galore galore_* use_apollo apollo_* use_badam badam_* use_adam_mini",
        Reason.FP8: "fp8*",
        "elm does not change a model's blocks.": "mixture_of_depths shift_attn",
        "Set rope_scaling in model.config_overrides.": "rope_scaling",
        "elm trains every reply, unless a turn has `weight: 0`.": "mask_history",
        "Put it in the rows, as `system`.": "default_system",
        "Set the image processor's own sizes in model.processor_overrides.": "image_*_pixels",
        "elm writes tools as the chat template does.": "tool_format",
        "elm seeks images beside the data, and in the working directory.": "media_dir",
        "Name the weights to leave alone in trainer.frozen.": "freeze_language_model freeze_trainable_* "
        "freeze_extra_modules",
        "elm tokenizes the datasets anew. To use those ids, name the folder as data.train.": "tokenized_path",
    },
    neutral={"ignore_pad_token_for_loss": True},
)
_STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_LORA = {"lora_rank": "rank", "use_rslora": "use_rslora", "use_dora": "use_dora"}
_SHARING = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


def translate_data(run: Conversion, stage: str) -> None:
    info, folder = _read_info(run)
    for key, purpose in (("dataset", "train"), ("eval_dataset", "eval")):
        for name in run.words(key):
            if info is None:
                source = new_source(run.within("dataset_info", name), purpose)
                source.put("path", name)
            elif isinstance(info.tree.get(name), dict):
                source = new_source(run.attach(("dataset_info", name), info, name), purpose)
                _translate_location(source, folder)
            else:
                run.refuse(key, f"names {name!r}, which {folder / _INFO} lacks.{suggestion(name, info.tree)}")
            _translate_columns(source, stage)
            source.root.within(target=source.target).copy("max_samples", "num_rows")
        run.translated(key, "dataset_dir")
    _translate_mixture(run)
    if not run.words("eval_dataset"):
        trainer.translate_held_out(run, "val_size")
    if run.is_on("streaming"):
        run.differs("elm reads all of the data before it trains. For a large dataset, give the source num_rows.")
    run.translated("streaming")


def _read_info(run: Conversion) -> tuple[Document | None, Path]:
    if (name := run.text("dataset_dir")) == "ONLINE":
        return None, Path()
    if name.startswith("REMOTE:"):
        run.refuse("dataset_dir", "is on the hub. Download it with `hf download`, and name that folder.")
    if (path := run.find(str(Path(name, _INFO)))) is None:
        run.refuse("dataset_dir", f"is {name!r}, but no {_INFO} is there. Run this from LLaMA-Factory's own folder.")
    return read_valid(path), path.parent


def _translate_location(source: Conversion, folder: Path) -> None:
    if source.text("hf_hub_url"):
        source.copy_all({"hf_hub_url": "path", "subset": "name", "split": "split"})
    elif source.text("file_name"):
        path = folder / source.text("file_name")
        source.put("path", str(path / "*" if source.find(str(path)) and path.is_dir() else path), "file_name", "split")
    else:
        source.refuse("", "has neither file_name nor hf_hub_url. Download it, and give it a file_name.")
    source.unsupported("elm takes all rows, or the first num_rows, and no random sample.", "num_samples")


def _translate_columns(source: Conversion, stage: str) -> None:
    if (formatting := source.word("formatting") or "alpaca") not in ("alpaca", "sharegpt", "openai"):
        source.unsupported("elm reads the rows by their fields.", "formatting")
    source.translated("formatting", "ranking")
    if stage == "pt":
        source.put("columns.text", source.text("columns.prompt") or "instruction", "columns.prompt")
        return
    columns = dict(_ALPACA) if formatting == "alpaca" else {"messages": "messages"}
    columns |= _SHARED | _JUDGED.get("dpo" if stage == "rm" else stage, {})
    name_columns(source, {field: f"columns.{name}" for field, name in columns.items()})
    source.unsupported("elm refuses rows with video or audio in a chat.", "columns.videos", "columns.audios")
    for tag, known in _TAGS.items():
        check_word(source, f"tags.{tag}", known)
    if formatting == "alpaca":
        # An entry that lists its columns has an input only if it lists that too.
        has_input = source.given("columns") is None or source.text("columns.query")
        source.put("prompt_format", "{instruction}\n{input}" if has_input else "{instruction}")
        if has_input:
            source.put("no_input_format", "{instruction}")


def _translate_mixture(run: Conversion) -> None:
    strategy, count = run.word("mix_strategy") or "concat", len(run.words("dataset"))
    if strategy != "concat" and count > 1:
        shares = [float(share) for share in run.words("interleave_probs") if share.replace(".", "", 1).isdecimal()]
        if run.words("interleave_probs") and len(shares) != count:
            run.refuse("interleave_probs", "needs one number for each dataset.")
        for index, share in enumerate(shares or [1.0] * count):
            run.put(f"data.train.{index}.weight", share, "mix_strategy", "interleave_probs")
        if strategy != "interleave_over":
            run.unsupported("elm repeats the scarcer sources, as interleave_over does.", "mix_strategy")
    run.translated("mix_strategy", "interleave_probs")


def translate(run: Conversion, devices: int | None) -> None:
    if not run.words("dataset"):
        advice = "To chat or export, give elm the model's folder."
        run.refuse("dataset", f"is not set, so this file trains nothing. {advice}")
    if (stage := run.word("stage")) not in _STAGES:
        run.refuse("stage", f"names an objective that elm lacks. It has {', '.join(_STAGES)}.")
    run.copy_all(TABLES.renamed)
    _translate_objective(run, stage)
    translate_data(run, stage)
    if stage == "pt":
        run.no_effect(Reason.OTHER_OBJECTIVE, "template")
    elif run.word("template"):
        trainer.translate_template(run, "template")
    replicas = trainer.count_replicas(run, devices, *_SHARING)
    trainer.translate_trainer_keys(run, replicas, patience="early_stopping_steps")
    if run.is_on("use_muon"):
        run.put("trainer.optimizer", "muon", "use_muon")
    if run.is_on("disable_shuffling"):
        run.put("trainer.shuffle_train_dataset", False, "disable_shuffling")
    if run.is_on("pure_bf16"):
        run.put("loader.dtype", "bf16", "pure_bf16")
        run.put("loader.param_dtype", "bf16", "pure_bf16")
    run.translated("use_muon", "disable_shuffling", "pure_bf16")
    _translate_method(run)
    trainer.translate_dropout(run, "lora_dropout", is_disabled=stage in ("dpo", "kto"))
    _translate_model(run)
    _translate_vision(run)


def _translate_objective(run: Conversion, stage: str) -> None:
    run.put("trainer.trainer_type", _STAGES[stage], "stage")
    if stage == "dpo":
        translate_preference_loss(run)
    if stage == "kto":
        run.copy("pref_beta", "trainer.beta")
        run.copy("kto_chosen_weight", "trainer.desirable_weight")
        run.copy("kto_rejected_weight", "trainer.undesirable_weight")
    if stage in ("dpo", "kto"):
        run.copy("ref_model", "reference_model.name_or_path")
    if stage in ("pt", "sft"):
        run.defaults["packing"] = stage == "pt"
        packs = run.is_on("packing") or run.is_on("neat_packing")
        run.put("trainer.packing", packs, "packing", "neat_packing")
        if packs and not run.is_on("neat_packing"):
            run.differs("Packed rows cannot see each other in elm. In LLaMA-Factory they can, without neat_packing.")
        run.copy("train_on_prompt", "data.train_on_inputs")
    unread = ("pref_beta", "pref_loss", "simpo_gamma", "dpo_label_smoothing", "packing", "train_on_prompt")
    run.no_effect(Reason.OTHER_OBJECTIVE, *unread)


def translate_preference_loss(run: Conversion) -> None:
    if (loss := run.word("pref_loss")) not in ("sigmoid", "ipo", "simpo", "orpo"):
        run.refuse("pref_loss", "is a loss that elm lacks. It has sigmoid, ipo, simpo and orpo.")
    run.copy("pref_beta", "trainer.beta")
    if loss == "orpo":
        run.put("trainer.trainer_type", "orpo", "stage", "pref_loss")
        run.differs("The SFT term of ORPO covers the prompt too in elm, as in TRL. In LLaMA-Factory it does not.")
        return
    run.put("trainer.loss_type", loss, "pref_loss")
    if loss == "simpo":
        run.copy("simpo_gamma", "trainer.simpo_gamma")
    if loss == "sigmoid":
        run.copy("dpo_label_smoothing", "trainer.label_smoothing")


def _translate_method(run: Conversion) -> None:
    method = run.word("finetuning_type")
    run.translated("finetuning_type")
    if method == "freeze":
        run.unsupported("All weights train. Name those to leave alone in trainer.frozen.", "finetuning_type")
    if method in ("full", "freeze"):
        run.no_effect(Reason.NO_LORA, *_LORA, "lora_alpha", "lora_target", "additional_target")
        return
    if method != "lora":
        run.unsupported("elm's adapters are LoRA, which this run uses.", "finetuning_type")
    run.copy_all(_LORA, "trainer.lora")
    run.put("trainer.lora.alpha", run.number("lora_alpha") or 2 * run.number("lora_rank"), "lora_alpha")
    run.put(trainer.TARGETS, None if run.words("lora_target") == ["all"] else run.words("lora_target"), "lora_target")
    run.copy_words("additional_target", "trainer.lora.modules_to_save")


def _translate_model(run: Conversion) -> None:
    if len(run.words("adapter_name_or_path")) > 1:
        run.unsupported("elm takes one adapter. Merge the others first, with `elm export`.", "adapter_name_or_path")
    elif run.words("adapter_name_or_path"):
        run.put("model.adapter", run.words("adapter_name_or_path")[0], "adapter_name_or_path")
    run.copy_words("add_tokens", "model.added_tokens")
    run.copy_words("add_special_tokens", "model.special_tokens.additional_special_tokens")
    format_keys = ("quantization_method", "quantization_type")
    if bits := run.number("quantization_bit"):
        trainer.quantize(run, 4 if bits <= 4 else 8, "quantization_bit", *format_keys)
        for name, known in zip(format_keys, (("bnb", "bitsandbytes"), ("nf4",)), strict=True):
            if run.word(name) not in known:
                run.unsupported("This run uses elm's nf4 or int8.", name)
        if bits not in (4, 8):
            run.unsupported("This run uses elm's nf4 or int8.", "quantization_bit")
    run.no_effect("The run quantizes nothing.", *format_keys)


def _translate_vision(run: Conversion) -> None:
    tower, projector = "freeze_vision_tower", "freeze_multi_modal_projector"
    if not run.is_on(tower):
        run.put("trainer.train_vision", True, tower, projector)
        if run.is_on(projector) or run.setting("trainer.lora.rank"):
            run.differs("elm trains the projector along with the vision tower.")
    elif not run.is_on(projector) and not run.setting("trainer.lora.rank"):  # It never gets adapters there.
        run.put("trainer.train_vision", "projector", projector)
    run.translated(tower, projector)
    if not any(key[-1] == "images" for key in run.fates):
        run.no_effect("The data have no images.", "image_max_pixels", "image_min_pixels")
    elif run.word("template").startswith("qwen"):
        run.copy("image_max_pixels", "model.processor_overrides.max_pixels")
