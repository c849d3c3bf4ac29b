"""What a result records of the models that it was made from, and what those records refuse."""

from pathlib import Path
from typing import Any

from elm.config import ModelConfig, RunConfig
from elm.config.runs import config_of, run_config_of, run_of
from elm.errors import CheckpointError
from elm.formats.peft.folder import open_adapter, read_adapter_config
from elm.formats.source import TensorSource, fingerprint
from elm.hub import Repository
from elm.models.base import Model
from elm.models.quantizer import plan_of
from elm.provenance import ROUNDING_KEYS, Origin, Source, origin_of, source_of


def origin_for(
    config: ModelConfig,
    model: Model,
    kind: Any = "model",
    *,
    base: Source | None = None,
    step: int | None = None,
    run: RunConfig | None = None,
) -> Origin:
    """Of `model`, which was loaded as `config` says. `run` is the config of a run that trained it to `step`."""
    base = base or source_of(model.description.repository)
    if config.checkpoint is not None and step is None:
        step, run = int(Path(config.checkpoint).name), run_config_of(config.checkpoint)
    adapters = () if config.adapter is None else (adapter_source(Repository(config.adapter)),)
    rounding: dict[str, Any] = {}
    if run is not None and run.quantization is not None and run.quantization.dtype != "none":
        section = run.quantization.model_dump(include=ROUNDING_KEYS)
        rounding = {"quantization": section, "param_dtype": run.loader.param_dtype}
    return Origin(
        kind=kind,
        bases=(base,),
        adapters=adapters,
        from_scratch=config.from_scratch,
        step=step,
        **rounding,
        packed_bits=adapted_bits(model)
        or (base.origin.packed_bits if base.origin and not config.from_scratch else None),
    )


def trained_dtype(config: ModelConfig, base: Repository) -> str | None:
    """The type from which the model's run packed its weights. From another, they would get other codes."""
    if config.checkpoint is not None and (run := run_config_of(config.checkpoint)).quantization is not None:
        return run.loader.param_dtype
    origin = origin_of(Repository(config.adapter) if config.adapter else base)
    return origin.param_dtype if origin else None


def adapted_bits(model: Model) -> int | None:
    """The fewest bits of a packed weight that has an adapter. None if there is no such weight."""
    plan = plan_of(model)
    adapted = (part for part in model.parts() if part.paths[0] in plan)
    adapted = (part for part in adapted if part.module.lora is not None or part.module.adapter_a is not None)
    return min((plan[part.paths[0]].format.bits for part in adapted), default=None)


def adapter_source(adapter: Repository) -> Source:
    return source_of(adapter, fingerprint(open_adapter(adapter)[1]))


def require_own_base(config: ModelConfig, base: Repository, weights: TensorSource) -> None:
    """Refuse an adapter whose base has changed under its name, or has the adapter in its weights already."""
    if config.adapter is None:
        return
    adapter, made = Repository(config.adapter), origin_of(base)
    own, run = adapter_source(adapter), run_of(adapter.name)
    is_its_merge = run is not None and run == run_of(base.name)
    if is_its_merge or (made is not None and made.includes(str(own.fingerprint))):
        raise CheckpointError(f"{base.name} has {adapter.name} in its weights already. Leave model.adapter out.")
    recorded = own.origin.bases[0].fingerprint if own.origin and own.origin.bases else None
    # A hub model is at the adapter's commit, unless the user has asked for another.
    names = read_adapter_config(adapter).get("base_model_name_or_path"), run and config_of(run).model.name_or_path
    if recorded and not base.is_on_hub and base.name in names and recorded != fingerprint(weights):
        raise CheckpointError(
            f"{base.name} has changed since {adapter.name} was trained on it. Restore it, or use the run's model/. "
            "To put the adapter on the new weights all the same, name them by another path."
        )
