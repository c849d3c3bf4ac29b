from types import SimpleNamespace

import numpy as np

from elm.parallel.compilation import training_options


def layout_of(platform, count):
    devices = np.array([SimpleNamespace(platform=platform)] * count)
    return SimpleNamespace(mesh=SimpleNamespace(devices=devices, size=count), only_compiles=False)


def test_gpus_get_the_options_that_this_xla_has_and_the_user_has_not_set(monkeypatch):
    assert training_options(layout_of("cpu", 8)) == {}
    options = training_options(layout_of("gpu", 8))
    assert options["xla_gpu_enable_latency_hiding_scheduler"] is True
    assert options.keys() & {"xla_gpu_enable_pipelined_all_gather", "xla_gpu_pipeline_all_gather"}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_latency_hiding_scheduler=false")
    assert options.keys() - training_options(layout_of("gpu", 8)).keys() == {"xla_gpu_enable_latency_hiding_scheduler"}
