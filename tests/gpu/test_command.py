import json
import subprocess
import sys

from tests.gpu.models import LLAMA


def test_elm_plan_compiles_for_the_named_card_and_says_what_stood_in(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 1}))
    command = [sys.executable, "-m", "elm", "plan", str(tmp_path), "trainer.packing=false", "--devices", "1xB200"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "for each device, compiled" in printed
    assert "cuDNN attention needs the driver" in printed
