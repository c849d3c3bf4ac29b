import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.cli import main
from elm.formats.checkpoint import open_checkpoint
from elm.formats.hf.export import all_stop_ids, export_model
from elm.formats.tokenizer import load_tokenizer
from elm.tasks import describe
from tests.checkpoints import write_llama, write_mistral3
from tests.training_runs import assert_same_tensors, model_of, tensors

pytestmark = pytest.mark.usefixtures("one_device", "no_read_back")


def test_the_top_level_wins_over_the_text_config(tmp_path):
    plain = describe(open_checkpoint(str(write_mistral3(tmp_path))))
    assert (plain.task.name, plain.spec.head.tied, all_stop_ids(plain, ())) == ("causal-lm", False, [2])
    changed = describe(open_checkpoint(str(write_mistral3(tmp_path, tie_word_embeddings=True, eos_token_id=[1, 7]))))
    assert (changed.spec.head.tied, all_stop_ids(changed, ())) == (True, [1, 7])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text_config": None}, "mistral3 model with no text_config"),
        ({"text_config": {"model_type": "gpt2"}}, r'"gpt2". Inside mistral3, elm supports ministral3, mistral'),
        ({"model_type": "gemma3", "text_config": {"final_logit_softcapping": 3.0}}, "sets final_logit_softcapping"),
    ],
)
def test_a_text_config_that_elm_cannot_compute_is_refused(changes, message, tmp_path):
    with pytest.raises(elm.CheckpointError, match=message):
        describe(open_checkpoint(str(write_mistral3(tmp_path, **changes))))


@pytest.mark.parametrize("name", ["audio_tower.proj.weight", "model.language_model.norm.weight"])
def test_an_unknown_tower_or_a_second_spelling_of_a_tensor_is_refused(name, tmp_path):
    save_file(tensors(write_mistral3(tmp_path)) | {name: np.ones(64, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(elm.CheckpointError, match="has no place for"):
        model_of(tmp_path)


def test_an_export_says_at_both_levels_that_a_stored_head_is_not_tied(tmp_path):
    folder = write_mistral3(tmp_path / "model", tie_word_embeddings=True)
    export_model(model_of(folder), None, tmp_path / "out")
    assert_same_tensors(tmp_path / "out", folder)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    folder = write_mistral3(tmp_path)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    assert load_tokenizer(elm.load_config(str(folder)).model).chat_template == "{{ messages[0].content }}!"


def test_gguf_holds_the_text_model(tmp_path):
    files = []
    for folder in write_mistral3(tmp_path / "wrapped"), write_llama(tmp_path / "plain"):
        assert main(["export", str(folder), "--out", f"{folder}.gguf"]) == 0
        files.append({tensor.name: tensor.data for tensor in gguf.GGUFReader(f"{folder}.gguf").tensors})
    np.testing.assert_equal(*files)
