import json

import numpy as np
import pytest

import elm
from elm.cli import main
from elm.evaluate.likelihood import log_likelihoods


@pytest.fixture(scope="module")
def model(llama):
    return elm.build_model(elm.load_config(llama, "loader.dtype=fp32"))


def log_softmax(model, ids):
    logits = np.asarray(model(ids).logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def test_perplexity_follows_its_definition(llama, model, tmp_path, capsys):
    text = " ".join(f"word{number}" for number in range(40))
    (tmp_path / "book.txt").write_text(text)
    settings = [f"data.eval={tmp_path / 'book.txt'}", "eval.max_length=32", "loader.dtype=fp32"]
    assert main(["eval", str(llama), *settings, "--json", "--out", str(tmp_path / "scores.json")]) == 0

    ids = elm.build_tokenizer(llama).encode(text, add_special_tokens=False)
    windows = np.array(ids[: len(ids) // 32 * 32]).reshape(-1, 32)
    scores = np.take_along_axis(log_softmax(model, windows)[:, :-1], windows[:, 1:, None], -1)
    expected = {"perplexity": {"perplexity": pytest.approx(np.exp(-scores.mean()), rel=1e-4), "tokens": scores.size}}
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "scores.json").read_text()) == expected


def test_kl_follows_its_definition(llama, model, tmp_path, capsys):
    text = " ".join(f"word{number}" for number in range(40))
    (tmp_path / "book.txt").write_text(text)
    settings = [f"data.eval={tmp_path / 'book.txt'}", "eval.max_length=32", "loader.dtype=fp32", "quantization=nf4"]
    assert main(["eval", str(llama), *settings, "eval.tasks=[kl]", "--json"]) == 0

    ids = elm.build_tokenizer(llama).encode(text, add_special_tokens=False)
    windows = np.array(ids[: len(ids) // 32 * 32]).reshape(-1, 32)
    packed = elm.build_model(elm.load_config(llama, *settings))
    wanted, found = (log_softmax(each, windows)[:, :-1] for each in (model, packed))
    kl, same = (np.exp(wanted) * (wanted - found)).sum(-1), wanted.argmax(-1) == found.argmax(-1)
    expected = {"kl": kl.mean(), "kl_p99": np.quantile(kl, 0.99), "same_top_token": same.mean(), "tokens": kl.size}
    assert json.loads(capsys.readouterr().out) == {"kl": pytest.approx(expected, rel=1e-3)}


def test_packed_continuations_score_as_they_do_alone(model):
    ids = np.random.default_rng(0).integers(320, size=(6, 24))
    ids[0, -1] = log_softmax(model, ids)[0, -2].argmax()
    table = log_softmax(model, ids)
    # The first context is too long by two tokens, which it must lose.
    pairs = [(row[: 23 - 4 * at], row[23 - 4 * at : 24 - 2 * at]) for at, row in enumerate(ids.tolist())]
    found = log_likelihoods(model, [([7, 7, *pairs[0][0]], pairs[0][1]), *pairs[1:]], max_length=23)
    for row, ((context, continuation), (score, greedy)) in enumerate(zip(pairs, found, strict=True)):
        expected = sum(table[row, len(context) - 1 + at, token] for at, token in enumerate(continuation))
        assert (score, greedy) == (pytest.approx(expected, abs=1e-3), row == 0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.eval=null", "data.eval is not set"),
        ("eval.max_length=513", "512 positions"),
        ("eval.tasks=[kl]", "such as quantization=nf4"),
    ],
)
def test_faults_are_named(llama, chats, capsys, setting, message):
    assert main(["eval", str(llama), f"data.eval={chats}", setting]) == 2
    assert message in capsys.readouterr().err
