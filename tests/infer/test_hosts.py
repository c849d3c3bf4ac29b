"""Two processes with `tp` across them, against one device. One pair of processes serves all tests."""

import json
from unittest.mock import patch

import numpy as np
import pytest

import elm
from tests.checkpoints import write_llama
from tests.hosts import running_hosts
from tests.infer import hosts_program as program
from tests.pictures import write_vision_model, write_vit
from tests.speech import write_bart, write_whisper
from tests.training_runs import logged

pytestmark = pytest.mark.slow
# It differs between the hosts, as a judge's scores might.
REWARD = """import jax
def spread(completion_ids, **_):
    return [sum(ids) / 100 * (1 - 2 * jax.process_index()) for ids in completion_ids]
"""


@pytest.fixture(autouse=True)
def few_compiles(one_device):
    with program.one_bucket():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    writers = {"llama": write_llama, "bart": write_bart, "whisper": write_whisper}
    for name, write in (writers | {"vlm": write_vision_model, "vit": write_vit}).items():
        (folder / name).mkdir()
        write(folder / name)
    (folder / "reward.py").write_text(REWARD)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": f"Say {at}"}) + "\n" for at in range(6)))
    return folder


@pytest.fixture(scope="module")
def found(folder):
    with running_hosts(folder, program.__name__, folder) as hosts:
        assert [host.wait(600) for host in hosts] == [0, 0], [host.log for host in hosts]
        return [json.loads(host.printed) for host in hosts]


@pytest.mark.parametrize("name", program.CASES)
def test_two_hosts_give_the_tokens_of_one(found, folder, name):
    # Speculation changes no token, so the reference has none.
    expected = program.CASES[name](elm.build_engine(elm.load_config(str(folder / name), *program.SMALL)))
    assert all(expected["tokens"]) and expected["scores"]
    results = [found[0][f"led {name}"], *(own[key] for own in found if (key := f"lockstep {name}") in own)]
    for result in results:
        assert result["tokens"] == expected["tokens"]
        assert result["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_unseeded_answers_are_random_and_the_same_on_all_hosts(found):
    first, second = (own["unseeded"] for own in found)
    assert first == second and len(set(map(tuple, first))) == 3


def test_all_hosts_go_on_after_a_step_that_failed_before_the_devices(found):
    assert found[0]["recovered"]["failure"] == "No step."
    assert found[0]["recovered"]["tokens"] == found[0]["led llama"]["tokens"]


def test_the_host_with_the_least_memory_sizes_the_pools(found):
    # Of 1 MB, the two models' halves take 0.46, and the pools a quarter of the rest. A page has 2,048 bytes.
    assert found[0]["pages"] == found[1]["pages"] == pytest.approx(0.54e6 / 4 / 2048, abs=1)


@pytest.mark.parametrize(
    ("key", "message"),
    [("different", "different requests"), ("unlike", "with the same config"), ("classifier", "runs on one host")],
)
def test_every_host_names_what_cannot_be_done(found, key, message):
    assert all(message in own[key] for own in found)


def test_only_process_0_prints_and_its_fault_is_everyones(found, folder):
    with patch("elm.cli.app.own_process"):
        assert [own["command"] for own in found] == [program.generate_command(folder), [0, ""]]
    assert [own["refused command"] for own in found] == [[2, ""], [2, ""]]
    assert "Process 0 failed: " in (folder / "host1.err").read_text()


@pytest.mark.usefixtures("found")
def test_grpo_on_two_hosts_trains_as_on_one(folder):
    program.train_grpo(folder, alone := folder / "alone")
    together = folder / "together"
    # The loss is 0 on the step that follows a rollout, and not on the next.
    assert min(logged(alone, "grad_norm")) > 0 and min(np.abs(logged(alone)[1::2])) > 1e-3
    for name in ("loss", "reward", "grad_norm"):
        np.testing.assert_allclose(logged(together, name), logged(alone, name), rtol=1e-3, atol=1e-5)
    assert (together / "samples.json").read_text() == (alone / "samples.json").read_text()
