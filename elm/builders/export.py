"""From a config to an exported model. Whatever would refuse the export does so before the weights load."""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from elm.builders.calibration import calibration_samples, input_powers
from elm.builders.description import describe_model
from elm.builders.inference import require_trained_head
from elm.builders.mesh import start_backend
from elm.builders.model import resolve_model
from elm.builders.quantization import on_original_base, rounds_back
from elm.config import ModelConfig, QuantizationConfig, RunConfig
from elm.console import notice, warn
from elm.data.chat.export import PortableTokenizer, rewrites_in
from elm.data.chat.template import Chat
from elm.data.tokenizer import TEMPLATE_FILE, VOCABULARY_FILES, template_of
from elm.errors import ConfigError
from elm.formats.checkpoint import open_checkpoint
from elm.formats.hf.export import export_model, require_near, require_plain_towers, saved_message, write_model
from elm.formats.hf.writer import CARD, write_json
from elm.formats.names import is_spare
from elm.formats.tokenizer import load_stored_tokenizer
from elm.hub import Repository
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import exported_plan_of, without_simulation
from elm.outputs import file_output, folder_output, require_vacant, write_record
from elm.parallel.hosts import shared_draft
from elm.provenance import bits_of
from elm.runs.card import export_card, gguf_card
from elm.runs.identity import REWRITES_KEY
from elm.runs.result import origin_for
from elm.tasks import DEFAULT_TASK

# For each type: the bits of most of its weights, and the distance between logits that can only come from a bug.
_GGUF_TYPES = {"f16": (16, 0.1), "bf16": (16, 0.1), "q8_0": (8, 0.5), "q6_k": (6, 1), "q4_k_m": (4, 1), "q4_0": (4, 1)}


def keeps_packing(written: RunConfig, meant: RunConfig) -> bool:
    """False if only the run sets the quantization. The user has then not asked for a folder that only elm loads."""
    asked, used = (
        config.quantization is not None and config.quantization.dtype != "none" for config in (written, meant)
    )
    return asked or not used


def export_hf(
    config: RunConfig, folder: Path, *, packed: bool | None = None, lineage: str = "", dry_run: bool = False
) -> Path:
    """Write a Hugging Face folder. By default quantized weights stay packed, but a run's step is like its `model/`.

    `lineage` is added to the card. Here and below, a `dry_run` only makes the checks that need no weights.
    """
    description = describe_model(config.model)
    require_plain_towers(description)
    description.task.check_export(description)
    portable, stop_ids = _tokenizer_to_save(config.model, description)
    run = description.step.run_config if description.step else None
    if packed is None:
        packed = run is None or run.quantization != config.quantization
    start_backend(config.sharding)
    plan = resolve_model(config, description)
    if dry_run:
        return folder
    with shared_draft(folder) as draft:
        require_trained_head(plan)
        model = plan.build()
        if run and not packed and run.trainer.lora is None:
            model = without_simulation(model)
        origin, packed = origin_for(config.model, model), packed and bool(exported_plan_of(model))
        card = export_card(config, description, origin, packed=packed) + lineage
        drift = write_model(
            model,
            portable.tokenizer,
            draft,
            folder,
            packed=packed,
            stop_ids=stop_ids,
            portable=portable,
            card=card,
            origin=origin,
            processor_overrides=config.model.processor_overrides,
        )
    notice(saved_message(folder, drift, "the quantized model" if packed else "the model"))
    return folder


def export_gguf(config: RunConfig, out: Path, kind: str, *, lineage: str = "", dry_run: bool = False) -> Path:
    """Write a GGUF file. `out` is the file if it ends in .gguf, and otherwise its folder."""
    from elm.formats.gguf.header import GgufHeader
    from elm.formats.gguf.tokenizer import GgufTokenizer
    from elm.formats.gguf.writer import gguf_drift, write_gguf

    is_file, (bits, tolerance) = out.suffix.lower() == ".gguf", _GGUF_TYPES[kind]
    calibrated = config if "_k" in kind and config.quantization and config.quantization.calibration else None
    if calibrated:
        notice(f"The calibration guides the rounding to {kind}, so the weights are not quantized before that.")
    config = _rounded_once(config.replace(quantization=None) if calibrated else config, bits)
    description = _describe_text_model(config.model)
    header = GgufHeader.of(description)
    chat = trained_chat(config.model, description)
    portable = PortableTokenizer.of(chat, _trained_rewrites(description, chat))
    tokenizer = GgufTokenizer.of(portable.tokenizer, header.architecture.name)
    stop_ids = new_stop_ids(config.model, description, chat)
    if dry_run:
        return out
    if config.loader.param_dtype == "auto" and not config.model.from_scratch:
        exact = "fp32" if config.model.checkpoint else _exact_dtype(description)
        notice(f"Chose loader.param_dtype={exact}, which does not round the stored weights.")
        config = config.replace_in("loader", param_dtype=exact)
    start_backend(config.sharding)
    if (plan := on_original_base(resolve_model(config, description), bits)) is None:
        raise ConfigError(
            f"--gguf-type {kind} would round away much of what this model learned, since it was trained on packed "
            "weights whose original is not at hand. Choose a type with more bits, or --format gguf-lora for an adapter."
        )
    samples = calibration_samples(calibrated, description, plan.layout, training=False) if calibrated else []
    file = out if is_file else out / f"model-{kind}.gguf"
    with (file_output if is_file else folder_output)(out) as draft:
        model, written = plan.build(), draft if is_file else draft / file.name
        write_gguf(model, header, tokenizer, written, kind, stop_ids, input_powers(model, samples) if samples else {})
        require_near(drift := gguf_drift(model, written), tolerance, file)
        if not is_file:
            origin = origin_for(config.model, model, "gguf")
            if lineage:
                (draft / CARD).write_text(gguf_card(description, origin) + lineage, encoding="utf-8")
            write_record(draft, origin)
    notice(saved_message(file, drift))
    return file


def _rounded_once(config: RunConfig, bits: int) -> RunConfig:
    """After QLoRA, leave the base unpacked where the file's type would round the trained weights back."""
    model, asked = config.model, config.quantization
    made = open_checkpoint(model.name_or_path, model.revision).origin
    asked_bits = None if asked is None or asked.simulate else bits_of(asked.dtype)
    adapted = asked_bits if model.adapter or model.checkpoint else None
    if rounds_back(adapted, bits) or rounds_back(made.packed_bits if made else None, bits):
        notice("Rounding packed weights again would lose much of the adapter, so it is merged into the original base.")
        return config.replace(quantization=QuantizationConfig(dtype="none"))
    if asked_bits and not adapted:
        notice("The file has the values that `quantization` rounds to. Leave that out to round only once.")
    return config


def export_gguf_lora(config: RunConfig, out: Path) -> Path:
    """Write only the adapter as GGUF, without reading the base model's weights."""
    from elm.formats.gguf.header import GgufHeader
    from elm.formats.gguf.writer import write_lora

    if config.model.adapter is None:
        raise ConfigError("is not set, and --format gguf-lora writes it. Name a run's adapter/.", "model.adapter")
    if config.model.checkpoint is not None:
        raise ConfigError("is a run's checkpoint, and --format gguf-lora takes its adapter/.", "model.name_or_path")
    description = _describe_text_model(config.model)
    adapter = description.adapter
    assert adapter is not None
    architecture = GgufHeader.of(description).architecture
    has_own_template = _has_own_template(config.model, description, adapter)
    start_backend(config.sharding)
    model = resolve_model(config, description).abstract()
    with file_output(out) as draft:
        write_lora(model, adapter, architecture, draft)
    if has_own_template:
        warn(f"The adapter has its own chat template. Give llama.cpp its {TEMPLATE_FILE} as --chat-template-file.")
    return out


def _exact_dtype(description: Description) -> str:
    """Return the narrowest dtype that holds the weights. Unused buffers, such as Llama 2's `inv_freq`, do not count."""
    tensors = description.checkpoint.weights.tensors.items()
    stored = {info.dtype.name for name, info in tensors if len(info.shape) == 2 or not is_spare(name, description)}
    return {"bfloat16": "bf16", "float16": "fp16"}.get(stored.pop(), "fp32") if len(stored) == 1 else "fp32"


def _has_own_template(model: ModelConfig, description: Description, adapter: Repository) -> bool:
    if model.chat_template or model.tokenizer or (template := template_of(adapter)) is None:
        return False
    base = load_stored_tokenizer(model.replace(adapter=None), description.checkpoint)
    return template != base.chat_template


def _describe_text_model(config: ModelConfig) -> Description:
    description = describe_model(config)
    if description.vision is not None and config.task == "auto":
        return describe_model(config.replace(task=DEFAULT_TASK), description.checkpoint)
    return description


def save_model(config: ModelConfig, model: Model, folder: Path) -> None:
    require_vacant(folder)
    portable, stop_ids = _tokenizer_to_save(config, model.description)
    origin = origin_for(config, model)
    export_model(
        model,
        portable.tokenizer,
        folder,
        packed=False,
        stop_ids=stop_ids,
        portable=portable,
        origin=origin,
        processor_overrides=config.processor_overrides,
    )


def _tokenizer_to_save(config: ModelConfig, description: Description) -> tuple[PortableTokenizer, frozenset[int]]:
    """Return the tokenizer, and the ids with which the model's texts end."""
    if not (config.tokenizer or config.chat_template or VOCABULARY_FILES & description.checkpoint.files):
        if description.task.reads_text:
            warn(f"{config.name_or_path} has no tokenizer, so the export has none. model.tokenizer adds one.")
        return PortableTokenizer(None), frozenset()
    chat = trained_chat(config, description)
    portable = resolve_portable(config, description, chat, _trained_rewrites(description, chat))
    if config.checkpoint and description.labels:  # A classifier must not pad with the token that ends its texts.
        return portable, frozenset(sample.ids[-1] for sample in portable.samples)
    return portable, new_stop_ids(config, description, chat)


def trained_chat(config: ModelConfig, description: Description) -> Chat:
    """Load the tokenizer. For a run's checkpoint, load it as that run did."""
    step = description.step
    return description.task.load_chat(config, description, step.run_config.trainer.conventions if step else None)


def _trained_rewrites(description: Description, chat: Chat) -> list[str]:
    """Return what training added to the chat template, such as tools, from the run's record or its adapter."""
    if description.step is not None:
        return description.step.run.identity.get(REWRITES_KEY, [])
    if (adapter := description.adapter) is None or TEMPLATE_FILE not in adapter.files:
        return []
    template = adapter.path(TEMPLATE_FILE).read_text(encoding="utf-8", errors="replace")
    return [] if template == chat.tokenizer.chat_template else rewrites_in(template)


def new_stop_ids(config: ModelConfig, description: Description, chat: Chat) -> frozenset[int]:
    """Return the stop tokens to export, as a new template or an adapter may end replies with another token."""
    changed = config.chat_template or config.tokenizer or config.adapter or config.checkpoint
    return chat.stop_ids if changed and description.is_decoder else frozenset()


def resolve_portable(
    config: ModelConfig, description: Description, chat: Chat, rewrites: Collection[str] = ()
) -> PortableTokenizer:
    """Return the tokenizer to export. A changed one is saved and read back now, so that it fails before any work."""
    portable = PortableTokenizer.of(chat, rewrites)
    if config.tokenizer or description.tokens.additions or portable.tokenizer is not chat.tokenizer:
        with TemporaryDirectory() as scratch:
            stored = description.checkpoint.config if description.wrapper else description.config
            write_json(Path(scratch, "config.json"), stored)
            portable.tokenizer.save_pretrained(scratch)
            portable.check_saved(Path(scratch))
    return portable
