import ast
import json
import random
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from fastapi.testclient import TestClient

import elm
from elm.cli import main
from elm.config.schema.model import REGISTERED_TASKS, TaskName
from elm.serve.app import create_app
from elm.tasks import tasks
from tests.tasks.word_count import WordCount

PACKAGE = Path(elm.__file__).parent
# `embedding` is also the name of a model's module, which `part.name` gives.
NAMES = set(get_args(TaskName)) - {"embedding"}
# These list what a family or another tool's config supports, as data that `Task.class_in` and the schema read.
TABLES = ("models/families/", "models/family.py", "models/wrapper.py", "models/vision/", "models/reference.py")
TABLES += ("config/schema/model.py", "config/easydel", "convert/", "easydel.py")


def is_task(node):
    """`task`, `model.task`, `description.task.name` and the like."""
    node = node.value if getattr(node, "attr", "") == "name" else node
    return "task" in (getattr(node, "attr", ""), getattr(node, "id", ""))


def texts_in(node):
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)}


def uses_of_names(source, *, has_tables=False):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare | ast.Match):
            sides = [node.subject] if isinstance(node, ast.Match) else [node.left, *node.comparators]
            if texts_in(node) & NAMES or ("embedding" in texts_in(node) and any(map(is_task, sides))):
                yield node.lineno
        elif isinstance(node, ast.Constant) and node.value in NAMES and not has_tables:
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    ['model.task == "embedding"', 'x.task.name in ("embedding",)', 'NAME = "seq2seq"', '{"causal-lm": 1}[task]'],
)
def test_the_search_finds_a_comparison(source):
    assert list(uses_of_names(source))


def test_only_the_tasks_package_knows_tasks_by_name():
    files = (path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
    found = [
        f"{file}:{line}"
        for file in files
        if not file.startswith("tasks/")
        for line in uses_of_names((PACKAGE / file).read_text(), has_tables=file.startswith(TABLES))
    ]
    assert found == []


@pytest.fixture
def word_count():
    elm.register_task(WordCount())
    yield
    del tasks()["word-count"]
    REGISTERED_TASKS.clear()


def test_an_unregistered_task_is_refused(llama):
    with pytest.raises(elm.ConfigError, match=r"model\.task"):
        elm.load_config(str(llama), "model.task=word-count")


@pytest.mark.usefixtures("one_device", "word_count")
def test_a_task_from_outside_trains_evaluates_and_serves(llama, tmp_path, capsys):
    draw = random.Random(0)
    for name, size in (("train", 128), ("eval", 16)):
        counts = [draw.randint(1, 8) for _ in range(size)]
        rows = [{"text": " ".join(draw.choices(["a", "b", "c"], k=count)), "count": count} for count in counts]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"train": tmp_path / "train.jsonl", "eval": tmp_path / "eval.jsonl"}
    trainer = {"learning_rate": 3e-3, "num_train_epochs": 4, "save_directory": tmp_path / "run"}
    config = {"model": {"name_or_path": llama, "task": "word-count"}, "loader": {"dtype": "fp32"}}
    result = elm.build_trainer(config | {"data": data, "trainer": trainer}).train()

    # The export says what it is for, so nothing below names the task.
    saved = elm.load_config(result.model, "loader.dtype=fp32")
    client = TestClient(create_app(elm.build_engine(saved), saved.inference, "counter"))
    answer = client.post("/count", json={"input": [row["text"] for row in rows]}).json()
    errors = np.subtract([entry["count"] for entry in answer["data"]], counts)
    assert np.abs(errors).mean() < 0.5 and np.square(errors).mean() == pytest.approx(result.eval_loss, rel=1e-2)
    assert "Use /count" in client.post("/classify", json={"input": "a"}).json()["error"]["message"]

    capsys.readouterr()
    assert main(["eval", str(result.model), "loader.dtype=fp32", f"data.eval={data['eval']}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "word-count": {"mae": pytest.approx(np.abs(errors).mean(), rel=1e-3)}
    }
