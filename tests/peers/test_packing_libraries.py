"""Each packed format, on tensors that its own library wrote, against that library's values."""

from functools import cache, partial

import httpx
import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import elm
from elm.builders.export import export_hf
from elm.formats.tensors import model_tensors
from elm.models.quantizer import plan_of
from elm.quant.packed import Packed
from tests.peers import packers
from tests.peers.families import reload, write_checkpoint
from tests.servers import running_server
from tests.training_runs import IDS, logged, model_of, tensors, train

PACKERS = {
    "nf4-double": packers.bitsandbytes,
    "fp8-blocks": packers.fp8,
    "fp8-tensor": partial(packers.fp8, tile=None),
    "w4a16": partial(packers.compressed_tensors, preset="W4A16", group_size=32),
    "w4a16-asymmetric": partial(packers.compressed_tensors, preset="W4A16_ASYM", group_size=16),
    "w8a16-asymmetric": partial(packers.compressed_tensors, preset="W4A16_ASYM", group_size=16, num_bits=8),
    "w8a8": partial(packers.compressed_tensors, preset="W8A8"),
    "ct-fp8-static": partial(packers.compressed_tensors, preset="FP8"),
    "ct-fp8-dynamic": partial(packers.compressed_tensors, preset="FP8_DYNAMIC"),
    "ct-fp8-blocks": partial(packers.compressed_tensors, preset="FP8_BLOCK", block_structure=[8, 16]),
    "gptq": partial(packers.gptqmodel, method="gptq", sym=True),
    "gptq-desc-act": partial(packers.gptqmodel, method="gptq", desc_act=True),
    "gptq-2-bit": partial(packers.gptqmodel, method="gptq", bits=2),
    "gptq-8-bit": partial(packers.gptqmodel, method="gptq", bits=8, desc_act=True),
    "awq": partial(packers.gptqmodel, method="awq"),
}
# Experts one by one, a hybrid with experts, and experts in one tensor.
MOE, HYBRID, FUSED = "qwen3_moe", "qwen3_next", "mistral4"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def original(family):
        write_checkpoint(folder := tmp_path_factory.mktemp(family), family, "causal-lm")
        return folder

    @cache
    def packed(packer, family):
        return packers.write_packed(original(family), tmp_path_factory.mktemp(packer), PACKERS[packer])

    return packed


@pytest.mark.parametrize(
    ("packer", "family"),
    [(packer, MOE) for packer in PACKERS]
    + [(packer, HYBRID) for packer in ("nf4-double", "fp8-blocks", "w4a16", "w8a8", "gptq", "awq")]
    + [("fp8-blocks", FUSED), ("fp8-tensor", FUSED)],
)
def test_it_loads_without_decoding_and_holds_the_librarys_values(one_device, written, monkeypatch, packer, family):
    packed, plain, layers = written(packer, family)
    with monkeypatch.context() as patch:
        patch.delattr(Packed, "dequantize")
        patch.delattr("elm.formats.load.pack")
        model = model_of(packed)
    assert len(plan_of(model)) >= len(layers) > 10
    held, expected = dict(model_tensors(model)), tensors(plain)
    assert held.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(held[name], expected[name], err_msg=name)


@pytest.mark.parametrize(
    ("packer", "family"),
    [("nf4-double", HYBRID), ("w4a16-asymmetric", MOE), ("gptq-desc-act", MOE), ("awq", HYBRID)],
)
def test_it_serves_takes_lora_and_exports_unpacked(one_device, written, chats, tmp_path, packer, family):
    packed, plain, _ = written(packer, family)
    peer, ids = reload(plain, "causal-lm").requires_grad_(False), torch.tensor(IDS)
    greedy = peer.generate(ids[:1], do_sample=False, max_new_tokens=8)[0, IDS.shape[1] :]
    with running_server(packed, "loader.dtype=fp32", "inference.max_num_seqs=1") as (_, address):
        request = {"prompt": IDS[0].tolist(), "max_tokens": 8, "temperature": 0, "model": str(packed)}
        reply = httpx.post(f"{address}/v1/completions", json=request, timeout=120, trust_env=False).json()
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    assert reply["choices"][0]["text"] == tokenizer.decode(greedy, skip_special_tokens=True).rstrip("\ufffd")

    export_hf(elm.load_config(str(packed), "loader.dtype=fp32"), tmp_path / "out")
    with torch.no_grad():
        np.testing.assert_allclose(reload(tmp_path / "out", "causal-lm")(ids).logits, peer(ids).logits, atol=1e-5)

    run = train(packed, chats, tmp_path / "run", "trainer.lora.rank=4", "trainer.max_training_steps=12")
    assert logged(run)[-1] < 0.9 * logged(run)[0]
    adapted = model_of(packed, f"model.adapter={run}/adapter")(IDS).logits
    with torch.no_grad():
        np.testing.assert_allclose(adapted, reload(run / "model", "causal-lm")(ids).logits, atol=5e-4)


def test_a_folder_that_transformers_packed_and_saved(one_device, llama, tmp_path):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    peer = transformers.AutoModelForCausalLM.from_pretrained(
        llama, dtype=torch.float32, device_map="cpu", quantization_config=transformers.BitsAndBytesConfig(**settings)
    )
    peer.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = peer.dequantize(torch.float32)(torch.tensor(IDS)).logits
    np.testing.assert_allclose(model_of(tmp_path)(IDS).logits, expected, atol=1e-4)


def test_transformers_reads_elms_mxfp4_codes():
    weight = np.random.default_rng(0).normal(size=(2, 8, 64)).astype(np.float32)
    packed = elm.Quantizer(elm.QuantizationConfig(dtype="mxfp4")).quantize_array(weight)
    blocks, scales = (torch.tensor(np.asarray(part)) for part in (packed.codes.reshape(2, 8, 2, 16), packed.scales))
    np.testing.assert_array_equal(
        convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT, packed.dequantize()
    )
