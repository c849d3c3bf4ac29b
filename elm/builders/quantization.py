"""Keep the adapter of a model that was trained on packed weights, since rounding its merged weights would undo it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from elm.builders.description import describe_model
from elm.config import RunConfig
from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.formats.hf.export import export_tensors, exportable
from elm.formats.quantized import CONFIG_KEY, plan_to_json
from elm.formats.source import InMemory
from elm.models.quantizer import plan_of, plan_quantization
from elm.provenance import bits_of
from elm.runs.config import config_of
from elm.runs.migration import uses_old_run
from elm.runs.result import adapted_bits, adapter_section, lora_run_of

if TYPE_CHECKING:
    from elm.builders.model import ModelPlan


def rounds_back(packed_bits: int | None, bits: int) -> bool:
    """Return whether rounding to `bits` loses much of a small change that was added to packed weights.

    They lie at a few fixed places between the new levels, so the change moves too few of them to another. A grid that
    is two bits finer or, from 8 bits, much coarser spreads them evenly enough.
    """
    return packed_bits is not None and (max(packed_bits, bits) <= 4 or 0 <= bits - packed_bits < 2)


def with_adapter_kept(config: RunConfig, plan: "ModelPlan") -> "ModelPlan":
    """If the plan quantizes a QLoRA run's `model/`, load that run's base, packed, with the adapter beside it."""
    asked, description = plan.quantization, plan.description
    if asked is None or (bits := bits_of(asked.dtype)) is None or plan.config.from_scratch:
        return plan
    origin = description.checkpoint.origin
    if origin is None or origin.packed_bits is None or description.config.get(CONFIG_KEY):
        return plan
    if uses_old_run(config, training=plan.trains):  # elm 0.1 trained on the merged weights, rounded again.
        return plan
    trains_whole = asked.simulate or (description.step is not None and description.step.run_config.trainer.lora is None)
    run = lora_run_of(plan.config)
    trained = None if run is None else _trained_plan(run, plan, quantized=True)
    if trained is None or trains_whole or asked.calibration or not adapted_bits(abstract := trained.abstract()):
        if rounds_back(origin.packed_bits, bits):
            raise ConfigError(_rounding_message(plan, origin.packed_bits, run), "quantization")
        return plan
    layers = exportable(abstract, plan_quantization(abstract, asked))

    as_trained = {path: replace(scheme, quant_method="elm") for path, scheme in plan_of(abstract).items()}

    def tensors() -> InMemory:
        notice_once(f"{plan.config.name_or_path} was trained on packed weights, so its adapter stays beside them.")
        if any(as_trained.get(path, scheme) != scheme for path, scheme in layers.items()):
            notice_once(f"They were in another format, so {asked.dtype} rounds them once more, which moves the logits.")
        return InMemory(plan.config.name_or_path, dict(export_tensors(trained.build(), layers)))

    packed = replace(description, config=description.config | {CONFIG_KEY: plan_to_json(abstract, layers)})
    return replace(plan, description=packed, quantization=asked.replace(dtype="none"), repacked=tensors)


def on_original_base(plan: "ModelPlan", bits: int) -> "ModelPlan | None":
    """Return a plan whose training survives rounding to `bits`, for a format that cannot hold an adapter.

    The adapters of its QLoRA runs are merged into the unpacked base model. It is None if that base came packed.
    """
    if rounds_back(adapted_bits(plan.abstract()), bits):
        return None
    origin, run = plan.description.checkpoint.origin, lora_run_of(plan.config)
    if origin is None or not rounds_back(origin.packed_bits, bits):
        return plan
    earlier = None if run is None else on_original_base(_trained_plan(run, plan, quantized=False), bits)
    if earlier is None:
        return None
    return replace(plan, repacked=lambda: InMemory(plan.config.name_or_path, dict(export_tensors(earlier.build(), {}))))


def _trained_plan(run: Path, plan: "ModelPlan", *, quantized: bool) -> "ModelPlan":
    """Plan the run's model with the run's dtypes, so that its base rounds to the codes that it trained on."""
    from elm.builders.model import resolve_on_layout  # It builds on this module.

    config = config_of(run).replace(model=adapter_section(run))
    config = config if quantized else config.replace(quantization=None)
    try:
        return resolve_on_layout(config, describe_model(config.model), plan.layout)
    except CheckpointError as error:
        raise CheckpointError(
            f"Quantizing {plan.config.name_or_path} needs the model that its run began with. {error}"
        ) from error


def _rounding_message(plan: "ModelPlan", packed_bits: int, run: Path | None) -> str:
    finer = "Leave it out" + (", or use int8" if packed_bits <= 4 else "")
    source = f"{run / 'adapter'}" if run else "the model/ in the folder of the run that trained it"
    return (
        f"would round away much of what {plan.config.name_or_path} learned, since it was trained on {packed_bits}-bit "
        f"weights. {finer}. To keep the adapter beside packed weights, name {source} as the model."
    )
