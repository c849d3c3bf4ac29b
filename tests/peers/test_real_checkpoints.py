"""Published checkpoints, from text to result, against transformers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import elm
from tests.peers.families import AUTO

TEXTS = ["translate English to German: The house is wonderful.", "What a dull and lifeless film"]


def both(name, task, capfd):
    engine = elm.build_engine(elm.load_config(name, "loader.dtype=fp32", "inference.max_num_seqs=2"))
    assert "no place for" not in capfd.readouterr().err
    return engine, AUTO[task].from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    ("name", "task"), [("openai-community/gpt2", "causal-lm"), ("google/flan-t5-small", "seq2seq")]
)
@pytest.mark.exhaustive_except("openai-community/gpt2-causal-lm")
def test_greedy_answers_match(name, task, one_device, capfd):
    engine, peer, tokenizer = both(name, task, capfd)
    results = engine.generate(TEXTS, elm.SamplingParams(max_tokens=10, temperature=0, logprobs=0))
    for text, result in zip(TEXTS, results, strict=True):
        inputs, answer = tokenizer(text, return_tensors="pt"), result.outputs[0]
        expected = peer.generate(**inputs, max_new_tokens=10, output_logits=True, return_dict_in_generate=True)
        best = torch.cat(expected.logits).log_softmax(-1).max(-1)
        assert answer.token_ids == best.indices.tolist()
        np.testing.assert_allclose([entry.logprob for entry in answer.logprobs], best.values, atol=1e-3)


def test_a_classifier_matches(one_device, capfd):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    engine, peer, tokenizer = both(name, "sequence-classification", capfd)
    found, expected = engine.classify(TEXTS), peer(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose([each.logits for each in found], expected.detach(), atol=1e-4)
    assert [each.label for each in found] == ["POSITIVE", "NEGATIVE"]


def test_an_embedder_matches(one_device, capfd):
    engine, peer, tokenizer = both("sentence-transformers/all-MiniLM-L6-v2", "embedding", capfd)
    texts = [*TEXTS, "A text longer than the checkpoint's max_seq_length. " * 40]
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    summed = (peer(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
    np.testing.assert_allclose(engine.embed(texts), torch.nn.functional.normalize(summed).detach(), atol=1e-5)


def test_a_vision_language_model_matches(one_device):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(image).ellipse((80, 30, 220, 170), fill="red")
    turns = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Its colour?"}]}]
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(turns, **options)
    peer = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = peer.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    best = torch.cat(expected.logits).log_softmax(-1).max(-1)
    settings = "loader.dtype=fp32", "inference.max_num_seqs=1", "model.processor_overrides.do_image_splitting=false"
    engine = elm.build_engine(elm.load_config(name, *settings))
    result = engine.chat(turns, elm.SamplingParams(max_tokens=6, temperature=0, logprobs=0))[0]
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert result.outputs[0].token_ids == best.indices.tolist()
    np.testing.assert_allclose([entry.logprob for entry in result.outputs[0].logprobs], best.values, atol=1e-3)
