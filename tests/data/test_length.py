"""`max_length: auto`."""

import pytest

from elm.config.schema.data import DataConfig
from elm.data import Chat, perplexity_windows
from elm.data.encoders import prompt_encoder
from elm.data.preferences import PAIRS
from elm.errors import DataError
from elm.tasks.sequence_classification import LABELLED

SHORT = {"prompt": "Q", "completion": "A"}
LONG = {"prompt": "~" * 1100, "completion": "^" * 300}


def length_of(tokenizer, prompt, reply):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return len(tokenizer.apply_chat_template(turns, return_dict=False))


@pytest.mark.parametrize("packing", [False, True])
def test_the_longest_row_is_kept_whole_and_tokenized_once(load, texts, tokenizer, tmp_path, packing):
    batches = load([SHORT, LONG], packing=packing).train
    assert 1408 < length_of(tokenizer, *LONG.values()) <= batches.max_length == 1536
    assert sorted(texts(batches, trained=True)) == ["A<|im_end|>", "^" * 300 + "<|im_end|>"]
    assert (batches.summary.cut, batches.summary.dropped) == (0, 0)
    # A run resumes with the number.
    assert load([SHORT, LONG], packing=packing, max_length=1536).train.fingerprint == batches.fingerprint
    assert sum(entry.is_dir() for entry in (tmp_path / "cache/tokens").iterdir()) == 1


def test_only_a_length_that_was_set_cuts_or_drops(load):
    load([SHORT, LONG])
    assert load([SHORT, LONG], max_length=1200).train.summary.cut == 1
    assert load([SHORT, LONG], max_length=1024).train.summary.dropped == 1


def test_pairs_and_prompts_with_room_for_their_answers_fit(load):
    pairs = load([{"prompt": "~" * 1100, "chosen": "a", "rejected": "^" * 200}], encoder=PAIRS).train
    assert (pairs.max_length, pairs.summary.examples, pairs.summary.cut) == (1408, 1, 0)
    assert load([{"prompt": "~" * 900}], encoder=prompt_encoder(256, ())).train.max_length == 1280


def test_plain_text_does_not_raise_the_length_and_fills_its_windows(load):
    document = {"text": "~" * 5000}
    alone, mixed = load([document]).train, load([document, LONG]).train
    assert (alone.max_length, alone.summary.examples, alone.summary.tokens) == (1024, 5, 5001)
    assert (mixed.max_length, mixed.summary.examples) == (1536, 5)


def test_a_row_beyond_the_models_positions_is_refused_unless_the_model_only_reads_it(load, tokenizer):
    chat, needed = Chat(tokenizer, max_positions=1300), length_of(tokenizer, *LONG.values())
    with pytest.raises(DataError, match=rf"row 2: This row needs {needed:,} tokens.*trainer.max_length=1300"):
        load([SHORT, LONG], chat=chat)
    assert load([SHORT], chat=Chat(tokenizer, max_positions=100)).train.max_length == 100
    labelled = load([{"text": "~" * 1400, "label": "a"}], chat=chat, encoder=LABELLED).train
    assert (labelled.max_length, labelled.summary.cut) == (1300, 1)


def test_perplexity_keeps_chats_whole_and_text_in_windows_of_512(tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt,completion\n{LONG['prompt']},{LONG['completion']}\n")
    (tmp_path / "a.txt").write_text("~" * 2000)
    chats, text = (
        perplexity_windows(DataConfig(eval=str(tmp_path / name)), Chat(tokenizer), None) for name in ("a.csv", "a.txt")
    )
    assert (chats.summary.trained_tokens, chats.summary.cut) == (301, 0)
    assert (text.max_length, text.summary.examples) == (512, 3)
