"""What test_families.py does not cover of BART: its rules for generation, and its classifier's end token."""

import numpy as np
import torch
import transformers

import elm
from tests.peers.families import write_checkpoint
from tests.speech import write_bart
from tests.training_runs import model_of

RULES = {"forced_bos_token_id": 1, "forced_eos_token_id": 2, "max_length": 16, "min_length": 6}
RULES |= {"no_repeat_ngram_size": 2, "num_beams": 4, "suppress_tokens": list(range(8, 320))}


def test_generation_follows_the_checkpoints_rules(tmp_path, one_device):
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(write_bart(tmp_path, **RULES))
    engine = elm.build_engine(elm.load_config(str(tmp_path), "loader.dtype=fp32", "inference.max_num_seqs=4"))
    prompts = np.random.default_rng(0).integers(3, 320, (4, 9)).tolist()
    expected = [peer.generate(torch.tensor([prompt]), num_beams=1)[0, 1:].tolist() for prompt in prompts]
    assert [result.outputs[0].token_ids for result in engine.generate(prompts)] == expected


def test_the_classifier_reads_the_last_end_token(tmp_path, one_device):
    ids = np.array([[1, 7, 2, 9, 2, 0, 0], [1, 2, 5, 6, 7, 8, 2]])
    peer = write_checkpoint(tmp_path / "classifier", "bart", "sequence-classification")
    np.testing.assert_allclose(
        model_of(tmp_path / "classifier")(ids).logits, peer(torch.tensor(ids)).logits.detach(), atol=1e-4
    )
