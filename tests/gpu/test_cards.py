"""What a card's own memory and number types allow."""

import json
import re

import pytest

import elm
from elm.console import notice_once
from elm.parallel.hardware import assuming, compute_capability
from elm.plan import preflight
from elm.plan.devices import gpus
from tests.gpu.models import LLAMA

QWEN3_32B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600}
QWEN3_32B |= {"num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_32B |= {"max_position_embeddings": 40960}


@pytest.mark.parametrize(
    "settings", [["trainer.max_length=512"], ["trainer=lora", "quantization=nf4"], ["inference.max_model_len=512"]]
)
def test_a_t4_computes_in_fp16_and_tries_no_kernel_that_fails(tmp_path, monkeypatch, capsys, settings):
    count_work, programs = preflight.count_work, []
    monkeypatch.setattr(preflight, "count_work", lambda hlo, count: programs.append(hlo) or count_work(hlo, count))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 1}))
    notice_once.cache_clear()
    with assuming(gpus("t4", 1)):
        assert compute_capability() == 7.5
        facts = preflight.preflight(elm.load_config(str(tmp_path), *settings))
    assert (facts["method"], facts["fits"]) == ("compiled", True)
    assert "self-check" not in capsys.readouterr().err
    assert re.search(r"\bf16\[(1,)?4096,1024]", programs[0]) and "bf16[" not in programs[0]


def test_qwen3_32b_serves_in_bf16_on_one_h100(plan):
    facts = plan(QWEN3_32B, 1)
    assert facts["memory"]["weights"] == pytest.approx(2 * 32.8e9, rel=0.01)
    assert facts["fits"]
    assert facts["state"][0]["tokens"] > 32768
