"""Quantizing a model that was trained on packed weights. Rounding its merged weights would round the training away."""

from dataclasses import replace
from pathlib import Path

from elm.builders.description import describe_model
from elm.builders.model import ModelPlan, resolve_on_layout
from elm.builders.origin import adapted_bits
from elm.builders.result import adapter_section, is_of_old_run, lora_run_of
from elm.config import RunConfig
from elm.config.runs import config_of, run_config_of
from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.formats.hf.export import export_tensors, exportable
from elm.formats.quantized import CONFIG_KEY, plan_to_json
from elm.formats.source import InMemory
from elm.models.quantizer import plan_of, plan_quantization
from elm.provenance import bits_of, origin_of


def rounds_back(packed_bits: int | None, bits: int) -> bool:
    """Whether weights that are packed ones plus a small change lose much of the change when rounded to `bits`.

    They lie at a few fixed places between the new levels, so the change moves too few of them to another. A grid that
    is two bits finer or, from 8 bits, much coarser spreads them evenly enough.
    """
    return packed_bits is not None and (max(packed_bits, bits) <= 4 or 0 <= bits - packed_bits < 2)


def with_adapter_kept(config: RunConfig, plan: ModelPlan) -> ModelPlan:
    """If the plan quantizes a QLoRA run's `model/`, load that run's base, packed, with the adapter beside it."""
    asked, description = plan.quantization, plan.description
    if asked is None or (bits := bits_of(asked.dtype)) is None or plan.config.from_scratch:
        return plan
    origin = origin_of(description.repository)
    # A run of elm 0.1 trained on the merged weights rounded again, so it and its adapter belong on those.
    if (
        origin is None
        or origin.packed_bits is None
        or description.config.get(CONFIG_KEY)
        or is_of_old_run(config, training=plan.trains)
    ):
        return plan
    checkpoint = plan.config.checkpoint
    trains_whole = asked.simulate or (checkpoint is not None and run_config_of(checkpoint).trainer.lora is None)
    run = lora_run_of(plan.config)
    trained = None if run is None else _trained_plan(run, plan, quantized=True)
    if trained is None or trains_whole or asked.calibration or not adapted_bits(abstract := trained.abstract()):
        if rounds_back(origin.packed_bits, bits):
            raise ConfigError(_refusal(plan, origin.packed_bits, run), "quantization")
        return plan
    layers = exportable(abstract, plan_quantization(abstract, asked))

    as_trained = {path: replace(scheme, quant_method="elm") for path, scheme in plan_of(abstract).items()}

    def tensors() -> InMemory:
        notice_once(f"{plan.config.name_or_path} was trained on packed weights, so its adapter stays beside them.")
        if any(as_trained.get(path, scheme) != scheme for path, scheme in layers.items()):
            notice_once(f"They were in another format, so {asked.dtype} rounds them once more, which moves the logits.")
        return InMemory(plan.config.name_or_path, dict(export_tensors(trained.build(), layers)))

    packed = replace(description, config=description.config | {CONFIG_KEY: plan_to_json(abstract, layers)})
    return replace(plan, description=packed, quantization=asked.model_copy(update={"dtype": "none"}), repacked=tensors)


def on_original_base(plan: ModelPlan, bits: int) -> ModelPlan | None:
    """For a format that has no place for an adapter: the model as weights that `bits` do not round back.

    The adapters of its QLoRA runs are merged into the base as it was before they packed it. None if it came packed.
    """
    if rounds_back(adapted_bits(plan.abstract()), bits):
        return None
    origin, run = origin_of(plan.description.repository), lora_run_of(plan.config)
    if origin is None or not rounds_back(origin.packed_bits, bits):
        return plan
    earlier = None if run is None else on_original_base(_trained_plan(run, plan, quantized=False), bits)
    if earlier is None:
        return None
    return replace(plan, repacked=lambda: InMemory(plan.config.name_or_path, dict(export_tensors(earlier.build(), {}))))


def _trained_plan(run: Path, plan: ModelPlan, *, quantized: bool) -> ModelPlan:
    """With the run's own types, so that its base rounds to the codes that it trained on."""
    config = config_of(run).model_copy(update={"model": adapter_section(run)})
    config = config if quantized else config.model_copy(update={"quantization": None})
    try:
        return resolve_on_layout(config, describe_model(config.model), plan.layout)
    except CheckpointError as error:
        raise CheckpointError(
            f"Quantizing {plan.config.name_or_path} needs the model that its run began with. {error}"
        ) from error


def _refusal(plan: ModelPlan, packed_bits: int, run: Path | None) -> str:
    finer = "Leave it out" + (", or use int8" if packed_bits <= 4 else "")
    source = f"{run / 'adapter'}" if run else "the model/ in the folder of the run that trained it"
    return (
        f"would round away much of what {plan.config.name_or_path} learned, since it was trained on {packed_bits}-bit "
        f"weights. {finer}. To keep the adapter beside packed weights, name {source} as the model."
    )
