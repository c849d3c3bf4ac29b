import json

import numpy as np
import pytest

import elm
from tests.families import random_model, write_config

MODULES = [{"type": "sentence_transformers.base.modules.transformer.Transformer", "path": ""}]


def write(folder, **files):
    for name, content in files.items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | content if path.exists() else content))
    return folder


def test_the_tokenizers_limit_the_default_prompt_and_truncate_dim_apply(one_device, tmp_path):
    settings = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 8}
    folder = write_config(tmp_path, "bert")
    write(folder, modules=MODULES, tokenizer_config={"model_max_length": 12}, config_sentence_transformers=settings)
    model, text = random_model(folder), "one two three four five six seven eight nine ten"
    engine = elm.build_engine(str(folder), model)
    ids = engine.tokenizer(f"query: {text}", truncation=True, max_length=12)["input_ids"]
    expected = np.asarray(model(np.array([ids])).last_hidden_state).mean(1)[:, :8]
    np.testing.assert_allclose(engine.embed(text), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, "query, but no such prompt"),
        ({"config_sentence_transformers": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"sentence_bert_config": {"query_length": 32}}, "sets query_length to 32"),
    ],
)
def test_a_setting_that_elm_does_not_compute_is_refused(one_device, tmp_path, files, cause):
    with pytest.raises(elm.CheckpointError, match=cause):
        elm.build_engine(str(write(write_config(tmp_path, "bert"), modules=MODULES, **files)))
