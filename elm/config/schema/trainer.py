"""The `trainer` section."""

import re
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from elm.config.conventions import Conventions
from elm.config.schema.base import OutputPath, Pattern, Section, word
from elm.config.schema.rewards import RewardConfig


class UsedBy:
    """Marks a setting that only some objectives have, with its default in each. The other objectives refuse it.

    A key may also be one of DPO's losses, for a setting that only those have.
    """

    def __init__(self, **defaults: object) -> None:
        self.defaults = defaults


_LOSSES = {"dpo": ("sigmoid", "ipo", "simpo"), "grpo": ("dapo", "grpo", "dr_grpo", "gspo")}


class ObjectiveDefaults(NamedTuple):
    learning_rate: float = 2e-5
    """What `auto` means without LoRA. These are the defaults of TRL's trainers."""
    metric: str = "loss"
    """It ranks a sweep's jobs and decides early stopping. If it is not the loss, `elm eval` scores by the objective."""


# GRPO's loss is rounding noise around 0, and the losses and margins of preferences scale with `beta`.
OBJECTIVES = {
    **dict.fromkeys(("sft", "distillation", "classification", "contrastive"), ObjectiveDefaults()),
    **dict.fromkeys(("dpo", "orpo", "kto"), ObjectiveDefaults(1e-6, "accuracy")),
    "reward": ObjectiveDefaults(1e-4, "accuracy"),
    "grpo": ObjectiveDefaults(1e-6, "reward"),
}
TrainerType = Literal["sft", "dpo", "orpo", "kto", "reward", "grpo", "distillation", "classification", "contrastive"]
LossType = Literal["sigmoid", "ipo", "simpo", "dapo", "grpo", "dr_grpo", "gspo"]
Share = Annotated[float, Field(ge=0, lt=1)]

# The two keys of each pair set the same thing.
_ALTERNATIVES = {"warmup_ratio": "warmup_steps", "evaluations_per_epoch": "evaluation_steps"}


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by `alpha / rank`."""
    use_rslora: bool = False
    """Scale by `alpha / sqrt(rank)` instead."""
    use_dora: bool = False
    """Use DoRA, which trains each output's weight magnitude separately from its direction."""
    target_modules: tuple[str, ...] | Pattern | None = None
    """Suffixes of Hugging Face paths, such as `[q_proj, v_proj]`; `all-linear`; or a regular expression for full paths.

    The default is every linear layer of the blocks except the experts. `all-linear` includes the experts.
    """
    modules_to_save: tuple[str, ...] = ()
    """Path suffixes of modules that train in full beside the adapters, such as `[embed_tokens, lm_head]`."""
    dropout: Share = 0.0
    """The dropout rate of the adapters' inputs, except in a vision tower. Masks depend only on the seed and step."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, targets: object) -> object:
        return (targets,) if isinstance(targets, str) and re.fullmatch(r"[\w.]+", targets) else targets


class WandbConfig(Section):
    project: str | None = None
    """By default `WANDB_PROJECT`, or else `elm`."""
    entity: str | None = None
    """The user or team that owns the run. By default `WANDB_ENTITY`, or else the account's default."""
    name: str | None = None
    """By default `WANDB_NAME`, or else the name of the run's folder."""
    mode: Annotated[Literal["online", "offline"], word(dryrun="offline")] = "online"
    """`offline` uploads nothing. `WANDB_MODE` can turn uploads off too, but not on."""


class TrainerConfig(Section):
    trainer_type: Annotated[TrainerType, word()] = "sft"
    """The objective. For a classifier, `sft` means `classification`."""
    learning_rate: NonNegativeFloat | Literal["auto"] = "auto"
    """The peak learning rate. `auto` depends on the objective: 2e-5 for sft, and ten times as much with LoRA."""
    optimizer: Annotated[Literal["adamw", "adamw_8bit", "adafactor", "lion", "muon"], word()] = "adamw"
    """`adamw_8bit` stores each moment in one byte. `muon` uses AdamW for embeddings and vectors."""
    adam_beta1: Share = 0.9
    """AdamW's beta1, the decay rate of the first moment."""
    adam_beta2: Share = 0.999
    """AdamW's beta2, the decay rate of the second moment."""
    adam_epsilon: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    scheduler: Annotated[Literal["constant", "linear", "cosine"], word()] = "cosine"
    """How the learning rate decays after the warm-up."""
    min_learning_rate_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The final learning rate, as a fraction of the peak."""
    warmup_steps: NonNegativeInt = 0
    """The number of steps over which the learning rate rises from zero."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The warm-up as a fraction of all steps, rounded up."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. It does not apply to norms and biases."""
    clip_grad: PositiveFloat | None = 1.0
    """Gradients are clipped to this global norm."""
    router_aux_loss_coef: NonNegativeFloat = 0.001
    """The weight of the load-balancing loss of a mixture of experts, whatever its `config.json` says."""
    total_batch_size: PositiveInt = 8
    """The number of sequences (packed ones, with packing) in one forward pass, over all devices.

    If it is not set, it shrinks when `max_length: auto` lengthens packed sequences.
    """
    gradient_accumulation_steps: PositiveInt = 1
    """The number of batches in one optimizer step."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute each block in the backward pass. `auto` does so only where memory is short."""
    offload: tuple[Annotated[Literal["activations", "optimizer"], word()], ...] = ()
    """What accelerators keep in host memory: each layer's input activations, and the optimizer state."""
    max_length: PositiveInt | Literal["auto"] = "auto"
    """The sequence length in tokens. `auto` fits the longest row, from 1024 up. A number cuts or drops longer rows."""
    packing: bool = True
    """Pack several rows into each sequence. They cannot attend to each other."""
    shuffle_train_dataset: bool = True
    """Shuffle the training data in each epoch."""
    num_train_epochs: PositiveFloat = 1
    """The number of passes through the training data."""
    max_training_steps: PositiveInt | None = None
    """The number of optimizer steps. It overrides the epochs, and the data repeat as needed."""
    seed: NonNegativeInt = 42
    """The seed for the data order and for all new weights."""
    lora: LoraConfig | None = None
    """Train low-rank adapters, and freeze the base weights."""
    frozen: Pattern | None = None
    """A regular expression. A weight is frozen if its Hugging Face path contains a match."""
    dropout: bool = False
    """Apply the dropout rates of `config.json`. Masks depend only on the seed and step."""
    train_vision: bool | Literal["projector"] = False
    """Whether a vision-language model's tower and projector train too. `projector` trains only the projector."""
    log_steps: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`. The last step is always logged."""
    profile_steps: tuple[PositiveInt, ...] = ()
    """Steps for which a JAX profile is written to `profile/`, such as `[10, 11, 12]`."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak TFLOPS, for `mfu`. The default is the dense bf16 rate of a known GPU or TPU."""
    evaluation_steps: PositiveInt | None = None
    """Steps between evaluations on `data.eval`. The start and the last step are always evaluated."""
    evaluations_per_epoch: PositiveInt | None = None
    """The number of evaluations in each epoch, instead of `evaluation_steps`."""
    keep_best: Annotated[str, Field(pattern=r"^eval_\w+$")] | None = None
    """A metric, such as `eval_loss`. The checkpoint with its best value is never removed, and becomes `model/`."""
    early_stopping_patience: PositiveInt | None = None
    """Stop after this many evaluations without improvement in `keep_best`, or else in the objective's metric."""
    save_steps: PositiveInt = 500
    """Steps between checkpoints."""
    saves_per_epoch: PositiveInt | None = None
    """The number of checkpoints in each epoch, in addition to those of `save_steps`."""
    save_total_limit: PositiveInt | None = 2
    """The number of checkpoints to keep, in addition to the best."""
    save_merged: bool = True
    """Whether a LoRA run also writes `model/`, with the adapter merged. A sweep writes only its winner's by default."""
    save_directory: OutputPath = "runs/elm"
    """The run's folder. The default is `runs/` followed by the config file's stem."""
    report_to: tuple[Annotated[Literal["wandb", "tensorboard"], word()], ...] = ()
    """Where metrics are sent, in addition to `metrics.jsonl`."""
    use_wandb: bool = False
    """The same as `wandb` in `report_to`."""
    wandb: WandbConfig = WandbConfig()
    """The Weights & Biases settings, for a run that reports there."""
    sample_generations: Annotated[int, Field(ge=0, le=64)] = 0
    """The number of prompts from the data that the model answers before and after training, for the report."""
    beta: Annotated[NonNegativeFloat | None, UsedBy(dpo=0.1, orpo=0.1, kto=0.1, grpo=0.0)] = None
    """dpo, orpo and kto: the scale of rewards, by default 0.1. grpo: the weight of the KL penalty, by default 0."""
    loss_type: Annotated[Annotated[LossType, word()] | None, UsedBy(dpo="sigmoid", grpo="dapo")] = None
    """dpo: `sigmoid` (the default), `ipo` or `simpo`. grpo: `dapo` (the default), `grpo`, `dr_grpo` or `gspo`."""
    label_smoothing: Annotated[Annotated[float, Field(ge=0, lt=0.5)] | None, UsedBy(sigmoid=0.0, simpo=0.0)] = None
    """dpo with `sigmoid` or `simpo`: the fraction of pairs assumed to be mislabelled, by default 0."""
    simpo_gamma: Annotated[NonNegativeFloat | None, UsedBy(simpo=0.5)] = None
    """dpo with `simpo`: the target reward margin, by default 0.5."""
    desirable_weight: Annotated[PositiveFloat | None, UsedBy(kto=1.0)] = None
    """kto: the weight of good replies, by default 1."""
    undesirable_weight: Annotated[PositiveFloat | None, UsedBy(kto=1.0)] = None
    """kto: the weight of bad replies, by default 1."""
    num_generations: Annotated[Annotated[int, Field(ge=2, le=128)] | None, UsedBy(grpo=8)] = None
    """grpo: the number of answers to each prompt, by default 8. Each counts as one of the step's sequences."""
    max_completion_length: Annotated[PositiveInt | None, UsedBy(grpo=256)] = None
    """grpo: the most tokens in an answer, by default 256. Prompts get the rest of `max_length`."""
    num_iterations: Annotated[Annotated[int, Field(ge=1, le=64)] | None, UsedBy(grpo=1)] = None
    """grpo: the number of steps that train on each batch of answers, by default 1."""
    epsilon: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, UsedBy(grpo=0.2)] = None
    """grpo: the probability ratio is clipped below at `1 - epsilon`, by default 0.2."""
    epsilon_high: Annotated[PositiveFloat | None, UsedBy(grpo=None)] = None
    """grpo: the probability ratio is clipped above at `1 + epsilon_high`, by default `epsilon`."""
    scale_rewards: Annotated[Annotated[Literal["group", "batch", "none"], word()] | None, UsedBy(grpo="group")] = None
    """grpo: divide advantages by the standard deviation of the `group` (the default), of the `batch`, or by `none`."""
    mask_truncated_completions: Annotated[bool | None, UsedBy(grpo=False)] = None
    """grpo: leave answers that reach `max_completion_length` out of the loss. By default they count."""
    rewards: Annotated[tuple[RewardConfig, ...] | None, UsedBy(grpo=())] = None
    """grpo: the reward functions, which add to the score of any `reward_model`."""
    temperature: Annotated[
        Annotated[float, Field(gt=0, le=100)] | None, UsedBy(grpo=1.0, distillation=1.0, contrastive=0.05)
    ] = None
    """grpo: the sampling temperature. distillation: the softmax's. Both default to 1, and contrastive to 0.05."""
    alpha: Annotated[Annotated[float, Field(ge=0, le=1)] | None, UsedBy(distillation=1.0)] = None
    """distillation: the weight of the teacher's loss, by default 1. Cross-entropy on the data gets the rest."""

    _conventions: Conventions = PrivateAttr(Conventions())

    @property
    def sequence_length(self) -> int:
        """`max_length`, once a plan has decided it."""
        assert self.max_length != "auto"
        return self.max_length

    @property
    def conventions(self) -> Conventions:
        return self._conventions

    def with_conventions(self, conventions: Conventions) -> Self:
        copy = self.model_copy()
        copy._conventions = conventions
        return copy

    @property
    def objective_defaults(self) -> ObjectiveDefaults:
        return OBJECTIVES[self.trainer_type]

    @property
    def objective_settings(self) -> dict[str, Any]:
        """The settings that apply to `trainer_type`, with their defaults."""
        users = {self.trainer_type, (self.loss_type or "sigmoid") if self.trainer_type == "dpo" else self.trainer_type}
        return {
            name: defaults[user] if getattr(self, name) is None else getattr(self, name)
            for name, defaults in _objective_defaults().items()
            for user in users & defaults.keys()
        }

    @property
    def trackers(self) -> set[str]:
        return {*self.report_to, *(["wandb"] if self.use_wandb else [])}

    @model_validator(mode="after")
    def _has_no_conflicts(self) -> Self:
        for name, other in _ALTERNATIVES.items():
            if getattr(self, name) is not None and getattr(self, other):
                raise ValueError(f"{name} and {other} are both set. Keep one.")
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon"):
            if self.optimizer in ("adafactor", "lion") and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no use in {self.optimizer}. Remove it, or choose adamw.")
        if self.min_learning_rate_ratio and self.scheduler == "constant":
            raise ValueError("min_learning_rate_ratio has no use with a constant scheduler.")
        return self

    @model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        kind, settings = self.trainer_type, self.objective_settings
        losses = _LOSSES.get(kind)
        if losses and settings["loss_type"] not in losses:
            raise ValueError(f"loss_type {self.loss_type} is not one of {kind}'s: {', '.join(losses)}.")
        for name, (owner, *_) in _objective_defaults().items():
            if getattr(self, name) is not None and name not in settings:
                chosen = f"dpo with {settings['loss_type']}" if kind == "dpo" else kind
                other = f"dpo with {owner}" if owner in _LOSSES["dpo"] else owner
                raise ValueError(f"{name} has no use in {chosen}. Remove it, or choose another such as {other}.")
        sequences = self.total_batch_size * self.gradient_accumulation_steps
        if kind != "grpo" and self.beta == 0:
            raise ValueError(f"beta must be above 0 for {kind}.")
        if kind == "kto" and sequences < 2:
            raise ValueError("total_batch_size must be 2 or more for kto, which compares the rows of a step.")
        if kind == "grpo" and sequences % settings["num_generations"]:
            raise ValueError(
                f"total_batch_size gives {sequences} answers in a step, with accumulation. "
                f"Make that a multiple of num_generations, {settings['num_generations']}."
            )
        if kind == "grpo" and self.max_length != "auto" and settings["max_completion_length"] >= self.max_length:
            raise ValueError(
                f"max_length {self.max_length} leaves no room for a prompt beside max_completion_length "
                f"{settings['max_completion_length']}. Raise the one or lower the other."
            )
        return self


@cache
def _objective_defaults() -> dict[str, dict[str, object]]:
    fields = TrainerConfig.model_fields.items()
    return {name: mark.defaults for name, field in fields for mark in field.metadata if isinstance(mark, UsedBy)}
