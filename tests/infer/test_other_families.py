import jax
import numpy as np
import pytest

import elm
from tests.checkpoints import write_llama
from tests.families import random_model, write_config

PROMPT = np.random.default_rng(0).integers(3, 320, 16).tolist()


def engine_of(folder, *overrides, **inference):
    model = random_model(folder, *overrides)
    return elm.build_engine({"model": {"name_or_path": str(folder)}, "inference": inference}, model)


@pytest.mark.parametrize("ahead", [{"speculation": {"tokens": 2}}, {"decode_steps": 3}])
@pytest.mark.exhaustive_except("ahead0")
def test_a_sequence_that_outgrows_its_rope_is_computed_again(tmp_path, one_device, ahead):
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "page_size": 4, **ahead}
    engine = engine_of(write_config(tmp_path, "phi3"), **settings)
    params = elm.SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0)
    # The second prompt begins as the first, and must not take its pages from before the change.
    for prompt in (PROMPT[:9], PROMPT, PROMPT[:10]):
        answer = engine.generate(prompt, params)[0].outputs[0]
        ids, lengths = np.resize(prompt + answer.token_ids, 24), len(prompt) + np.arange(6)
        logits = np.asarray(engine.runner.model(np.tile(ids, (6, 1)), np.arange(24) < lengths[:, None]).logits)
        last = logits[np.arange(6), lengths - 1]
        expected = last.max(-1) - np.logaddexp.reduce(last, -1)
        np.testing.assert_allclose([entry.logprob for entry in answer.logprobs], expected, atol=1e-4)


@pytest.mark.slow
def test_an_encoder_decoder_generates_what_its_forward_pass_predicts(tmp_path, one_device):
    engine = engine_of(write_config(tmp_path, "t5"), max_num_seqs=2)
    prompts, counts = [PROMPT, PROMPT[:5], PROMPT[3:], PROMPT[:2]], [70, 70, 3, 5]
    params = [elm.SamplingParams(max_tokens=count, seed=0, ignore_eos=True, logprobs=0) for count in counts]
    for prompt, count, result in zip(prompts, counts, engine.generate(prompts, params), strict=True):
        answer, mask = result.outputs[0], np.arange(16)[None] < len(prompt)
        target = np.resize([0, *answer.token_ids], (1, 70))
        logits = np.asarray(engine.runner.model(np.resize(prompt, (1, 16)), mask, decoder_input_ids=target).logits)[0]
        expected = (logits - np.logaddexp.reduce(logits, -1, keepdims=True))[np.arange(count), answer.token_ids]
        np.testing.assert_allclose([entry.logprob for entry in answer.logprobs], expected, atol=1e-4)
    with pytest.raises(elm.ConfigError, match="cannot be flash"):
        random_model(tmp_path, "loader.attention=flash")


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "gemma4_text"])
@pytest.mark.slow
def test_each_kind_of_state_follows_the_forward_pass_and_is_never_copied(tmp_path, one_device, family):
    settings = {"max_num_seqs": 2000, "max_num_batched_tokens": 4, "page_size": 4, "num_pages": 50_000}
    engine = engine_of(write_config(tmp_path, family), **settings)
    engine.runner.capacity.__dict__["buckets"] = (4,)  # One compile.
    params = elm.SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0, n=2)
    for answer in engine.generate(PROMPT, params)[0].outputs:
        logits = np.asarray(engine.runner.model(np.array([PROMPT + answer.token_ids])).logits)[0, 15:-1]
        expected = logits.max(-1) - np.logaddexp.reduce(logits, -1)
        np.testing.assert_allclose([entry.logprob for entry in answer.logprobs], expected, atol=1e-4)
    smallest = min(pool.nbytes for pool in jax.tree.leaves(engine.runner._state.pools))
    assert engine.runner._programs[4, False].memory_analysis().temp_size_in_bytes < smallest / 4


def test_latent_attention_generates_in_bf16(tmp_path, one_device):
    """At a real model's widths, since XLA multiplies tiny matrices in another way."""
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "num_hidden_layers": 1}
    folder = write_config(tmp_path, "deepseek_v3", **sizes)
    engine = engine_of(folder, "loader.dtype=bf16", max_num_seqs=1, max_model_len=32)
    params = elm.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
    answer = engine.generate(PROMPT, params)[0].outputs[0]
    logits = np.asarray(random_model(folder)(np.array([PROMPT + answer.token_ids])).logits)[0, 15:-1]
    expected = logits[np.arange(4), answer.token_ids] - np.logaddexp.reduce(logits, -1)
    np.testing.assert_allclose([entry.logprob for entry in answer.logprobs], expected, atol=0.1)


def test_a_loop_of_steps_does_not_widen_a_16_bit_embedding_table(tmp_path, one_device):
    write_llama(tmp_path, vocab_size=8192)
    engine = elm.build_engine(elm.load_config(tmp_path, "loader=bf16", "inference={max_num_seqs: 1, decode_steps: 4}"))
    table_bytes = 2 * 8192 * engine.runner.model.description.spec.hidden_size
    assert engine.runner.lower(1).compile().memory_analysis().temp_size_in_bytes < table_bytes
