import shutil

import huggingface_hub
import numpy as np
import pytest
from gguf import GGMLQuantizationType

import elm
from elm.errors import CheckpointError
from elm.formats.checkpoint import open_checkpoint
from elm.formats.gguf.source import StoredBytes
from elm.formats.source import fingerprint
from elm.tasks import describe
from tests.gguf_files import exported, rewritten

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def file(llama, tmp_path_factory):
    return exported(llama, tmp_path_factory.mktemp("gguf") / "m.gguf")


def content(name):
    repository = open_checkpoint(str(name))
    return repository.read_json("config.json"), fingerprint(StoredBytes(repository))


def test_it_describes_the_model_that_its_folder_does(file, llama):
    assert describe(open_checkpoint(str(file))).spec == describe(open_checkpoint(str(llama))).spec


def test_parts_and_another_alignment_hold_the_same(file, tmp_path):
    rewritten(file, tmp_path / "m.gguf", split_max_tensors=8)
    first, *_, last = sorted(tmp_path.iterdir())
    assert content(first) == content(last) == content(file)
    assert content(rewritten(file, tmp_path / "A model.GGUF", {"general.alignment": 256})) == content(file)
    with pytest.raises(CheckpointError, match="is one of 3 parts"):
        content(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(first, tmp_path / "lone-00001-of-00003.gguf")
    with pytest.raises(CheckpointError, match=r"lone-00002-of-00003\.gguf cannot be read"):
        content(tmp_path / "lone-00001-of-00003.gguf")


def test_a_file_on_the_hub_is_named_after_its_repository(file, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "resolve_revision", lambda *_, **__: huggingface_hub.ResolvedRevision("commit")
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names, **_: asked.append(names) or file)
    assert content("owner/model-GGUF/q4/m.gguf") == content(file)
    assert asked == [("owner/model-GGUF", "q4/m.gguf")]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture is mamba"),
        ({"general.type": "adapter"}, "of the type adapter"),
        ({"llama.block_count": None}, "lacks the key llama.block_count"),
        ({"llama.block_count": 10**6}, "from 1 to 1024"),
        ({"llama.attention.head_count": "four"}, "is damaged"),
        ({"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias to 8.0, which elm does not compute"),
        ({"llama.rope.dimension_count": 8}, "dimension_count to 8"),
        ({"llama.rope.scaling.type": "dynamic"}, "rope scaling is dynamic"),
        ({"llama.expert_shared_feed_forward_length": 64}, "expert_shared_feed_forward_length to 64"),
    ],
)
def test_keys_that_elm_cannot_follow_are_named(file, tmp_path, keys, cause):
    with pytest.raises(CheckpointError, match=cause):
        content(rewritten(file, tmp_path / "m.gguf", keys))


def test_a_shared_expert_of_size_0_is_no_shared_expert(file, tmp_path):
    changed = rewritten(file, tmp_path / "m.gguf", {"llama.expert_shared_feed_forward_length": 0})
    assert content(changed) == content(file)


def test_rope_factors_beside_a_scaling_are_not_dropped(file, tmp_path):
    def add_factors(tensors):
        tensors["rope_freqs.weight"] = np.full(8, 3, np.float32), GGMLQuantizationType.F32

    with pytest.raises(CheckpointError, match="both linear rope scaling and a tensor"):
        content(rewritten(file, tmp_path / "m.gguf", {"llama.rope.scaling.factor": 2.0}, add_factors))


def test_another_tokenizer_can_stand_in_for_one_that_is_unknown(file, llama, tmp_path):
    changed = rewritten(file, tmp_path / "m.gguf", {"tokenizer.ggml.pre": "viking"})
    with pytest.raises(CheckpointError, match=r"'viking'.*model\.tokenizer"):
        elm.build_tokenizer(changed)
    assert len(elm.build_tokenizer(elm.load_config(str(changed), f"model.tokenizer={llama}"))) == 320


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[:-40], "cut short"),
        (lambda whole: whole[:900], "cut short"),
        (lambda _: b"", "cut short"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda _: b"<!DOCTYPE html>", "of another kind"),
        (lambda whole: whole[:4] + whole[7:3:-1] + whole[8:], "little-endian"),
    ],
)
def test_a_damaged_file_is_named(file, tmp_path, damage, cause):
    (tmp_path / "m.gguf").write_bytes(damage(file.read_bytes()))
    with pytest.raises(CheckpointError, match=cause):
        content(tmp_path / "m.gguf")


def test_any_changed_byte_of_the_header_is_read_or_named(file, tmp_path):
    whole, random, refused = file.read_bytes(), np.random.default_rng(0), 0
    end = min(each.offset for each in open_checkpoint(str(file)).container.tensors.values())
    for trial, at in enumerate([*random.integers(0, 700, 30), *random.integers(end - 1200, end, 30)]):
        (changed := tmp_path / f"{trial}.gguf").write_bytes(whole[:at] + random.bytes(1) + whole[at + 1 :])
        try:
            content(changed)
        except CheckpointError:
            refused += 1
    assert refused > 20


def test_a_missing_file_and_a_folder_of_files_say_how_to_name_one(file, tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        content(tmp_path / "none.gguf")
    with pytest.raises(CheckpointError, match="If it holds GGUF files, name one"):
        content(file.parent)


def test_its_header_is_parsed_once_until_the_file_changes(file, tmp_path):
    path = str(shutil.copy(file, tmp_path / "m.gguf"))
    container = open_checkpoint(path).container
    assert open_checkpoint(path).container is container
    shutil.copy(rewritten(file, tmp_path / "other.gguf", {"general.alignment": 256}), path)
    assert open_checkpoint(path).container.keys["general.alignment"] == 256


def test_it_is_refused_as_an_adapter(file, llama):
    with pytest.raises(CheckpointError, match=r"is a GGUF file, which has no adapter_config\.json"):
        elm.build_model({"model": {"name_or_path": str(llama), "adapter": str(file)}})
