"""Write a model's adapter as a PEFT folder."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from elm.data.tokenizer import TEMPLATE_FILE, TOKENS_FILE, Tokenizer
from elm.formats.hf.export import generation_config, task_config
from elm.formats.hf.writer import CARD, write_json, write_safetensors
from elm.formats.peft.folder import (
    CONFIG_FILE,
    HEAD_FILE,
    LABELS_FILE,
    MAGNITUDE,
    PREFIX,
    TOKEN_ROWS,
    WEIGHTS_FILE,
    FusedLayout,
    factor_name,
    fused_factor_name,
    table_factor_name,
)
from elm.formats.peft.load import head_bindings
from elm.formats.tensors import fetch, stored_tensors
from elm.layers.ffn.moe import ExpertMatrices
from elm.layers.linear import Linear
from elm.layers.weights import Saved
from elm.models.base import Model
from elm.models.lora import adapted_parts, experts_path, fused_name, modules_named
from elm.models.parameters import Part
from elm.outputs import folder_output, write_record
from elm.parallel.hosts import is_primary
from elm.provenance import Origin

Tensors = Iterator[tuple[str, np.ndarray]]
# For each experts module and fused parameter: its projections, each with the layer's index in its stack.
Fused = dict[tuple[str, str], list[tuple[Part, int]]]


def export_adapter(
    model: Model,
    folder: Path,
    *,
    replace: bool = False,
    tokenizer: Tokenizer = None,
    stop_ids: Collection[int] = (),
    card: str | None = None,
    template: str | None = None,
    origin: Origin | None = None,
) -> None:
    """Write the adapter. If tokens were added, also write `tokenizer` and a generation config with `stop_ids`.

    `template` is the chat template that it was trained with, if that is not its base model's.
    """
    description, fused = model.description, _fused_parameters(model)
    tensors = dict([*_single_factors(model), *_fused_factors(model, fused), *_whole_weights(model)])
    config = _config(model, fused)
    if not is_primary():
        return
    with folder_output(folder, replace=replace) as draft:
        write_safetensors(draft / WEIGHTS_FILE, {name: np.ascontiguousarray(value) for name, value in tensors.items()})
        write_json(draft / CONFIG_FILE, config)
        if card is not None:
            (draft / CARD).write_text(card, encoding="utf-8", errors="replace")
        if labels := description.labels:
            write_json(draft / LABELS_FILE, labels)
            if problem := task_config(description).get("problem_type", description.config.get("problem_type")):
                write_json(draft / HEAD_FILE, {"problem_type": problem})
        if description.tokens.additions or description.tokens.rows:
            _write_tokens(model, draft, tokenizer, stop_ids)
        if template is not None:
            (draft / TEMPLATE_FILE).write_text(template, encoding="utf-8")
        write_record(draft, origin or Origin(kind="adapter", bases=(description.checkpoint.as_source(),)))


def _write_tokens(model: Model, folder: Path, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
    description = model.description
    if additions := [addition._asdict() for addition in description.tokens.additions]:
        write_json(folder / TOKENS_FILE, {"additions": additions, "vocab_size": description.spec.vocab_size})
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if description.generates:
        generation = generation_config(description, stop_ids)
        write_json(folder / "generation_config.json", dict(description.tokens.role_ids) | generation)


def _config(model: Model, fused: Fused) -> dict[str, Any]:
    description, parts = model.description, adapted_parts(model)
    lora = parts[0].module.lora
    config = {
        "peft_type": "LORA",
        "task_type": description.task.peft_type,
        "base_model_name_or_path": description.checkpoint.name,
        "revision": description.checkpoint.commit if description.checkpoint.is_on_hub else None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        # PEFT refuses dropout in an adapter that has target_parameters.
        "lora_dropout": 0.0 if fused else float(max(part.module.lora.dropout for part in parts)),
        "bias": "none",
        "target_modules": _shortest_targets(model),
        "fan_in_fan_out": description.spec.transposed,
        "modules_to_save": _saved_modules(model) or None,
    }
    rows = {description.peft_path(part.paths[0]): list(part.module.token_rows.ids) for part in _with_rows(model)}
    layers, counts = sum(block.moe is not None for block in description.spec.blocks), Counter(name for _, name in fused)
    parameters = {f"experts.{name}" if counts[name] == layers else f"{module}.{name}" for module, name in fused}
    # Older readers refuse keys that they do not know, so these are written only where they are used.
    optional = {
        "use_rslora": lora.rslora,
        "use_dora": lora.magnitude is not None,
        "target_parameters": sorted(parameters),
        "trainable_token_indices": rows,
    }
    config |= {key: value for key, value in optional.items() if value}
    if wrapper := description.task_wrapper:
        # Towers have layers of the same names.
        if any(description.is_in_tower(part.paths[0]) for part in parts):
            paths = (path for part in _single(model) for path in part.paths)
            config["target_modules"] = sorted(map(description.peft_path, paths))
        else:
            config["exclude_modules"] = wrapper.tower_pattern
    return config


def _single(model: Model) -> list[Part]:
    return [part for part in adapted_parts(model) if not isinstance(part.module, ExpertMatrices)]


def _with_rows(model: Model) -> list[Part]:
    return [part for part in model.parts() if getattr(part.module, "token_rows", None) is not None]


def _single_factors(model: Model) -> Tensors:
    for part in _single(model):
        lora = part.module.lora
        for place, stored in part.places():
            path = model.description.peft_path(stored)
            a, b = fetch(lora.a.get_value(), place), fetch(lora.b.get_value(), place)
            if lora.is_table:
                yield from ((table_factor_name(path, "A"), b.T), (table_factor_name(path, "B"), a.T))
            else:
                yield from ((factor_name(path, "A"), a), (factor_name(path, "B"), b))
            if lora.magnitude is not None:
                yield f"{PREFIX}{path}.{MAGNITUDE}", fetch(lora.magnitude.get_value(), place)
    for part in _with_rows(model):
        path = model.description.peft_path(part.paths[0])
        yield f"{PREFIX}{path}.{TOKEN_ROWS}", fetch(part.module.token_rows.values.get_value(), ())


def _fused_parameters(model: Model) -> Fused:
    fused: Fused = {}
    for part in (part for part in adapted_parts(model) if isinstance(part.module, ExpertMatrices)):
        for (layer, expert), path in part.places():
            if expert == 0:
                module = model.description.peft_path(experts_path(path))
                fused.setdefault((module, fused_name(model, part)), []).append((part, layer))
    return fused


def _fused_factors(model: Model, fused: Fused) -> Tensors:
    for (module, name), projections in fused.items():
        loras = [(part.module.lora, (layer,)) for part, layer in projections]
        a = next(fetch(lora.a.get_value(), place) for lora, place in loras if lora.a is not None)
        halves = [fetch(lora.b.get_value(), place) for lora, place in loras]
        b = np.concatenate(halves, axis=1)
        for (part, _), rows in zip(projections, halves, strict=True):
            layout = FusedLayout.of(model.description, part)
            b[:, layout.stored_rows(rows.shape[1])] = rows
        depth = name != "down_proj" and (module, "down_proj") in fused
        yield from zip((fused_factor_name(module, depth, half) for half in "AB"), layout.fuse(a, b), strict=True)


def _whole_weights(model: Model) -> Tensors:
    yield from ((str(head.tensors[0]), fetch(head.weight.get_value(), ())) for head in head_bindings(model))
    for parameter in (weight for weight in model.parameters() if isinstance(weight.variable, Saved)):
        wrapped = ""
        if getattr(parameter.module, "lora", None) is not None:
            wrapped = ".base_layer"
        elif getattr(parameter.module, "token_rows", None) is not None:
            wrapped = ".token_adapter.base_layer"
        for tensor, values in stored_tensors([parameter]):
            path, _, leaf = model.description.peft_path(tensor).rpartition(".")
            yield f"{PREFIX}{path}{wrapped}.{leaf}", values


def _saved_modules(model: Model) -> list[str]:
    description = model.description
    # PEFT wraps a head of two layers as one module.
    paths, inside = [part.paths[0] for part in model.head_parts()], f"{description.family.prefix}."
    saved = {path if path.startswith(inside) else path.partition(".")[0] for path in paths}
    held = {path: description.peft_path(path) for path in model.saved_modules}
    named = modules_named(model, sorted({path.rpartition(".")[2] for path in held.values()}))
    for path in held.values():
        # Use only the last part, unless another module has it too. A tower's modules may be unknown here.
        last = path.rpartition(".")[2]
        saved.add(last if named[last] <= held.keys() and not description.task_wrapper else path)
    return sorted(saved)


def _shortest_targets(model: Model) -> list[str]:
    """Return the last part of each path, as servers expect, unless a layer or expert without an adapter has it too."""
    description = model.description
    linears = (part for part in model.parts() if isinstance(part.module, Linear) and part.module.lora is None)
    plain = {part.paths[0].rpartition(".")[2] for part in linears if not description.is_in_tower(part.paths[0])}
    experts = {"gate_proj", "up_proj", "down_proj"} if description.spec.router else set()

    def target(path: str) -> str:
        names = path.split(".")
        # Use at most two parts, since transformers renames the outer modules in some families.
        return path if names[-1] in plain else ".".join(names[-2 if names[-1] in experts else -1 :])

    return sorted({target(description.peft_path(path)) for part in _single(model) for path in part.paths})
