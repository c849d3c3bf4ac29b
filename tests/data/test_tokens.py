import random

import numpy as np
import pytest
from tokenizers import pre_tokenizers

from elm.data import tokens


@pytest.mark.parametrize("prefix_space", [False, True])
def test_a_stream_gives_the_ids_of_the_whole_text(tokenizer, monkeypatch, prefix_space):
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    monkeypatch.setattr(tokens, "PIECE", 1001)
    monkeypatch.setattr(tokens, "CONTEXT", 20)
    words = ["a" * 75, "ab", " ", "\n\n", " banana", "雪", "🙂", "<|im_end|>", "123"]
    text = "".join(random.Random(0).choices(words, k=2000))
    pieces = (text[start : start + 1001] for start in range(0, len(text), 1001))
    assert np.concatenate(list(tokens.tokenize_stream(tokenizer, pieces))).tolist() == tokenizer.encode(text)
