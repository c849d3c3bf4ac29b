"""`elm eval` beside lm-eval's own Hugging Face back end, on local tasks."""

import json
import shutil

import numpy as np
import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from elm.cli import main
from elm.evaluate import Evaluation
from tests.checkpoints import write_llama

WORDS = "the a cat dog bird sees likes eats small big red tree river stone".split()  # noqa: SIM905
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "follow": {"output_type": "loglikelihood", "doc_to_target": "{{answer}}"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{story}}", "num_fewshot": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False},
        # Unlike an exact match, which a random model never makes, this moves with every character.
        "metric_list": [{"metric": "chrf"}],
    },
}

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)

    def words(most):
        return " ".join(random.choice(WORDS, random.integers(1, most)))

    rows = [
        {"question": words(12), "choices": [words(4) for _ in range(3)], "label": n % 3}
        | {"answer": words(5), "story": words(90)}
        for n in range(24)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = dict.fromkeys(("train", "test"), str(folder / "rows.jsonl"))
    for name, own in TASKS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
        task |= {"training_split": "train", "doc_to_text": "Q: {{question}}\nA:"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | own))
    return folder


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.exhaustive_except("True")
def test_scores_equal_those_of_the_hugging_face_back_end(llama, tasks, capsys, chat):
    # 96 tokens are too few for some prompts and stories, so both sides must cut them alike.
    settings = [f"eval.tasks=[{','.join(TASKS)}]", f"eval.include_path={tasks}", "eval.num_fewshot=2", "eval.limit=20"]
    settings += [f"eval.apply_chat_template={chat}", "inference.max_model_len=96", "loader.dtype=fp32"]
    assert main(["eval", str(llama), *settings, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)

    peer = HFLM(str(llama), dtype="float32", device="cpu", max_length=96)
    manager = TaskManager(include_path=tasks, include_defaults=False)
    options = {"num_fewshot": 2, "limit": 20, "apply_chat_template": chat, "bootstrap_iters": 0}
    expected = simple_evaluate(peer, tasks=list(TASKS), task_manager=manager, **options)["results"]
    assert list(scores) == list(TASKS)
    assert scores["write"]["chrf"] > 0
    for task, metric in ("choose", "acc"), ("choose", "acc_norm"), ("write", "chrf"), ("follow", "acc"):
        assert scores[task][metric] == expected[task][f"{metric},none"]
    for task, metric in ("follow", "perplexity"), ("read", "bits_per_byte"):
        assert scores[task][metric] == pytest.approx(expected[task][f"{metric},none"], rel=1e-3)


def test_a_task_with_no_data_is_refused_before_the_weights_load(llama, tasks, tmp_path, capsys):
    (tmp_path / "lost.yaml").write_text((tasks / "choose.yaml").read_text().replace("rows.jsonl", "absent.jsonl"))
    assert main(["eval", str(llama), "eval.tasks=choose", f"eval.include_path={tmp_path}"]) == 2
    message = capsys.readouterr().err
    assert "choose cannot be loaded" in message and "absent.jsonl" in message and "Loaded" not in message


def test_samples_and_intervals_cover_tasks_and_groups(llama, tasks, tmp_path, capsys):
    folder = shutil.copytree(tasks, tmp_path / "tasks")
    group = {"group": "both", "task": ["choose", "follow"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    words = ["eval", str(llama), "eval.tasks=[both,read,write]", f"eval.include_path={folder}", "eval.limit=8"]
    words += [f"eval.baseline={write_llama(tmp_path / 'other', seed=1)}", "loader.dtype=fp32"]
    for key, hint in (("both.acc_norm", "both will give no acc_norm"), ("read.bits_per_bite", "mean bits_per_byte")):
        assert main([*words, f"eval.require.{key}=> 0"]) == 2
        assert hint in capsys.readouterr().err
    assert main([*words, "eval.require.both.acc=>= 0", "--out", str(tmp_path / "scores.json")]) == 0
    found = Evaluation.read(tmp_path / "scores.json")
    means = {"both.acc", "choose.acc", "choose.acc_norm", "follow.acc", "follow.perplexity"}
    assert found.intervals.keys() == means | {"read.word_perplexity", "read.byte_perplexity", "read.bits_per_byte"}
    assert found.intervals["both.acc"].samples == 16
    rows = map(json.loads, (tasks / "rows.jsonl").read_text().splitlines())
    for sample, row in zip((one for one in found.samples if one["task"] == "choose"), rows, strict=False):
        assert sample["reference"] == " " + row["choices"][row["label"]] and row["question"] in sample["prompt"]
        for side in (sample, sample["baseline"]):
            assert side["scores"]["acc"] == (side["answer"] == sample["reference"])
