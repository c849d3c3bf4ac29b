import itertools

import pytest
from safetensors.numpy import load_file

import elm
from tests.checkpoints import write_llama


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for seed, name in enumerate(("base", "a", "b")):
        write_llama(folder / name, seed, num_hidden_layers=3)
    return folder


@pytest.fixture
def weights(inputs):
    return [load_file(inputs / name / "model.safetensors") for name in ("base", "a", "b")]


@pytest.fixture
def merge(inputs, tmp_path, monkeypatch):
    """From a merge file's text to the result's tensors. The last result's folder is `merge.folder`."""
    monkeypatch.chdir(inputs)
    numbers = itertools.count()

    def run(text, *overrides, **options):
        (tmp_path / "merge.yaml").write_text(text)
        run.folder = elm.merge(tmp_path / "merge.yaml", tmp_path / f"out{next(numbers)}", *overrides, **options)
        return load_file(run.folder / "model.safetensors")

    return run
