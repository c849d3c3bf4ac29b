"""Write a model as a Hugging Face folder, with any adapter merged in."""

import shutil
from collections import deque
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from elm.checkpoint.carried import carried_tensors
from elm.checkpoint.dense import without_dense
from elm.checkpoint.layout import Spelling, keeps_wrapper
from elm.checkpoint.load import bindings, check_tensors, load_weights
from elm.checkpoint.names import as_stored, renamed_for
from elm.checkpoint.quantized import CONFIG_KEY, plan_to_json, stored_plan
from elm.checkpoint.source import open_weights
from elm.checkpoint.task_files import copy_pooling, task_config, unused_pooler, with_padding
from elm.checkpoint.tensors import model_tensors
from elm.checkpoint.writer import CARD, PROCESSOR_FILES, write_json, write_weights
from elm.console import notice, warn
from elm.data.portable import PortableTokenizer
from elm.data.tokenizer import TEMPLATE_FILE
from elm.errors import CheckpointError
from elm.hub import Repository
from elm.models.base import Model, shallow_copy
from elm.models.config_json import config_fields
from elm.models.description import Description, describe
from elm.models.footprint import weight_bytes
from elm.models.lora import adapted_parts
from elm.models.quantizer import apply_plan, own_plan_of
from elm.parallel.hardware import device_memory
from elm.parallel.hosts import is_primary, on_any_host, shared_draft, to_host, wait_for_all

# The largest relative distance between the logits before and after. Only merging or unpacking causes any.
_TOLERANCE = {4: 1e-3, 2: 0.1}
# The share of a device that a model and its copy may fill. A run's rollouts still hold their pool.
_READ_BACK_SHARE = 0.7


def export_model(
    model: Model,
    tokenizer: Any,
    folder: Path,
    *,
    replace: bool = False,
    packed: bool = True,
    stop_ids: Collection[int] = (),
    portable: PortableTokenizer | None = None,
    card: str | None = None,
) -> float | None:
    """Write the folder atomically, read it back if there is room, and return how far its logits are from the model's.

    Quantized layers stay packed, or with `packed=False` are written as the values that they stand for.
    `stop_ids` are the tokens with which the model's texts end. The saved tokenizer is checked against `portable`.
    """
    require_plain_towers(model.description)
    plan = own_plan_of(model) if packed else {}
    config = {key: value for key, value in model.description.config.items() if key not in ("torch_dtype", CONFIG_KEY)}
    config |= task_config(model.description)
    reads_last_token = model.description.labels and model.description.spec.causal
    if reads_last_token and tokenizer is not None and config.get("pad_token_id") in (None, *stop_ids):
        tokenizer = with_padding(tokenizer, stop_ids, model.description.spec.vocab_size)
        config["pad_token_id"] = tokenizer.pad_token_id
    config |= {"dtype": model.runtime.param_dtype.name} | ({CONFIG_KEY: plan_to_json(plan)} if plan else {})
    tolerance = _TOLERANCE[min(model.runtime.dtype.itemsize, model.runtime.param_dtype.itemsize)]
    with shared_draft(folder, replace=replace) as draft:
        spelling = Spelling(model.description)
        tensors = ((spelling(name), value) for name, value in model_tensors(model, plan))
        if is_primary():
            own = without_dense(tensors, model.description, draft)
            write_weights(draft, chain(own, unused_pooler(model), carried_tensors(model)))
            config = _without_remote_code(model.description, _rewrapped(model.description, config))
            write_json(draft / "config.json", config)
            if card is not None:
                (draft / CARD).write_text(card, encoding="utf-8", errors="replace")
            if model.task == "embedding" and model.description.vision is None:
                copy_pooling(model.description, draft)
            if model.description.generates:
                ends = {*stop_ids, getattr(tokenizer, "eos_token_id", None)} - {None}
                if generation := generation_config(model.description, ends):
                    write_json(draft / "generation_config.json", generation)
            if tokenizer is not None:
                tokenizer.save_pretrained(draft)
            if keeps_wrapper(model.description) or model.description.reads_media:
                _copy_processor(model.description.repository, draft)
                _override_processor(draft, model.description.processor_overrides)
        else:
            deque(tensors, maxlen=0)  # Each tensor is gathered from all hosts.
        wait_for_all()
        if tokenizer is not None:
            (portable or PortableTokenizer(tokenizer)).check_saved(draft)
        drift = _drift(model, draft)
        if drift is None:
            outcome = "Two copies do not fit in memory, so only the names and shapes of its tensors were read back."
        else:
            outcome = f"Read back, its logits are within {drift:.1e} of the model's."
        if plan and adapted_parts(model):
            warn("The adapter was merged into the quantized base and rounded again, which moves the logits.")
        elif drift is not None and not drift <= tolerance:
            raise CheckpointError(f"{folder} was not written: read back, its logits were off by {drift:.2%}.")
    notice(f"Saved {folder}. {outcome}")
    return drift


def require_plain_towers(description: Description) -> None:
    if description.adapted_tower and description.task_wrapper:
        raise CheckpointError(
            f"The adapter holds {description.adapted_tower}, and an export leaves the towers as they are. "
            "Merge it with `elm merge`, as a passthrough of BASE+ADAPTER."
        )


def _rewrapped(description: Description, config: dict[str, Any]) -> dict[str, Any]:
    if (wrapper := description.wrapper) is None:
        return config
    if keeps_wrapper(description):
        classes = {"architectures": [wrapper.classes[description.task]]}
        return wrapper.wrap(description.wrapper_config, config | classes)
    cause = f"{wrapper.model_type} has no class for {description.task}"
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
    generation = description.repository.read_optional_json("generation_config.json")
    roles = description.tokens.role_ids
    generation |= {key: roles[key] for key in ("bos_token_id", "pad_token_id") if key in roles and key in generation}
    own = _stop_ids(description, generation)
    added = sorted({*ends, *([roles["eos_token_id"]] if "eos_token_id" in roles else [])} - {*own})
    return generation | {"eos_token_id": [*own, *added]} if added else generation


def _stop_ids(description: Description, generation: dict[str, Any]) -> list[int]:
    ids = generation.get("eos_token_id", description.config.get("eos_token_id"))
    return [] if ids is None else np.atleast_1d(ids).tolist()


def _drift(model: Model, folder: Path) -> float | None:
    """None where the folder's weights would not fit beside the model's, as after QLoRA on a full card."""
    # Rounded activations would hide a small fault, or look like one.
    model = shallow_copy(model)
    model.set_runtime(int8_activations=False)
    repository = Repository(str(folder))
    source = open_weights(repository)
    written = type(model)(as_stored(describe(repository, model.task), source), model.runtime)
    apply_plan(written, stored_plan(written.description))
    layout = model.runtime.layout
    both = weight_bytes(model, layout) + weight_bytes(written, layout)
    if on_any_host(both > _READ_BACK_SHARE * device_memory(layout.mesh.devices.flat[0])):
        source = renamed_for(written, source)
        for binding in bindings(written.parameters()):
            check_tensors(binding.shapes(source), source)
        return None
    load_weights(written, source)
    probe = model.probe()
    before, after = (to_host(each(**probe)[0]) for each in (model, written))
    return float(np.linalg.norm(after - before) / np.linalg.norm(before))
