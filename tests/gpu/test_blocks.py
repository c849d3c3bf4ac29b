"""Training and decoding for H100s, on each kind of block."""

import math
import re

import numpy as np
import pytest

from elm.train.learner import Learner
from tests.gpu.models import BLOCKS, LLAMA

ROWS, LENGTH = 8, 2048
TRAINING = f"trainer={{total_batch_size: {ROWS}, max_length: {LENGTH}, gradient_checkpointing: true}}"


def executed_share(facts):
    return (facts["flops"] - facts["recomputed_flops"]) / facts["model_flops"]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.exhaustive_except("experts")
def test_training_wastes_no_memory_arithmetic_or_exchange(plan, block):
    checkpoint = BLOCKS[block]
    dims = [1, 2, 2, 1, 1] if block in ("experts", "sinks") else [1, 2, 1, 2, 1]
    facts = plan(checkpoint, 4, TRAINING, f"sharding.axis_dims={dims}")
    assert facts["bytes_per_device"] < 1.3 * facts["estimate"]
    assert 0.95 < executed_share(facts) < 1.15
    assert "blockwise attention" not in facts["kernels"]
    for collective in facts["work"].collectives:
        for array in collective.arrays:
            assert array.shape != (ROWS, LENGTH, checkpoint["hidden_size"]), collective
            # Only small things cross in fp32, such as the gradients of norms and of Mamba's shared B and C.
            assert array.dtype != "f32" or math.prod(array.shape) < 2**22, collective


def test_weights_are_gathered_while_products_run(plan):
    hlo = plan(LLAMA | {"num_hidden_layers": 8}, 4, TRAINING, overlap=True)["hlo"]
    # The program is in the order of its schedule.
    starts = re.finditer(r"(%\S+) = .* all-gather-start\(.*decode\)+/while/body", hlo)
    during = [hlo[start.end() : hlo.index(f"all-gather-done({start[1]})")] for start in starts]
    assert sum("__cublas" in work for work in during) > 0.7 * len(during) > 0


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.exhaustive_except("latent")
def test_decoding_copies_no_pool_and_multiplies_what_it_needs(plan, block):
    facts = plan(BLOCKS[block], 1, decoding(64))
    assert facts["memory"]["activations"] < 0.2 * facts["memory"]["kv_pool"]
    assert facts["collective_bytes"] == 0
    assert not [name for name in facts["kernels"] if "XLA" in name]
    assert facts["flops"] > 0.95 * facts["model_flops"]


def decoding(seqs):
    return f"inference={{max_num_seqs: {seqs}, max_num_batched_tokens: {seqs}, max_model_len: 8192}}"


@pytest.mark.parametrize("packing", [None, "nf4"])
def test_a_mixture_decodes_without_waiting_for_the_host(plan, packing):
    facts = plan(BLOCKS["experts"], 1, decoding(32), *([f"quantization={packing}"] if packing else []))
    assert "Mosaic GPU experts" in facts["kernels"]
    assert not facts["work"].host_waits


def test_gpt_oss_20b_moves_little_more_than_the_weights_that_it_uses(plan):
    """The count is for the most uneven routing. Balanced routing of 32 tokens leaves out 1.4% of the experts."""
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24, "num_local_experts": 32}
    facts = plan({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}} | sizes, 1, decoding(32))
    embeddings, experts = 2 * 201_088 * 2880, 24 * 32 * 3 * 2880**2 * 17 / 32
    used = facts["memory"]["weights"] - embeddings - experts * (1 - 4 / 32) ** 32
    assert used < facts["work"].moved_bytes < 1.5 * used
    assert not facts["work"].host_waits


@pytest.mark.parametrize(("setting", "kernel"), [("kv_cache=fp8", "FP8"), ("activations=exact", "fused packed")])
def test_an_fp8_checkpoint_is_multiplied_in_fp8_by_default(plan, setting, kernel):
    packing = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    facts = plan(LLAMA | {"quantization_config": packing}, 1, decoding(8), f"quantization.{setting}")
    assert facts["kernels"] == sorted([f"{kernel} product", "Mosaic GPU paged attention"])


@pytest.mark.parametrize(("examples", "kernel"), [(16, "cuDNN attention"), (17, "tokamax attention")])
def test_packed_rows_take_cudnn_unless_one_has_too_many_examples(plan, monkeypatch, examples, kernel):
    compile_step = Learner.compile

    def with_examples(learner, batch):
        batch["segment_ids"][0] = np.arange(LENGTH).clip(max=examples - 1) + 1
        return compile_step(learner, batch)

    monkeypatch.setattr(Learner, "compile", with_examples)
    assert plan(LLAMA | {"num_hidden_layers": 1}, 1, TRAINING)["kernels"] == [kernel]


def test_an_offloaded_optimizer_has_one_weights_moments_on_the_card(plan):
    deep, short = LLAMA | {"num_hidden_layers": 64}, "trainer.max_length=128"
    facts = plan(deep, 2, TRAINING, short, "trainer.offload=[optimizer]")
    weights = facts["memory"]["weights"]
    assert facts["offloaded_bytes"] == 2 * weights
    # The weights and their gradients. Each matrix of the MLP is about a quarter of the model.
    assert facts["bytes_per_device"] < 3.2 * weights


def test_a_long_sequence_takes_little_beside_the_layers_inputs_and_offload_moves_those(plan):
    deep, tokens = LLAMA | {"num_hidden_layers": 32}, 65536
    settings = (
        TRAINING,
        "trainer=lora",
        "quantization=nf4",
        "trainer.total_batch_size=1",
        f"trainer.max_length={tokens}",
    )
    inputs = 32 * tokens * deep["hidden_size"] * 2
    kept, offloaded = (plan(deep, 1, *settings, f"trainer.offload={parts}") for parts in ("[]", "[activations]"))
    assert inputs < kept["memory"]["activations"] < 1.7 * inputs
    assert offloaded["memory"]["activations"] < kept["memory"]["activations"] - 0.9 * inputs
    assert offloaded["offloaded_bytes"] == inputs
