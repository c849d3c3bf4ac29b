"""elm's attention kernels in Mosaic GPU's interpreter, and compiled for each kind of card."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from elm.ops.attention import mosaic, paged_reference
from elm.ops.attention.backends import choose_backend
from elm.ops.attention.self_checks import sample_step
from elm.ops.attention.spec import CallSpec, Scoring
from elm.parallel.hardware import assuming
from elm.plan.devices import gpus
from tests.flash_cases import CASES, check_flash

bf16_call = partial(CallSpec, platform="gpu", dtype=jnp.dtype(jnp.bfloat16), precision="default")
GROUPED = {"heads": 8, "kv_heads": 2, "head_size": 128, "scoring": Scoring(0.1, soft_cap=30.0, window=1000)}
ROWS = GROUPED | {"queries": 2000, "keys": 2000, "needs_lse": True}
PAGES = GROUPED | {"page_size": 16, "pool_pages": (32, 8192), "table_shape": (64, 8192), "queries": 64}
LATENT = {"heads": 128, "kv_heads": 1, "head_size": 576, "latent": True}


@pytest.fixture
def interpreted(monkeypatch):
    """The interpreter lacks Ampere's mma, so a plain product stands in for that one instruction."""

    def mma(total, a, b):
        return total + jnp.dot(a, b, preferred_element_type=jnp.float32)

    monkeypatch.setattr(mosaic.plgpu, "mma", mma)
    return partial(mosaic.MosaicTiles, interpret=InterpretGPUParams())


@pytest.mark.parametrize(("capability", "case"), list(zip((9, 10, 9), CASES, strict=True)))
def test_flash_attention_equals_the_definition(interpreted, capability, case):
    check_flash(interpreted(capability), case, "bfloat16", 2e-2)


@pytest.mark.parametrize(
    "sizes",
    [
        {"heads": 3, "kv_heads": 1, "head_size": 64, "page_size": 16, "scoring": Scoring(0.1, window=40)},
        LATENT | {"heads": 2, "page_size": 64, "scoring": Scoring(0.05, window=48, chunked=True)},
    ],
    ids=["window", "latent in chunks"],
)
def test_paged_attention_equals_the_reference_whatever_the_unused_places_hold(interpreted, sizes):
    spec = bf16_call(**sizes)
    q, cache, *rest = sample_step(spec)
    for pages, length in zip(cache.page_table, cache.kv_lengths, strict=True):
        unused = np.arange(length, len(pages) * spec.page_size)
        cache.pool[:, pages[unused // spec.page_size], unused % spec.page_size] = np.nan
    ours, expected = (
        jax.jit(partial(form, spec))(q, (), cache, *rest)[0]
        for form in (partial(mosaic.attend_paged, interpreted(9)), paged_reference.attend)
    )
    for actual, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(wanted), atol=2e-2, equal_nan=False)


def chosen_on(card, sizes):
    with assuming(gpus(card, 1)):
        return choose_backend(bf16_call(**sizes)).name


@pytest.mark.parametrize(
    ("card", "sizes", "chosen"),
    [
        ("h100", ROWS | {"head_size": 512}, "Mosaic GPU attention"),
        ("b200", PAGES, "Mosaic GPU paged attention"),
        ("24gb", ROWS | {"head_size": 64}, "Mosaic GPU attention"),
    ],
)
def test_the_first_choice_for_a_card_compiles(card, sizes, chosen):
    # Mosaic GPU compiles for only one kind of card in a process.
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        assert process.submit(chosen_on, card, sizes).result() == chosen
