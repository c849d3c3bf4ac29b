"""Random keys for dropout. They follow from the seed and the step, so a resumed run drops the same values."""

import numpy as np

from elm.config import TrainerConfig
from elm.data import Batch


def dropout_keys(config: TrainerConfig, batch: Batch, step: int) -> Batch:
    """A key for each row of each input, such as an encoder-decoder's source and target."""
    if not (config.dropout or (config.lora is not None and config.lora.dropout)):
        return {}
    keys = {}
    for number, name in enumerate(sorted(name for name in batch if name.endswith("input_ids"))):
        words = np.random.SeedSequence([config.seed, step, number]).generate_state(2 * len(batch[name]))
        keys[name.removesuffix("input_ids") + "dropout_keys"] = words.reshape(-1, 2)
    return keys
