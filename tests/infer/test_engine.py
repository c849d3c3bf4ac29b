import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import elm
from elm import RequestError, SamplingParams
from elm.config import LoraConfig
from elm.models.lora import attach_lora
from tests.checkpoints import write_llama


def greedy(count, **fields):
    return SamplingParams(max_tokens=count, temperature=0, **{"ignore_eos": True} | fields)


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


@pytest.fixture(scope="module")
def expected(prompts, continuation):
    return [continuation(prompt, 24) for prompt in prompts]


def test_greedy_equals_the_uncached_model_alone_cached_and_preempted(engine, prompts, expected):
    assert [tokens(engine.generate(prompt, greedy(24)))[0] for prompt in prompts] == expected
    again = engine.generate(prompts[-1], greedy(24))
    assert (again[0].cached_tokens, tokens(again)) == (28, expected[-1:])
    before = engine.scheduler.preemptions
    assert tokens(engine.generate(prompts, greedy(24))) == expected
    assert engine.scheduler.preemptions > before


def test_a_sequence_that_gives_its_slot_to_another_group_ends_the_same(engine, prompts, expected):
    many, short = (
        engine.preprocessor.request(prompts[0], greedy(16, n=6)),
        engine.preprocessor.request(prompts[4], greedy(2)),
    )
    many.group, short.group, before = "many", "short", engine.scheduler.preemptions
    engine.submit(many)
    engine.step()
    engine.step()
    assert tokens(engine.complete([short])) == [expected[4][:2]]
    assert engine.scheduler.preemptions == before + 1
    assert not any(output.finish_reason for output in many.result.outputs)
    while engine.busy:
        engine.step()
    assert tokens([many.result]) == [expected[0][:16]] * 6


def test_threads_share_an_engine(engine, prompts, expected):
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda prompt: tokens(engine.generate(prompt, greedy(24)))[0], prompts)) == expected


@pytest.mark.parametrize("dims", [[1, 1, 1, 2, 1], [1, 2, 1, 4, 1]])
def test_a_mesh_gives_the_same_tokens(make_engine, prompts, expected, dims):
    engine = make_engine(int(np.prod(dims)), {"max_num_batched_tokens": 4}, sharding={"axis_dims": dims})
    assert tokens(engine.generate(prompts[:4], greedy(8))) == [answer[:8] for answer in expected[:4]]


def test_several_steps_in_a_dispatch_leave_the_output_alone(make_engine, engine, prompts, expected, monkeypatch):
    settings = {"speculation": None, "max_num_batched_tokens": 4}
    fast, single = (make_engine(inference=settings | {"decode_steps": steps}) for steps in (8, 1))
    stop_text = engine.tokenizer.decode(expected[4][8:10])
    params = [greedy(24, stop_token_ids=[expected[0][7]]), SamplingParams(max_tokens=21, seed=1, logprobs=1)]
    params += [greedy(23, frequency_penalty=1), greedy(6, json_schema={"type": "object"})]
    params += [greedy(24, stop=stop_text), greedy(24)]
    for ours, theirs in zip(fast.generate(prompts, params), single.generate(prompts, params), strict=True):
        ours, theirs = ours.outputs[0], theirs.outputs[0]
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert [entry.logprob for entry in ours.logprobs or ()] == pytest.approx(
            [entry.logprob for entry in theirs.logprobs or ()], abs=1e-4
        )
    taken, read = [], fast.runner.read
    monkeypatch.setattr(fast.runner, "read", lambda: taken.append(len((result := read())[0])) or result)
    assert expected[0].index(expected[0][7]) == 7
    assert tokens(fast.generate(prompts[0], params[0])) == [expected[0][:8]]
    assert (taken, fast.scheduler.state.num_free_pages) == ([1, 7], 24)


def test_penalties_and_bias_follow_their_definitions_through_preemption(engine, prompts, continuation):
    def adjusted(prompt):
        def adjust(logits, answer):
            logits[[7, 9]] += 6, 5
            seen = list({*prompt, *answer})
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
            counts = np.bincount(np.array(answer, int), minlength=320)
            return logits - 0.4 * counts - 0.7 * (counts > 0)

        return continuation(prompt, 24, adjust)

    params = greedy(24, repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.7, logit_bias={7: 6, 9: 5})
    before = engine.scheduler.preemptions
    assert tokens(engine.generate(prompts, params)) == list(map(adjusted, prompts))
    assert engine.scheduler.preemptions > before


def test_log_probabilities_of_prompt_and_output(engine, prompts, logits_of):
    engine.generate(prompts[1], greedy(1))
    params = SamplingParams(max_tokens=5, temperature=0.7, seed=0, logprobs=3, prompt_logprobs=3)
    for result in engine.generate(prompts, params):
        ids = result.prompt_token_ids + result.outputs[0].token_ids
        first, *entries = result.prompt_logprobs + result.outputs[0].logprobs
        assert first is None
        for entry, token, row in zip(entries, ids[1:], log_softmax(logits_of(ids), -1)[:-1], strict=True):
            assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
            assert entry.top == pytest.approx({int(best): row[best] for best in np.argsort(-row)[:3]}, abs=1e-4)
    scored = engine.generate(prompts[2], SamplingParams(max_tokens=0, prompt_logprobs=0))[0]
    assert (len(scored.prompt_logprobs), tokens([scored])) == (8, [[]])


def test_a_seed_gives_the_same_tokens_in_any_batch(engine, prompts):
    params = [SamplingParams(max_tokens=16, seed=seed, top_p=0.9, n=2, ignore_eos=True) for seed in range(6)]
    alone = [answer for pair in zip(prompts, params, strict=True) for answer in tokens(engine.generate(*pair))]
    assert tokens(engine.generate(prompts, params)) == alone
    assert len(set(map(tuple, alone))) == 12


@pytest.mark.parametrize("caching", [True, False])
def test_siblings_share_the_pages_of_their_prompt(engine, prompts, expected, caching, monkeypatch):
    monkeypatch.setattr(
        engine.preprocessor,
        "_config",
        engine.preprocessor._config.model_copy(update={"enable_prefix_caching": caching}),
    )
    request = engine.preprocessor.request(prompts[1], greedy(8, n=4))
    engine.submit(request)
    while len(engine.scheduler.running) < 4:
        engine.step()
    assert engine.scheduler.state.num_free_pages == 24 - 9 - 4
    while engine.busy:
        engine.step()
    assert tokens([request.result]) == [expected[1][:8]] * 4
    assert engine.generate(prompts[1], greedy(1))[0].cached_tokens == 36 * caching


def test_stop_ids_and_lengths(engine, prompts, expected):
    stopped = engine.generate(prompts[1], greedy(24, stop_token_ids=[expected[1][3]]))[0].outputs[0]
    assert (stopped.token_ids, stopped.finish_reason) == (expected[1][:4], "stop")
    ended = engine.generate("a", greedy(5, logit_bias={2: 100}, ignore_eos=False))[0].outputs[0]
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([2], "", "stop")
    full = engine.generate(prompts[1], greedy(None))[0].outputs[0]
    assert (len(full.token_ids), full.finish_reason) == (96 - 37, "length")


def test_generation_config_gives_defaults_and_every_eos(make_engine, tmp_path, prompts, expected):
    settings = {"eos_token_id": [1, expected[2][2]], "top_k": 1, "max_new_tokens": 6}
    (write_llama(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    engine = make_engine(model={"name_or_path": str(tmp_path)}, inference={"extra_stops": "~~"})
    assert tokens(engine.generate(prompts[1:3])) == [expected[1][:6], expected[2][:3]]
    tilde = engine.generate("a", SamplingParams(logit_bias={engine.tokenizer.encode("~")[0]: 100}))[0].outputs[0]
    assert (tilde.text, len(tilde.token_ids), tilde.finish_reason) == ("", 2, "stop")


def test_a_stream_joins_to_the_answer_and_frees_its_pages_when_closed(engine):
    turns = [{"role": "user", "content": "hi"}]
    whole = engine.chat(turns, greedy(30))[0]
    assert (
        whole.prompt_token_ids == engine.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    )
    assert "".join(piece.text for piece in engine.stream(turns, greedy(30))) == whole.outputs[0].text
    stream = engine.stream(turns, greedy(30))
    next(stream)
    assert engine.busy
    stream.close()


def test_nothing_compiles_after_warm_up(engine, prompts, caplog):
    params = [greedy(3), greedy(9, presence_penalty=1), SamplingParams(max_tokens=4, top_k=5, logprobs=2)]
    params += [greedy(2, prompt_logprobs=1), greedy(5, json_schema={"type": "object"}), greedy(12, n=3)]
    with jax.log_compiles():
        engine.generate(prompts, params)
        assert "ompil" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
    assert "ompil" in caplog.text


@pytest.mark.parametrize("sections", [{"loader": {"dtype": "bf16"}}, {"quantization": {"kv_cache": "int8"}}, {}])
def test_the_pool_is_never_copied(make_engine, prompts, logits_of, sections):
    inference = {
        "num_pages": 50_000,
        "max_num_batched_tokens": 4,
        "decode_steps": 1 if "quantization" in sections else 4,
    }
    engine = make_engine(inference=inference, **sections)
    entries = engine.generate(prompts[2], greedy(0, prompt_logprobs=0))[0].prompt_logprobs[1:]
    exact = log_softmax(logits_of(prompts[2]), -1)[np.arange(7), prompts[2][1:]]
    np.testing.assert_allclose([entry.logprob for entry in entries], exact, atol=0.15)
    memory, pool = (
        engine.runner._programs[4, False].memory_analysis(),
        jax.tree.leaves(engine.runner._state.pools)[0],
    )
    assert pool.dtype.itemsize == (2 if "loader" in sections else 1 if sections else 4)
    assert memory.alias_size_in_bytes >= pool.nbytes > 50 * memory.temp_size_in_bytes


def test_new_weights_take_effect_and_drop_the_prefix_cache(engine, tmp_path, prompts, one_device):
    old = engine.runner.model
    new = elm.build_model({"model": {"name_or_path": str(write_llama(tmp_path, seed=5))}, "loader": {"dtype": "fp32"}})
    engine.generate(prompts[1], greedy(1))
    engine.set_weights(new)
    result = engine.generate(prompts[1], greedy(1, logprobs=0))[0]
    engine.set_weights(old)
    best = log_softmax(np.asarray(new(np.array(prompts[1:2])).logits[0, -1])).max()
    assert (result.cached_tokens, result.outputs[0].logprobs[0].logprob) == (0, pytest.approx(best, abs=1e-4))
    with pytest.raises(elm.ConfigError, match="dtypes"):
        engine.set_weights(jax.tree.map(lambda weight: weight.astype("bfloat16"), new))


def test_an_interrupted_step_leaves_the_engine_usable(engine, prompts, expected, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner, "run", interrupt)
        engine.generate(prompts[1:], greedy(4))
    assert tokens(engine.generate(prompts[1], greedy(24))) == expected[1:2]


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ([5] * 90, {"max_tokens": 7}, "maximum context length is 96"),
        ("", {}, "empty"),
        ([320], {}, "outside the vocabulary"),
        ([1, 2.5], {}, "whole numbers"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"temprature": 1}, "temprature"),
        ("a", {"json_schema": {"type": "colour"}}, "schema"),
    ],
)
def test_a_bad_request_is_refused_before_any_runs(engine, prompt, fields, message):
    with pytest.raises(RequestError, match=message):
        engine.generate(["fine", prompt], [None, SamplingParams(**fields)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inference": {"max_model_len": 513}}, "only 512 positions"),
        ({"inference": {"num_pages": None, "hbm_utilization": 1e-12}}, "hbm_utilization"),
        ({"inference": {"speculation": {"draft_model": "a/b"}, "decode_steps": 4}}, "decode_steps must be 1"),
        ({"inference": {"speculation": {"method": "ngram", "draft_model": "a/b"}}}, "not used by the method ngram"),
        ({"devices": 2, "sharding": {"axis_names": ["pp"], "axis_dims": [2]}}, "pp"),
    ],
)
def test_settings_that_cannot_work_are_named(make_engine, arguments, message):
    with pytest.raises(elm.ConfigError, match=message):
        make_engine(**arguments)


def test_an_existing_model_runs_with_its_adapter(llama, prompts, expected, one_device):
    config = {"model": {"name_or_path": str(llama)}, "loader": {"dtype": "fp32"}}
    model = elm.build_model(config)
    attach_lora(model, LoraConfig(rank=4))
    random = np.random.default_rng(0)

    def filled(leaf):
        return leaf if isinstance(leaf, jax.Array) else jax.device_put(random.normal(0, 0.1, leaf.shape).astype("f"))

    model = jax.tree.map(filled, model)
    engine = elm.build_engine(config | {"inference": {"max_num_batched_tokens": 1}}, model)
    (answer,) = tokens(engine.generate(prompts[2], greedy(8)))
    assert answer == model(np.array([prompts[2] + answer])).logits[0, 7:-1].argmax(-1).tolist() != expected[2][:8]
