"""Tests see 8 simulated devices. A model uses them all unless its test asks for `one_device`."""

import os
from pathlib import Path

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "ELM_CACHE": str(Path(__file__).parent.parent / ".cache"),
    "WANDB_MODE": "offline",
}
ONE_DEVICE = {**os.environ, "JAX_NUM_CPU_DEVICES": "1"}
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

import pytest  # noqa: E402

from tests.checkpoints import write_chats, write_llama  # noqa: E402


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
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")
