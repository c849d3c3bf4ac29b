import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from tests.checkpoints import write_llama
from tests.training_runs import IDS, model_of, tensors


def test_shards_load_like_one_file(llama, tmp_path):
    folder = write_llama(tmp_path)
    weights = tensors(folder)
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part-{at % 3}.safetensors" for at, name in enumerate(weights)}
    for file in set(weight_map.values()):
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    jax.tree.map(np.testing.assert_array_equal, model_of(folder), model_of(llama))
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(elm.CheckpointError, match="lacks part-1"):
        model_of(folder)


def test_missing_and_misshapen_tensors_are_all_named(tmp_path):
    weights = tensors(write_llama(tmp_path))
    del weights["lm_head.weight"]
    save_file(weights | {"model.norm.weight": np.ones(3, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(elm.CheckpointError, match=r"lm_head.weight is missing.*model.norm.weight has the shape \[3\]"):
        model_of(tmp_path)


def test_a_truncated_file_and_a_pickle_are_refused(tmp_path):
    file = write_llama(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(elm.CheckpointError, match="truncated"):
        model_of(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(elm.CheckpointError, match="pickled"):
        model_of(tmp_path)


@pytest.mark.slow
def test_new_weights_follow_the_seed_and_not_the_mesh(llama):
    def head(*overrides):
        return np.asarray(model_of(llama, "model.from_scratch=true", *overrides).head.weight.get_value())

    np.testing.assert_array_equal(head(), head("sharding.axis_dims=[2,2,1,2,1]"))
    assert not np.array_equal(head(), head("trainer.seed=1"))
    assert head().std() == pytest.approx(0.02, rel=0.05)


def test_a_bf16_checkpoint_stays_bf16_without_bf16_units_and_gives_fp32_logits(tmp_path, one_device, monkeypatch):
    monkeypatch.setattr("elm.builders.model.has_bf16_units", lambda _: False)
    rounded = {
        name: w.astype(ml_dtypes.bfloat16) for name, w in tensors(write_llama(tmp_path, dtype="bfloat16")).items()
    }
    save_file(rounded, tmp_path / "model.safetensors")
    half, full = elm.build_model(str(tmp_path)), model_of(tmp_path)
    assert [{leaf.dtype.name for leaf in jax.tree.leaves(each)} for each in (half, full)] == [{"bfloat16"}, {"float32"}]
    np.testing.assert_allclose(half(IDS).logits, full(IDS).logits, atol=1e-5)
