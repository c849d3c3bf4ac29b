"""One engine that the same script calls on every host. Each schedules for itself, and all decide alike."""

import hashlib

import numpy as np

from elm.errors import RequestError
from elm.infer.scheduler import Scheduler
from elm.infer.sequence import Sequence
from elm.parallel.hosts import from_all_hosts


def agree_on(admitted: list[Sequence], scheduler: Scheduler) -> None:
    """Check that all hosts start the same sequences, and give them the random keys that process 0 drew."""
    digest = hashlib.sha256(str(len(scheduler.waiting)).encode())
    # One shape, so that it compiles once.
    keys = np.zeros((scheduler.capacity.seqs, 2), np.uint32)
    for at, sequence in enumerate(admitted):
        digest.update(_identity(sequence))
        keys[at] = sequence.key
    rows = from_all_hosts(np.concatenate([keys.ravel(), np.frombuffer(digest.digest(), np.uint32)]))
    digests = rows[:, keys.size :]
    if (digests != digests[0]).any():
        raise RequestError("The hosts were given different requests. Every process must make the same calls.")
    for sequence, key in zip(admitted, rows[0, : keys.size].reshape(keys.shape), strict=False):
        sequence.set_key(key)


def _identity(sequence: Sequence) -> bytes:
    request = sequence.request
    text = repr((request.result.prompt_token_ids, request.params.model_dump(), request.adapter, request.media))
    return text.encode() + (b"" if request.source is None else request.source.features.tobytes())
