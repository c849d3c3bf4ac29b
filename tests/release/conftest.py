import tarfile

import numpy as np
import pytest

from tests.release import cases, cases_d4f9e30


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    for path in (cases.ARCHIVE, cases_d4f9e30.ARCHIVE):
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def expected(unpacked, monkeypatch):
    monkeypatch.chdir(unpacked)
    with np.load("expected.npz") as first, np.load("d4f9e30/expected.npz") as second:
        yield {**first, **second}
