import jax.numpy as jnp
import numpy as np
import pytest

from elm.infer.multihost import decode, encode
from elm.infer.step import StepImages


def test_arguments_arrive_with_their_types():
    images = StepImages(np.arange(6).reshape(2, 3).astype(jnp.bfloat16), np.array([True, False]), np.zeros((0, 3)))
    *plain, received = decode(encode([3, "name", None, True, [[1], []], images]))
    assert plain == [3, "name", None, True, [[1], []]] and type(received) is StepImages
    for got, sent in zip(received, images, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


def test_no_object_is_sent():
    with pytest.raises(TypeError, match="set cannot be sent"):
        encode([{1}])
