"""Short ways to configure and read tiny runs."""

import json
import subprocess
import sys
import time

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

import elm
from elm.builders.checks import check_trainable
from elm.builders.description import describe_model
from elm.builders.mesh import initial_layout, start_backend
from elm.builders.model import resolve_on_layout
from elm.config import dump_config
from elm.layers.weights import Buffer, Saved, named_weights
from elm.report import read_metrics
from tests.conftest import ONE_DEVICE

IDS = np.random.default_rng(0).integers(3, 320, (2, 24))


def model_of(folder, *overrides):
    return elm.build_model(elm.load_config(str(folder), "loader.dtype=fp32", *overrides))


def run_config(model, data, out, *overrides):
    trainer = {"max_length": 128, "total_batch_size": 2, "max_training_steps": 4, "log_steps": 1, "learning_rate": 3e-3}
    config = {
        "model": {"name_or_path": str(model)},
        "loader": {"dtype": "fp32"},
        "data": {"train": str(data)},
        "trainer": trainer | {"save_directory": str(out)},
    }
    return elm.load_config(config, *overrides)


def train(model, data, out, *overrides):
    elm.build_trainer(run_config(model, data, out, *overrides)).train()
    return out


def start(config, folder, **options):
    (folder / "run.yaml").write_text(dump_config(config))
    command = [sys.executable, "-m", "elm", "train", folder / "run.yaml"]
    return subprocess.Popen(command, env=ONE_DEVICE, stderr=subprocess.PIPE, text=True, **options)


def wait_for_step(process, out, step):
    while max((line["step"] for line in read_metrics(out / "metrics.jsonl")), default=0) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def logged(out, name="loss"):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [line[name] for line in lines if name in line]


def tensors(folder):
    return load_file(folder / "model.safetensors")


def assert_same_tensors(first, second):
    first, second = tensors(first), tensors(second)
    assert first.keys() == second.keys()
    assert [name for name in first if first[name].tobytes() != second[name].tobytes()] == []


def trainable_plan(folder, *overrides):
    config = elm.load_config(str(folder), "loader.dtype=fp32", *overrides)
    start_backend(config.sharding)
    plan = resolve_on_layout(config, describe_model(config.model), initial_layout(config.sharding), training=True)
    check_trainable(config, plan.abstract(config.trainer.lora))
    return plan, config.trainer


def with_moved_adapter(model):
    """As if it had trained."""
    random = np.random.default_rng(0)
    for _, weight in named_weights(model):
        if isinstance(weight, nnx.LoRAParam | Saved) and not isinstance(weight, Buffer):
            old = weight.get_value()
            weight.set_value(
                jax.device_put(np.asarray(old) + np.float32(random.normal(0, 0.05, old.shape)), old.sharding)
            )
    return model
