"""A call that would read or write outside a buffer is an error."""

import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from elm.ops import multi_lora
from elm.ops.attention import cpu as attention
from elm.ops.attention.kv_cache import KVCache
from elm.ops.attention.spec import CallSpec, Mask, Scoring
from elm.ops.matmul import cpu as products
from elm.ops.matmul.stored import Indexed
from elm.ops.multi_lora import JoinedFactors
from elm.ops.recurrent import linear_attention as recurrent
from elm.ops.recurrent.linear_attention import Gated
from elm.ops.recurrent.slots import SlotCache
from elm.quant.format import FORMATS
from elm.quant.packed import Scheme, pack
from tests.conftest import ONE_DEVICE

SPEC = CallSpec(
    platform="cpu", dtype=np.float32, precision="highest", heads=2, kv_heads=1, head_size=16, scoring=Scoring(1.0)
)


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


def packed(**changes):
    return replace(pack(ones(8, 128), Scheme(FORMATS["nf4"], 64)), **changes)


def adapt(ids=(0, 1), ranks=(0, 4), layer=1, b=(2, 4, 8), y=(2, 8)):
    factors = JoinedFactors(Indexed(ones(2, 4, 16), ints(layer)), Indexed(ones(*b), ints(layer)), ranks)
    return multi_lora.add_on_cpu(ones(*y), ones(2, 16), ints(ids), factors)


def multiply(x, weights):
    return products.matmul(x, weights, False)


def flash(first=(0, 0), last=(1, 2), v=(1, 2, 1, 16), heads=2):
    mask = Mask((ints([first]), ints([last])), None)
    return attention.attend(SPEC, ones(1, 2, heads, 16), ones(1, 2, 1, 16), ones(*v), mask)


def paged(table=(0, 1), length=6, starts=(0, 2), layer=1, k=(2, 1, 16), pool=(2, 3, 4, 2, 16)):
    cache = KVCache(ones(*pool), None, ints([table]), ints([length]), ints(starts))
    return attention.attend_paged(SPEC, ones(2, 2, 16), (ones(*k), ones(2, 1, 16)), cache, ints(layer), None)


def recur(v=(1, 2, 1, 16), decay=(1, 2, 1), restarts=(1, 2)):
    return recurrent.cpu_over_rows(
        Gated(ones(1, 2, 1, 4), ones(1, 2, 1, 4), ones(*v), ones(*decay)), np.ones(restarts, bool)
    )


def in_slots(read=0, write=1, starts=(0, 2)):
    tokens = Gated(ones(2, 1, 4), ones(2, 1, 4), ones(2, 1, 16), ones(2, 1))
    cache = SlotCache((), ints([read]), ints([write]), ints([1]), ints(starts))
    return recurrent.cpu_in_slots(tokens, ones(1, 2, 1, 4, 16), cache, ints(0))


FAULTS = {
    "an id is outside the adapters": lambda: adapt(ids=(0, 2)),
    "an id is outside": lambda: adapt(ids=(-1, 1)),
    "ids has the wrong shape": lambda: adapt(ids=(1,)),
    "starts are outside the factors": lambda: adapt(ranks=(0, 5)),
    "starts must not decrease": lambda: adapt(ranks=(0, 6, -2)),
    "layer is outside the adapters' stack": lambda: adapt(layer=2),
    "b has the wrong shape": lambda: adapt(b=(2, 3, 8)),
    "y has the wrong shape": lambda: adapt(y=(2, 4)),
    "v has the wrong": lambda: recur(v=(1, 1, 1, 16)),
    "log_decay must be one for each": lambda: recur(decay=(1, 2, 1, 2)),
    "restarts has the wrong shape": lambda: recur(restarts=(1, 3)),
    "a slot is outside the pool": lambda: in_slots(read=2),
    "a slot is outside": lambda: in_slots(write=-1),
    "query_starts are outside": lambda: in_slots(starts=(0, 3)),
    "layer is outside the weight's stack": lambda: multiply(ones(1, 32), [Indexed(ones(2, 8, 32), ints(2))]),
    "layer is outside the weight": lambda: multiply(ones(1, 32), [Indexed(ones(2, 8, 32), ints(-1))]),
    "weight has the wrong shape": lambda: multiply(ones(1, 64), [ones(8, 32)]),
    "weight has the wrong type": lambda: multiply(ones(1, 32), [ones(8, 32), ones(8, 32).astype("bfloat16")]),
    "x has the wrong type": lambda: multiply(ones(1, 32).astype("bfloat16"), [ones(8, 32)]),
    "scales do not cover a row": lambda: multiply(ones(1, 128), [packed(scales=ones(8, 1))]),
    "scales has the wrong shape": lambda: multiply(ones(1, 128), [packed(scales=ones(4, 2))]),
    "scales has the wrong type": lambda: multiply(ones(1, 128), [packed(scales=ints(ones(8, 2)))]),
    "zeros has the wrong shape": lambda: multiply(ones(1, 128), [packed(zeros=np.int8(ones(8, 1)))]),
    "zeros has the wrong type": lambda: multiply(ones(1, 128), [packed(zeros=ints(ones(8, 2)))]),
    "dy has the wrong shape": lambda: products.input_gradient([ones(3, 32)], [ones(64, 32)], False),
    "weight must have sizes": lambda: products.input_gradient([ones(3, 40)], [ones(40, 32)], False),
    "dy has the wrong": lambda: products.weight_gradients(ones(3, 32), [ones(2, 32)], False),
    "a span is empty or outside": lambda: flash(last=(1, 3)),
    "a span is empty": lambda: flash(first=(-1, 0)),
    "v has the wrong shape": lambda: flash(v=(1, 1, 1, 16)),
    "names a page outside the pool": lambda: paged(table=(0, 3)),
    "names a page outside": lambda: paged(table=(-1, 1)),
    "kv_lengths do not fit the queries or": lambda: paged(length=9),
    "kv_lengths do not fit": lambda: paged(length=1),
    "query_starts are outside the tokens": lambda: paged(starts=(0, 3)),
    "layer is outside the pool": lambda: paged(layer=2),
    "k has the wrong shape": lambda: paged(k=(1, 1, 16)),
    "pool has the wrong shape": lambda: paged(pool=(2, 3, 4, 2, 32)),
}


def test_the_calls_without_their_faults_run():
    np.testing.assert_allclose(flash()[0], 1)
    np.testing.assert_allclose(recur(), 4)
    np.testing.assert_allclose(adapt()[:, 0], [1, 65])
    assert np.isfinite(in_slots()[0]).all()
    np.testing.assert_allclose(paged()[0][0], 1)
    np.testing.assert_allclose(multiply(ones(1, 128), [packed()])[0], 128)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_shape_or_index_is_an_error(fault):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=fault):
        jax.block_until_ready(FAULTS[fault]())


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("part", [0, 1])
def test_the_int8_cache_keeps_a_value_that_is_not_finite(value, part):
    new = [ones(2, 1, 16), ones(2, 1, 16)]
    new[part][1, 0, 5] = value
    cache = KVCache(np.zeros((1, 1, 4, 2, 16), np.int8), ones(1, 1, 4, 2), ints([[0]]), ints([2]), ints([0, 2]))
    (output, _), _ = attention.attend_paged(SPEC, ones(2, 2, 16), tuple(new), cache, ints(0), None)
    assert not np.isfinite(output[1]).all()


OUT_OF_MEMORY = """
import re, resource
from pathlib import Path
import jax, numpy as np
from tests.ops.native.test_handlers import SPEC, Mask, attention, ints, ones, paged

assert attention.available("cpu")
# The kernel's threads have no room for a block of queries with heads as wide as these.
wide = ones(1, 1, 2, 2**22)
mask = Mask((ints([[0]]), ints([[1]])), None)
call = jax.jit(lambda x: attention.attend(SPEC, x, x, x, mask)).lower(wide).compile()
jax.block_until_ready(paged())
used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.RLIM_INFINITY))
try:
    jax.block_until_ready(call(wide))
except Exception as error:
    print(error)
print(np.asarray(paged()[0][0]).mean())
"""


@pytest.mark.skipif(sys.platform != "linux" or "asan" in os.environ.get("LD_PRELOAD", ""), reason="it limits memory")
def test_a_failed_allocation_is_an_error_and_the_kernels_go_on():
    output = subprocess.check_output([sys.executable, "-c", OUT_OF_MEMORY], env=ONE_DEVICE, text=True)
    assert "Out of memory in elm's CPU kernel" in output
    assert float(output.split()[-1]) == pytest.approx(1)
