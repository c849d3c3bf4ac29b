import json
from pathlib import Path

import pytest

from elm.errors import ConfigError
from elm.load import load_config

CLEAN = "model:\n  name_or_path: org/model\n  revision: é😀\ntrainer:\n  learning_rate: 3e-5\n"


def test_a_windows_file_and_json_equal_the_clean_file(load):
    clean = load(CLEAN)
    Path("sft.yml").write_bytes(b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode())
    tree = {"model": {"name_or_path": "org/model", "revision": "é😀"}, "trainer": {"learning_rate": 3e-5}}
    Path("sft.json").write_text(json.dumps(tree, indent="\t"))
    assert load_config("sft.yml") == load_config("sft.json") == clean


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", b'{"model": {},\n "model": {}}', "a.json:2: model is given twice, first on line 1"),
        ("a.json", b'{"model":\n {"a": 1,}}', "a.json:2: not valid JSON"),
        ("a.yaml", CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("a.yaml", b"", "a.yaml: model.name_or_path is required"),
        ("a.yaml", b"model:\xc2\xa0a\n  task: b", "no-break space"),
        ("a.yaml", b"- model", "must hold sections"),
        ("a.yaml", b"model:\n\tname_or_path: a\n\ttask: auto", "a.yaml:2: has a tab. YAML needs spaces.\na.yaml:3"),
        ("a.yaml", b"data:\n  train: *.jsonl", "a.yaml:2: not valid YAML: .*in quotes"),
        ("a.yaml", b'data:\n  train: "C:\\data"', "single quotes"),
        ("a.yaml", b"model: !!python/object/apply:os.getcwd []", "!tag"),
        ("a.yaml", b"model: &m {name_or_path: *m}", "limit of 32 levels"),
        ("a.yaml", b"model: " + b"[" * 5000, "limit of 32 levels"),
        ("a.json", b"[" * 100_000, "limit of 32 levels"),
        ("a.yaml", b"#" * 1_000_001, "limit of 1,000,000 bytes"),
        ("a.txt", CLEAN.encode(), "is not a config"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unreadable_file_is_refused_with_its_cause(name, content, expected):
    Path(name).write_bytes(content)
    with pytest.raises(ConfigError, match=expected):
        load_config(name)


def test_anchors_and_merge_keys_work(load):
    config = load("model: &m {name_or_path: a/b, revision: v1}\nteacher_model: {revision: v2, <<: *m}")
    assert (config.teacher_model.name_or_path, config.teacher_model.revision) == ("a/b", "v2")


def test_aliases_that_expand_without_bound_are_refused(errors):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "limit of 20,000 values" in errors("\n".join(["a0: &a0 x", *levels]))


def test_a_value_counts_once_against_the_limit(load, monkeypatch):
    monkeypatch.setattr("elm.config.yaml_file.MAX_VALUES", 100)
    assert len(load(f"eval: {{tasks: [{'a, ' * 80}]}}").eval.tasks) == 80
