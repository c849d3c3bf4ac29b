"""Record which models a result was made from, and check adapters against those records."""

from typing import Any, Literal

from elm.config import ModelConfig, RunConfig
from elm.errors import CheckpointError
from elm.formats.checkpoint import Checkpoint
from elm.formats.peft.folder import PeftAdapter
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import plan_of
from elm.provenance import ROUNDING_KEYS, Origin, Source
from elm.runs.config import config_of
from elm.runs.folder import run_of


def origin_for(
    config: ModelConfig,
    model: Model,
    kind: Literal["model", "adapter", "gguf"] = "model",
    *,
    base: Source | None = None,
    step: int | None = None,
    run: RunConfig | None = None,
) -> Origin:
    """Describe `model`, which was loaded as `config` says. `run` is the config of a run that trained it to `step`."""
    description = model.description
    base = base or description.checkpoint.as_source()
    if description.step is not None and step is None:
        step, run = description.step.number, description.step.run_config
    adapters = () if description.adapter is None else (description.adapter.as_source(description.adapter.fingerprint),)
    rounding: dict[str, Any] = {}
    if run is not None and run.quantization is not None and run.quantization.dtype != "none":
        section = run.quantization.model_dump(include=ROUNDING_KEYS)
        rounding = {"quantization": section, "param_dtype": run.loader.param_dtype}
    inherited_bits = base.origin.packed_bits if base.origin and not config.from_scratch else None
    return Origin(
        kind=kind,
        bases=(base,),
        adapters=adapters,
        from_scratch=config.from_scratch,
        step=step,
        **rounding,
        packed_bits=adapted_bits(model) or inherited_bits,
    )


def trained_dtype(description: Description) -> str | None:
    """Return the dtype from which the model's run quantized its weights. Another dtype would give other codes."""
    if description.step is not None and description.step.run_config.quantization is not None:
        return description.step.run_config.loader.param_dtype
    origin = (description.adapter or description.checkpoint).origin
    return origin.param_dtype if origin else None


def adapted_bits(model: Model) -> int | None:
    """Return the lowest bit width of a packed weight that has an adapter, or None if there is no such weight."""
    plan = plan_of(model)
    adapted = (part for part in model.parts() if part.paths[0] in plan)
    adapted = (part for part in adapted if part.module.lora is not None or part.module.adapter_a is not None)
    return min((plan[part.paths[0]].format.bits for part in adapted), default=None)


def require_own_base(adapter: PeftAdapter, base: Checkpoint) -> None:
    """Refuse an adapter whose base has changed under its name, or has the adapter in its weights already."""
    run = run_of(adapter.name)
    is_its_merge = run is not None and run == run_of(base.name)
    if is_its_merge or (base.origin is not None and base.origin.includes(adapter.fingerprint)):
        raise CheckpointError(f"{base.name} has {adapter.name} in its weights already. Leave model.adapter out.")
    recorded = adapter.origin.bases[0].fingerprint if adapter.origin and adapter.origin.bases else None
    # A hub model is at the adapter's commit, unless the user has asked for another.
    names = adapter.config.get("base_model_name_or_path"), run and config_of(run).model.name_or_path
    if recorded and not base.is_on_hub and base.name in names and recorded != base.fingerprint:
        raise CheckpointError(
            f"{base.name} has changed since {adapter.name} was trained on it. Restore it, or use the run's model/. "
            "To put the adapter on the new weights all the same, name them by another path."
        )
