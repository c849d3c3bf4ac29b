"""Rewards, samples, the baseline and the gate, through `elm eval` and `resolve_evaluation`."""

import gc
import re
import shutil

import jax
import numpy as np
import pytest

import elm
from elm.builders.evaluation import resolve_evaluation
from elm.builders.model import ModelPlan
from elm.cli import main
from elm.config.schema.eval import METRICS
from elm.errors import ElmError
from elm.evaluate import Evaluation
from tests.checkpoints import write_llama
from tests.encoders import write_bert, write_rows
from tests.tokenizer import write_tokenizer
from tests.training_runs import model_of, train

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")
# A column of the user's may have the name of a sampling field.
ROWS = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(n))), "n": n} for n in range(9, 1, -1)]
PATTERN = "[a-h]"
REWARDS = f"eval.rewards=[{{regex: '{PATTERN}'}}]", "eval.max_tokens=3"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("other"), seed=1)


def resolve(model, data, *overrides):
    return resolve_evaluation(elm.load_config(str(model), "loader.dtype=fp32", f"data.eval={data}", *overrides))


def by_hand(folder):
    """Return each row's greedy answer and the loss of its reply, from whole forward passes on one row at a time."""
    model, tokenizer = model_of(folder), elm.build_tokenizer(str(folder))

    def log_probs(ids):
        logits = np.asarray(model([ids + [0] * (64 - len(ids))]).logits[0, : len(ids)], np.float64)
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    for row in ROWS:
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        reply, answer = tokenizer.encode(f"{row['completion']}<|im_end|>"), []
        while len(answer) < 3 and 2 not in answer:
            answer.append(int(log_probs(prompt + answer)[-1].argmax()))
        table = log_probs(prompt + reply)[len(prompt) - 1 : -1]
        yield tokenizer.decode(answer, skip_special_tokens=True), -table[range(len(reply)), reply].mean()


def test_both_models_are_scored_on_the_same_rows_and_a_failed_gate_loses_nothing(llama, other, rows, tmp_path, capsys):
    words = ["eval", str(llama), f"data.eval={rows}", "loader.dtype=fp32", "eval.tasks=[rewards,perplexity]", *REWARDS]
    words += [f"eval.baseline={other}", "eval.require.rewards.reward=> baseline + 2", "--out", str(tmp_path / "s.json")]
    assert main(words) == 3
    printed, stored = capsys.readouterr(), Evaluation.read(tmp_path / "s.json")
    assert "95% interval" in printed.out and stored.failures[0] in printed.err and "Count to" in printed.err
    assert next(iter(stored.metrics)) == "rewards.reward"
    assert stored.intervals.keys() >= {"rewards.reward", "perplexity.perplexity"}
    answered, read = ([one for one in stored.samples if one["task"] == task] for task in ("rewards", "perplexity"))
    assert [(one["prompt"], one["reference"]) for one in answered] == [(r["prompt"], r["completion"]) for r in ROWS]
    for folder, results, side in ((llama, stored.results, dict), (other, stored.baseline, lambda one: one["baseline"])):
        answers, losses = zip(*by_hand(folder), strict=True)
        rewards = [float(bool(re.search(PATTERN, text))) for text in answers]
        # The engine leaves out the bytes of a character that was cut off.
        assert [side(one)["answer"].rstrip("\ufffd") for one in answered] == [text.rstrip("\ufffd") for text in answers]
        assert [side(one)["scores"]["reward"] for one in answered] == rewards
        assert results["rewards"]["reward"] == np.mean(rewards)
        assert [side(one)["scores"]["loss"] for one in read] == pytest.approx(losses, rel=1e-4)


def test_one_model_is_in_memory_at_a_time_and_none_afterwards(llama, other, rows, monkeypatch):
    def held():
        return sum(array.nbytes for array in jax.live_arrays())

    settings = "eval.tasks=[kl,perplexity,rewards]", *REWARDS, "quantization=nf4", f"eval.baseline={llama}"
    plan, at_builds, build = resolve(llama, rows, *settings), [], ModelPlan.build
    monkeypatch.setattr(ModelPlan, "build", lambda self: at_builds.append(held()) or build(self))
    gc.collect()
    before, found = held(), plan.run()
    kept = (320 + 2 * 512) * 64 * 4  # kl keeps the original's head, and its hidden states for two windows.
    assert [size - before for size in (*at_builds, held())] == pytest.approx([0, kept, 0, kept, 0], abs=4000)
    # The baseline does not inherit the quantization, so it is the original.
    assert found.baseline["kl"]["kl"] == pytest.approx(0, abs=1e-6) and found.intervals["kl.kl"].low > 0


@pytest.mark.slow
def test_sampling_follows_the_seed_and_no_key_is_recorded(llama, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-hidden")
    monkeypatch.setattr("elm.builders.rewards.ApiJudge", lambda _: lambda rows, _: [row["n"] for row in rows])
    judge = {"base_url": "http://127.0.0.1:1/v1", "name": "mock", "api_key": "${oc.env:JUDGE_KEY}"}
    section = {"rewards": [{"judge": judge}], "max_tokens": 3, "temperature": 1, "top_p": 0.99}
    config = {"model": {"name_or_path": llama}, "data": {"eval": rows}, "eval": section}
    found = [resolve_evaluation(elm.load_config(config, f"eval.seed={seed}")).run(tmp_path) for seed in (0, 0, 1)]
    assert found[0].samples == found[1].samples != found[2].samples
    assert found[0].metrics["rewards.reward"] == 5.5
    assert "sk-hidden" not in (tmp_path / "eval.json").read_text()


def test_answers_without_a_score_fail_the_gate(llama, rows, tmp_path):
    (tmp_path / "score.py").write_text("def none(completions, n):\n    return [None for _ in n]\n")
    settings = f"eval.rewards=[{{function: '{tmp_path}/score.py:none'}}]", "eval.max_tokens=3", "eval.limit=3"
    resolve(llama, rows, *settings, "eval.require.rewards.reward=<= 1").run(tmp_path / "out")
    stored = Evaluation.read(tmp_path / "out")
    assert [stored.metrics[f"rewards.{name}"] for name in ("reward", "unscored", "examples")] == [None, 1, 3]
    assert stored.failures == ['rewards.reward has no score, which fails "<= 1".']


@pytest.mark.slow
def test_a_run_is_its_result_and_a_fraction_is_what_it_held_out(llama, rows, tmp_path, capsys):
    run = train(llama, rows, tmp_path / "run", "data.eval=0.25", "trainer.lora.rank=2", "quantization=int8")
    assert main(["eval", str(run), "--out", str(tmp_path / "run.json")]) == 0
    assert main(["eval", str(run), *REWARDS, "--out", str(tmp_path / "answers.json")]) == 0
    alone, answered = (Evaluation.read(tmp_path / name) for name in ("run.json", "answers.json"))
    held = [re.search(r"Count to \d\.", one["prompt"])[0] for one in alone.samples]
    assert len(held) == 2 and [one["prompt"] for one in answered.samples] == held
    found = resolve(llama, 0.25, f"data.train={rows}", "trainer.max_length=128", f"eval.baseline={run}").run()
    assert found.baseline == alone.results != found.results


def test_what_cannot_be_compared_is_refused_before_any_weights_load(llama, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelPlan, "build", None)
    resplit = write_tokenizer(shutil.copytree(llama, tmp_path / "resplit"), vocab_size=259)
    classifier = write_llama(tmp_path / "classifier", architectures=["LlamaForSequenceClassification"])
    short = write_llama(tmp_path / "short", max_position_embeddings=16)
    words = write_rows(tmp_path / "words.jsonl", [{"prompt": "an apple and a bee", "completion": "are bad"}])
    cases = {
        "another tokenizer": (words, f"eval.baseline={resplit}"),
        "model for sequence-classification": (rows, f"eval.baseline={classifier}"),
        "has 16 positions": (rows, f"eval.baseline={short}"),
        r"eval.baseline cannot be scored\. .*rows.jsonl": (rows, f"eval.baseline={short}", *REWARDS),
        "no answer, which eval.rewards.0 reads": (rows, "eval.rewards=[{exact_answer: answer}]"),
        "will give no reward_2_regex": (rows, *REWARDS, "eval.require.rewards.reward_2_regex=> 0"),
        "no scores of dpo": (rows, "eval.require.dpo.accuracy=> 0.5"),
    }
    for message, arguments in cases.items():
        with pytest.raises(ElmError, match=message):
            resolve(llama, *arguments)
    assert resolve(llama, words, f"eval.baseline={resplit}", *REWARDS)
    monkeypatch.setattr("elm.builders.baseline.device_memory", lambda _: 1000)
    with pytest.raises(ElmError, match="on each device for its weights"):
        resolve(llama, rows)


def test_each_pair_of_dpo_has_the_margin_that_it_has_alone(llama, other, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS[3:]]
    settings = "trainer.trainer_type=dpo", f"reference_model.name_or_path={other}", "trainer.total_batch_size=3"
    found = resolve(llama, write_rows(tmp_path / "all.jsonl", pairs), *settings, f"eval.baseline={other}").run()
    alone = resolve(llama, write_rows(tmp_path / "one.jsonl", pairs[2:3]), *settings).run().results["dpo"]
    samples = list(found.samples)
    assert len(samples) == 5 and pairs[2]["prompt"] in samples[2]["prompt"]
    assert samples[2]["scores"] == pytest.approx(alone, abs=1e-3)
    assert found.baseline["dpo"]["loss"] == pytest.approx(np.log(2), abs=1e-4)  # It is the reference.
    assert found.intervals.keys() == {f"dpo.{name}" for name in alone}


def encoder_case(name):
    texts = [f"{letter} {n}" for n in range(4) for letter in "abc"]
    return {
        "classes": (
            "BertForSequenceClassification",
            "xyz",
            [{"text": t, "label": "xyz"[int(t[-1]) % 3]} for t in texts],
        ),
        "reranker": (
            "BertForSequenceClassification",
            ["score"],
            [{"text": t[0], "text_pair": t, "label": int(t[-1] == "1")} for t in texts],
        ),
        "tags": (
            "BertForTokenClassification",
            ["O", "B-X"],
            [{"tokens": t.split(), "tags": ["B-X", "O"]} for t in texts],
        ),
        "spans": ("BertForQuestionAnswering", (), [{"question": "q", "context": t, "answers": t[0]} for t in texts]),
        "vectors": ("BertModel", (), [{"anchor": t, "positive": t[::-1]} for t in texts]),
    }[name]


@pytest.mark.parametrize("name", ["classes", "reranker", "tags", "spans", "vectors"])
@pytest.mark.slow_except("reranker")
def test_each_metric_of_a_task_has_an_interval(name, tmp_path):
    kind, labels, examples = encoder_case(name)
    model, baseline = (
        write_bert(tmp_path / "a", kind, labels),
        write_bert(tmp_path / "b", kind, labels, hidden_act="relu"),
    )
    data = write_rows(tmp_path / "rows.jsonl", examples)
    found = resolve(model, data, f"eval.baseline={baseline}").run()
    assert found.baseline == resolve(baseline, data).run().results
    assert all(metrics.keys() <= set(METRICS[task]) for task, metrics in found.results.items())
    counts = ("examples", "queries", "documents")
    assert found.intervals.keys() == {key for key in found.metrics if not key.endswith(counts)}
    assert all(one.keys() >= {"prompt", "answer", "reference", "baseline"} for one in found.samples)
    assert len(list(found.samples)) == len(examples)
    if labels and name != "tags":
        with pytest.raises(ElmError, match="will give no mse"):
            resolve(model, data, "eval.require.sequence-classification.mse=< 1")


def test_a_row_that_only_one_model_has_a_score_for_counts_for_neither(llama, rows, tmp_path):
    # It is called for the model and then for the baseline, which has no score for the best row.
    code = "calls = iter([[9, 1, 1], [None, 2, 2]])\ndef score(completions):\n    return next(calls)\n"
    (tmp_path / "score.py").write_text(code)
    settings = f"eval.rewards=[{{function: '{tmp_path}/score.py:score'}}]", "eval.max_tokens=3", "eval.limit=3"
    found = resolve(llama, rows, *settings, f"eval.baseline={llama}", "eval.require.rewards.reward=> baseline").run()
    assert (found.results["rewards"]["reward"], found.baseline["rewards"]["reward"]) == (1, 2) and found.failures
    assert found.results["rewards"]["unscored"] == 1 / 3
