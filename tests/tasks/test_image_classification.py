import json

import pytest
from PIL import Image
from starlette.testclient import TestClient

import elm
from elm.cli import main
from elm.data.sources.files import read_class_folders
from elm.serve.app import create_app
from tests.pictures import data_url, write_vit
from tests.training_runs import logged, train


def write_classes(folder, shades):
    for name, channel in ("red", 0), ("blue", 2):
        (folder / name).mkdir(parents=True)
        for shade in shades:
            Image.new("RGB", (12, 9), tuple(shade * (at == channel) for at in range(3))).save(
                folder / name / f"{shade}.jpg"
            )


@pytest.mark.slow
def test_a_classifier_learns_from_folders_and_is_scored_and_served(tmp_path, capsys, devices):
    devices(2)
    write_classes(tmp_path / "data/train", (160, 200, 255))
    write_classes(tmp_path / "data/val", (180, 230))
    settings = f"data.eval={tmp_path / 'data'}", "trainer.total_batch_size=6", "trainer.learning_rate=0.02"
    run = train(write_vit(tmp_path / "vit"), tmp_path / "data", tmp_path / "run", *settings)
    assert logged(run, "eval_accuracy")[-1] == 1
    devices(1)
    assert main(["plan", str(run / "config.yaml"), "sharding=auto"]) == 0
    capsys.readouterr()
    assert main(["eval", str(run / "model"), settings[0], "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["image-classification"]
    assert (scores["accuracy"], scores["examples"]) == (1, 4)
    (tmp_path / "in.jsonl").write_text('{"image": "data/val/red/180.jpg"}')
    assert (
        main(
            [
                "generate",
                str(run / "model"),
                "--input",
                str(tmp_path / "in.jsonl"),
                "--output",
                str(tmp_path / "out.jsonl"),
            ]
        )
        == 0
    )
    assert json.loads((tmp_path / "out.jsonl").read_text())["label"] == "red"
    config = elm.load_config(str(run / "model"))
    with TestClient(create_app(elm.build_engine(config), config.inference, "vit")) as client:
        reply = client.post("/classify", json={"input": data_url(Image.new("RGB", (5, 5), "blue"))})
        assert reply.json()["data"][0]["label"] == "blue"
        refused = client.post("/classify", json={"input": {"image": str(tmp_path / "data/val/red/180.jpg")}})
        assert refused.status_code == 400 and "opens no path" in refused.text


def test_a_class_may_be_called_train_and_a_loose_image_is_refused(tmp_path):
    write_classes(tmp_path, (255,))
    (tmp_path / "red").rename(tmp_path / "train")
    (tmp_path / "train/._255.jpg").write_bytes(b"macOS")
    assert [row["label"] for row in read_class_folders(tmp_path, ["train"])] == ["blue", "train"]
    Image.new("RGB", (4, 4)).save(tmp_path / "loose.png")
    with pytest.raises(elm.DataError, match="lies in no class"):
        read_class_folders(tmp_path, ["train"])
