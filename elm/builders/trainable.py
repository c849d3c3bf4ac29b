"""Ready a model for training: its adapters, and what else the trainer's settings ask of it."""

from elm.builders.model import ModelPlan
from elm.checkpoint.adapter import open_adapter
from elm.config import LoraConfig, RunConfig, TrainerConfig
from elm.errors import ConfigError
from elm.hub import Repository
from elm.layers.initialize import initialize
from elm.models.base import Model
from elm.models.lora import adapted_parts, attach_lora, set_dropout
from elm.ops.matmul.stored import is_stored
from elm.train.state import weights_of


def build_trainable(plan: ModelPlan, trainer: TrainerConfig) -> Model:
    model = plan.build()
    if trainer.lora is not None and not adapted_parts(model):
        attach_lora(model, trainer.lora)
        initialize(model, plan.layout, trainer.seed)
    elif trainer.lora is not None:
        set_dropout(model, trainer.lora.dropout)
    return model


def check_trainable(config: RunConfig, plan: ModelPlan) -> None:
    lora = config.trainer.lora
    if config.model.adapter is not None:
        _check_lora_matches(config.model.adapter, lora)
    if lora is None and any(map(is_stored, weights_of(plan.abstract()).values())):
        raise ConfigError(
            "packs the weights, and packed weights cannot train. Add trainer.lora for QLoRA, "
            "or set quantization.simulate for quantization-aware training.",
            "quantization",
        )


def _check_lora_matches(adapter: str, lora: LoraConfig | None) -> None:
    stored, _ = open_adapter(Repository(adapter))
    rank, alpha, targets = stored["r"], stored["lora_alpha"], set(stored["target_modules"])
    if lora is None or (lora.rank, lora.alpha, set(lora.target_modules or targets)) != (rank, alpha, targets):
        raise ConfigError(
            f"does not match trainer.lora. To continue training this adapter, set trainer.lora.rank={rank} and "
            f"alpha={alpha}, and leave target_modules unset. For anything else, merge it first with `elm export`.",
            "model.adapter",
        )
