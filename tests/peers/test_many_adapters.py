"""`inference.adapters` against PEFT, which runs each adapter by itself."""

import numpy as np
import peft
import pytest
import torch

import elm
from elm.builders.inference import resolve_inference
from elm.errors import ConfigError
from tests.peers.families import reload, write_checkpoint

pytestmark = pytest.mark.usefixtures("one_device")
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
EIGHT = {
    "all": {"r": 8, "target_modules": "all-linear"},
    "qv": {"r": 1, "target_modules": ["q_proj", "v_proj"]},
    "attention": {"r": 16, "lora_alpha": 32, "target_modules": ATTENTION},
    "mlp": {"r": 32, "lora_alpha": 16, "target_modules": MLP},
    "rslora": {"r": 12, "use_rslora": True, "target_modules": ["o_proj", "up_proj"]},
    "patterns": {
        "r": 4,
        "target_modules": MLP,
        "rank_pattern": {"1.mlp.up_proj": 7},
        "alpha_pattern": {"down_proj": 3},
    },
    "one-layer": {"r": 5, "target_modules": ATTENTION + MLP, "layers_to_transform": [1]},
    "wide": {"r": 128, "lora_alpha": 128, "target_modules": ["k_proj", "down_proj"]},
}
PROMPT, COUNT = np.random.default_rng(0).integers(3, 320, 13).tolist(), 8
PARAMS = elm.SamplingParams(max_tokens=COUNT, temperature=0, ignore_eos=True, logprobs=0)


def adapted(base, folder, settings):
    model = peft.get_peft_model(reload(base, "causal-lm"), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def greedy(model):
    ids, logprobs = list(PROMPT), []
    for _ in range(COUNT):
        best = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1).max(-1)
        ids.append(int(best.indices))
        logprobs.append(float(best.values))
    return ids[len(PROMPT) :], logprobs


def config_of(folder, names):
    inference = {"adapters": {name: str(folder / name) for name in names}, "page_size": 4, "max_model_len": 32}
    return {"model": {"name_or_path": str(folder / "base")}, "loader": {"dtype": "fp32"}, "inference": inference}


def engine_and_answers(folder, family, adapters):
    expected = {None: greedy(write_checkpoint(folder / "base", family, "causal-lm"))}
    expected |= {name: greedy(adapted(folder / "base", folder / name, own)) for name, own in adapters.items()}
    assert len({tuple(tokens) for tokens, _ in expected.values()}) == len(expected)
    return elm.build_engine(config_of(folder, adapters)), expected


def assert_answers(results, expected):
    for result, (tokens, logprobs) in zip(results, expected.values(), strict=True):
        assert result.outputs[0].token_ids == tokens
        np.testing.assert_allclose([entry.logprob for entry in result.outputs[0].logprobs], logprobs, atol=1e-3)


def test_eight_adapters_and_the_base_in_one_batch_give_pefts_tokens_and_share_no_page(tmp_path):
    engine, expected = engine_and_answers(tmp_path, "llama", EIGHT)
    prompt_pages = []
    for _ in range(2):
        requests = [engine.preprocessor.request(PROMPT, PARAMS, adapter=name) for name in expected]
        engine.submit(*requests)
        engine.step()
        assert len(engine.scheduler.running) == 9
        tables = [table for request in requests for table in request.sequences[0].pages.values()]
        assert len({page for table in tables for page in table}) == sum(map(len, tables))
        prompt_pages.append([table[:3] for table in tables])
        while engine.busy:
            engine.step()
        assert_answers([request.result for request in requests], expected)
    # The second time, each found its own in the cache.
    assert prompt_pages[0] == prompt_pages[1]


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj"]),
        ("qwen3_5_text", "all-linear"),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "o_proj"]),
    ],
)
@pytest.mark.exhaustive_except("deepseek_v3-targets2")
def test_other_kinds_of_layers(tmp_path, family, targets):
    engine, expected = engine_and_answers(tmp_path, family, {"own": {"r": 4, "target_modules": targets}})
    assert_answers(engine.generate([PROMPT] * 2, PARAMS, adapter=list(expected)), expected)


@pytest.mark.parametrize(
    ("family", "settings", "fault"),
    [
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "adapts experts"),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "latent attention's expansion"),
    ],
)
def test_layers_that_take_no_bank_are_refused(tmp_path, family, settings, fault):
    write_checkpoint(tmp_path / "base", family, "causal-lm")
    adapted(tmp_path / "base", tmp_path / "own", settings)
    with pytest.raises(ConfigError, match=fault):
        resolve_inference(elm.load_config(config_of(tmp_path, ["own"])))
