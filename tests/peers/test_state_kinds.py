"""The families with windows, latents, recurrent state or an encoder: in the engine, and on every axis of a mesh."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import elm
from elm.layers.inputs import Inputs
from elm.models.base import weights_of
from elm.train.objectives.sft import Sft
from tests.infer.guesses import script_guesses
from tests.peers.families import write_checkpoint
from tests.tiny_configs import NEWER
from tests.training_runs import model_of

FAMILIES = [name for name in NEWER if "-" not in name] + ["llama4_text", "kimi_linear", "nemotron_h", "falcon_h1"]
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(3, 320, length).tolist() for length in (27, 3, 18, 22)]
PROMPTS.append(PROMPTS[0][:14] + PROMPTS[2][:9])
GREEDY = elm.SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
# Two examples in each row.
IDS, POSITIONS = RANDOM.integers(3, 320, (4, 24), np.int32), np.tile(np.r_[:9, :15].astype(np.int32), (4, 1))
BATCH = {"input_ids": IDS, "positions": POSITIONS, "segment_ids": (POSITIONS == 0).cumsum(1), "trained": POSITIONS > 0}


@pytest.fixture(scope="module", params=[*FAMILIES, "t5"])
def case(request, tmp_path_factory):
    folder, seq2seq = tmp_path_factory.mktemp(request.param), request.param == "t5"
    peer = write_checkpoint(folder, request.param, "seq2seq" if seq2seq else "causal-lm")
    answers = []
    for prompt in PROMPTS:
        # transformers sizes T5's cache by the encoder's layers, and this decoder has more.
        options = {"do_sample": False, "max_new_tokens": 20, "eos_token_id": None, "use_cache": not seq2seq}
        ids = peer.generate(torch.tensor([prompt]), **options)
        answers.append(ids[0, -20:].tolist())
    return SimpleNamespace(folder=folder, peer=peer, answers=answers, seq2seq=seq2seq)


def engine_of(case, *overrides):
    inference = "inference={max_num_seqs: 4, max_num_batched_tokens: 8, page_size: 4, num_pages: 13, max_model_len: 48}"
    engine = elm.build_engine(elm.load_config(str(case.folder), "loader.dtype=fp32", inference, *overrides))
    engine.runner.capacity.__dict__["buckets"] = (8,)  # One compile.
    return engine


def tokens(results):
    return [output.token_ids for result in results for output in result.outputs]


@pytest.mark.exhaustive_except("qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3", "nemotron_h", "lfm2", "t5")
def test_greedy_tokens_after_chunked_prefill_a_cache_hit_and_preemption(case, one_device):
    # Drafts would finish an answer that loops before the pages run out.
    engine = engine_of(case, "inference.speculation=null")
    assert tokens(engine.generate(PROMPTS[0], GREEDY)) == case.answers[:1]
    engine.scheduler.state.reset_prefix_cache()
    engine.generate(PROMPTS[0], GREEDY.model_copy(update={"max_tokens": 1}))
    again = engine.generate(PROMPTS[0], GREEDY.model_copy(update={"n": 2}))
    assert (again[0].cached_tokens, tokens(again)) == (27 if case.seq2seq else 24, case.answers[:1] * 2)
    assert tokens(engine.generate(PROMPTS * 2, GREEDY)) == case.answers * 2
    assert engine.scheduler.preemptions


@pytest.mark.exhaustive_except("qwen3_5_text", "t5")
def test_greedy_tokens_after_rejected_drafts(case, devices, monkeypatch):
    devices(2)
    engine = engine_of(case, "inference.speculation.tokens=3", "sharding.axis_dims=[1,1,1,2,1]")
    script_guesses(monkeypatch, dict(zip(map(tuple, PROMPTS), case.answers, strict=True)), wrong_every=3)
    steps, step = [], engine.step
    monkeypatch.setattr(engine, "step", lambda: steps.append(step()))
    assert tokens(engine.generate(PROMPTS[0], GREEDY)) == case.answers[:1]
    assert len(steps) < 15
    assert tokens(engine.generate(PROMPTS, GREEDY)) == case.answers


@pytest.mark.exhaustive_except("lfm2")
def test_a_draft_model_of_the_family_is_always_right_about_itself(case, one_device, monkeypatch):
    engine = engine_of(case, f"inference.speculation={{tokens: 3, draft_model: {case.folder}}}")
    steps, step = [], engine.step
    monkeypatch.setattr(engine, "step", lambda: steps.append(step()))
    assert tokens(engine.generate(PROMPTS[1], GREEDY)) == case.answers[1:2]
    assert len(steps) == 5
    assert tokens(engine.generate(PROMPTS, GREEDY)) == case.answers


@pytest.mark.parametrize("case", FAMILIES, indirect=True)
def test_packed_rows_give_transformers_loss_on_every_axis(case, devices):
    def measure(**sizes):
        devices(np.prod(list(sizes.values())))
        axes = f"sharding={{axis_names: {list(sizes)}, axis_dims: {list(sizes.values())}}}"
        model = model_of(case.folder, axes, "model.config_overrides.router_aux_loss_coef=0" if balanced else axes)
        batch = {name: model.runtime.layout.put(array, "batch") for name, array in BATCH.items()}
        step = jax.value_and_grad(lambda model, batch: Sft()(model, batch, False).loss)
        loss, gradients = jax.jit(step)(model, batch)
        return loss, jax.device_get(weights_of(gradients))

    balanced = hasattr(case.peer.config, "router_aux_loss_coef")
    examples = map(torch.tensor, np.split(IDS.astype(int), [9], axis=1))
    expected = sum(case.peer(ids, labels=ids).loss.item() * ids[:, 1:].numel() for ids in examples)
    loss, single = measure(dp=1)
    assert loss == pytest.approx(expected, rel=1e-5)
    uneven = min(3, case.peer.config.num_hidden_layers)
    for sizes in ({"fsdp": 2, "ep": 2, "tp": 2}, {"sp": 2, "pp": uneven}, {"fsdp": 2, "tp": 2, "pp": 2}):
        loss, gradients = measure(**sizes)
        assert loss == pytest.approx(expected, rel=1e-5), sizes
        for name, wanted in single.items():
            np.testing.assert_allclose(gradients[name], wanted, atol=3e-4 * np.abs(wanted).max(), err_msg=name)


def test_media_and_positions_on_three_axes_match(tmp_path, one_device):
    peer, model = write_checkpoint(tmp_path, "qwen3_5_text", "causal-lm"), model_of(tmp_path)
    ids, media = IDS[:1, :12], RANDOM.normal(0, 0.2, (1, 4, 32)).astype(np.float32)
    index, places = np.r_[-1, -1, -1, 0, 1, 2, 3, [-1] * 5][None], RANDOM.integers(0, 40, (1, 12, 3))
    embeddings = peer.model.embed_tokens(torch.tensor(ids)).detach()
    embeddings[:, 3:7] = torch.tensor(media)
    expected = peer.model(inputs_embeds=embeddings, position_ids=torch.tensor(places).permute(2, 0, 1))[0].detach()
    inputs = Inputs(ids, np.arange(12)[None], np.ones_like(ids), rope_positions=places, media=media, media_index=index)
    np.testing.assert_allclose(jax.jit(lambda model: model.forward(inputs).hidden)(model), expected, atol=3e-4)


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "gpt_oss", "gemma4_text", "lfm2"])
def test_the_specs_count_pytorchs_flops(name, tmp_path, one_device):
    """For one token, so that PyTorch's whole score matrix holds only what is seen. It convolves padding too."""
    peer = write_checkpoint(tmp_path, name, "causal-lm")
    peer.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        peer(torch.tensor([[5]]))
    counted = model_of(tmp_path).description.spec.flops_per_token(1, with_head=True)
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.03)
