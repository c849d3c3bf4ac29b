"""Direct preference optimization (Rafailov et al., 2023), with the losses of IPO and SimPO."""

from dataclasses import dataclass

from jax.nn import log_sigmoid

from elm.data import Batches, RowEncoder
from elm.data.preferences import PAIRS
from elm.models.causal_lm import CausalLM
from elm.models.log_probs import token_log_probs
from elm.train.objectives.base import DeviceBatch, Loss, Prepared, Stage, Terms, inputs_of
from elm.train.objectives.sequences import SequenceObjective


@dataclass(frozen=True)
class Dpo(SequenceObjective):
    beta: float
    loss_type: str
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.0
    loss: Loss | None = None
    """A custom loss, from the chosen and the rejected rewards."""

    rows_per_example = 2

    @property
    def encoder(self) -> RowEncoder:
        return PAIRS

    @property
    def needs(self) -> tuple[str, ...]:
        return () if self.loss_type == "simpo" else ("reference",)

    def prepare(self, stage: Stage, batches: Batches, step: int) -> Prepared:
        return Prepared(self.pack(stage, batches[step]))

    def __call__(self, model: CausalLM, batch: DeviceBatch, remat: bool) -> Terms:
        output = model.forward(inputs_of(batch), remat=remat)
        log_ratios = token_log_probs(model, output.hidden, batch["input_ids"], batch["trained"]) - batch.get(
            "reference", 0
        )
        rewards = self.beta * (self.sums if self.loss_type == "sigmoid" else self.means)(batch, log_ratios)
        margin = rewards[:, 0] - rewards[:, 1] - self.simpo_gamma
        if self.loss is not None:
            losses = self.loss(rewards[:, 0] - self.simpo_gamma, rewards[:, 1])
        elif self.loss_type == "ipo":
            losses = ((margin - 0.5) / self.beta) ** 2
        else:
            losses = -(1 - self.label_smoothing) * log_sigmoid(margin) - self.label_smoothing * log_sigmoid(-margin)
        return Terms(self.total(batch, losses), self.compare(batch, rewards), output.balance_loss)
