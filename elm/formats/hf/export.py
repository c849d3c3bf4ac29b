"""Write a model as a Hugging Face folder. An adapter is merged into plain weights, and stays beside packed ones."""

import shutil
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from elm.console import notice
from elm.data.chat.export import PortableTokenizer
from elm.data.tokenizer import TEMPLATE_FILE, Tokenizer
from elm.errors import CheckpointError
from elm.formats.checkpoint import Checkpoint
from elm.formats.hf.carried import carried_tensors
from elm.formats.hf.writer import CARD, EMBEDDER_FILES, PROCESSOR_FILES, write_json, write_safetensors, write_weights
from elm.formats.load import bindings, load_weights
from elm.formats.names import Renamed, StoredNames, as_stored, keeps_wrapper, renamed_for
from elm.formats.quantized import CONFIG_KEY, declare_fixed_adapters, plan_to_json, stored_plan
from elm.formats.source import INDEX_FILE, WEIGHTS_FILE, check_tensors
from elm.formats.tensors import model_tensors
from elm.models.base import Model, shallow_copy, weight_bytes
from elm.models.config_json import config_fields
from elm.models.description import MULTI_LABEL, REGRESSION, Description
from elm.models.embedder import pooling_config
from elm.models.quantizer import QuantPlan, apply_plan, exported_plan_of
from elm.models.sentence_transformers import listed_modules, score_activation
from elm.outputs import write_record
from elm.parallel.hardware import device_memory
from elm.parallel.hosts import is_primary, on_any_host, shared_draft, to_host, wait_for_all
from elm.provenance import Origin

Tensors = Iterable[tuple[str, np.ndarray]]


def without_dense(tensors: Tensors, description: Description, folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the other tensors, and then write each `Dense` module into its subfolder of `folder`."""
    modules: dict[str, dict[str, np.ndarray]] = {spec.folder: {} for spec in description.dense}
    for name, value in tensors:
        module, _, stored = name.partition(".")
        if module in modules:
            modules[module][stored] = value
        else:
            yield name, value
    for module, weights in modules.items():
        (folder / module).mkdir()
        write_safetensors(folder / module / WEIGHTS_FILE, weights)
        write_json(folder / module / "config.json", description.checkpoint.read_json(f"{module}/config.json"))


def unused_pooler(model: Model) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the checkpoint's pooler. Embeddings do not use it, but transformers would report it as missing."""
    description = model.description
    if {WEIGHTS_FILE, INDEX_FILE} & description.checkpoint.files:
        source = Renamed(description.checkpoint.weights, description, ["pooler.dense"])
        for name in sorted(source.tensors.keys() & {"pooler.dense.weight", "pooler.dense.bias"}):
            yield name, source.read(name).astype(model.runtime.param_dtype)


def copy_pooling(description: Description, folder: Path) -> None:
    repository = description.checkpoint
    listed = [f"{path}/config.json" for kind, path in listed_modules(repository) if kind == "Pooling"]
    for file in repository.files:
        if file in (*EMBEDDER_FILES, *listed) or file.endswith("_Pooling/config.json"):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_json(folder / file, repository.read_json(file))
    if "modules.json" not in repository.files and description.spec.causal:
        # Without these files sentence-transformers would take the mean, which suits only an encoder.
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
        ]
        write_json(folder / "modules.json", modules)
        (folder / "1_Pooling").mkdir(exist_ok=True)
        write_json(folder / "1_Pooling/config.json", pooling_config(description))


# The fraction of device memory that a model and its copy may fill. Rollouts still hold their KV cache.
_READ_BACK_SHARE = 0.7
# The largest drift of an export, by the bytes of its dtype. Only merging or unpacking causes any.
_TOLERANCE = {4: 1e-3, 2: 0.1}


def export_model(
    model: Model, tokenizer: Tokenizer, folder: Path, *, replace: bool = False, **options: Any
) -> float | None:
    """Call `write_model` on a draft that becomes `folder`, and return the drift of its logits."""
    with shared_draft(folder, replace=replace) as draft:
        drift = write_model(model, tokenizer, draft, folder, **options)
    notice(saved_message(folder, drift))
    return drift


def write_model(
    model: Model,
    tokenizer: Tokenizer,
    draft: Path,
    folder: Path,
    *,
    packed: bool = True,
    stop_ids: Collection[int] = (),
    portable: PortableTokenizer | None = None,
    card: str | None = None,
    origin: Origin | None = None,
    processor_overrides: Mapping[str, Any] | None = None,
) -> float | None:
    """Fill the draft of `folder`, read it back if memory allows, and return how far its logits are from the model's.

    Quantized layers stay packed, or with `packed=False` are dequantized. `stop_ids` are the tokens that end the
    model's texts. The saved tokenizer is checked against `portable`.
    """
    description = model.description
    require_plain_towers(description)
    plan = exportable(model, exported_plan_of(model)) if packed else {}
    config = {key: value for key, value in description.config.items() if key not in ("torch_dtype", CONFIG_KEY)}
    config |= task_config(description)
    reads_last_token = description.labels and description.spec.causal
    if reads_last_token and tokenizer is not None and config.get("pad_token_id") in (None, *stop_ids):
        tokenizer = _with_pad_token(tokenizer, stop_ids, description.spec.vocab_size)
        config["pad_token_id"] = tokenizer.pad_token_id
    config |= {"dtype": model.runtime.param_dtype.name} | ({CONFIG_KEY: plan_to_json(model, plan)} if plan else {})
    if is_primary():
        write_weights(draft, without_dense(export_tensors(model, plan), description, draft))
        config = _rewrapped(description, config)
        if config_fields(description.family):
            # transformers has the family, so loaders must not look for remote code, which an export lacks.
            config.pop("auto_map", None)
        write_json(draft / "config.json", config)
        if card is not None:
            (draft / CARD).write_text(card, encoding="utf-8", errors="replace")
        description.task.write_files(description, draft)
        if description.generates:
            ends = [token for token in (*stop_ids, getattr(tokenizer, "eos_token_id", None)) if token is not None]
            if generation := generation_config(description, ends):
                write_json(draft / "generation_config.json", generation)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        if keeps_wrapper(description) or description.reads_media:
            _write_processor(description.checkpoint, draft, processor_overrides or {})
        write_record(draft, origin or Origin(kind="model", bases=(description.checkpoint.as_source(),)))
    else:
        deque(model_tensors(model, plan), maxlen=0)  # Each tensor is gathered from all hosts.
    wait_for_all()
    if tokenizer is not None:
        (portable or PortableTokenizer(tokenizer)).check_saved(draft)
    drift = read_back_drift(model, Checkpoint(str(draft)))
    require_near(drift, _TOLERANCE[min(model.runtime.dtype.itemsize, model.runtime.param_dtype.itemsize)], folder)
    return drift


def task_config(description: Description) -> dict[str, Any]:
    """Return the keys of `config.json` that depend on the task and its head."""
    config: dict[str, Any] = {"architectures": [description.task.class_name(description)]}
    if description.is_decoder:
        # A stored head may have overruled the config, and other loaders go by the config alone.
        config["tie_word_embeddings"] = description.spec.head.tied
    if labels := description.labels:
        config |= {"id2label": dict(enumerate(labels)), "label2id": {name: index for index, name in enumerate(labels)}}
        config |= dict.fromkeys(description.config.keys() & {"num_labels", "_num_labels"}, len(labels))
        suits_head = description.config.get("problem_type") == (REGRESSION if len(labels) == 1 else MULTI_LABEL)
        if len(labels) != len(description.config.get("id2label") or labels) and not suits_head:
            config["problem_type"] = None
        if len(labels) == 1 and (activation := score_activation(description.checkpoint, description.config)):
            named = description.config.get("sentence_transformers") or {}
            config["sentence_transformers"] = named | {"activation_fn": activation}
    return config


def _with_pad_token(tokenizer: Tokenizer, ends: Collection[int], vocab_size: int) -> Tokenizer:
    """Choose a pad token that ends no text, since transformers scores a decoder at its last non-pad token."""
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, *special)
    usable = [token for token in candidates if token is not None and token < vocab_size]
    tokenizer = deepcopy(tokenizer)
    tokenizer.pad_token_id = min(usable, key=lambda token: token in ends, default=None)
    return tokenizer


def export_tensors(model: Model, plan: QuantPlan) -> Iterator[tuple[str, np.ndarray]]:
    """Yield every tensor of an export, under the name that the model's checkpoint gave it."""
    stored_name = StoredNames(model.description)
    tensors = ((stored_name(name), value) for name, value in model_tensors(model, plan))
    return chain(tensors, model.description.task.extra_tensors(model), carried_tensors(model))


def exportable(model: Model, plan: QuantPlan) -> QuantPlan:
    """Return the plan without the layers whose trained rows or factors cannot stay beside packed weights."""
    unpacked = {
        part.paths[0]
        for part in model.vocabulary_parts()
        if part.module.token_rows is not None or (part.module.lora is not None and part.module.lora.is_table)
    }
    return {path: scheme for path, scheme in plan.items() if path not in unpacked}


def require_plain_towers(description: Description) -> None:
    if description.adapter and description.task_wrapper and (tower := description.adapter.changed_tower(description)):
        raise CheckpointError(
            f"The adapter holds {tower}, but an export leaves the towers as they are. "
            "Merge it with `elm merge`, as a passthrough of BASE+ADAPTER."
        )


def _rewrapped(description: Description, config: dict[str, Any]) -> dict[str, Any]:
    if (wrapper := description.wrapper) is None:
        return config
    if keeps_wrapper(description):
        classes = {"architectures": [description.task.class_in(wrapper.classes)]}
        return wrapper.wrap(description.checkpoint.config, config | classes)
    cause = f"{wrapper.model_type} has no class for {description.task.name}"
    notice(f"The export is the text model alone, as {cause if description.storage else 'no towers were loaded'}.")
    return config


def generation_config(description: Description, ends: Collection[int]) -> dict[str, Any]:
    """Return the checkpoint's generation config, extended to stop at the end tokens that the model was trained on."""
    generation = description.checkpoint.read_optional_json("generation_config.json")
    roles = description.tokens.role_ids
    generation |= {key: roles[key] for key in ("bos_token_id", "pad_token_id") if key in roles and key in generation}
    stored = _end_ids(description, generation)
    added = sorted({*ends, *([roles["eos_token_id"]] if "eos_token_id" in roles else [])} - {*stored})
    return generation | {"eos_token_id": [*stored, *added]} if added else generation


def all_stop_ids(description: Description, more: Collection[int]) -> list[int]:
    """Return the checkpoint's end tokens, followed by those of `more` that it lacks."""
    return _end_ids(description, generation_config(description, more))


def _end_ids(description: Description, generation: dict[str, Any]) -> list[int]:
    ids = generation.get("eos_token_id", description.config.get("eos_token_id"))
    return [] if ids is None else np.atleast_1d(ids).tolist()


def _write_processor(checkpoint: Checkpoint, folder: Path, overrides: Mapping[str, Any]) -> None:
    # A processor prefers its older template file to the one that the tokenizer has saved.
    older = () if (folder / TEMPLATE_FILE).exists() else ("chat_template.json",)
    for file in checkpoint.files & {*PROCESSOR_FILES, *older}:
        shutil.copyfile(checkpoint.path(file), folder / file)
    if not overrides:
        return
    # transformers prefers the settings inside the processor's file to the image processor's file.
    if "image_processor" in (nested := checkpoint.read_optional_json("processor_config.json")):
        nested["image_processor"] |= overrides
        write_json(folder / "processor_config.json", nested)
    if settings := checkpoint.read_optional_json("preprocessor_config.json"):
        write_json(folder / "preprocessor_config.json", settings | overrides)


def read_back_drift(model: Model, saved: Checkpoint) -> float | None:
    """Load `saved`, and return the relative distance between its logits and the model's.

    If the two do not fit in memory together, as after QLoRA on a full GPU, check only the shapes and return None.
    """
    written = type(model)(as_stored(model.description.task.describe(saved), saved.weights), model.runtime)
    apply_plan(written, stored_plan(written.description) or saved.packed_layers(written, saved.weights))
    declare_fixed_adapters(written)
    source, layout = saved.with_hugging_face_names(lambda: written, saved.weights), model.runtime.layout
    both = weight_bytes(model, layout) + weight_bytes(written, layout)
    if on_any_host(both > _READ_BACK_SHARE * device_memory(layout.mesh.devices.flat[0])):
        source = renamed_for(written, source)
        for binding in bindings(written.parameters()):
            check_tensors(binding.shapes(source), source)
        return None
    load_weights(written, source)
    probe, logits = model.probe(), []
    for version in (shallow_copy(model), written):
        version.set_runtime(int8_activations=False)  # Their rounding would hide a small error, or look like one.
        logits.append(to_host(version(**probe)[0]))
    return float(np.linalg.norm(logits[1] - logits[0]) / np.linalg.norm(logits[0]))


def require_near(drift: float | None, tolerance: float, output: object) -> None:
    if drift is not None and not drift <= tolerance:
        raise CheckpointError(f"{output} was not written: read back, its logits were off by {drift:.2%}.")


def saved_message(output: object, drift: float | None, reference: str = "the model") -> str:
    if drift is None:
        return (
            f"Saved {output}. Two copies do not fit in memory, "
            "so only the names and shapes of its tensors were read back."
        )
    return f"Saved {output}. Read back, its logits are within {drift:.1e} of {reference}'s."
