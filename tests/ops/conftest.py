import jax
import numpy as np
import pytest

from elm.ops.native.library import available, has_integer_products
from elm.ops.runtime import Runtime
from elm.parallel.compilation import enable_compile_cache
from elm.parallel.hardware import cpu_features
from elm.parallel.mesh import AXES, Layout

NEEDS = {"native": set(), "avx512": {"avx512bw", "avx512vl", "avx512dq"}, "avx2": {"avx2", "fma"}, "portable": set()}
# Each form is a build of its own. The native one is AVX-512 wherever that can run.
TIERS = {"native": (), "avx512": pytest.mark.exhaustive, "avx2": pytest.mark.slow, "portable": pytest.mark.slow}


@pytest.fixture(params=[pytest.param(form, marks=marks) for form, marks in TIERS.items()])
def kernel_form(request, monkeypatch):
    if not NEEDS[request.param] <= cpu_features():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("ELM_KERNELS", request.param)
    assert available("cpu") and has_integer_products()


@pytest.fixture(autouse=True)
def _built_kernels():
    """Without them, elm would fall back to XLA, and a kernel's test would compare the reference with itself."""
    assert available("cpu")


@pytest.fixture
def runtime_on():
    def build(dtype="float32", attention="flash", **sizes):
        enable_compile_cache()
        shape = [sizes.get(axis, 1) for axis in AXES]
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), AXES)
        return Runtime(Layout(mesh), jax.numpy.dtype(dtype), jax.numpy.dtype(dtype), attention=attention)

    return build
