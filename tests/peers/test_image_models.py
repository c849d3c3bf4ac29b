"""ViT, CLIP and SigLIP against transformers and PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import elm
from elm.cli import main
from tests.peers.wrappers import TOWER, reload
from tests.pictures import noise
from tests.tokenizer import write_tokenizer
from tests.training_runs import assert_same_tensors, logged, model_of, train

pytestmark = pytest.mark.usefixtures("one_device")
SHAPE = TOWER | {"image_size": 8, "patch_size": 2}
IMAGES = [noise(22, 13), noise(9, 14), noise(8, 8), noise(30, 9)]
CLASSIFIER = transformers.AutoModelForImageClassification


def write(folder, kind, config, processor):
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    for weight in model.parameters():
        weight.data = 0.2 * torch.randn_like(weight) + (weight.data if weight.ndim == 1 else 0)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor(IMAGES, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.exhaustive_except("True")
def test_vit_trains_from_a_folder_for_each_class(lora, tmp_path):
    config = transformers.ViTConfig(**SHAPE, id2label={0: "cat", 1: "dog"})
    peer, pixels = write(tmp_path / "vit", CLASSIFIER, config, transformers.ViTImageProcessorPil(size=8))
    np.testing.assert_allclose(
        model_of(tmp_path / "vit")(pixels.numpy()).logits, peer(pixels).logits.detach(), atol=1e-4
    )
    labels, data = torch.tensor([0, 0, 1, 1]), tmp_path / "pets"
    for number, image in enumerate(IMAGES):
        (folder := data / config.id2label[labels[number].item()]).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.PNG")
    settings = "trainer.total_batch_size=4", f"data.eval={data}", *["trainer.lora={rank: 2, dropout: 0.1}"] * lora
    run = train(tmp_path / "vit", data, tmp_path / "run", *settings)
    loss = peer(pixels, labels=labels).loss
    assert logged(run)[0] == pytest.approx(loss.item(), abs=1e-4)
    if not lora:
        loss.backward()
        norm = torch.cat([weight.grad.ravel() for weight in peer.parameters()]).norm()
        assert logged(run, "grad_norm")[0] == pytest.approx(norm.item(), rel=1e-4)
    for tuned in (
        reload(run / "model", CLASSIFIER),
        *([peft.PeftModel.from_pretrained(peer, run / "adapter")] if lora else []),
    ):
        assert tuned(pixels, labels=labels).loss.item() == pytest.approx(logged(run, "eval_loss")[-1], abs=1e-4)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_texts_and_images_have_the_same_vectors(name, tmp_path):
    text = TOWER | {"vocab_size": 320, "max_position_embeddings": 16, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(name, text_config=text | {"pad_token_id": 2}, vision_config=SHAPE)
    processor = transformers.SiglipImageProcessorPil(size={"height": 8, "width": 8})
    peer, pixels = write(folder := tmp_path / name, transformers.AutoModel, config, processor)
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tokenizer(folder))
    texts = ["a cat<|im_start|>", "two big dogs<|im_start|>"]
    ids = tokenizer(texts, padding="max_length", max_length=16, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = peer(input_ids=ids, pixel_values=pixels)
    engine = elm.build_engine(elm.load_config(str(folder), "loader.dtype=fp32"))
    found = engine.model(input_ids=ids.numpy(), pixel_values=pixels.numpy())
    np.testing.assert_allclose(found.logits_per_image, expected.logits_per_image, atol=1e-4)
    vectors = engine.embed([texts[0], *IMAGES[:3], texts[1]])
    np.testing.assert_allclose(vectors[[0, 4]], expected.text_embeds, atol=1e-5)
    np.testing.assert_allclose(vectors[1:4], expected.image_embeds[:3], atol=1e-5)
    assert main(["export", str(folder), "loader.dtype=fp32", "--out", str(tmp_path / "out")]) == 0
    assert_same_tensors(tmp_path / "out", folder)
    assert (tmp_path / "out" / "preprocessor_config.json").exists()
    reload(tmp_path / "out", transformers.AutoModel)


def test_the_published_vit_gives_the_same_label(tmp_path, capsys):
    name = "google/vit-base-patch16-224"
    IMAGES[0].save(tmp_path / "a.png")
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(IMAGES[0], return_tensors="pt")
    peer = CLASSIFIER.from_pretrained(name)
    expected = peer(**pixels).logits[0].detach()
    assert main(["generate", name, "loader.dtype=fp32", "--image", str(tmp_path / "a.png")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["label"] == peer.config.id2label[expected.argmax().item()]
    np.testing.assert_allclose(found["logits"], expected, atol=1e-4)
