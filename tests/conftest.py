"""Tests see 8 simulated devices. A model uses them all unless its test asks for `one_device`."""

import gc
import os
from importlib.metadata import version
from pathlib import Path

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "ELM_CACHE": str(Path(__file__).parent.parent / ".cache"),
    "WANDB_MODE": "offline",
}
if os.environ.get("ELM_QUICK_COMPILE"):
    # Compiling is most of the tests' time. These cut it to a quarter, and later versions of XLA refuse the last.
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    flags += ["--xla_cpu_parallel_codegen_split_count=1"]
    flags += ["--xla_cpu_use_fusion_emitters=false"] if version("jaxlib").startswith("0.10.") else []
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
gc.set_threshold(100_000)
ONE_DEVICE = {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

import pytest  # noqa: E402

from tests.checkpoints import write_chats, write_llama  # noqa: E402
from tests.pictures import write_vision_model  # noqa: E402


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        case = item.callspec.id.partition(" ")[0] if hasattr(item, "callspec") else None
        for tier in ("slow", "exhaustive"):
            if (marker := item.get_closest_marker(f"{tier}_except")) and case not in marker.args:
                item.add_marker(tier)


@pytest.fixture
def devices(monkeypatch):
    """Call it with a count, and meshes are built from only that many devices."""
    import jax

    return lambda count: monkeypatch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:count])


@pytest.fixture
def one_device(devices):
    devices(1)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vlm") / "model")


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


@pytest.fixture
def no_read_back(monkeypatch):
    """Exports check the names and shapes of their tensors, and compile no forward pass."""
    monkeypatch.setattr("elm.formats.hf.export._READ_BACK_SHARE", 0)
