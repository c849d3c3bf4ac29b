"""gpt-oss in MXFP4 and DeepSeek-V3 in FP8, against transformers' own dequantizers."""

import numpy as np
import pytest
import torch
import transformers

import elm
from elm.builders.export import export_hf
from tests.packed_checkpoints import write_pair
from tests.peers.families import reload, write_checkpoint
from tests.training_runs import IDS, logged, model_of, train

SETTINGS = {
    "gpt_oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    "deepseek_v3": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 8]},
}


@pytest.fixture(scope="module", params=SETTINGS)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_checkpoint(folder / "original", request.param, "causal-lm")
    packed, plain = write_pair(folder / "original", folder, SETTINGS[request.param])
    unpacking = transformers.Mxfp4Config if request.param == "gpt_oss" else transformers.FineGrainedFP8Config
    peer = transformers.AutoModelForCausalLM.from_pretrained(
        packed, dtype=torch.float32, attn_implementation="eager", quantization_config=unpacking(dequantize=True)
    )
    return packed, plain, peer.float().requires_grad_(False)


@pytest.mark.parametrize("mesh", [[1, 1, 1, 1, 1], [1, 2, 2, 2, 1]])
@pytest.mark.exhaustive_except("gpt_oss-mesh0", "deepseek_v3-mesh1")
def test_logits_and_greedy_tokens(case, devices, mesh):
    packed, _, peer = case
    devices(np.prod(mesh))
    config = elm.load_config(str(packed), "loader.dtype=fp32", f"sharding.axis_dims={mesh}")
    np.testing.assert_allclose(elm.build_model(config)(IDS).logits, peer(torch.tensor(IDS)).logits, atol=2e-4)
    expected = peer.generate(torch.tensor(IDS[:1]), do_sample=False, max_new_tokens=8)[0, IDS.shape[1] :]
    (result,) = elm.build_engine(config).generate([IDS[0].tolist()], elm.SamplingParams(max_tokens=8, temperature=0))
    assert result.outputs[0].token_ids == expected.tolist()


@pytest.mark.exhaustive_except("gpt_oss")
def test_lora_and_export(case, one_device, chats, tmp_path):
    packed, plain, peer = case
    runs = [train(base, chats, tmp_path / base.name, "trainer.lora.rank=4") for base in (packed, plain)]
    np.testing.assert_allclose(logged(runs[0]), logged(runs[1]), rtol=1e-3)
    ids = torch.tensor(IDS)
    with torch.no_grad():
        adapted = model_of(packed, f"model.adapter={runs[0]}/adapter")(IDS).logits
        np.testing.assert_allclose(adapted, reload(runs[0] / "model", "causal-lm")(ids).logits, atol=2e-4)
        export_hf(elm.load_config(str(packed), "loader.dtype=fp32"), tmp_path / "out")
        np.testing.assert_allclose(reload(tmp_path / "out", "causal-lm")(ids).logits, peer(ids).logits, atol=1e-5)
