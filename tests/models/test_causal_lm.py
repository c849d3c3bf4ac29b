import jax
import numpy as np
import pytest

import elm
from elm.layers.inputs import Inputs
from tests.checkpoints import write_llama
from tests.reference import llama_logits
from tests.training_runs import IDS, model_of


@pytest.mark.parametrize("changes", [{}, {"num_key_value_heads": 1, "tie_word_embeddings": True}])
def test_logits_follow_the_reference_with_padding_on_either_side(one_device, tmp_path, changes):
    folder = write_llama(tmp_path, **changes)
    mask = np.array([np.arange(24) >= 5, np.arange(24) < 17])
    logits = np.asarray(model_of(folder)(IDS, mask).logits)
    for row, real, ids in zip(logits, mask, IDS, strict=True):
        np.testing.assert_allclose(row[real], llama_logits(folder, ids[real]), atol=1e-4)


@pytest.mark.parametrize("dims", ["[1,1,1,8,1]", "[2,2,1,2,1]", "[1,2,1,2,2]"])
def test_any_mesh_gives_the_same_logits_even_with_an_odd_vocabulary(tmp_path, dims):
    folder = write_llama(tmp_path, vocab_size=331, num_attention_heads=8)
    logits = model_of(folder, f"sharding.axis_dims={dims}")(IDS).logits
    np.testing.assert_allclose(logits, [llama_logits(folder, ids) for ids in IDS], atol=1e-4)


def test_a_packed_row_cannot_see_its_neighbour(one_device, llama):
    model = model_of(llama)
    run = jax.jit(lambda model, tokens: model.vocabulary_head()(model.forward(tokens).hidden))
    second = IDS[0, 10:]
    places = np.r_[:10, :14][None], np.repeat([1, 2], [10, 14])[None]
    logits = [run(model, Inputs(np.r_[first, second][None], *places))[0, 10:] for first in IDS[:, :10]]
    np.testing.assert_array_equal(*logits)
    np.testing.assert_allclose(logits[0], llama_logits(llama, second), atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.03), ("fp16", 0.004)])
def test_the_dtypes_take_effect(one_device, llama, dtype, tolerance):
    expected = np.array([llama_logits(llama, ids) for ids in IDS])
    model = model_of(llama, f"loader.dtype={dtype}", "loader.param_dtype=fp32")
    assert 1e-4 < np.linalg.norm(model(IDS).logits - expected) / np.linalg.norm(expected) < tolerance
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(model)} == {4}
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(model_of(llama, f"loader.param_dtype={dtype}"))} == {2}


def test_precision_reaches_the_products(llama):
    def program(precision):
        return jax.jit(lambda m: m(IDS)).lower(model_of(llama, f"loader.precision={precision}")).as_text()

    assert "HIGHEST" in program("highest")
    assert "HIGHEST" not in program("default")


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[320]], None, "320 is outside"),
        ([1, 2], None, "shape"),
        ([[1.5]], None, "integers"),
        ([[1, 2, 3]], [[1, 0, 1]], "gap"),
        ([[1, 2, 3]], [[0, 0, -10000]], "1 for tokens and 0 for padding"),
    ],
)
def test_bad_inputs_are_named(one_device, llama, ids, mask, message):
    with pytest.raises(elm.DataError, match=message):
        model_of(llama)(ids, mask)
