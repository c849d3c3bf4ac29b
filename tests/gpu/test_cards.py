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


def plan_for(folder, *settings):
    return preflight.preflight(elm.load_config(folder, *settings))


def test_a_desktop_card_has_the_paged_kernel_for_small_heads_in_8_bits(tmp_path, on_card):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 1, "head_dim": 64}))
    settings = "quantization.kv_cache=fp8", "inference={max_num_seqs: 8, max_num_batched_tokens: 8}"
    assert on_card("24gb", plan_for, str(tmp_path), *settings)["kernels"] == ["Mosaic GPU paged attention"]
