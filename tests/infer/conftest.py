import jax
import numpy as np
import pytest

import elm

# Few buckets, as each is compiled, and a pool so small that a full batch is preempted.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 24}


@pytest.fixture(scope="session")
def make_engine(llama):
    def make(devices=1, inference=(), **sections):
        config = {"model": {"name_or_path": str(llama)}, "loader": {"dtype": "fp32"}, **sections}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:devices])
            return elm.build_engine({**config, "inference": SMALL | dict(inference)})

    return make


@pytest.fixture(scope="session")
def shared_engine(make_engine):
    engine = make_engine()
    engine.warm_up()
    return engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.scheduler.state.reset_prefix_cache()
    yield shared_engine
    assert not shared_engine.busy
    assert shared_engine.scheduler.state.num_free_pages == SMALL["num_pages"]


@pytest.fixture(scope="session")
def logits_of(shared_engine):
    """The training pass, with no cache, at one padded length."""
    model = shared_engine.runner.model
    return lambda ids: np.asarray(model(np.pad(ids, (0, 96 - len(ids)))[None]).logits, np.float64)[0, : len(ids)]


@pytest.fixture(scope="session")
def continuation(logits_of):
    def greedy(prompt, count, adjust=lambda logits, _: logits):
        answer = []
        for _ in range(count):
            answer.append(int(adjust(logits_of([*prompt, *answer])[-1], answer).argmax()))
        return answer

    return greedy


@pytest.fixture(scope="session")
def prompts():
    random = np.random.default_rng(0)
    return [random.integers(3, 320, length).tolist() for length in (1, 37, 8, 21, 4, 30)]
