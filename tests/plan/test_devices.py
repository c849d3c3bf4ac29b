import pytest

import elm
from elm.plan.devices import gpus

GIB = 2**30


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_cards_share_is_the_one_that_a_run_would_take(monkeypatch, name):
    for text, expected in [("", 0.9), (".5", 0.5)]:
        monkeypatch.setenv(name, text)
        assert gpus("24gb", 0).memory == int(expected * 24 * GIB)
    monkeypatch.setenv(name, "90%")
    with pytest.raises(elm.ConfigError, match=f"{name} is '90%'"):
        gpus("24gb", 0)
