import json
from collections import Counter

import pytest

from elm.config.schema.data import DataConfig, SourceConfig
from elm.config.schema.model import ModelConfig
from elm.config.schema.trainer import TrainerConfig
from elm.data import Chat, load_datasets, perplexity_windows
from elm.data.preferences import PAIRS, VERDICTS
from elm.data.sources import open_source
from elm.errors import ConfigError, DataError
from elm.formats.tokenizer import load_tokenizer
from elm.tasks.sequence_classification import LABELLED
from tests.pictures import noise
from tests.tokenizer import write_tokenizer


def rows(letter, count):
    return [{"text": f"{letter}{number}"} for number in range(count)]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in content))
        return str(tmp_path / name)

    return write


def test_globs_lists_and_num_rows(load, write, texts, tmp_path):
    second, _ = write("b.jsonl", rows("B", 2)), write("a.jsonl", rows("A", 1))
    found = texts(load((str(tmp_path / "*.jsonl"), {"path": second, "num_rows": 1})).train)
    assert [text[:2] for text in found] == ["A0", "B0", "B1", "B0"]


def test_a_mixture_keeps_its_shares_and_never_trains_on_held_out_rows(load, write, texts):
    sources = (
        {"path": write("a.jsonl", rows("A", 100)), "weight": 1},
        {"path": write("b.jsonl", [{"body": row["text"]} for row in rows("B", 10)]), "weight": 2},
    )
    sources[1]["columns"] = {"text": "body"}
    datasets = load(sources, eval=0.2)
    train, held = texts(datasets.train), texts(datasets.eval)
    assert Counter(text[0] for text in train) == {"A": 80, "B": 160}
    assert Counter(text[0] for text in train[:30]) == {"A": 10, "B": 20}
    assert (len(held), len(set(train)), len({*train, *held})) == (22, 88, 110)
    assert held == texts(load(sources, eval=0.2, shuffle_train_dataset=True).eval)
    assert held == texts(load(sources, eval=0.2, seed=1).eval)


def test_perplexity_of_a_fraction_scores_what_training_held_out(load, write, texts, tokenizer):
    path = write("a.jsonl", rows("A", 50))
    scored = perplexity_windows(DataConfig(train=path, eval=0.1), Chat(tokenizer), 64, trainer=TrainerConfig(seed=3))
    assert texts(scored) == texts(load(path, eval=0.1, seed=3).eval)


def test_rows_in_memory(texts, tokenizer):
    import datasets

    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    content = [{"messages": turns, "tools": [{"name": name, "parameters": {key: 1}}]} for name, key in ("fa", "gb")]
    arrow = datasets.Dataset.from_list(content)
    loaded = load_datasets(DataConfig(), TrainerConfig(), Chat(tokenizer), train_rows=arrow, eval_rows=iter(content))
    assert texts(loaded.train) == texts(loaded.eval)
    assert '"parameters": {"a": 1}}' in texts(loaded.train)[0]


def test_a_data_set_and_its_splits(load, write, texts, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write("set/train.jsonl", rows("A", 3))
    write("set/test.jsonl", rows("B", 3))
    folder = str(tmp_path / "set")
    loaded = load(folder, eval=folder)
    assert [text[:2] for text in texts(loaded.train) + texts(loaded.eval)] == ["A0", "A1", "A2", "B0", "B1", "B2"]
    assert texts(load(({"path": folder, "split": "test", "num_rows": 1},)).train) == ["B0<|im_end|>"]
    (tmp_path / "table").mkdir()
    (tmp_path / "table" / "train.csv").write_text("text\n007\n1.50\n")
    assert texts(load(str(tmp_path / "table")).train) == ["007<|im_end|>", "1.50<|im_end|>"]


def test_a_hub_id_goes_to_the_datasets_library(load, texts, monkeypatch):
    import datasets

    def load_dataset(path, name, split):
        if (path, name, split) != ("org/set", "main", None):
            raise FileNotFoundError("not on the hub")
        return datasets.DatasetDict(train=datasets.Dataset.from_list(rows("A", 1)))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert texts(load(({"path": "org/set", "name": "main"},)).train) == ["A0<|im_end|>"]
    with pytest.raises(DataError, match=r"org/typo is not a file.*not on the hub"):
        load("org/typo")


def test_the_fingerprint_and_cache_follow_content_tokenizer_and_template(load, write, tokenizer, tmp_path):
    content = [{"prompt": "a banana", "completion": "an apple"}]
    first = load(write("a.jsonl", content)).train
    assert load(write("moved.jsonl", content)).train.fingerprint == first.fingerprint
    assert sum(entry.is_dir() for entry in (tmp_path / "cache" / "tokens").iterdir()) == 1

    smaller = load_tokenizer(ModelConfig(name_or_path=str(write_tokenizer(tmp_path / "smaller", 259))))
    changed = [load(write("a.jsonl", content), chat=Chat(smaller)).train, load(write("a.jsonl", content * 2)).train]
    tokenizer.chat_template = "{{ start }}" + tokenizer.chat_template
    changed += [load(write("a.jsonl", content), chat=Chat(tokenizer, {"start": start})).train for start in ("1", "12")]
    assert len({batches.fingerprint for batches in [first, *changed]}) == 5
    assert len({batches.summary.tokens for batches in [first, *changed]}) == 5


def test_errors_are_named(load, write, tmp_path):
    path = write("a.jsonl", rows("A", 1))
    for train, settings, cause in [
        ("absent.jsonl", {}, "absent.jsonl does not exist"),
        (str(tmp_path / "*.csv"), {}, "No file matches"),
        (write("empty.jsonl", []), {}, "has no rows"),
        ((), {}, "data.train is not set"),
        ((path, {"path": path, "weight": 1}), {}, "weights on only some"),
        (({"path": path, "weight": 1e-9}, {"path": path, "weight": 1}), {}, "repeat more than"),
        (({"path": path, "split": "test"},), {}, "only a hub dataset"),
        (({"path": path, "revision": "v1"},), {}, "a revision, which only a hub dataset"),
        (path, {"eval": 0.5}, "too few rows"),
    ]:
        with pytest.raises((ConfigError, DataError), match=cause):
            load(train, **settings)


def test_num_rows_of_a_hub_data_set_are_streamed(load, monkeypatch):
    import datasets

    def endless():
        for number in range(1000):
            assert number < 3, "Rows beyond num_rows were read."
            yield {"text": f"A{number}", "label": number % 2}

    def load_dataset(path, name, split, streaming=False):
        assert streaming
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
        return datasets.IterableDatasetDict(train=datasets.IterableDataset.from_generator(endless, features))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    batches = load(({"path": "org/set", "num_rows": 3},), encoder=LABELLED).train
    assert [values["label"] for values in batches.values(0)] == ["no", "yes", "no"]


def test_a_folder_of_rows_and_their_images_is_no_folder_of_classes(write, tmp_path):
    content = [{"image": "images/a.png", "prompt": "What?", "completion": "Noise."}]
    write("set/train.jsonl", content)
    (tmp_path / "set/images").mkdir()
    noise(4, 4).save(tmp_path / "set/images/a.png")
    assert [row for _, row in open_source(SourceConfig(path=str(tmp_path / "set")), {}, "train").rows()] == content


def test_a_split_that_a_folder_of_classes_lacks_is_refused(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        noise(4, 4).save(tmp_path / "pets" / name / "a.png")
    with pytest.raises(DataError, match="has no split 'test'"):
        open_source(SourceConfig(path=str(tmp_path / "pets"), split="test"), {}, "eval")


def test_a_path_under_an_unknown_users_home_is_named(load):
    with pytest.raises(DataError, match=r"~no-such-user/rows.jsonl does not exist"):
        load("~no-such-user/rows.jsonl")


def test_a_fraction_holds_out_the_same_whole_rows_for_every_seed_and_length(load, texts):
    documents = [{"text": letter * 200} for letter in "ABCDEFGHIJ"]
    splits = []
    for seed, max_length in [(0, 32), (1, 32), (2, 64)]:
        datasets = load(documents, eval=0.3, seed=seed, max_length=max_length)
        trained, held = ({text[0] for text in texts(side)} for side in (datasets.train, datasets.eval))
        assert (len(trained), len(held), trained & held) == (7, 3, set())
        splits.append(held)
    assert splits[0] == splits[1] == splits[2]


@pytest.mark.parametrize("encoder", [PAIRS, VERDICTS])
def test_no_pair_is_on_both_sides(load, texts, encoder):
    pairs = [{"prompt": f"<{letter}>", "chosen": "a", "rejected": ["b", "c"]} for letter in "ABCDEFGH"]
    datasets = load(pairs, eval=0.25, encoder=encoder)
    trained, held = ({text.split("\n")[1][:3] for text in texts(side)} for side in (datasets.train, datasets.eval))
    assert (len(trained), len(held), trained & held) == (6, 2, set())


def test_of_one_document_the_end_is_held_out(load, texts):
    datasets = load([{"text": "~" * 96 + "^" * 31}], eval=0.25, max_length=32)
    assert (texts(datasets.train), texts(datasets.eval)) == (["~" * 32] * 3, ["^" * 31 + "<|im_end|>"])


@pytest.mark.parametrize("verdict", [{"label": False}, {"label": "False"}, {"label": 0}, {"kto_tag": False}])
def test_sft_refuses_a_bad_reply_or_leaves_it_out(tokenizer, texts, verdict):
    content = [{"prompt": "Q", "completion": "good", "label": True}, {"prompt": "Q", "completion": "bad", **verdict}]

    def trained(policy):
        datasets = load_datasets(
            DataConfig(on_false_label=policy), TrainerConfig(), Chat(tokenizer), train_rows=content
        )
        return sorted(texts(datasets.train, trained=True))

    assert trained("train") == ["bad<|im_end|>", "good<|im_end|>"]
    assert trained("skip") == ["good<|im_end|>"]
    with pytest.raises(DataError, match=r"row 2: .*marks a bad reply.*on_false_label=skip"):
        trained(DataConfig().on_false_label)


def test_a_label_that_is_the_completion_marks_no_bad_reply(load, texts):
    batches = load([{"text": "Is it?", "label": "false"}], columns={"prompt": "text", "completion": "label"}).train
    assert texts(batches, trained=True) == ["false<|im_end|>"]


@pytest.mark.parametrize("num_rows", [None, 3])
def test_the_cells_of_a_hub_csv_stay_text(load, texts, tmp_path, monkeypatch, num_rows):
    import datasets

    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/train.csv").write_text("prompt,completion\nNone,007\nb,1.50\nc,1e3\n")
    real, cache = datasets.load_dataset, str(tmp_path / "datasets")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, *rest, **named: real(str(tmp_path / "hub"), *rest, cache_dir=cache, **named)
    )
    batches = load(({"path": "org/set", "num_rows": num_rows},)).train
    assert texts(batches, trained=True) == [f"{cell}<|im_end|>" for cell in ("007", "1.50", "1e3")]
    assert "user\nNone" in texts(batches)[0]
