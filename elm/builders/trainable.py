"""Whether the trainer's settings leave a model weights that can train, and suit any adapter that it has."""

from elm.builders.model import ModelPlan
from elm.config import LoraConfig, RunConfig
from elm.errors import ConfigError
from elm.formats.peft.folder import open_adapter
from elm.hub import Repository
from elm.layers.weights import Frozen
from elm.models.base import Model
from elm.models.lora import adapted_parts
from elm.models.targets import is_inside, saved_paths, target_paths
from elm.ops.matmul.stored import is_stored
from elm.train.state import weights_of
from elm.train.trainable import trained_axes


def check_trainable(config: RunConfig, plan: ModelPlan) -> None:
    lora = config.trainer.lora
    model = plan.abstract(lora)
    if config.model.adapter is not None:
        _check_lora_matches(config.model.adapter, lora, model)
    if not trained_axes(model, config.trainer):
        raise ConfigError(f"{config.trainer.frozen!r} leaves no weight to train.", "trainer.frozen")
    if lora is None and any(map(is_stored, weights_of(model).values())):
        raise ConfigError(
            "packs the weights, and packed weights cannot train. Add trainer.lora for QLoRA, "
            "or set quantization.simulate for quantization-aware training.",
            "quantization",
        )


def _check_lora_matches(adapter: str, lora: LoraConfig | None, model: Model) -> None:
    stored, _ = open_adapter(Repository(adapter))
    wanted = {"rank": stored["r"], "alpha": stored["lora_alpha"]}
    wanted |= {key: bool(stored.get(key)) for key in ("use_rslora", "use_dora")}
    if (
        lora is not None
        and all(getattr(lora, key) == value for key, value in wanted.items())
        and _names_the_same(lora, model)
    ):
        return
    shown = [f"{key}={str(value).lower()}" for key, value in wanted.items() if value or getattr(lora, key, False)]
    raise ConfigError(
        f"does not match trainer.lora. To continue training this adapter, set trainer.lora.{' and '.join(shown)}, "
        "and leave target_modules and modules_to_save unset. For anything else, merge it first with `elm export`.",
        "model.adapter",
    )


def _names_the_same(lora: LoraConfig, model: Model) -> bool:
    parts = list(model.parts())
    if lora.modules_to_save:
        named = saved_paths(model, lora)
        heads = [head.paths for head in model.head_parts()]
        own = (part for part in parts if part.paths not in heads)
        free = [part.paths[0] for part in own if not isinstance(part.module.weight, Frozen)]
        if any(is_inside(path, named) != is_inside(path, model.saved_modules) for path in free):
            return False
    if lora.target_modules is None:
        return True
    targets = target_paths(model, lora.model_copy(update={"modules_to_save": model.saved_modules}))
    adapted = (part for part in adapted_parts(model) if not isinstance(part.module.weight, Frozen))
    return targets == {path for part in adapted for path in part.paths}
