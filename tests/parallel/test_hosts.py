import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import elm
from elm.config import DistributedConfig, dump_config
from elm.parallel.hosts import is_loopback, join_hosts, launcher
from elm.runs.folder import RunDirectory
from tests.conftest import ONE_DEVICE
from tests.train.test_resume import wait_for_step
from tests.training_runs import logged, run_config, tensors, train

STEPS = "trainer={max_training_steps: 30, save_steps: 3, learning_rate: 3e-4}"


@pytest.fixture
def start_two(tmp_path):
    started = []

    def start(config):
        (tmp_path / "run.yaml").write_text(dump_config(config))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        for number in range(2):
            hosts = f"{{coordinator_address: '{address}', num_processes: 2, process_id: {number}, timeout_seconds: 15}}"
            command = [sys.executable, "-m", "elm", "train", tmp_path / "run.yaml", f"sharding.distributed={hosts}"]
            started.append(
                subprocess.Popen(command, env=ONE_DEVICE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_two_processes_train_as_one_and_survive_the_loss_of_either(one_device, llama, chats, tmp_path, start_two):
    alone = train(llama, chats, tmp_path / "alone", STEPS)
    config = run_config(llama, chats, out := tmp_path / "together", STEPS)

    first, second = start_two(config)
    wait_for_step(first, out, 8)
    second.kill()
    assert first.wait(timeout=60) != 0
    assert 3 <= RunDirectory(out).saved_step < 30
    on_one = tmp_path / "on-one"
    subprocess.run(["cp", "-r", out, on_one], check=True)
    train(llama, chats, on_one, STEPS)

    processes = start_two(config)
    results, messages = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0], messages
    assert results[0] == f"{out / 'model'}\n"
    assert ["Resuming" in message for message in messages] == [True, False]
    for run in (out, on_one):
        np.testing.assert_allclose(logged(run), logged(alone), rtol=1e-4)
        for name, weight in tensors(alone / "model").items():
            np.testing.assert_allclose(tensors(run / "model")[name], weight, atol=1e-4)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_STEP_NODELIST": "a[1-2]", "SLURM_NTASKS": "16"}, "slurm"),
        ({"SLURM_STEP_NODELIST": "a1", "SLURM_NTASKS": "1"}, None),
        ({"SLURM_NTASKS": "16"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "ompi"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "tpu"),
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471"}, "tpu"),
        ({"TPU_PROCESS_ADDRESSES": "a:8471", "TPU_WORKER_HOSTNAMES": "a,b"}, None),
        ({"TPU_PROCESS_ADDRESSES_PATH": "addresses", "TPU_PROCESS_ADDRESSES": "a:8471"}, "tpu"),
    ],
)
def test_only_a_launcher_of_several_tasks_counts(monkeypatch, tmp_path, variables, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "addresses").write_text("a:8471,b:8471\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launcher() == expected


def test_with_the_section_given_jax_detects_the_cluster(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *given, **options: calls.append((given, options)))
    monkeypatch.setattr("elm.parallel.hosts.owns_process", lambda: False)
    join_hosts(None)
    assert not calls
    join_hosts(DistributedConfig())
    [(given, options)] = calls
    assert given == (None, None, None) and options["cluster_detection_method"] is None


def test_a_cluster_that_jax_does_not_find_is_named(monkeypatch):
    def find_nothing(*_, **__):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", find_nothing)
    with pytest.raises(elm.ConfigError, match="found no Slurm, Open MPI, Kubernetes or TPU job"):
        join_hosts(DistributedConfig())


def test_half_an_address_is_refused(llama):
    with pytest.raises(elm.ConfigError, match="process_id needs coordinator_address"):
        elm.load_config(str(llama), "sharding.distributed.process_id=0")


def test_loopback_is_known_in_each_spelling():
    assert all(map(is_loopback, ["localhost", "127.0.0.2", "::1", "[::1]"]))
    assert not any(map(is_loopback, ["", "10.0.0.1", "node1", "127.example", "[2001:db8::1]"]))
