import json

import pytest

from tests.checkpoints import LLAMA
from tests.training_runs import logged, train


def test_a_run_logs_its_mfu_and_profiles_the_chosen_steps(llama, tmp_path, one_device):
    (rows := tmp_path / "rows.jsonl").write_text((json.dumps({"text": "x " * 300}) + "\n") * 8)
    out = train(llama, rows, tmp_path / "run", "trainer.peak_tflops=0.5", "trainer.profile_steps=[2,3]")
    hidden, layers = LLAMA["hidden_size"], LLAMA["num_hidden_layers"]
    keys = hidden * LLAMA["num_key_value_heads"] // LLAMA["num_attention_heads"]
    matrices = hidden * (layers * (2 * hidden + 2 * keys + 3 * LLAMA["intermediate_size"]) + LLAMA["vocab_size"])
    # PaLM's count, with half of attention for a causal mask. Most rows are 128 tokens of one text.
    per_token = 6 * matrices + 6 * layers * hidden * 128
    assert logged(out, "mfu")[-1] == pytest.approx(per_token * logged(out, "tokens_per_second")[-1] / 0.5e12, rel=0.05)
    assert "MFU" in (out / "report.html").read_text()
    (trace,) = out.glob("profile/**/*.xplane.pb")
    assert b"step_num" in trace.read_bytes()
