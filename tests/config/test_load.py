import random
from pathlib import Path

import pytest

from elm.config import dump_config
from elm.load import load_config


def test_every_kind_of_source_gives_the_same_config(load):
    config = load("", "trainer.save_directory=runs/model")
    assert load_config("org/model") == load_config({"model": {"name_or_path": Path("org/model")}}) == config
    assert load_config(config) is config
    assert load().trainer.save_directory == str(Path("runs/sft").absolute())


@pytest.mark.parametrize(
    ("override", "read", "expected"),
    [
        ("trainer.lora.rank=4", lambda c: (c.trainer.lora.rank, c.trainer.lora.alpha), (4, 32)),
        ("+trainer.seed=3", lambda c: c.trainer.seed, 3),
        ("~trainer.seed", lambda c: c.trainer.seed, 42),
        ("trainer.clip_grad=null", lambda c: c.trainer.clip_grad, None),
        ("model.revision=1.10", lambda c: c.model.revision, "1.10"),
        ("data.eval=données/lr=1.txt", lambda c: c.data.eval, "données/lr=1.txt"),
        ("trainer.save_directory=~/a", lambda c: c.trainer.save_directory, str(Path.home() / "a")),
        ("data.train.1.weight=3", lambda c: c.data.train[1].weight, 3),
        ("data.columns={prompt:q}", lambda c: c.data.columns, {"prompt": "q"}),
        ("sharding.axis_dims=[2,-1,1,1,1]", lambda c: c.sharding.axis_dims, (2, -1, 1, 1, 1)),
        ("quantization.block_size=32", lambda c: c.quantization.dtype, "nf4"),
        ("quantization.kv_cache=int8", lambda c: c.quantization.dtype, "none"),
        ("quantization.use_kernel=false", lambda c: c.quantization.dtype, "none"),
        ("quantization.simulate=false", lambda c: c.quantization.dtype, "none"),
        ("quantization.simulate=true", lambda c: c.quantization.dtype, "nf4"),
    ],
)
def test_overrides(load, override, read, expected):
    assert read(load("trainer: {seed: 1}\ndata: {train: [a, {path: b}]}", override)) == expected


def test_overrides_of_a_loaded_config_keep_the_rest(load):
    config = load("inference: {api_key: 'a\\${b}'}\nquantization: {kv_cache: int8}")
    again = load_config(config, "trainer.seed=1")
    assert again.inference.api_key.get_secret_value() == "a${b}"
    assert (again.quantization, again.trainer.seed) == (config.quantization, 1)


def test_paths_are_sought_in_the_working_directory_and_then_beside_the_config(tmp_path, monkeypatch):
    beside = tmp_path / "configs [old]"
    (beside / "teacher").mkdir(parents=True)
    for path in (tmp_path / "both.jsonl", beside / "both.jsonl", beside / "part-1.csv", beside / "chat.jinja"):
        path.touch()
    (beside / "sft.yaml").write_text(
        "model: {name_or_path: org/model, chat_template: chat.jinja}\nteacher_model: {name_or_path: teacher}\n"
        "data: {train: [both.jsonl, {path: part-*.csv}, org/set]}"
    )
    config = load_config(beside / "sft.yaml")
    assert (config.model.name_or_path, config.model.chat_template) == ("org/model", str(beside / "chat.jinja"))
    assert config.teacher_model.name_or_path == str(beside / "teacher")
    file, pattern, hub_set = config.data.train
    assert (file, hub_set) == (str(tmp_path / "both.jsonl"), "org/set")
    assert list(Path("/").glob(pattern.path[1:])) == [beside / "part-1.csv"]

    (tmp_path / "saved.yaml").write_text(dump_config(config))
    monkeypatch.chdir(beside)
    assert load_config(tmp_path / "saved.yaml") == config


def test_a_dump_loads_back_equal_whatever_its_text(load):
    base, dice = load("quantization: {kv_cache: int8}\ntrainer: {lora: {}}"), random.Random(0)
    pieces = [
        "${",
        "}",
        "\\",
        "no",
        "None",
        "null",
        "1e5",
        "007",
        "???",
        " ",
        "\n",
        "é",
        "\x85",
        ": ",
        "#",
        "'",
        "~",
        "a",
    ]
    texts = [*pieces, *("".join(dice.choices(pieces, k=dice.randint(2, 5))) for _ in range(150))]
    for at in range(0, len(texts), 8):
        given = {"revision": texts[at], "chat_template_kwargs": {"texts": texts[at : at + 8], "n": 1e-5}}
        config = base.model_copy(update={"model": base.model.model_copy(update=given)})
        assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("given", "saved"),
    [("hush", "ELM_API_KEY"), ("${oc.env:K}", "K"), ("${oc.env:K,null}", "K"), ("${oc.env:UNSET,hush}", "ELM_API_KEY")],
)
def test_a_dump_holds_a_reference_to_the_api_key_and_loads_without_it(load, monkeypatch, given, saved):
    monkeypatch.setenv("K", "hush")
    config = load_config(load(f"inference:\n  api_key: {given}"), "trainer.seed=1")
    assert config.inference.api_key.get_secret_value() == "hush"
    text = dump_config(config)
    assert "hush" not in text and f"api_key: ${{oc.env:{saved}}}\n" in text
    monkeypatch.delenv(saved, raising=False)
    assert f"api_key: ${{oc.env:{saved}}}\n" in dump_config(load(text))
    monkeypatch.setenv(saved, "other")
    assert load(text).inference.api_key.get_secret_value() == "other"
