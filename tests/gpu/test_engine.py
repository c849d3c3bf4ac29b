"""The engine's programs, compiled for an H100, and its recurrence kernel in Mosaic GPU's interpreter."""

import json
import re
from functools import partial

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

import elm
from elm.builders.model import resolve_model
from elm.infer.capacity import Capacity
from elm.infer.sampling.sampler import STAGE_VARIANTS, Rows, SamplerSettings, SlotState, Stages, record, sample
from elm.ops.recurrent import mosaic
from elm.ops.recurrent.linear_attention import GPU_KERNEL, sample_step, xla_in_slots
from elm.parallel.hardware import assuming
from elm.plan.devices import gpus
from elm.plan.hlo import count_work
from tests.gpu.models import BLOCKS

QWEN3_32B = {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
SEQS, VOCAB = 256, 151_936
LOGITS_BYTES = 4 * SEQS * VOCAB


@pytest.mark.parametrize("block", ["attention", "delta rule", "mamba", "convolution"])
@pytest.mark.exhaustive_except("attention", "delta rule")
def test_a_step_never_waits_for_the_host(plan, block):
    """Prompts and decodes share the program."""
    facts = plan(BLOCKS[block], 1, "inference.max_num_batched_tokens=256")
    assert not facts["work"].host_waits
    assert (GPU_KERNEL in facts["kernels"]) == (block in ("delta rule", "mamba"))
    # A copy of a recurrent pool would have its 512 slots.
    assert not re.search(r"= f32\[\d+,512,\S+ copy\(", facts["hlo"])


def test_a_decode_step_multiplies_the_weights_where_they_lie(plan):
    hlo = plan(BLOCKS["attention"], 1, "inference.max_num_batched_tokens=8")["hlo"]
    assert "gemm_fusion" in hlo and "fusion-start" not in hlo


@pytest.mark.parametrize(("by_key", "delta"), [(False, True), (True, True), (False, False)])
def test_the_recurrence_kernel_equals_the_chunked_form(by_key, delta):
    inputs = sample_step(16, 64, by_key, delta)
    inputs[1][:, 0] = np.nan  # A new sequence must not read what its slot held.
    forms = partial(mosaic.in_slots, interpret=InterpretGPUParams()), partial(xla_in_slots, batch_size=1)
    for actual, expected in zip(*(jax.jit(form)(*inputs) for form in forms), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_training_a_hybrid_multiplies_on_tensor_cores(plan):
    hlo = plan(BLOCKS["delta rule"] | {"num_hidden_layers": 1}, 1, "trainer={total_batch_size: 1, max_length: 128}")[
        "hlo"
    ]
    products = [line for line in hlo.splitlines() if "recurrence" in line and "__cublas" in line]
    # Only the sums of the decays stay in fp32.
    assert sum('"HIGH"' in line for line in products) > 10 * sum("HIGHEST" in line for line in products)


@pytest.mark.parametrize(("stages", "passes"), list(zip(STAGE_VARIANTS, (4, 13, 21, 25, 32, 9), strict=True)))
def test_the_sampler_never_waits_and_makes_few_passes_over_the_logits(stages, passes):
    """The first case is greedy, and the last has a small `top_k` with `top_p`."""

    def run(rows, masks, state):
        reports = sample(rows, masks, state, Stages(*stages))
        return reports, record(state, rows, reports)

    mesh = jax.sharding.Mesh(gpus("h100", 1).devices, ("device",))
    floats, ints = (partial(jax.ShapeDtypeStruct, dtype=dtype) for dtype in (np.float32, np.int32))
    rows = Rows(floats((SEQS, VOCAB)), ints((SEQS, len(SamplerSettings._fields))), ints((SEQS, SEQS)))
    inputs = rows, ints((SEQS, VOCAB // 32)), SlotState(ints((SEQS, VOCAB)), floats((SEQS, VOCAB)), ints((SEQS,)))
    program = jax.jit(run, donate_argnums=2, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(*inputs).compile()
    work = count_work(program.as_text(), 1)
    assert not work.host_waits
    assert work.moved_bytes < passes * LOGITS_BYTES
    assert program.memory_analysis().temp_size_in_bytes < 3.1 * LOGITS_BYTES


def test_qwen3_32b_in_bf16_serves_on_one_card_with_the_defaults(plan):
    facts = plan(QWEN3_32B | {"vocab_size": VOCAB}, 1)
    # vLLM fills 90% of the card, of which the weights and the step's scratch memory take as much as here.
    assert facts["fits"] and facts["memory"]["kv_pool"] > 0.9 * 79 * 2**30 - facts["memory"]["weights"] - 1.5e9
    assert facts["memory"]["activations"] > 6 * LOGITS_BYTES
    assert facts["bytes_per_device"] < facts["estimate"] < facts["device_bytes"]
    # To tune a product in Triton, XLA would need room for a second stack of 16.8 GB.
    assert "gemm_fusion" not in facts["hlo"]


@pytest.mark.parametrize(("layers", "seqs", "buckets"), [(64, 256, 9), (74, 64, 8)])
def test_the_default_batch_leaves_the_kv_cache_most_of_the_free_memory(tmp_path, layers, seqs, buckets):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_32B | {"vocab_size": VOCAB, "num_hidden_layers": layers}))
    config = elm.load_config(str(tmp_path), "loader.dtype=bf16")
    with assuming(gpus("h100", 1)):
        capacity = Capacity.plan(config.inference, [resolve_model(config).abstract()], None)
    assert (capacity.seqs, capacity.overlaps, capacity.steps, len(capacity.buckets)) == (seqs, True, 2, buckets)
    assert capacity.pool_bytes > 5 * capacity.table_bytes
