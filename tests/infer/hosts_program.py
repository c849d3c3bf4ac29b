"""What each host of test_hosts.py runs. The test calls the same functions on one device, for its reference."""

import io
import json
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

import jax

import elm
from elm import SamplingParams
from elm.builders.mesh import start_backend
from elm.cli import main
from elm.infer.capacity import Capacity
from elm.infer.launch import run_on_hosts
from elm.process import own_process
from tests.hosts import TENSOR_PARALLEL
from tests.pictures import data_url, noise
from tests.speech import melody
from tests.training_runs import run_config

SMALL = ("loader.dtype=fp32", "inference={max_num_seqs: 2, max_num_batched_tokens: 4, page_size: 4, decode_steps: 1}")
PROMPT = [5, 9, 200, 17, 33, 64]
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)


def summary(results):
    outputs = [output for result in results for output in result.outputs]
    scored = [entry for output in outputs for entry in output.logprobs or ()]
    scored += [entry for result in results for entry in (result.prompt_logprobs or ())[1:]]
    return {"tokens": [output.token_ids for output in outputs], "scores": [entry.logprob for entry in scored]}


def text(engine):
    fields = [
        {"temperature": 0, "prompt_logprobs": 1},
        {"seed": 1, "n": 2},
        {"seed": 2, "repetition_penalty": 5, "frequency_penalty": 2, "logit_bias": {7: 4}},
        {"seed": 3, "json_schema": {"enum": ["north", "south"]}},
    ]
    return summary(engine.generate([PROMPT] * 4, [SamplingParams(max_tokens=5, logprobs=0, **own) for own in fields]))


def images(engine):
    parts = [{"type": "image_url", "image_url": {"url": data_url(noise(8, 8))}}, {"type": "text", "text": "what?"}]
    return summary(engine.chat([{"role": "user", "content": parts}], GREEDY))


def sources(engine):
    return summary(engine.generate([PROMPT], GREEDY))


def sounds(engine):
    (result,) = engine.transcribe({"array": melody(1), "sampling_rate": 16000}, max_tokens=4, scores=True)
    segments = list(map(asdict, result.segments))
    return {"tokens": [each["tokens"] for each in segments], "scores": [each["avg_logprob"] for each in segments]}


CASES = {"llama": text, "vlm": images, "bart": sources, "whisper": sounds}


def engine_config(folder, name, *overrides):
    draft = [f"inference.speculation={{draft_model: '{folder / 'llama'}', tokens: 1}}"] * (name == "llama")
    return elm.load_config(str(folder / name), *SMALL, *draft, *overrides)


def one_bucket():
    """Each is compiled."""
    return patch("elm.infer.capacity.Capacity.bucket", lambda capacity, _: capacity.buckets[-1])


def overlapping():
    """Plan engines as for an accelerator, where a step starts before the last one is read."""
    plan = Capacity.plan
    return patch.object(Capacity, "plan", lambda *given: replace(plan(*given), overlaps=True, steps=2))


def train_grpo(folder, out, *overrides):
    rewards = f"[{{function: '{folder / 'reward.py'}:spread'}}]"
    trainer = f"trainer_type: grpo, num_generations: 2, max_completion_length: 4, rewards: {rewards}"
    trainer += ", max_length: 32, total_batch_size: 4, max_training_steps: 4"
    trainer += ", learning_rate: 5e-5, num_iterations: 2, beta: 0, sample_generations: 1"
    config = run_config(folder / "llama", folder / "prompts.jsonl", out, f"trainer={{{trainer}}}", *SMALL, *overrides)
    with patch("elm.formats.hf.export._READ_BACK_SHARE", 0):
        elm.build_trainer(config).train()


def generate_command(folder, *overrides):
    words = ["generate", str(folder / "llama"), "--raw", "--prompt", "Once", "--seed", "4", "--max-tokens", "5"]
    with redirect_stdout(io.StringIO()) as printed:
        return [main([*words, *SMALL, *overrides]), printed.getvalue()]


def refusal(call):
    try:
        call()
    except elm.ElmError as error:
        return str(error)


def after_a_failed_step(engine):
    with patch.object(engine.runner, "_describe", side_effect=elm.DataError("No step.")):
        failure = refusal(lambda: text(engine))
    return {"failure": failure, **text(engine)}


def run(folder, *overrides):
    found, number = {}, jax.process_index()

    def lead(key, engine, case):
        engine.scheduler.state.reset_prefix_cache()
        run_on_hosts(config.sharding, lambda: engine, lambda build: found.update({key: case(build())}))

    for name, case in CASES.items():
        config = engine_config(folder, name, *overrides)
        with nullcontext() if name == "llama" else overlapping():
            engine = elm.build_engine(config)
        if name == "llama":
            found["unseeded"] = summary(engine.generate([PROMPT] * 3, SamplingParams(max_tokens=6)))["tokens"]
            found["different"] = refusal(lambda own=engine: own.generate([[5 + number]], GREEDY))
        if name in ("llama", "whisper"):
            found[f"lockstep {name}"] = case(engine)
        lead(f"led {name}", engine, case)
        if name == "llama":
            lead("recovered", engine, after_a_failed_step)

    with patch("elm.infer.capacity.device_memory", lambda _: 10**6 * (1 + number)):
        found["pages"] = elm.build_engine(engine_config(folder, "llama", *overrides)).scheduler.state.num_pages
    unlike = engine_config(folder, "llama", *overrides, f"inference.max_model_len={64 + number}")
    found["unlike"] = refusal(lambda: elm.build_engine(unlike))
    found["classifier"] = refusal(lambda: elm.build_engine(engine_config(folder, "vit", *overrides)))
    found["command"] = generate_command(folder, *overrides)
    found["refused command"] = generate_command(folder, *overrides, "--max-tokens", "9999")
    with overlapping():
        train_grpo(folder, folder / "together", *overrides)
    return found


if __name__ == "__main__":
    own_process()
    folder, distributed = Path(sys.argv[1]), sys.argv[2]
    start_backend(engine_config(folder, "llama", distributed).sharding)
    with one_bucket():
        print(json.dumps(run(folder, TENSOR_PARALLEL, distributed)))
