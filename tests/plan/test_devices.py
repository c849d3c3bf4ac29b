import pytest

import elm
from elm.plan.devices import gpu_share


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_cards_share_is_the_one_that_jax_would_take(monkeypatch, name):
    for text, expected in [("", 0.75), (".9", 0.9)]:
        monkeypatch.setenv(name, text)
        assert gpu_share() == expected
    monkeypatch.setenv(name, "90%")
    with pytest.raises(elm.ConfigError, match=f"{name} is '90%'"):
        gpu_share()
