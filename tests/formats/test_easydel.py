import json

import ml_dtypes
import numpy as np
import pytest
import tensorstore
from safetensors.numpy import save_file

import elm
from elm.formats.easydel import open_easydel
from elm.hub import Repository
from tests.checkpoints import write_llama
from tests.reference import llama_logits
from tests.training_runs import IDS, model_of, tensors


def easydel_arrays(folder):
    arrays = {
        name.replace(".weight", ".embedding" if "embed" in name else ".kernel"): w if "embed" in name else w.T.copy()
        for name, w in tensors(folder).items()
    }
    (folder / "model.safetensors").unlink()
    return arrays


def write_zarr(folder, arrays):
    paths = ["model/" + name.replace(".", "/") for name in arrays]
    for path, array in zip(paths, arrays.values(), strict=True):
        metadata = {"compressor": {"id": "zstd"}, "chunks": [48] * array.ndim}
        spec = {"driver": "zarr", "kvstore": f"file://{folder / path}", "metadata": metadata}
        tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()
    (folder / "tensorstore_index.json").write_text(json.dumps({"prefixes": {"model": [{"path": p} for p in paths]}}))


def test_both_stores_give_the_logits_of_the_original(llama, tmp_path):
    new, old = write_llama(tmp_path / "new"), write_llama(tmp_path / "old")
    write_zarr(new, easydel_arrays(new))
    save_file(
        {f"params.{name}": array for name, array in easydel_arrays(old).items()}, old / "easydel-model.parameters"
    )
    for folder in (new, old):
        logits = model_of(folder, "sharding.axis_dims=[1,4,1,2,1]")(IDS).logits
        np.testing.assert_allclose(logits, [llama_logits(llama, ids) for ids in IDS], atol=1e-4)


def test_experts_are_unstacked_a_tied_head_is_ignored_and_a_lost_chunk_is_named(tmp_path):
    experts = np.random.default_rng(0).normal(size=(2, 50, 6)).astype(ml_dtypes.bfloat16)
    write_zarr(tmp_path, {"mlp.experts.w1.kernel": experts, "lm_head.kernel": experts[0]})
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    (tmp_path / "model/mlp/experts/w1/kernel/0.1.0").unlink()
    source = open_easydel(Repository(str(tmp_path)))
    assert {name: info.shape for name, info in source.tensors.items()} == {
        f"mlp.experts.{n}.w1.weight": (6, 50) for n in "01"
    }
    assert source.read("mlp.experts.1.w1.weight", (slice(1, 4), slice(0, 9))).tolist() == experts[1].T[1:4, :9].tolist()
    with pytest.raises(elm.CheckpointError, match="missing or damaged"):
        source.read("mlp.experts.0.w1.weight")
