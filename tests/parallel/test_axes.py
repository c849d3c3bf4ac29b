from functools import cache

import jax
import numpy as np
import pytest

import elm
from elm.models.base import weights_of
from elm.train.objectives.sft import Sft
from tests.checkpoints import write_llama
from tests.training_runs import model_of

IDS = np.random.default_rng(0).integers(3, 320, (8, 128), dtype=np.int32)
POSITIONS = np.tile(np.r_[:50, :78].astype(np.int32), (8, 1))
BATCH = {"input_ids": IDS, "positions": POSITIONS, "segment_ids": (POSITIONS == 0).cumsum(1), "trained": POSITIONS > 9}


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)

    @cache
    def on_mesh(**sizes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[: np.prod(list(sizes.values()))])
            model = model_of(folder, f"sharding.axis_names={list(sizes)}", f"sharding.axis_dims={list(sizes.values())}")
        batch = {name: model.runtime.layout.put(array, "batch") for name, array in BATCH.items()}
        step = jax.value_and_grad(lambda model, batch: Sft()(model, batch, False).loss / BATCH["trained"].sum())
        placed = None, jax.tree.map(lambda weight: weight.sharding, model)
        program = jax.jit(step, out_shardings=placed).lower(model, batch).compile()
        loss, gradients = program(model, batch)
        return jax.device_get((loss, weights_of(gradients))), program.memory_analysis()

    return on_mesh


@pytest.mark.parametrize(
    "sizes",
    [
        {"dp": 4},
        {"fsdp": 4},
        {"tp": 4},
        {"sp": 4},
        {"pp": 4},
        {"dp": 2, "tp": 2, "pp": 2},
        {"sp": 2, "fsdp": 2, "tp": 2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_axis_gives_the_single_device_gradients_and_splits_the_work(measure, sizes):
    (expected, whole), (results, split) = measure(dp=1), measure(**sizes)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), results, expected)
    assert split.temp_size_in_bytes < 0.75 * whole.temp_size_in_bytes
    if sizes.keys() & {"fsdp", "tp", "pp"}:
        assert split.argument_size_in_bytes < 0.5 * whole.argument_size_in_bytes


def test_more_stages_than_layers_are_refused(llama):
    with pytest.raises(elm.ConfigError, match="8 pipeline stages, but the model has only 2 layers"):
        model_of(llama, "sharding.axis_names=[pp]", "sharding.axis_dims=[8]")


def test_slices_lie_along_their_own_axes(llama):
    model = model_of(llama, "sharding={axis_names: [tp, dp], axis_dims: [-1, 1], dcn_axis_dims: [1, 2]}")
    assert model.runtime.layout.mesh.device_ids.squeeze().T.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("kernels", ["native", "none"])
@pytest.mark.slow
def test_flash_attentions_memory_is_linear_in_the_length(one_device, llama, monkeypatch, kernels):
    monkeypatch.setenv("ELM_KERNELS", kernels)
    model = model_of(llama, "loader.attention=flash")

    def scratch(length):
        batch = {name: jax.ShapeDtypeStruct((1, length), array.dtype) for name, array in BATCH.items()}
        step = jax.jit(jax.grad(lambda model, batch: Sft()(model, batch, False).loss))
        return step.lower(model, batch).compile().memory_analysis().temp_size_in_bytes

    assert scratch(8192) <= 4.5 * scratch(2048)
