import os
from pathlib import Path

import numpy as np
import pytest

import elm.easydel as ed

FOLDER = Path(os.environ.get("ELM_SHARED", "missing"), "easydel")


@pytest.mark.skipif(not FOLDER.is_dir(), reason="ELM_SHARED does not name the folder of shared data")
def test_a_checkpoint_that_easydel_wrote_gives_its_logits(one_device):
    expected = np.load(FOLDER / "expected.npz")
    model = ed.AutoEasyDeLModelForCausalLM.from_pretrained(FOLDER / "checkpoint")
    # EasyDeL rounds its rotary tables to bf16.
    np.testing.assert_allclose(model(expected["input_ids"]).logits, expected["logits"], atol=0.03)
