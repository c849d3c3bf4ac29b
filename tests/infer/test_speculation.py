from dataclasses import replace

import pytest

from elm import SamplingParams
from elm.infer.speculation import MOST_SEQUENCES, draft_lengths
from elm.infer.step_cost import StepCost
from tests.checkpoints import write_llama
from tests.infer.guesses import script_guesses
from tests.infer.test_engine import greedy, tokens

SCHEMA = {
    "type": "object",
    "properties": {"temperature": {"enum": [1, 25]}, "description": {"type": "string", "maxLength": 6}},
    "required": ["temperature", "description"],
    "additionalProperties": False,
}
PARAMS = [
    greedy(24, logprobs=1),
    SamplingParams(max_tokens=24, seed=1, ignore_eos=True),
    # The bias makes tokens repeat within a draft, so that the penalties must count draft tokens.
    greedy(24, frequency_penalty=0.3, presence_penalty=0.5, repetition_penalty=1.2, logit_bias={7: 6, 9: 5}),
    SamplingParams(max_tokens=60, seed=2, json_schema=SCHEMA),
    SamplingParams(max_tokens=24, temperature=0, min_tokens=10, logit_bias={2: 100}),
    SamplingParams(max_tokens=24, seed=3, structured_outputs={"regex": "[a-c]{4,9}-[0-9]{6}"}),
]


@pytest.fixture(scope="module")
def plain(make_engine):
    return make_engine(inference={"speculation": None, "decode_steps": 1, "max_num_batched_tokens": 4})


@pytest.fixture(scope="module")
def expected(plain, prompts):
    return plain.generate(prompts, PARAMS)


def record_dispatches(engine, monkeypatch):
    """Return a list that gets each dispatch's number of draft tokens and of steps."""
    dispatches, run = [], engine.runner.run

    def recording(chunks, steps):
        dispatches.append((sum(max(chunk.samples - 1, 0) for chunk in chunks), steps))
        return run(chunks, steps)

    monkeypatch.setattr(engine.runner, "run", recording)
    return dispatches


@pytest.mark.parametrize("wrong_every", [3, 7])
def test_kept_and_dropped_draft_tokens_leave_the_output_alone(engine, prompts, expected, wrong_every, monkeypatch):
    script_guesses(monkeypatch, dict(zip(map(tuple, prompts), tokens(expected), strict=True)), wrong_every)
    dispatches = record_dispatches(engine, monkeypatch)
    for prompt, params, reference in zip(prompts, PARAMS, expected, strict=True):
        dispatches.clear()
        ours, theirs = engine.generate(prompt, params)[0].outputs[0], reference.outputs[0]
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert [entry.logprob for entry in ours.logprobs or ()] == pytest.approx(
            [entry.logprob for entry in theirs.logprobs or ()], abs=1e-4
        )
        assert sum(steps for _, steps in dispatches) - len(prompt) // 8 <= 1 + len(ours.token_ids) * 0.6
    assert tokens(engine.generate(prompts, PARAMS)) == tokens(expected)


def test_the_default_looks_up_a_loop_and_takes_several_steps_where_nothing_repeats(engine, plain, monkeypatch):
    looping, new = greedy(60, logit_bias={7: 100}), greedy(60, presence_penalty=2, frequency_penalty=2)
    dispatches = record_dispatches(engine, monkeypatch)
    assert tokens(engine.generate([5], looping)) == [[7] * 60]
    assert len(dispatches) < 14
    dispatches.clear()
    assert tokens(engine.generate([5], new)) == tokens(plain.generate([5], new))
    assert max(steps for _, steps in dispatches) == 8


def test_forced_tokens_take_no_step_of_their_own(engine, plain, monkeypatch):
    params = SamplingParams(max_tokens=60, seed=0, json_schema={"const": {"zebra": "quickly jumping over it"}})
    dispatches = record_dispatches(engine, monkeypatch)
    (answer,) = tokens(engine.generate([5], params))
    assert [answer] == tokens(plain.generate([5], params))
    # The prompt's step gives one token, and each later one fills the largest bucket.
    assert len(dispatches) <= 2 + -(-(len(answer) - 1) // 8) < len(answer) / 2


def test_it_gives_way_under_load(make_engine, monkeypatch):
    count = MOST_SEQUENCES + 1
    engine = make_engine(inference={"max_num_seqs": count, "max_num_batched_tokens": 16, "num_pages": 99})
    dispatches = record_dispatches(engine, monkeypatch)
    assert tokens(engine.generate([[5]] * count, greedy(20, logit_bias={7: 100}))) == [[7] * 20] * count
    assert not any(drafted for drafted, _ in dispatches)


@pytest.mark.parametrize("draft", ["same", "other"])
def test_a_draft_model_leaves_the_output_alone(make_engine, llama, tmp_path, prompts, expected, draft, monkeypatch):
    folder = str(llama if draft == "same" else write_llama(tmp_path, seed=1))
    engine = make_engine(inference={"speculation": {"draft_model": folder}, "max_num_batched_tokens": 4})
    assert tokens(engine.generate(prompts, PARAMS)) == tokens(expected)
    dispatches = record_dispatches(engine, monkeypatch)
    for index in (0, 3):
        dispatches.clear()
        (answer,) = tokens(engine.generate(prompts[index], PARAMS[index]))
        assert answer == tokens(expected)[index]
        assert draft == "other" or len(dispatches) <= len(prompts[index]) // 4 + len(answer) // 4 + 2
    assert engine.scheduler.state.num_free_pages == 24


@pytest.mark.parametrize(
    ("cost", "chances", "lengths"),
    [
        (StepCost(8), [[0.99] * 15], [15]),
        (StepCost(8), [[0.85] * 15], [7]),
        (StepCost(8), [[0.5] * 15], [3]),
        (StepCost(8), [[0.03]], [0]),
        (StepCost(3), [[0.2] * 15], [0]),
        (StepCost(64), [[0.9] * 15], [15]),
        (StepCost(8), [[0.1] * 9, [0.95] * 9], [0, 6]),
        # Each further token reads more experts.
        (StepCost(8, active_experts=1 / 16), [[0.5] * 15], [0]),
        # A draft would give up a dispatch of several steps.
        (StepCost(64), [[0.1]], [1]),
        (StepCost(64, dispatch=0.25), [[0.1]], [0]),
    ],
)
def test_a_draft_is_as_long_as_its_chances_pay_for(shared_engine, cost, chances, lengths):
    capacity = replace(shared_engine.scheduler.capacity, buckets=(1, 4, 8, 16, 32), step_cost=cost)
    assert draft_lengths(chances, len(chances), 30, 8, capacity) == lengths
