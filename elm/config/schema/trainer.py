"""The `trainer` section."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from elm.config.schema.base import OutputPath, Section, word

TrainerType = Literal["sft", "dpo", "orpo", "kto", "reward", "grpo", "distillation", "classification"]


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The inner size of each adapter."""
    alpha: PositiveFloat = 32.0
    """Adapters are scaled by `alpha / rank`."""
    target_modules: tuple[str, ...] | None = None
    """Endings of Hugging Face paths, such as `[q_proj, v_proj]`. By default, every linear layer of the blocks."""


class TrainerConfig(Section):
    trainer_type: Annotated[TrainerType, word()] = "sft"
    """The objective."""
    learning_rate: NonNegativeFloat = 2e-5
    """The peak rate."""
    optimizer: Annotated[Literal["adamw", "adafactor", "lion", "muon"], word()] = "adamw"
    """AdamW has betas 0.9 and 0.999 and eps 1e-8. Muon leaves tables and vectors to AdamW."""
    scheduler: Annotated[Literal["constant", "linear", "cosine"], word()] = "cosine"
    """How the rate falls to zero after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps in which the rate rises from zero."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay. Norms and biases take none."""
    clip_grad: PositiveFloat | None = 1.0
    """The largest global gradient norm."""
    total_batch_size: PositiveInt = 8
    """Sequences (packed ones, with packing) in one pass, over all devices."""
    gradient_accumulation_steps: PositiveInt = 1
    """Passes in one optimizer step."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute each block in the backward pass. `auto` does so only where memory is short."""
    max_length: PositiveInt = 1024
    """Tokens in a sequence."""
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
    log_steps: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`. The last step is always logged."""
    evaluation_steps: PositiveInt | None = None
    """Steps between evaluations on `data.eval`. The last step is always evaluated."""
    save_steps: PositiveInt = 500
    """Steps between checkpoints."""
    save_total_limit: PositiveInt | None = 2
    """Checkpoints to keep."""
    save_directory: OutputPath = "runs/elm"
    """Where the run is kept. By default `runs/` and the config file's stem."""
    use_wandb: bool = False
    """Log to Weights & Biases too."""
