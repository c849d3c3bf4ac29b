"""Compare what was written with the model that it was written from."""

import numpy as np

from elm.checkpoint.load import bindings, check_tensors, load_weights
from elm.checkpoint.names import renamed_for
from elm.checkpoint.source import TensorSource
from elm.errors import CheckpointError
from elm.models.base import Model, shallow_copy
from elm.models.footprint import weight_bytes
from elm.parallel.hardware import device_memory
from elm.parallel.hosts import on_any_host, to_host

# The share of a device that a model and its copy may fill. A run's rollouts still hold their pool.
_READ_BACK_SHARE = 0.7


def drift_from(model: Model, written: Model, source: TensorSource) -> float | None:
    """The relative distance between their logits, once the abstract model `written` is filled from `source`.

    None where its weights would not fit beside the model's, as after QLoRA on a full card.
    """
    layout = model.runtime.layout
    both = weight_bytes(model, layout) + weight_bytes(written, layout)
    if on_any_host(both > _READ_BACK_SHARE * device_memory(layout.mesh.devices.flat[0])):
        source = renamed_for(written, source)
        for binding in bindings(written.parameters()):
            check_tensors(binding.shapes(source), source)
        return None
    load_weights(written, source)
    probe, logits = model.probe(), []
    for each in (shallow_copy(model), written):
        each.set_runtime(int8_activations=False)  # They would hide a small fault, or look like one.
        logits.append(to_host(each(**probe)[0]))
    return float(np.linalg.norm(logits[1] - logits[0]) / np.linalg.norm(logits[0]))


def require_near(drift: float | None, tolerance: float, output: object) -> None:
    if drift is not None and not drift <= tolerance:
        raise CheckpointError(f"{output} was not written: read back, its logits were off by {drift:.2%}.")


def saved_message(output: object, drift: float | None, reference: str = "the model") -> str:
    if drift is None:
        return (
            f"Saved {output}. Two copies do not fit in memory, "
            "so only the names and shapes of its tensors were read back."
        )
    return f"Saved {output}. Read back, its logits are within {drift:.1e} of {reference}'s."
