import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from elm.convert import Fate, as_yaml, convert
from elm.load import load_config


@pytest.fixture(autouse=True)
def converted(tmp_path, monkeypatch):
    """The config that the written file loads as, with the dotted keys of each fate."""
    monkeypatch.chdir(tmp_path)

    def converted(text, info=None, name="theirs.yaml", **options):
        if info is not None:
            Path("data").mkdir(exist_ok=True)
            Path("data/dataset_info.json").write_text(json.dumps(info))
        Path(name).write_text(text, encoding="utf-8")
        run = convert(Path(name), **options)
        Path("ours.yaml").write_text(as_yaml(run), encoding="utf-8")
        keys = {fate.name.lower(): {".".join(key) for key in run.with_fate(fate)} for fate in Fate}
        return SimpleNamespace(**dict(load_config("ours.yaml")), **keys, text=as_yaml(run), notes=str(run.differences))

    return converted
