import json

import numpy as np
import pytest

import elm
from tests.checkpoints import write_llama
from tests.reference import llama_logits
from tests.training_runs import IDS, model_of, tensors

TOKENS = "model.added_tokens=['<a>']", "model.special_tokens={eos_token: '<end>', pad_token: '<|endoftext|>'}"


@pytest.mark.parametrize(("stored", "rows"), [(320, 322), (384, 384)], ids=["grown", "padded"])
def test_a_saved_model_has_mean_rows_and_the_files_that_fit(no_read_back, tmp_path, stored, rows):
    base, out = write_llama(tmp_path / "base", vocab_size=stored), tmp_path / "out"
    (base / "generation_config.json").write_text('{"eos_token_id": 2, "pad_token_id": 2}')
    model = model_of(base, *TOKENS, "sharding.axis_dims=[1,2,1,4,1]")
    model.save_pretrained(str(out))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = tensors(base)[name]
        expected = np.concatenate([old[:320], [old[:320].mean(0)] * 2, old[322:]])
        np.testing.assert_allclose(tensors(out)[name], expected, atol=1e-6)
    config = json.loads((out / "config.json").read_text())
    assert (config["vocab_size"], config["eos_token_id"], config["pad_token_id"]) == (rows, 320, 0)
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [2, 320], "pad_token_id": 0}
    assert elm.build_tokenizer(str(out)).encode("<a><end>") == [321, 320]
    if stored == 320:
        np.testing.assert_allclose(model(IDS + 2).logits[0], llama_logits(out, IDS[0] + 2), atol=1e-4)
    with pytest.raises(elm.CheckpointError, match="not empty"):
        model.save_pretrained(out)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("added_tokens=['']", "empty token"),
        ("added_tokens=[a, a]", "twice"),
        ("special_tokens={eos: a}", "role eos. The roles are bos_token"),
        ("special_tokens={eos_token: [a]}", "one token for eos_token"),
        ("special_tokens={additional_special_tokens: a}", "a list"),
        ("special_tokens={pad_token: ''}", "empty token for pad_token"),
    ],
)
def test_bad_tokens_are_refused(llama, setting, cause):
    with pytest.raises(elm.ConfigError, match=cause):
        elm.load_config(str(llama), f"model.{setting}")
