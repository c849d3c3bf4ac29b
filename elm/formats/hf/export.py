"""Write a model as a Hugging Face folder. An adapter is merged into plain weights, and stays beside packed ones."""

import shutil
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from elm.console import notice
from elm.data.chat.export import PortableTokenizer
from elm.data.tokenizer import TEMPLATE_FILE
from elm.errors import CheckpointError
from elm.formats.checkpoint import Checkpoint
from elm.formats.hf.carried import carried_tensors
from elm.formats.hf.embedder import without_dense
from elm.formats.hf.writer import CARD, PROCESSOR_FILES, write_json, write_weights
from elm.formats.load import bindings, load_weights
from elm.formats.names import StoredNames, as_stored, keeps_wrapper, renamed_for
from elm.formats.quantized import CONFIG_KEY, declare_fixed_adapters, plan_to_json, stored_plan
from elm.formats.source import TensorSource, check_tensors
from elm.formats.tensors import model_tensors
from elm.hub import Repository
from elm.models.base import Model, shallow_copy
from elm.models.config_json import config_fields
from elm.models.description import MULTI_LABEL, REGRESSION, Description
from elm.models.footprint import weight_bytes
from elm.models.quantizer import QuantPlan, apply_plan, exported_plan_of
from elm.models.sentence_transformers import score_activation
from elm.outputs import write_record
from elm.parallel.hardware import device_memory
from elm.parallel.hosts import is_primary, on_any_host, shared_draft, to_host, wait_for_all
from elm.provenance import Origin

# The share of a device that a model and its copy may fill. A run's rollouts still hold their pool.
_READ_BACK_SHARE = 0.7


def drift_from(model: Model, written: Model, source: TensorSource) -> float | None:
    """The relative distance between their logits, once the abstract model `written` is filled from `source`.

    None where its weights would not fit beside the model's, as after QLoRA on a full card.
    """
    layout = model.runtime.layout
    both = weight_bytes(model, layout) + weight_bytes(written, layout)
    if on_any_host(both > _READ_BACK_SHARE * device_memory(layout.mesh.devices.flat[0])):
        source = renamed_for(written, source)
        for binding in bindings(written.parameters()):
            check_tensors(binding.shapes(source), source)
        return None
    load_weights(written, source)
    probe, logits = model.probe(), []
    for each in (shallow_copy(model), written):
        each.set_runtime(int8_activations=False)  # They would hide a small fault, or look like one.
        logits.append(to_host(each(**probe)[0]))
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


# The largest relative distance between the logits before and after. Only merging or unpacking causes any.
_TOLERANCE = {4: 1e-3, 2: 0.1}


def export_model(model: Model, tokenizer: Any, folder: Path, *, replace: bool = False, **options: Any) -> float | None:
    """`write_model` as a whole output. Returns how far its logits are from the model's."""
    with shared_draft(folder, replace=replace) as draft:
        drift = write_model(model, tokenizer, draft, folder, **options)
    notice(saved_message(folder, drift))
    return drift


def write_model(
    model: Model,
    tokenizer: Any,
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
    """Fill the draft of `folder`, read it back if there is room, and return how far its logits are from the model's.

    Quantized layers stay packed, or with `packed=False` are written as the values that they stand for.
    `stop_ids` are the tokens with which the model's texts end. The saved tokenizer is checked against `portable`.
    """
    description = model.description
    require_plain_towers(description)
    plan = exportable(model, exported_plan_of(model)) if packed else {}
    config = {key: value for key, value in description.config.items() if key not in ("torch_dtype", CONFIG_KEY)}
    config |= task_config(description)
    reads_last_token = description.labels and description.spec.causal
    if reads_last_token and tokenizer is not None and config.get("pad_token_id") in (None, *stop_ids):
        tokenizer = with_padding(tokenizer, stop_ids, description.spec.vocab_size)
        config["pad_token_id"] = tokenizer.pad_token_id
    config |= {"dtype": model.runtime.param_dtype.name} | ({CONFIG_KEY: plan_to_json(model, plan)} if plan else {})
    if is_primary():
        write_weights(draft, without_dense(export_tensors(model, plan), description, draft))
        write_json(draft / "config.json", _without_remote_code(description, _rewrapped(description, config)))
        if card is not None:
            (draft / CARD).write_text(card, encoding="utf-8", errors="replace")
        description.task.write_files(description, draft)
        if description.generates:
            ends = {*stop_ids, getattr(tokenizer, "eos_token_id", None)} - {None}
            if generation := generation_config(description, ends):
                write_json(draft / "generation_config.json", generation)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        if keeps_wrapper(description) or description.reads_media:
            _copy_processor(description.checkpoint, draft)
            _override_processor(draft, processor_overrides or {})
        write_record(draft, origin or Origin(kind="model", bases=(description.checkpoint.as_source(),)))
    else:
        deque(model_tensors(model, plan), maxlen=0)  # Each tensor is gathered from all hosts.
    wait_for_all()
    if tokenizer is not None:
        (portable or PortableTokenizer(tokenizer)).check_saved(draft)
    drift = _drift(model, draft)
    require_near(drift, _TOLERANCE[min(model.runtime.dtype.itemsize, model.runtime.param_dtype.itemsize)], folder)
    return drift


def task_config(description: Description) -> dict[str, Any]:
    config: dict[str, Any] = {"architectures": [description.task.class_name(description)]}
    if description.is_decoder:
        # A stored head may have overruled the config, and other loaders go by the config alone.
        config["tie_word_embeddings"] = description.spec.head.tied
    if labels := description.labels:
        config |= {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
        config |= dict.fromkeys(description.config.keys() & {"num_labels", "_num_labels"}, len(labels))
        suits_head = description.config.get("problem_type") == (REGRESSION if len(labels) == 1 else MULTI_LABEL)
        if len(labels) != len(description.config.get("id2label") or labels) and not suits_head:
            config["problem_type"] = None
        if len(labels) == 1 and (activation := score_activation(description.checkpoint, description.config)):
            named = description.config.get("sentence_transformers") or {}
            config["sentence_transformers"] = named | {"activation_fn": activation}
    return config


def with_padding(tokenizer: Any, ends: Collection[int], vocab_size: int) -> Any:
    """transformers scores a decoder at the last token that is not the pad token, so no text may end with that."""
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, *special)
    usable = [token for token in candidates if token is not None and token < vocab_size]
    tokenizer = deepcopy(tokenizer)
    tokenizer.pad_token_id = min(usable, key=lambda token: token in ends, default=None)
    return tokenizer


def export_tensors(model: Model, plan: QuantPlan) -> Iterator[tuple[str, np.ndarray]]:
    """Every tensor of an export, under the name that the model's checkpoint gave it."""
    spelling = StoredNames(model.description)
    own = ((spelling(name), value) for name, value in model_tensors(model, plan))
    return chain(own, model.description.task.extra_tensors(model), carried_tensors(model))


def exportable(model: Model, plan: QuantPlan) -> QuantPlan:
    """The plan without the layers whose trained rows or factors cannot stay beside packed weights."""
    unpacked = {
        part.paths[0]
        for part in model.vocabulary_parts()
        if part.module.token_rows is not None or (part.module.lora is not None and part.module.lora.is_table)
    }
    return {path: scheme for path, scheme in plan.items() if path not in unpacked}


def require_plain_towers(description: Description) -> None:
    if description.adapter and description.task_wrapper and (tower := description.adapter.changed_tower(description)):
        raise CheckpointError(
            f"The adapter holds {tower}, and an export leaves the towers as they are. "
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


def _without_remote_code(description: Description, config: dict[str, Any]) -> dict[str, Any]:
    """`auto_map` names Python files that an export lacks, and loaders with `trust_remote_code` would look for them."""
    is_in_transformers = bool(config_fields(description.family))
    return {key: value for key, value in config.items() if key != "auto_map" or not is_in_transformers}


def _copy_processor(repository: Repository, folder: Path) -> None:
    # A processor prefers its older template file to the one that the tokenizer has saved.
    older = () if (folder / TEMPLATE_FILE).exists() else ("chat_template.json",)
    for file in repository.files & {*PROCESSOR_FILES, *older}:
        shutil.copyfile(repository.path(file), folder / file)


def _override_processor(folder: Path, overrides: Mapping[str, Any]) -> None:
    """transformers prefers the settings inside the processor's file to the image processor's own."""
    if not overrides:
        return
    saved = Repository(str(folder))
    if "image_processor" in (nested := saved.read_optional_json("processor_config.json")):
        write_json(
            folder / "processor_config.json", nested | {"image_processor": nested["image_processor"] | overrides}
        )
    if own := saved.read_optional_json("preprocessor_config.json"):
        write_json(folder / "preprocessor_config.json", own | overrides)


def all_stop_ids(description: Description, more: Collection[int]) -> list[int]:
    """The checkpoint's own end tokens, and then those of `more` that it lacks."""
    return _stop_ids(description, generation_config(description, more))


def generation_config(description: Description, ends: Collection[Any]) -> dict[str, Any]:
    """The checkpoint's own, which must also stop at the end tokens that the model was trained to write."""
    generation = description.checkpoint.read_optional_json("generation_config.json")
    roles = description.tokens.role_ids
    generation |= {key: roles[key] for key in ("bos_token_id", "pad_token_id") if key in roles and key in generation}
    own = _stop_ids(description, generation)
    added = sorted({*ends, *([roles["eos_token_id"]] if "eos_token_id" in roles else [])} - {*own})
    return generation | {"eos_token_id": [*own, *added]} if added else generation


def _stop_ids(description: Description, generation: dict[str, Any]) -> list[int]:
    ids = generation.get("eos_token_id", description.config.get("eos_token_id"))
    return [] if ids is None else np.atleast_1d(ids).tolist()


def _drift(model: Model, folder: Path) -> float | None:
    saved = Checkpoint(str(folder))
    source = saved.weights
    written = type(model)(as_stored(model.description.task.describe(saved), source), model.runtime)
    apply_plan(written, stored_plan(written.description))
    declare_fixed_adapters(written)
    return drift_from(model, written, source)
