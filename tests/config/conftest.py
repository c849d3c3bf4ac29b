from pathlib import Path

import pytest

from elm.errors import ConfigError
from elm.load import load_config


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load():
    """Load `sft.yaml`, made of `text` and, after it, a model section unless it has one."""

    def load(text="", *overrides):
        model = "" if "name_or_p" in text else "\nmodel: {name_or_path: org/model}\n"
        Path("sft.yaml").write_text(text + model, encoding="utf-8")
        return load_config("sft.yaml", *overrides)

    return load


@pytest.fixture
def errors(load):
    def errors(text="", *overrides):
        with pytest.raises(ConfigError) as caught:
            load(text, *overrides)
        return str(caught.value)

    return errors
