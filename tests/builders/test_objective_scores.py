"""`elm eval` on a training config gives what its run logged."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.cli import main
from elm.config import dump_config
from elm.config.schema.eval import METRICS
from elm.evaluate import Evaluation
from elm.report import read_metrics
from tests.checkpoints import write_llama
from tests.training_runs import logged, run_config, tensors, train

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")
PAIRS = [{"prompt": f"Count to {n}.", "chosen": " ".join(map(str, range(n))), "rejected": "no"} for n in range(2, 10)]
RATED = [
    {"prompt": row["prompt"], "completion": row[key], "label": key == "chosen"}
    for row in PAIRS
    for key in ("chosen", "rejected")
]
GRPO = "trainer.num_generations=2", "trainer.max_completion_length=4", "trainer.rewards=[{regex: '[a-f]'}]"


def scores(capsys, *words):
    capsys.readouterr()
    assert main(["eval", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("kind", "rows", "settings"),
    [
        ("dpo", PAIRS, ["trainer.lora.rank=2"]),
        pytest.param("dpo", PAIRS, ["data.eval=0.5"], marks=pytest.mark.slow),
        pytest.param("kto", RATED, [], marks=pytest.mark.slow),
        pytest.param("reward", PAIRS, [], marks=pytest.mark.slow),
        pytest.param("grpo", [{"prompt": row["prompt"]} for row in PAIRS], GRPO, marks=pytest.mark.slow),
    ],
)
def test_an_objective_is_scored_as_its_run_scored_it(kind, rows, settings, llama, tmp_path, capsys):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = run_config(llama, data, tmp_path / "run", f"trainer.trainer_type={kind}", f"data.eval={data}", *settings)
    (file := tmp_path / "conf.yaml").write_text(dump_config(config).replace("  tasks: [perplexity]\n", ""))
    assert main(["train", str(file)]) == 0
    first, *_, last = read_metrics(tmp_path / "run/metrics.jsonl")
    cases = [([file], last), ([tmp_path / "run"], last), *([] if kind == "reward" else [([file, "--base"], first)])]
    for words, line in cases:
        found = scores(capsys, *words)[kind]
        assert next(iter(found)) == ("reward" if kind == "grpo" else "accuracy")
        assert found == pytest.approx({name[5:]: line[name] for name in line if name.startswith("eval_")}, abs=2e-3)
    scores(capsys, file, "--out", tmp_path / "scores.json")
    stored = Evaluation.read(tmp_path / "scores.json")
    assert stored.results[kind].keys() <= set(METRICS[kind])
    for name in ("reward", "completion_length") if kind == "grpo" else ("accuracy", "margin", "loss"):
        mean = np.mean([sample["scores"][name] for sample in stored.samples])
        assert mean == pytest.approx(stored.results[kind][name], abs=1e-5)


@pytest.mark.slow
def test_an_objective_scores_a_qlora_result_that_is_packed_again(llama, tmp_path, capsys):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    settings = "trainer.trainer_type=dpo", f"data.eval={data}", "quantization={dtype: nf4, block_size: 16}"
    config = run_config(llama, data, tmp_path / "run", "trainer.lora.rank=2", *settings)
    elm.build_trainer(config).train()
    base = f"reference_model={{name_or_path: {llama}, quantization: {{dtype: nf4, block_size: 16}}}}"
    found = scores(capsys, tmp_path / "run/model", *settings, "loader=fp32", base)["dpo"]
    assert found == pytest.approx(scores(capsys, tmp_path / "run")["dpo"], abs=2e-3)


def test_a_preference_config_still_gives_the_perplexity_of_a_text(llama, tmp_path, capsys):
    (text := tmp_path / "book.txt").write_text("one two three " * 20)
    settings = f"data.eval={text}", "eval.max_length=32"
    assert scores(capsys, llama, "trainer.trainer_type=dpo", *settings) == scores(capsys, llama, *settings)


def test_only_a_length_that_is_set_cuts_a_chat_and_the_scores_say_so(tmp_path, capsys):
    model = write_llama(tmp_path / "model", max_position_embeddings=1024)
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Count.", "completion": "1" * 600}) + "\n")
    whole, cut = (
        scores(capsys, model, f"data.eval={data}", *more)["perplexity"] for more in ([], ["eval.max_length=512"])
    )
    assert (whole["tokens"], whole.get("cut"), cut["cut"]) == (601, None, 1)


def test_activations_that_overflow_fp16_are_an_error_and_no_score(llama, chats, tmp_path, capsys):
    model = shutil.copytree(llama, tmp_path / "model")
    loud = {name: value * np.float32(300 if ".mlp." in name else 1) for name, value in tensors(llama).items()}
    save_file(loud, model / "model.safetensors")
    assert main(["eval", str(model), f"data.eval={chats}", "loader=fp16"]) == 2
    assert "overflow fp16" in capsys.readouterr().err


@pytest.mark.slow
def test_the_reference_has_the_adapter_that_the_run_continued(llama, chats, tmp_path, capsys):
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    adapter = train(llama, chats, tmp_path / "sft", "trainer.lora.rank=2") / "adapter"
    run = train(adapter, data, tmp_path / "dpo", "trainer.lora.rank=2", "trainer.trainer_type=dpo", f"data.eval={data}")
    found = [scores(capsys, run, *flags)["dpo"]["loss"] for flags in (["--base"], [])]
    assert found == pytest.approx([np.log(2), logged(run, "eval_loss")[-1]], abs=1e-4)
    train(llama, chats, tmp_path / "sft", "trainer.lora.rank=2", "trainer.max_training_steps=5")
    assert main(["eval", str(run)]) == 2
    assert "has changed since it was the run's reference" in capsys.readouterr().err


def test_rows_that_the_run_trained_on_are_not_scored_as_held_out(llama, chats, tmp_path, capsys):
    run = train(llama, chats, tmp_path / "run", "data.eval=0.1", "trainer.max_training_steps=1")
    assert main(["eval", str(run), "data.eval=0.25"]) == 2
    assert "held out 0.1 of data.train" in capsys.readouterr().err
