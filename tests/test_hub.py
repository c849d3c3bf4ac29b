"""A hub that is busy or out of reach, and a cache that has only some of a repository."""

import shutil

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from elm.errors import CheckpointError
from elm.hub import Repository
from tests.fake_hub import serving_hub

NAME = "someone/embedder"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (files := tmp_path / "files").mkdir()
    (files / "config.json").write_text('{"a": 1}')
    (files / "modules.json").write_text('[{"type": "Pooling"}]')
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(NAME, files)
        yield hub


@pytest.fixture(params=[429, 503, "offline"])
def lose_hub(request, hub, monkeypatch):
    if request.param == "offline":
        return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda: setattr(hub, "status", request.param)


def test_what_was_used_once_is_used_without_the_hub(lose_hub):
    def read():
        repository = Repository(NAME)
        return [repository.read_optional_json(f"{name}.json") for name in ("config", "modules", "generation_config")]

    assert read() == [{"a": 1}, [{"type": "Pooling"}], {}]
    lose_hub()
    assert read() == [{"a": 1}, [{"type": "Pooling"}], {}]


def test_a_listed_file_that_is_not_cached_is_not_taken_for_absent(lose_hub):
    assert "modules.json" in Repository(NAME).files
    lose_hub()
    with pytest.raises(CheckpointError, match="not cached"):
        Repository(NAME).read_optional_json("modules.json")


def test_in_another_tools_cache_only_a_file_that_it_found_absent_is(lose_hub):
    hf_hub_download(NAME, "config.json")
    with pytest.raises(EntryNotFoundError):
        hf_hub_download(NAME, "generation_config.json")
    lose_hub()
    repository = Repository(NAME)
    assert (repository.read_json("config.json"), repository.read_optional_json("generation_config.json")) == (
        {"a": 1},
        {},
    )
    with pytest.raises(CheckpointError, match=r"partly cached.* modules\.json"):
        repository.read_optional_json("modules.json")


def test_one_that_is_not_cached_is_not_called_misspelt(lose_hub, tmp_path):
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    lose_hub()
    with pytest.raises(CheckpointError, match=r"is not cached, and the hub is (busy|out of reach)"):
        Repository(NAME).read_json("config.json")
