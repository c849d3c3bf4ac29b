"""An accelerator's engine, which starts a step before it has read the last, on CPU devices beside a CPU's."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import elm
from elm import SamplingParams
from elm.infer.engine import Engine
from elm.infer.runner import Runner
from elm.layers.state import PAGED
from tests.checkpoints import write_llama
from tests.families import random_model, write_config
from tests.infer.conftest import SMALL
from tests.infer.guesses import script_guesses
from tests.infer.test_engine import greedy, tokens

# The longest request just fits, so sequences are often preempted.
PAGES = 14
FIELDS = [
    {"temperature": 0},
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
    {"top_k": 5, "top_p": 0.9, "n": 2},
    {"top_p": 0.7, "min_p": 0.01, "logprobs": 0},
    {"top_k": 100, "stop_token_ids": list(range(3, 60))},
    {"stop": ["e", "t"]},
    {"temperature": 0, "frequency_penalty": 0.4, "repetition_penalty": 1.3, "logit_bias": {7: 6, 9: 5}},
    {"min_tokens": 3, "logit_bias": {2: 3}},
    {"structured_outputs": {"regex": "[a-c]{2,4}-[0-9]{2}"}},
]
NO_ECHO = {"prompt_logprobs": None}


def overlapped(engine, steps=2, **sizes):
    capacity = replace(engine.scheduler.capacity, overlaps=True, steps=steps, **sizes)
    return Engine(engine.runner.model, engine.preprocessor, capacity)


@pytest.fixture(scope="module")
def ahead(shared_engine):
    return overlapped(shared_engine, buckets=(8,), pages={PAGED: PAGES})


def run_workload(engine, seed):
    """Requests with common prefixes arrive while others run, and a few are aborted after some of their tokens."""
    random = np.random.default_rng(seed)
    stems, requests = random.integers(3, 320, (2, 30)).tolist(), []
    for number in range(20):
        prompt = stems[random.integers(2)][: random.choice([1, 8, 11, 30])]
        fields = FIELDS[number % len(FIELDS)] | ({} if engine.runner.model.description.is_decoder else NO_ECHO)
        params = SamplingParams(max_tokens=int(random.integers(3, 24)), seed=number, **fields)
        requests.append(engine.preprocessor.request(prompt, params))
        engine.submit(requests[-1])
        for _ in range(random.integers(5)):
            engine.step()
        if random.random() < 0.2:
            engine.abort(requests[random.integers(len(requests))])
    while engine.busy:
        engine.step()
    assert all(table.pool.num_free == table.pool.num_pages for table in engine.scheduler.state.tables)
    return [request.result for request in requests]


def assert_same(results, references):
    def scores(entries):
        return [score for entry in entries or () if entry for score in (entry.logprob, *entry.top, *entry.top.values())]

    for result, reference in zip(results, references, strict=True):
        for ours, theirs in zip(result.outputs, reference.outputs, strict=True):
            if "abort" in (ours.finish_reason, theirs.finish_reason):
                assert all(a == b for a, b in zip(ours.token_ids, theirs.token_ids, strict=False))
                continue
            assert replace(ours, logprobs=None) == replace(theirs, logprobs=None)
            assert scores(ours.logprobs) == pytest.approx(scores(theirs.logprobs), abs=1e-4)
            assert scores(result.prompt_logprobs) == pytest.approx(scores(reference.prompt_logprobs), abs=1e-4)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_random_workloads_give_the_synchronous_outputs(engine, ahead, steps, monkeypatch):
    monkeypatch.setattr(ahead.scheduler, "capacity", replace(ahead.scheduler.capacity, steps=steps))
    results = []
    for seed in range(3 * steps, 3 * steps + 3):
        results += run_workload(ahead, seed)
        assert_same(results[-20:], run_workload(engine, seed))
    assert {output.finish_reason for result in results for output in result.outputs} == {"stop", "length", "abort"}
    assert ahead.scheduler.preemptions and any(result.cached_tokens for result in results)


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma4_text", "phi3", "t5"))]
)
def test_recurrent_states_windows_rope_ranges_and_sources_do_too(tmp_path, llama, one_device, family):
    model = random_model(write_config(tmp_path, family))
    config = {
        "model": {"name_or_path": str(tmp_path), "tokenizer": str(llama)},
        "inference": SMALL | {"num_pages": PAGES},
    }
    engine = elm.build_engine(config, model)
    engine.runner.capacity.__dict__["buckets"] = (8,)  # One compile.
    assert_same(run_workload(overlapped(engine), 0), run_workload(engine, 0))


def test_a_step_starts_before_the_last_one_is_read(ahead, prompts, continuation, monkeypatch):
    events, run = [], ahead.runner.run
    monkeypatch.setattr(ahead.runner, "run", lambda *plan: events.append("run") or run(*plan))
    monkeypatch.setattr(ahead.scheduler, "capacity", replace(ahead.scheduler.capacity, draft_tokens=0))
    for piece in ahead.stream(prompts[4], greedy(4)):
        events += piece.token_ids
    first, second, third, fourth = continuation(prompts[4], 4)
    assert events == ["run", "run", first, "run", second, "run", third, fourth]


def test_it_catches_up_to_draft_tokens(ahead, prompts, continuation, monkeypatch):
    answer, steps, run = continuation(prompts[4], 40), [], ahead.runner.run
    script_guesses(monkeypatch, {tuple(prompts[4]): answer}, 7)
    monkeypatch.setattr(ahead.runner, "run", lambda *plan: steps.append(run(*plan)))
    assert tokens(ahead.generate(prompts[4], greedy(40))) == [answer]
    assert len(steps) < 20


def test_a_draft_model_leaves_the_outputs_alone(engine):
    model, capacity = engine.runner.model, replace(engine.scheduler.capacity, overlaps=True, steps=1, buckets=(8,))
    drafting = Engine(model, engine.preprocessor, replace(capacity, draft_tokens=2), draft=model)
    assert_same(run_workload(drafting, 0), run_workload(engine, 0))


def test_an_interruption_drops_the_unread_step(ahead, prompts, continuation, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ahead.runner, "read", interrupt)
        ahead.generate(prompts, greedy(4))
    assert tokens(ahead.generate(prompts[1], greedy(6))) == [continuation(prompts[1], 6)]


def test_no_mix_of_sampling_parameters_compiles_after_warm_up(ahead, caplog):
    ahead.warm_up()
    with jax.log_compiles():
        run_workload(ahead, 20)
    assert "ompil" not in caplog.text


@pytest.mark.parametrize(("tuning", "first"), [(10, "allocate"), (10**6, "compile")])
def test_steps_compile_before_a_pool_that_would_leave_no_room_to_tune_them(shared_engine, monkeypatch, tuning, first):
    events, capacity = [], shared_engine.scheduler.capacity
    monkeypatch.setattr(Runner, "_compile", lambda *_: events.append("compile"))
    monkeypatch.setattr("elm.infer.runner.allocate", lambda _: events.append("allocate"))
    overlapped(shared_engine, buckets=(8,), free_bytes=capacity.pool_bytes + 1000, tuning_bytes=tuning)
    assert events[0] == first


def test_a_step_of_256_sequences_uploads_under_100_kb(make_engine, tmp_path, monkeypatch):
    folder = write_llama(tmp_path, max_position_embeddings=2**17)
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "page_size": 16, "num_pages": 2**13}
    engine = overlapped(make_engine(model={"name_or_path": str(folder)}, inference=sizes), buckets=(2048,))
    assert engine.scheduler.capacity.max_length == 2**17
    uploads = []

    def counted(method):
        def call(runner, *arguments):
            uploads[-1] += sum(getattr(argument, "nbytes", 0) for argument in arguments)
            return method(runner, *arguments)

        return call

    # Other hosts repeat all that reaches a device, so these methods see it all.
    for name, method in vars(Runner).items():
        if hasattr(method, "__wrapped__"):
            monkeypatch.setattr(Runner, name, counted(method))
    engine.submit(*(engine.preprocessor.request([5] * 15, greedy(4, n=128)) for _ in range(2)))
    while engine.busy:
        uploads.append(0)
        engine.step()
    assert 256 * 4 * 15 < max(uploads) < 100_000
