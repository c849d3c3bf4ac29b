import pytest

from elm.config.schema.data import DataConfig
from elm.config.schema.model import ModelConfig
from elm.config.schema.trainer import TrainerConfig
from elm.console import notice_once
from elm.data import SFT, Chat, load_datasets
from elm.formats.tokenizer import load_tokenizer
from tests.tokenizer import write_tokenizer


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ELM_CACHE", str(tmp_path / "cache"))
    notice_once.cache_clear()


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return str(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def tokenizer(tokenizer_folder):
    return load_tokenizer(ModelConfig(name_or_path=tokenizer_folder))


@pytest.fixture
def tokenizer_with_bos(tokenizer):
    from tokenizers.processors import TemplateProcessing

    tokenizer.bos_token = "<|endoftext|>"
    processor = TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


@pytest.fixture
def load(tokenizer):
    """Datasets from a list of rows, or from what `data.train` takes. Unpacked and in order, unless told otherwise."""

    def load(train, *, eval=None, columns=None, encoder=SFT, chat=None, **trainer):
        in_memory = not isinstance(train, str | tuple)
        data = DataConfig(train=None if in_memory else train, eval=eval, columns=columns or {})
        trainer = TrainerConfig(**{"packing": False, "shuffle_train_dataset": False, **trainer})
        return load_datasets(data, trainer, chat or Chat(tokenizer), encoder, train_rows=train if in_memory else None)

    return load


@pytest.fixture
def texts(tokenizer):
    """The text of each segment in some batches, or of its trained tokens alone."""

    def texts(batches, trained=False):
        return [
            tokenizer.decode(ids[(segments == segment) & (mask | (not trained))])
            for batch in batches
            for ids, segments, mask in zip(batch["input_ids"], batch["segment_ids"], batch["trained"], strict=True)
            for segment in range(1, segments.max() + 1)
        ]

    return texts
