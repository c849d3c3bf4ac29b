import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import elm
from tests.checkpoints import write_llama

TABLE = "model.embed_tokens.weight"


@pytest.fixture
def pair(tmp_path):
    """Two models that both add <x>, at different ids. The second also adds <y>, and <far> beyond its table."""
    tables = []
    for seed, (name, added, size) in enumerate([("one", ["<x>"], 321), ("two", ["<y>", "<x>", "<far>"], 322)]):
        folder = write_llama(tmp_path / name, seed, vocab_size=size)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(added)
        tokenizer.save(str(folder / "tokenizer.json"))
        tables.append(load_file(folder / "model.safetensors")[TABLE])
    return "merge_method: linear\nmodels: [{model: one}, {model: two}]\nparameters: {weight: 1}\n", *tables


def test_a_union_aligns_rows_by_their_text(merge, pair):
    text, one, two = pair
    table = merge(text + "tokenizer: {source: union}")[TABLE]
    np.testing.assert_allclose(table, [*(one[:320] + two[:320]) / 2, (one[320] + two[321]) / 2, two[320]], atol=1e-6)
    tokenizer = elm.build_tokenizer(merge.folder)
    assert (tokenizer.encode("<x><y>"), len(tokenizer)) == ([320, 321], 322)
    assert json.loads((merge.folder / "config.json").read_text())["vocab_size"] == 322


@pytest.mark.parametrize(("source", "row", "size"), [("base", 320, 321), ("two", 321, 323)])
def test_one_models_tokenizer_keeps_its_ids(merge, pair, source, row, size):
    text, one, two = pair
    table = merge(text + f"tokenizer_source: {source}")[TABLE]
    np.testing.assert_allclose(table[row], (one[320] + two[321]) / 2, atol=1e-6)
    assert len(table) == size


def test_chosen_fillers_and_padding(merge, pair):
    text, one, two = pair
    table = merge(f"""{text}tokenizer:
  pad_to_multiple_of: 8
  tokens:
    <x>: {{source: one, force: true}}
    <y>: {{source: {{kind: zero}}}}
    <new>: {{source: {{kind: model_token, model: two, token_id: 5}}}}""")[TABLE]
    np.testing.assert_allclose(table[320:], [one[320], two[320] / 2, two[5], *[table[:323].mean(0)] * 5], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("auto", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ("alpaca", "### Instruction:\nHi\n\n### Response:\n"),
        ("exaone", "[|system|][|endofturn|]\n[|user|]Hi\n[|assistant|]"),
        ("mistral", " [INST] Hi [/INST]"),
        ("'{{ messages[0].content }}!'", "Hi!"),
    ],
)
def test_chat_templates(merge, name, expected):
    merge(f"merge_method: passthrough\nmodels: [{{model: a}}]\nchat_template: {name}")
    turns = [{"role": "user", "content": "Hi"}]
    assert (
        elm.build_tokenizer(merge.folder).apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        == expected
    )
