"""Decide each `auto` of the `loader` section. The choices depend on the kind of device, and not on the mesh."""

from elm.config import LoaderConfig, RunConfig
from elm.console import notice_once
from elm.errors import ConfigError
from elm.models.description import Description
from elm.ops.native.library import available
from elm.parallel.hardware import has_bf16_units
from elm.parallel.layout import Layout


def resolve_loader(
    config: RunConfig, description: Description, layout: Layout, *, training: bool, drops_attention: bool = False
) -> LoaderConfig:
    loader = config.loader
    dtype = loader.dtype
    if dtype == "auto":
        dtype = "bf16" if has_bf16_units(layout.mesh.devices.flat[0]) else "fp32"
    attention = "flash" if description.spec.relative_bias is None else "vanilla"
    if loader.attention == "flash" and attention != "flash":
        raise ConfigError("cannot be flash, as this model adds a bias to each score. Use auto.", "loader.attention")
    if drops_attention:
        if loader.attention == "flash":
            raise ConfigError(
                "cannot be flash, as trainer.dropout drops attention's weights. Use auto.", "loader.attention"
            )
        attention = "vanilla"
    if training:
        param_dtype = "fp32" if config.trainer.lora is None else dtype
    else:
        param_dtype = "bf16" if _can_stay_bf16(config, description, layout) else dtype
    choices = {"dtype": dtype, "param_dtype": param_dtype, "attention": attention}
    chosen = {key: value for key, value in choices.items() if getattr(loader, key) == "auto"}
    if chosen:
        notice_once("Chose " + ", ".join(f"loader.{key}={value}" for key, value in chosen.items()) + ".")
    return loader.model_copy(update=chosen)


def rounds_activations(config: RunConfig, *, training: bool) -> bool:
    asked = "auto" if config.quantization is None else config.quantization.activations
    return asked == "int8" or (asked == "auto" and not training and config.loader.dtype != "fp32")


def _can_stay_bf16(config: RunConfig, description: Description, layout: Layout) -> bool:
    """The CPU kernels widen bf16 as they read it, which gives the same sums from half the bytes."""
    stored_dtypes = description.config.get("dtype"), description.config.get("torch_dtype")
    is_bf16 = "bfloat16" in stored_dtypes and not config.model.from_scratch
    use_kernel = config.quantization is None or config.quantization.use_kernel
    return is_bf16 and config.loader.dtype == "auto" and use_kernel and available(layout.platform)
