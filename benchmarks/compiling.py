"""The time to trace and compile a deep hybrid beside a shallow one, with no cache. The rest is Qwen3.5's shape."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Case, Figures

SIZES = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 1024, "linear_num_value_heads": 16}


def compile_step(layers: int, training: bool) -> Figures:
    import jax

    import elm
    from elm.infer.capacity import Capacity
    from elm.infer.runner import Runner
    from elm.train.learner import Learner
    from elm.train.objectives.sft import Sft

    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = {"model_type": "qwen3_5_text", "num_hidden_layers": layers, **SIZES}
        Path(folder, "config.json").write_text(json.dumps(checkpoint))
        config = elm.load_config(folder, "model.from_scratch=true", "inference={max_model_len: 512, max_num_seqs: 4}")
        model = elm.build_model(config)
    ones = np.ones((2, 256), np.int32)
    batch = {"input_ids": ones, "positions": ones.cumsum(1), "segment_ids": ones, "trained": ones > 0}
    runner = Runner(model, Capacity.plan(config.inference, [model], None))
    assert model.runtime.cpu_kernels  # They are built once, and not in the time that is measured.
    start = time.perf_counter()
    if training:
        Learner(model, Sft(), config.trainer).compile(batch)
    else:
        runner.lower(64).compile()
    seconds = time.perf_counter() - start
    return {"rate": 1 / seconds, "seconds": seconds}


CASES = {
    name: Case("compiles/s", partial(compile_step, 48, training), {"elm, 8 layers": partial(compile_step, 8, training)})
    for name, training in (("train_48_layers", True), ("decode_48_layers", False))
}
