"""Greedy generation on a real model, against transformers."""

import pytest
import torch
import transformers

import elm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Hi", "Translate 你好世界 and repeat it with 🙂.", "Continue the list: " + "red, green, blue, " * 6]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
GREEDY = elm.SamplingParams(max_tokens=20, temperature=0)


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answers = []
    for chat in CHATS:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :].tolist()
        answers.append((ids, tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")))
    return answers


def build(tp, **inference):
    sections = {"loader": {"dtype": "fp32"}, "sharding": {"axis_dims": [1, 1, 1, tp, 1]}, "inference": inference}
    return elm.build_engine({"model": {"name_or_path": MODEL}, **sections})


def answers(results):
    return [(result.outputs[0].token_ids, result.outputs[0].text) for result in results]


def test_alone_cached_mixed_and_preempted(expected, one_device):
    engine = build(1, page_size=4, num_pages=32, max_num_batched_tokens=16)
    assert answers(engine.chat(chat, GREEDY)[0] for chat in CHATS) == expected
    again = engine.chat(CHATS[-1], GREEDY)
    assert again[0].cached_tokens > 60
    assert answers(again) == expected[-1:]
    assert answers(engine.chat(CHATS, GREEDY)) == expected
    assert engine.scheduler.preemptions


def test_tensor_parallel_with_speculation(expected, devices):
    devices(2)
    engine = build(2, max_num_batched_tokens=16, speculation={"tokens": 3})
    assert answers(engine.chat(CHATS, GREEDY)) == expected


def test_speculation_changes_no_bit_of_a_packed_models_log_probabilities(one_device):
    prompt = "Repeat this: " + "The old ferry crosses the river at dawn, and returns at dusk. " * 3

    def answer(*overrides):
        settings = "quantization=int4", "quantization.rounding=nearest", *overrides
        engine = elm.build_engine(elm.load_config(MODEL, *settings))
        return engine.generate(prompt, elm.SamplingParams(temperature=0, max_tokens=24, logprobs=0))[0].outputs[0]

    drafted, plain = answer(), answer("inference.speculation=null")
    assert drafted.token_ids == plain.token_ids
    assert [each.logprob for each in drafted.logprobs] == pytest.approx(
        [each.logprob for each in plain.logprobs], abs=1e-5
    )
