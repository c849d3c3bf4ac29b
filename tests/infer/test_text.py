import numpy as np
from tokenizers import Tokenizer, decoders, models

from elm.infer.requests.detokenizer import TextStream


def decode(ids):
    return bytes(ids).decode(errors="replace")


def pieces(ids, stops=(), context=(), decode=decode):
    stream, sent = TextStream(decode, context, stops), []
    for token in ids:
        sent.append(stream.add(token))
        if stream.stopped:
            break
    return [*sent, stream.flush()]


def test_characters_are_sent_whole():
    assert pieces("é🙂".encode()) == ["", "é", "", "", "", "🙂", ""]
    assert "".join(pieces("a🙂".encode()[:-1])) == "a"
    assert "".join(pieces("🙂".encode()[2:], context="a🙂".encode()[:3])) == "🙂"


def test_any_bytes_join_to_their_decoding():
    for ids in np.random.default_rng(0).integers(100, 245, (200, 30)).tolist():
        assert "".join(pieces(ids)) == decode(ids).rstrip("\ufffd")


def test_no_part_of_a_stop_string_is_sent_and_the_rest_is_flushed():
    random = np.random.default_rng(0)
    for _ in range(300):
        text, stop = ("".join(random.choice(list("abé"), size)) for size in (20, 3))
        assert "".join(pieces(text.encode(), [stop, "never"])) == text.partition(stop)[0]


def test_the_prompt_keeps_the_space_that_sentencepiece_would_drop():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(pieces([1, 0], context=[0], decode=tokenizer.decode)) == " two one"
    assert "".join(pieces([1, 0], decode=tokenizer.decode)) == "two one"


def test_a_prompt_that_ends_in_fallback_bytes_is_continued_cleanly():
    tokenizer = Tokenizer(models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)} | {"word": 256}))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    for prompt in ("😀😀", "é😀€😀", "😀😀😀"):
        assert "".join(pieces([256], context=prompt.encode(), decode=tokenizer.decode)) == "word"
        ids = [*f"{prompt}🙂".encode(), 256]
        for cut in range(-5, -1):
            assert "".join(pieces(ids[cut:], context=ids[:cut], decode=tokenizer.decode)) == "🙂word"
