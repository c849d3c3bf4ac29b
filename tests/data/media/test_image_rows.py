import csv
import json

import datasets
import numpy as np
import pytest

import elm
from elm.builders.description import describe_model
from elm.data import SFT, load_datasets
from elm.data.preferences import PAIRS
from tests.pictures import IMAGE_ID, data_url, noise

IMAGE = noise(16, 8)
ROW = {"images": ["a.png"], "prompt": "<image>what?", "completion": "noise"}
QUESTION = {"type": "text", "text": "what?"}


def turns(*parts):
    return [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "noise"}]


@pytest.fixture
def load(vlm, tmp_path):
    IMAGE.save(tmp_path / "a.png")

    def load(rows, *overrides, encoder=SFT, file=None):
        if file is None and isinstance(rows, list):
            (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config = elm.load_config(str(vlm), "trainer.max_length=96", f"data.train={file}", *overrides)
        chat = (description := describe_model(config.model)).task.load_chat(config.model, description)
        return load_datasets(config.data, config.trainer, chat, encoder, train_rows=None if file else rows).train

    return load


def content(batches):
    batch = batches[0]
    tiles = dict.fromkeys(batch["tiles"][batch["tiles"].astype(bool)])
    assert (batch["tiles"].astype(bool) == (batch["input_ids"] == IMAGE_ID)).all()
    assert not batch["trained"][batch["input_ids"] == IMAGE_ID].any()
    return batch["input_ids"], batch["trained"], [tile.pixels for tile in tiles]


def test_each_way_to_write_an_image_gives_the_same_batch(load, tmp_path):
    expected = content(load([ROW]))
    assert len(expected[2]) == 3
    sharegpt = [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "noise"}]
    for row in (
        {"image": "a.png", "conversations": sharegpt},
        {"images": [str(tmp_path / "a.png")], "messages": turns({"type": "image"}, QUESTION)},
        {"messages": turns({"type": "image", "image": "a.png"}, QUESTION)},
        {"messages": turns({"type": "image_url", "image_url": {"url": data_url(IMAGE)}}, QUESTION)},
        ROW | {"prompt": "what?"},
    ):
        np.testing.assert_equal(content(load([row])), expected)
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Images", "Prompt", "Completion"], ['["a.png"]', *[*ROW.values()][1:]]]
        )
    np.testing.assert_equal(content(load(None, file=tmp_path / "rows.csv")), expected)
    in_memory = datasets.Dataset.from_list([ROW | {"images": [IMAGE]}])
    in_memory.to_parquet(tmp_path / "rows.parquet")
    np.testing.assert_equal(content(load(in_memory)), expected)
    np.testing.assert_equal(content(load(None, file=tmp_path / "rows.parquet")), expected)


def test_a_changed_image_is_read_again_and_changes_the_fingerprint(load, tmp_path):
    before = load([ROW])
    noise(8, 8).save(tmp_path / "a.png")
    after = load([ROW])
    assert after.fingerprint != before.fingerprint
    assert len(content(after)[2]) == 5
    first, second = (load((ROW | {"images": [noise(16, 8, seed)]},)) for seed in (0, 1))
    assert not np.array_equal(content(first)[2], content(second)[2])


def test_text_rows_bring_no_tiles_and_a_pair_shares_its_own(load):
    assert "tiles" not in load([{"prompt": "a", "completion": "b"}])[0]
    tiles = load([{"images": ["a.png"], "prompt": "<image>?", "chosen": "a", "rejected": "b"}], encoder=PAIRS)[0][
        "tiles"
    ]
    assert tiles[0].astype(bool).sum() == 12
    assert (tiles[0] == tiles[1]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": ["gone.png"]}, "gone.png does not exist"),
        ({"images": ["rows.jsonl"]}, "rows.jsonl is not an image"),
        ({"images": ["https://example.com/a.png"]}, "does not download"),
        ({"images": ["a.png"] * 2}, "1 image placeholder for 2 images"),
        ({"images": []}, "1 image placeholder for 0 images"),
        ({"prompt": "<image><image>"}, "2 image placeholders for 1 image"),
        ({"prompt": "x" * 84 + "<image>"}, "max_length 96 cuts through image 1"),
        ({"videos": ["a.mp4"]}, "reads no video"),
        ({"messages": turns({"type": "video", "video": "a.mp4"})}, "reads no video"),
    ],
)
def test_bad_media_is_named_with_its_row(changes, message, load):
    with pytest.raises(elm.DataError, match=f"jsonl:2: .*{message}"):
        load([ROW, ROW | changes])


def test_an_unknown_setting_of_the_processor_is_refused(load):
    with pytest.raises(elm.ConfigError, match="do_image_splitting"):
        load([ROW], "model.processor_overrides.do_image_spliting=false")
