"""A batch's tiles as arrays that a device takes."""

from typing import Any

import numpy as np

from elm.data import Batch


def with_image_arrays(model: Any, batch: Batch, *, trains: bool = False) -> Batch:
    """A frozen tower runs here, before the step, and once for each image. One that `trains` runs in the step."""
    if "tiles" not in batch:
        return batch
    rest = {name: array for name, array in batch.items() if name != "tiles"}
    in_step = trains and (model.description.train_vision or not model.description.is_decoder)
    by_token: np.ndarray = batch["tiles"]
    return rest | (model.vision.as_patches if in_step else model.vision.as_features)(by_token)
