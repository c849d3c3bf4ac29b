import json
import subprocess
import sys

import pytest
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence

from elm.config.schema.model import ModelConfig
from elm.data import Chat, import_transformers
from elm.errors import CheckpointError, ConfigError
from elm.formats.tokenizer import load_tokenizer
from tests.tokenizer import write_tokenizer

HELLO = [{"role": "user", "content": " hi "}]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", "<|im_start|>user\n hi <|im_end|>\n<|im_start|>assistant\n"),
        (
            "llama3",
            "<|start_header_id|>user<|end_header_id|>\n\nhi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_named_templates_survive_saving(tokenizer_folder, tmp_path, name, expected):
    load_tokenizer(ModelConfig(name_or_path=tokenizer_folder, chat_template=name)).save_pretrained(tmp_path / "out")
    saved = load_tokenizer(ModelConfig(name_or_path=str(tmp_path / "out")))
    assert saved.decode(Chat(saved).prompt_ids(HELLO)) == expected


def test_template_file_saved_on_windows_and_another_tokenizer(tokenizer_folder, tmp_path):
    (path := tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}")
    tokenizer = load_tokenizer(ModelConfig(name_or_path="absent", tokenizer=tokenizer_folder, chat_template=str(path)))
    assert tokenizer.decode(Chat(tokenizer).prompt_ids(HELLO)) == "Q:\n hi "


def test_faults_are_named(tokenizer_folder, tmp_path):
    with pytest.raises(ConfigError, match=r"model\.chat_template chatlm"):
        load_tokenizer(ModelConfig(name_or_path=tokenizer_folder, chat_template="chatlm"))
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        load_tokenizer(ModelConfig(name_or_path=str(tmp_path)))
    (write_tokenizer(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(CheckpointError, match="cannot be loaded"):
        load_tokenizer(ModelConfig(name_or_path=str(tmp_path)))


def test_a_checkpoints_code_never_runs(tmp_path):
    folder = write_tokenizer(tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="never runs"):
        load_tokenizer(ModelConfig(name_or_path=str(folder)))
    assert not (tmp_path / "ran").exists()


def test_loading_is_quiet_and_needs_no_jax(tokenizer_folder):
    code = (
        "import sys, elm.data, elm.formats.tokenizer as t; from elm.config.schema.model import ModelConfig;"
        f"t.load_tokenizer(ModelConfig(name_or_path={tokenizer_folder!r})); print('jax' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("False\n", "")


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    import sentencepiece

    with (tmp_path / "tokenizer.model").open("wb") as file:
        lines = iter(["the cat sat on the mat", "a dog ate that hat"])
        options = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "normalization_rule_name": "identity"}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, minloglevel=2, **options)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("that cat 雪")
    tokenizer = load_tokenizer(ModelConfig(name_or_path=str(tmp_path)))
    assert tokenizer.encode("that cat 雪", add_special_tokens=False) == expected


def test_mistral_commons_tokenizer_is_never_chosen(tmp_path, monkeypatch):
    """Where that package is installed, transformers prefers it for a checkpoint with tekken.json."""
    import_transformers()
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(mistral, "resolve_mistral_format", lambda *_, **__: (True, None))
    (write_tokenizer(tmp_path) / "config.json").write_text('{"model_type": "mistral"}')
    tokenizer = load_tokenizer(ModelConfig(name_or_path=str(tmp_path)))
    assert tokenizer.decode(Chat(tokenizer).prompt_ids(HELLO)).startswith("<|im_start|>user\n hi ")


def test_the_checkpoints_own_file_decides_the_ids_and_is_exported_whole(tmp_path):
    """As in SmolLM2: the config names a class that knows nothing of the file's step for digits."""
    vocabulary = {token: at for at, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet()), "12"])}
    own = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("1", "2")]))
    own.pre_tokenizer = Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)])
    own.decoder = tokenizers.decoders.ByteLevel()
    own.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    config, ids = ModelConfig(name_or_path=str(tmp_path)), own.encode("Step 12").ids
    assert load_tokenizer(config, from_file=False).encode("Step 12") == [*ids[:-2], vocabulary["12"]]
    tokenizer = load_tokenizer(config)
    assert (tokenizer.encode("Step 12"), tokenizer.eos_token) == (ids, "<|endoftext|>")
    tokenizer.save_pretrained(tmp_path / "export")
    saved, original = (
        json.loads((folder / "tokenizer.json").read_text()) for folder in (tmp_path / "export", tmp_path)
    )
    assert all(saved[step] == original[step] for step in ("normalizer", "pre_tokenizer", "model", "decoder"))
    assert import_transformers().AutoTokenizer.from_pretrained(tmp_path / "export").encode("Step 12") == ids
