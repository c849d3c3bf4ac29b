import jax.numpy as jnp
import numpy as np
import pytest

from elm.infer.multihost import Wire
from elm.infer.step import StepImages


def test_arguments_arrive_with_their_types():
    images = StepImages(np.arange(6).reshape(2, 3).astype(jnp.bfloat16), np.array([True, False]), np.zeros((0, 3)))
    *plain, received = Wire().decode(Wire().encode([3, "name", None, True, [[1], []], images]))
    assert plain == [3, "name", None, True, [[1], []]] and type(received) is StepImages
    for got, sent in zip(received, images, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


def test_a_table_that_changes_little_costs_little():
    sender, receiver, table = Wire(), Wire(), np.arange(100_000, dtype=np.int32).reshape(100, -1)
    (before,) = receiver.decode(sender.encode([table]))
    table[7, 7] = -1
    message = sender.encode([table])
    np.testing.assert_array_equal(receiver.decode(message)[0], table, strict=True)
    assert len(message) < 200 and before[7, 7] == 7007


def test_no_object_is_sent():
    with pytest.raises(TypeError, match="set cannot be sent"):
        Wire().encode([{1}])
