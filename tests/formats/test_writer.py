import json
import weakref

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from elm.formats.hf.writer import write_safetensors, write_weights


def read_all(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize("shard_bytes", [1, 100, 2**30])
def test_safetensors_reads_back_every_type_and_shape(tmp_path, shard_bytes):
    values = np.random.default_rng(0).normal(size=(5, 3)) * 9
    tensors = {np.dtype(kind).name: values.astype(kind) for kind in (np.int8, ml_dtypes.bfloat16, np.float32, bool)}
    tensors |= {"scalar": np.array(2.5), "empty": np.zeros((0, 4), np.float16), 'strided "é"': values.T[::2]}
    write_weights(tmp_path, tensors.items(), shard_bytes)
    found = read_all(tmp_path)
    assert found.keys() == tensors.keys()
    for name, value in tensors.items():
        np.testing.assert_array_equal(found[name], value, strict=True)
    if shard_bytes < 2**30:
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert all(name in load_file(tmp_path / index["weight_map"][name]) for name in tensors)
        assert index["metadata"]["total_size"] == sum(value.nbytes for value in tensors.values())


def test_no_tensor_is_held_after_it_is_written(tmp_path):
    seen = []

    def tensors():
        for number in range(6):
            assert sum(earlier() is not None for earlier in seen) <= 1
            value = np.full(2**20, number, np.float32)
            seen.append(weakref.ref(value))
            yield str(number), value

    write_weights(tmp_path, tensors())
    assert {name: set(np.unique(value)) for name, value in read_all(tmp_path).items()} == {
        str(n): {n} for n in range(6)
    }


def test_more_names_than_the_room_left_for_a_header(tmp_path):
    tensors = {f"{'long.' * 20}{number}": np.array([number]) for number in range(2000)}
    (tmp_path / "shards").mkdir()
    write_weights(tmp_path / "shards", tensors.items())
    write_safetensors(tmp_path / "one.safetensors", tensors)
    assert read_all(tmp_path / "shards") == read_all(tmp_path) == tensors
