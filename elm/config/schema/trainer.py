"""The `trainer` section."""

import re
from functools import cache
from typing import Annotated, Any, Literal, Self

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
from elm.config.schema.base import OutputPath, PathRole, Pattern, Regex, Section, word


class UsedBy:
    """Marks a setting of some objectives, with its default in each. The other objectives refuse it.

    A key may also be one of DPO's losses, for a setting that only those have.
    """

    def __init__(self, **defaults: Any) -> None:
        self.defaults = defaults


_LOSSES = {"dpo": ("sigmoid", "ipo", "simpo"), "grpo": ("dapo", "grpo", "dr_grpo", "gspo")}


class RewardConfig(Section):
    exact_answer: Annotated[str, Field(min_length=1)] | None = None
    """The column with the right answer. A final answer that equals it, as text or as mathematics, earns 1."""
    regex: Regex | None = None
    """An answer in which this pattern is found earns 1, and any other 0."""
    length: PositiveInt | None = None
    """The ideal count of tokens. An answer loses its distance from that, as a share of it."""
    function: Annotated[str, PathRole.FUNCTION] | None = None
    """`file.py:name` or `module:name`, called as TRL calls reward functions."""
    weight: float = 1.0
    """This reward's factor in the sum."""

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in ("exact_answer", "regex", "length", "function") if getattr(self, kind) is not None]

    @model_validator(mode="after")
    def _is_one_reward(self) -> Self:
        if len(self.kinds) != 1:
            raise ValueError("needs exactly one of exact_answer, regex, length and function.")
        if self.function is not None and not re.fullmatch(r"[^.:].*:\w+|.+\.py:\w+", self.function):
            raise ValueError("function must be written as file.py:name or module:name.")
        return self


TrainerType = Literal["sft", "dpo", "orpo", "kto", "reward", "grpo", "distillation", "classification", "contrastive"]
LossType = Literal["sigmoid", "ipo", "simpo", "dapo", "grpo", "dr_grpo", "gspo"]
Share = Annotated[float, Field(ge=0, lt=1)]

# Each pair says one thing in two ways.
_ALTERNATIVES = {
    "warmup_ratio": "warmup_steps",
    "evaluations_per_epoch": "evaluation_steps",
}


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The inner size of each adapter."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by `alpha / rank`."""
    use_rslora: bool = False
    """Scale by `alpha / sqrt(rank)` instead."""
    use_dora: bool = False
    """Train the length of each output's weights apart from their direction."""
    target_modules: tuple[str, ...] | Pattern | None = None
    """Endings of Hugging Face paths, such as `[q_proj, v_proj]`; `all-linear`; or a regular expression for whole paths.

    By default, every linear layer of the blocks but the experts. `all-linear` takes those too.
    """
    modules_to_save: tuple[str, ...] = ()
    """Endings of the paths of modules that train whole beside the adapters, such as `[embed_tokens, lm_head]`."""
    dropout: Share = 0.0
    """The share of adapters' inputs that training zeroes, by the seed and the step alone. Not in a vision tower."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, targets: Any) -> Any:
        return (targets,) if isinstance(targets, str) and re.fullmatch(r"[\w.]+", targets) else targets


class WandbConfig(Section):
    project: str | None = None
    """By default `WANDB_PROJECT`, or else `elm`."""
    entity: str | None = None
    """The user or team that owns the run. By default `WANDB_ENTITY`, or else the account's own."""
    name: str | None = None
    """By default `WANDB_NAME`, or else the name of the run's folder."""
    mode: Annotated[Literal["online", "offline"], word(dryrun="offline")] = "online"
    """`offline` uploads nothing. `WANDB_MODE` can turn uploads off too, but not on."""


class TrainerConfig(Section):
    trainer_type: Annotated[TrainerType, word()] = "sft"
    """The objective. For a classifier, `sft` means `classification`."""
    learning_rate: NonNegativeFloat | Literal["auto"] = "auto"
    """The peak rate. `auto` is the usual one for the objective, such as 2e-5 for sft, and ten times that with LoRA."""
    optimizer: Annotated[Literal["adamw", "adamw_8bit", "adafactor", "lion", "muon"], word()] = "adamw"
    """`adamw_8bit` keeps each moment in one byte. Muon leaves tables and vectors to AdamW."""
    adam_beta1: Share = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: Share = 0.999
    """AdamW's decay of the mean squared gradient."""
    adam_epsilon: PositiveFloat = 1e-8
    """What AdamW adds to the root of that."""
    scheduler: Annotated[Literal["constant", "linear", "cosine"], word()] = "cosine"
    """How the rate falls after the warm-up."""
    min_learning_rate_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the peak rate that it falls to."""
    warmup_steps: NonNegativeInt = 0
    """Steps in which the rate rises from zero."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The same as a share of all steps, rounded up."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay. Norms and biases take none."""
    clip_grad: PositiveFloat | None = 1.0
    """The largest global gradient norm."""
    router_aux_loss_coef: NonNegativeFloat = 0.001
    """The weight of the load-balancing loss of a mixture of experts, whatever its `config.json` says."""
    total_batch_size: PositiveInt = 8
    """Sequences (packed ones, with packing) in one pass, over all devices.

    Unset, it shrinks where `max_length: auto` lengthens packed sequences.
    """
    gradient_accumulation_steps: PositiveInt = 1
    """Passes in one optimizer step."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute each block in the backward pass. `auto` does so only where memory is short."""
    offload: tuple[Annotated[Literal["activations", "optimizer"], word()], ...] = ()
    """What accelerators keep in host memory: each layer's input, and the optimizer's moments."""
    max_length: PositiveInt | Literal["auto"] = "auto"
    """Tokens in a sequence. `auto` fits the longest row, from 1024 up. A number cuts or drops longer rows."""
    packing: bool = True
    """Fill each sequence with several rows, which cannot see each other."""
    shuffle_train_dataset: bool = True
    """A new order in each epoch."""
    num_train_epochs: PositiveFloat = 1
    """Times through the data."""
    max_training_steps: PositiveInt | None = None
    """When set it wins over the epochs, repeating the data as needed."""
    seed: NonNegativeInt = 42
    """Decides the data order and all new weights."""
    lora: LoraConfig | None = None
    """Train low-rank adapters and leave the weights as they are."""
    frozen: Pattern | None = None
    """A regular expression. Weights in whose Hugging Face path it is found do not train."""
    dropout: bool = False
    """Apply the dropout rates of `config.json`, by the seed and the step alone."""
    train_vision: bool | Literal["projector"] = False
    """Whether a vision-language model's tower and projector train too, or with `projector` that alone."""
    log_steps: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`. The last step is always logged."""
    profile_steps: tuple[PositiveInt, ...] = ()
    """Steps of which a JAX profile is written to `profile/`, such as `[10, 11, 12]`."""
    peak_tflops: PositiveFloat | None = None
    """Of one device, for `mfu`. By default the dense bf16 rate of a known GPU or TPU."""
    evaluation_steps: PositiveInt | None = None
    """Steps between evaluations on `data.eval`. The start and the last step are always evaluated."""
    evaluations_per_epoch: PositiveInt | None = None
    """The same, as a count in each epoch."""
    keep_best: Annotated[str, Field(pattern=r"^eval_\w+$")] | None = None
    """A metric, such as `eval_loss`. The checkpoint where it was best is never removed, and becomes `model/`."""
    early_stopping_patience: PositiveInt | None = None
    """Stop after so many evaluations in a row without a better `keep_best`, or else the objective's own metric."""
    save_steps: PositiveInt = 500
    """Steps between checkpoints."""
    saves_per_epoch: PositiveInt | None = None
    """Checkpoints in each epoch, beside those."""
    save_total_limit: PositiveInt | None = 2
    """Checkpoints to keep, beside the best."""
    save_merged: bool = True
    """Whether a LoRA run also writes `model/`, with the adapter merged. A sweep writes only its winner's by default."""
    save_directory: OutputPath = "runs/elm"
    """Where the run is kept. By default `runs/` and the config file's stem."""
    report_to: tuple[Annotated[Literal["wandb", "tensorboard"], word()], ...] = ()
    """Where metrics go, beside `metrics.jsonl`."""
    use_wandb: bool = False
    """The same as `wandb` in `report_to`."""
    wandb: WandbConfig = WandbConfig()
    """Where a run that reports to wandb goes."""
    sample_generations: Annotated[int, Field(ge=0, le=64)] = 0
    """Prompts of the data that the model answers before and after training, for the report."""
    beta: Annotated[NonNegativeFloat | None, UsedBy(dpo=0.1, orpo=0.1, kto=0.1, grpo=0.0)] = None
    """dpo, orpo and kto: the scale of rewards, by default 0.1. grpo: the weight of the KL penalty, by default 0."""
    loss_type: Annotated[Annotated[LossType, word()] | None, UsedBy(dpo="sigmoid", grpo="dapo")] = None
    """dpo: `sigmoid` (the default), `ipo` or `simpo`. grpo: `dapo` (the default), `grpo`, `dr_grpo` or `gspo`."""
    label_smoothing: Annotated[Annotated[float, Field(ge=0, lt=0.5)] | None, UsedBy(sigmoid=0.0, simpo=0.0)] = None
    """dpo with `sigmoid` or `simpo`: the share of pairs taken to be judged wrongly, by default 0."""
    simpo_gamma: Annotated[NonNegativeFloat | None, UsedBy(simpo=0.5)] = None
    """dpo with `simpo`: the margin to aim for, by default 0.5."""
    desirable_weight: Annotated[PositiveFloat | None, UsedBy(kto=1.0)] = None
    """kto: the weight of good replies, by default 1."""
    undesirable_weight: Annotated[PositiveFloat | None, UsedBy(kto=1.0)] = None
    """kto: the weight of bad replies, by default 1."""
    num_generations: Annotated[Annotated[int, Field(ge=2, le=128)] | None, UsedBy(grpo=8)] = None
    """grpo: answers to each prompt, by default 8. Each is one of the step's sequences."""
    max_completion_length: Annotated[PositiveInt | None, UsedBy(grpo=256)] = None
    """grpo: tokens in an answer, by default 256. Prompts get the rest of `max_length`."""
    num_iterations: Annotated[Annotated[int, Field(ge=1, le=64)] | None, UsedBy(grpo=1)] = None
    """grpo: steps that train on each batch of answers, by default 1."""
    epsilon: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, UsedBy(grpo=0.2)] = None
    """grpo: how far a probability's ratio to that at sampling may fall before it is clipped, by default 0.2."""
    epsilon_high: Annotated[PositiveFloat | None, UsedBy(grpo=None)] = None
    """grpo: how far it may rise, by default `epsilon`."""
    scale_rewards: Annotated[Annotated[Literal["group", "batch", "none"], word()] | None, UsedBy(grpo="group")] = None
    """grpo: whose standard deviation divides the advantages, by default the `group`'s."""
    mask_truncated_completions: Annotated[bool | None, UsedBy(grpo=False)] = None
    """grpo: leave answers that reach `max_completion_length` out of the loss. By default they count."""
    rewards: Annotated[tuple[RewardConfig, ...] | None, UsedBy(grpo=())] = None
    """grpo: what answers earn, beside the score of any `reward_model`."""
    temperature: Annotated[
        Annotated[float, Field(gt=0, le=100)] | None, UsedBy(grpo=1.0, distillation=1.0, contrastive=0.05)
    ] = None
    """grpo: of sampling. distillation: of both models' distributions. By default 1. contrastive: by default 0.05."""
    alpha: Annotated[Annotated[float, Field(ge=0, le=1)] | None, UsedBy(distillation=1.0)] = None
    """distillation: the teacher's share of the loss, by default 1. The data's own tokens get the rest."""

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
    def objective_settings(self) -> dict[str, Any]:
        """The settings that apply to `trainer_type`, with their defaults."""
        users = {self.trainer_type, (self.loss_type or "sigmoid") if self.trainer_type == "dpo" else None}
        return {
            name: defaults[user] if getattr(self, name) is None else getattr(self, name)
            for name, defaults in _objective_defaults().items()
            for user in users & defaults.keys()
        }

    @property
    def trackers(self) -> set[str]:
        return {*self.report_to, *(["wandb"] if self.use_wandb else [])}

    @model_validator(mode="after")
    def _says_each_thing_once(self) -> Self:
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
def _objective_defaults() -> dict[str, dict[Any, Any]]:
    fields = TrainerConfig.model_fields.items()
    return {name: mark.defaults for name, field in fields for mark in field.metadata if isinstance(mark, UsedBy)}
