"""`elm merge` beside mergekit's stored results, a published merge file, and transformers."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import elm
from tests.checkpoints import write_llama


@pytest.fixture
def shared(monkeypatch):
    if not (folder := Path(os.environ.get("ELM_SHARED", ""), "merge").absolute()).is_dir():
        pytest.skip("ELM_SHARED does not name a folder with merge/ in it")
    monkeypatch.chdir(folder)
    return folder


def test_every_case_gives_mergekits_tensors(shared, tmp_path):
    cases = sorted((shared / "cases").glob("*.yaml"))
    assert cases
    for case in cases:
        found = load_file(elm.merge(case, tmp_path / case.stem) / "model.safetensors")
        expected = load_file(shared / "expected" / f"{case.stem}.safetensors")
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-5, err_msg=f"{case.stem}: {name}")


def test_a_published_file_for_70b_models_runs_on_tiny_ones(shared, tmp_path, capsys):
    base = write_llama(tmp_path / "base", 0, num_hidden_layers=80)
    tuned = write_llama(tmp_path / "tuned", 1, num_hidden_layers=80, vocab_size=321)
    tokenizer = Tokenizer.from_file(str(tuned / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|dolphin|>"])
    tokenizer.save(str(tuned / "tokenizer.json"))
    text = (shared / "llama70b_della.yaml").read_text().replace("huihui-ai/Llama-3.3-70B-Instruct-abliterated", "base")
    (tmp_path / "merge.yaml").write_text(text.replace("cognitivecomputations/dolphin-2.9.1-llama-3-70b", "tuned"))

    # Paths are sought in the working directory first, which has a `base` of its own.
    os.chdir(tmp_path)
    found = load_file(elm.merge("merge.yaml", "out") / "model.safetensors")
    for name, value in load_file(base / "model.safetensors").items():
        if ".layers." in name:
            is_base = np.array_equal(found[name], value.astype(ml_dtypes.bfloat16))
            assert is_base == (not 15 <= int(name.split(".")[2]) <= 64), name
    assert AutoTokenizer.from_pretrained("out").encode("<|dolphin|>") == [320]
    assert len(found["lm_head.weight"]) == 321
    warnings = capsys.readouterr().err
    for words in "`0,09`", "models.0.parameters.lambda", "models.1.parameters.epsilon", "filter_wise":
        assert words in warnings


def test_transformers_generates_from_the_recipes_merge(tmp_path):
    folder = elm.merge(Path(__file__).parents[2] / "recipes" / "merge_slerp.yaml", tmp_path / "out")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    turns = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
