"""Training behaviour that has no config key, and that a stored run must keep until it ends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conventions:
    """A new run has all of these. `elm.runs.migration` turns off those that a stored run began without."""

    detects_problem_type: bool = True
    """Otherwise a classifier's labels are always classes, never numbers or lists."""
    strict_checks: bool = True
    """Otherwise the checks of cross-encoder pairs and of added tokens are skipped."""
    split_by_rows: bool = True
    """Otherwise a fraction holds out examples, chosen by `trainer.seed`."""
    tokenizer_from_file: bool = True
    """Otherwise transformers' tokenizer class decides, where it differs from `tokenizer.json`."""
    csv_cells_are_text: bool = True
    """Otherwise the `datasets` library guesses the column types of a hub dataset's CSV files."""
    biases_are_vectors: bool = True
    """Otherwise every weight with two axes gets weight decay and Muon, including the biases of experts."""
    reference_in_compute_dtype: bool = True
    """Otherwise the default reference model is stored in `param_dtype`."""
    reference_has_adapter: bool = True
    """Otherwise the default reference model of a LoRA run lacks the adapter that the run began with."""
    detects_language: bool = True
    """Otherwise speech with no language trains as English."""
    eval_loss_without_aux: bool = True
    """Otherwise `eval_loss` includes the router's weighted auxiliary loss."""
    stops_by_objective_metric: bool = True
    """Otherwise early stopping without `keep_best` watches `eval_loss`."""
    strict_rewards: bool = True
    """Otherwise a reward of None counts as 0, and `exact_answer` compares only an answer's last number."""
