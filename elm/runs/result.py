"""Which model a config means, and the record of what a run's result was made from."""

from pathlib import Path
from typing import Any, Literal

from elm.config import ModelConfig, QuantizationConfig, RunConfig
from elm.config.document import COMMAND_LINE
from elm.config.pipeline import NAMING_KEYS, read_pipeline
from elm.config.schema.model import RUNTIME_KEYS
from elm.console import notice_once
from elm.errors import CheckpointError, ConfigError
from elm.formats.checkpoint import Checkpoint, open_checkpoint
from elm.formats.peft.folder import PeftAdapter
from elm.formats.quantized import CONFIG_KEY
from elm.models.base import Model
from elm.models.description import Description
from elm.models.quantizer import plan_of
from elm.provenance import ROUNDING_KEYS, RUN_FILE, Origin, Source
from elm.runs.config import config_of, start_for_adapter, with_runs_opened
from elm.runs.folder import RunDirectory, result_in, run_in, run_of, run_of_model, sweep_jobs
from elm.runs.identity import at_commit_of, at_recorded_commit
from elm.runs.migration import old_tokenizer


def with_meant_model(
    config: RunConfig,
    *,
    base: bool = False,
    named: bool | None = None,
    as_adapter: bool = False,
    beside: Path | None = None,
) -> RunConfig:
    """Return the config with the model that `generate`, `serve`, `eval` and `export` use.

    Args:
        base: Use the model that the run began with.
        named: Whether the command line names a model or an adapter, which then wins. With None, a model that
            differs from the run's wins.
        as_adapter: Use a LoRA run's base and adapter rather than its merged model.
        beside: The folder of the config's file.
    """
    if beside is not None and not named:
        config = _with_run_found(config, beside)
    return as_recorded(_start(config, named) if base else config if named else _result(config, named, as_adapter))


def as_recorded(config: RunConfig) -> RunConfig:
    """Fill in the commit and the quantization that the model was trained with, unless the config sets them."""
    model = at_recorded_commit(config.model)
    config = config.replace(model=model)
    if model.checkpoint is not None or model.from_scratch:
        return config
    base = open_checkpoint(model.name_or_path, model.revision)
    origin = (PeftAdapter(model.adapter) if model.adapter else base).origin
    if origin is None or (trained := origin.quantization) is None:
        return config
    # A merged model has its base's rounding in its values. One from quantization-aware training is saved unrounded.
    # An adapter's base is unrounded too, unless it is a packed export or a GGUF file.
    is_unrounded = not (base.is_gguf or base.config.get(CONFIG_KEY)) if model.adapter else trained.get("simulate")
    if is_unrounded and not _sets_weights(config.quantization):
        notice_once(f"Chose quantization={trained['dtype']}, which the model was trained with.")
        config = _with_rounding(config, trained)
    if (asked := config.quantization) is None or asked.dtype != trained["dtype"]:
        return config
    config = _with_rounding(config, {key: trained[key] for key in {"block_size", "pattern"} - asked.model_fields_set})
    if asked.simulate and config.loader.param_dtype == "auto" and origin.param_dtype:
        config = config.replace_in("loader", param_dtype=origin.param_dtype)
    return config


def _sets_weights(quantization: QuantizationConfig | None) -> bool:
    """False for a section that only has keys such as `kv_cache`, which the schema gives the dtype `none`."""
    if quantization is None:
        return False
    return quantization.dtype != "none" or not quantization.model_fields_set - {"dtype"}


def with_result(config: RunConfig, run: Path, *, as_adapter: bool = False) -> RunConfig:
    """Make a finished run's result the config's model. `as_adapter` asks for a LoRA run's base and adapter."""
    trained, folder = config_of(run), RunDirectory(run).result
    # Without `model/`, only the packed base gives the trained values.
    is_unpacked = _rounding(config.quantization) is None and folder.name == "adapter"
    if (is_unpacked or not _sets_weights(config.quantization)) and trained.quantization is not None:
        config = _with_rounding(config, trained.quantization.model_dump())
    origin = Checkpoint(str(folder)).origin
    # Using the adapter then avoids dequantizing the base only to quantize it again.
    is_packed = origin and origin.packed_bits and _rounding(config.quantization) == _rounding(trained.quantization)
    has_adapter = trained.trainer.lora is not None and (run / "adapter").is_dir()
    calibrates = origin and origin.packed_bits and config.quantization and config.quantization.calibration
    if folder.name == "adapter" or (has_adapter and (as_adapter or is_packed or calibrates)):
        model = adapter_section(run)
    else:
        model = ModelConfig(name_or_path=str(folder), chat_template_kwargs=trained.model.chat_template_kwargs)
    changed = {
        key: value
        for key, value in config.model
        if key not in NAMING_KEYS and value not in (getattr(trained.model, key), ModelConfig.model_fields[key].default)
    }
    name = config.inference.served_model_name or config.model.name_or_path
    inference = config.inference.replace(served_model_name=name)
    return config.replace(model=model.replace(**changed), inference=inference)


def adapter_section(run: Path) -> ModelConfig:
    """Return a LoRA run's base with its adapter. The adapter includes any checkpoint that the run began at."""
    tokenizer = old_tokenizer(run)
    model = config_of(run).model.replace(tokenizer=tokenizer) if tokenizer else start_for_adapter(run)
    return model.replace(adapter=str(run / "adapter"), checkpoint=None)


def lora_run_of(model: ModelConfig) -> Path | None:
    """Return the run, if the model is the `model/` of one that still has its adapter."""
    run = run_of(model.name_or_path)
    return run if run and Path(model.name_or_path).resolve().name == "model" and (run / "adapter").is_dir() else None


def is_training_config(config: RunConfig) -> bool:
    """Whether it describes a run. A bare model name also gets a `save_directory`, named after the model."""
    trains = config.data.train is not None or bool(config.trainer.model_fields_set - {"save_directory"})
    return trains or Path(config.trainer.save_directory).name != Path(config.model.name_or_path).name


def _with_run_found(config: RunConfig, beside: Path) -> RunConfig:
    """Find a run that was started in another working directory, since `save_directory` is relative to that.

    Look in the config file's folder and, for a run on the same data, in the folders above it.
    """
    folder = Path(config.trainer.save_directory)
    if folder.exists() or not folder.is_relative_to(Path.cwd()) or not is_training_config(config):
        return config
    for above in (beside, *beside.parents):
        other = above / folder.relative_to(Path.cwd())
        has_same_data = (other / RUN_FILE).is_file() and config_of(other).data.train == config.data.train
        if has_same_data or (above == beside and other.is_dir()):
            return config.replace_in("trainer", save_directory=str(other))
    return config


def _result(config: RunConfig, named: bool | None, as_adapter: bool) -> RunConfig:
    model = config.model
    if config.pipeline is not None:
        return _pipeline_result(config)
    if _is_checkpoint_of_its_run(config):
        return config
    if not is_training_config(config) or (run := run_in(config.trainer.save_directory)) is None:
        if config.data.train is not None and named is False:
            notice_once(f"{config.trainer.save_directory} holds no run, so this is the untrained {model.name_or_path}.")
        return config
    if str(run / "adapter") in config.inference.adapters.values():
        return _start(config, False)
    began = config_of(run).model
    if _sources(began) != _sources(model) and not (named is False and _sweeps_models(config, run)):
        if named is None:
            notice_once(f"The run in {run} began with another model, so its result is not used.")
            return config
        raise ConfigError(
            f"is not the one that the run in {run} began with, {began.adapter or began.name_or_path}. "
            f"Name {run} for that run's result, or this model on the command line.",
            "model",
        )
    config = with_result(config, run, as_adapter=as_adapter)
    notice_once(f"Using the result of the run in {run}. --base takes the model that it began with.")
    return config


def _pipeline_result(config: RunConfig) -> RunConfig:
    folder = config.trainer.save_directory
    if (result := result_in(folder)) is None:
        raise ConfigError(f"{folder} holds no model of this pipeline. Make one with `elm run`, or add --base.")
    notice_once(f"Using {result}, the pipeline's last model. --base takes the one that it began with.")
    name = config.inference.served_model_name or config.model.name_or_path
    assert config.pipeline is not None
    given = {key for key, origin in config.pipeline.origins.items() if origin == COMMAND_LINE}
    # The top-level sections describe the base, and the result has them in its files already.
    makers = [stage for stage in read_pipeline(config.pipeline).stages if stage.name == _stage_of(result)]
    made = next((stage.config().model for stage in makers), None) or config.model
    asked = {key: value for key, value in config.model if ("model", key) in given and key not in NAMING_KEYS}
    model = ModelConfig(name_or_path=str(result), chat_template_kwargs=made.chat_template_kwargs).replace(**asked)
    is_rounded = result.suffix == ".gguf" or (
        result.name != "adapter" and Checkpoint(str(result)).config.get(CONFIG_KEY)
    )
    if is_rounded and config.quantization and ("quantization", "dtype") not in given:
        kept = config.quantization.model_dump(include=RUNTIME_KEYS, exclude_unset=True)
        config = config.replace(quantization=QuantizationConfig(**kept) if kept else None)
    return with_runs_opened(config.replace(model=model)).replace_in("inference", served_model_name=name)


def _stage_of(result: Path) -> str:
    return result.name if result.suffix != ".gguf" and run_of(str(result)) is None else result.parent.name


def _start(config: RunConfig, named: bool | None) -> RunConfig:
    model = config.model
    if named or _is_checkpoint_of_its_run(config) or not is_training_config(config):
        if run := run_of_model(model):
            return config.replace(model=config_of(run).model)
        if model.adapter or open_checkpoint(model.name_or_path, model.revision).origin:
            raise ConfigError(f"--base needs a run, and {model.adapter or model.name_or_path} is not in one.")
    return config.replace(model=at_commit_of(RunDirectory(Path(config.trainer.save_directory)), model))


def _sweeps_models(config: RunConfig, run: Path) -> bool:
    root = Path(config.trainer.save_directory)
    jobs = sweep_jobs(root) if run != root else []
    return any(key.partition(".")[0] == "model" for job in jobs for key in job["settings"])


def _is_checkpoint_of_its_run(config: RunConfig) -> bool:
    return run_of(config.model.checkpoint) == Path(config.trainer.save_directory)


def _sources(model: ModelConfig) -> tuple[object, ...]:
    return model.name_or_path, model.adapter, model.checkpoint, model.from_scratch


def _rounding(quantization: QuantizationConfig | None) -> dict[str, Any] | None:
    if quantization is None or quantization.dtype == "none":
        return None
    return quantization.model_dump(include=ROUNDING_KEYS)


def _with_rounding(config: RunConfig, section: dict[str, Any]) -> RunConfig:
    given = {} if config.quantization is None else config.quantization.model_dump(exclude_unset=True)
    rounding = {key: value for key, value in section.items() if key in ROUNDING_KEYS}
    return config.replace(quantization=QuantizationConfig.model_validate(given | rounding))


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
