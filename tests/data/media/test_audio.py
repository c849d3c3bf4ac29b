import io

import av
import numpy as np
import pytest

from elm.config import SourceConfig
from elm.data import import_transformers
from elm.data.media.audio import decode_audio, read_audio
from elm.data.media.speech import Spectrograms
from elm.data.sources import open_source
from elm.errors import DataError
from elm.hub import Repository
from tests.speech import melody, write_wav, write_whisper


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(rate) / rate).astype(np.float32)


def decoded(value, folder=None):
    return decode_audio(read_audio(value, folder), 16000)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [("wav", "pcm_u8", 8000), ("mp3", "mp3", 44100), ("flac", "flac", 96000), ("m4a", "aac", 48000)],
)
def test_a_stereo_file_becomes_the_mean_of_its_channels(suffix, codec, rate, tmp_path):
    with av.open(tmp_path / f"a.{suffix}", "w") as file:
        stream = file.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([0.6 * tone(rate), 0.2 * tone(rate)]), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    samples = decoded(f"a.{suffix}", tmp_path)
    assert len(samples) == pytest.approx(16000, abs=400)
    assert np.abs(samples[2000:14000] - 0.4 * tone(16000)[2000:14000]).mean() < 0.02


def test_a_title_in_latin_1_does_no_harm(tmp_path):
    write_wav(tmp_path / "a.wav", melody(1))
    plain = (tmp_path / "a.wav").read_bytes()
    tagged = plain.replace(b"data", b"LIST\x12\0\0\0INFOINAM\x06\0\0\0caf\xe9!\0data", 1)
    np.testing.assert_array_equal(decoded(tagged), decoded(plain))


def test_decoded_samples_pass_unchanged():
    np.testing.assert_array_equal(decoded({"array": tone(16000), "sampling_rate": 16000}), tone(16000))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone.wav", "does not exist"),
        (b"", "not an audio file"),
        (b"RIFF" + bytes(100), "not an audio file"),
        (b"ffconcat version 1.0\nfile real.wav\n", "not an audio file"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nreal.wav\n#EXT-X-ENDLIST\n", "not an audio file"),
        (np.zeros(9), "no rate"),
        ({"array": np.zeros(9, int), "sampling_rate": 8000}, "floats"),
        ({"array": np.full(9, np.nan), "sampling_rate": 16000}, "NaN"),
        ({"array": np.zeros(0), "sampling_rate": 16000}, "no audio"),
        ({"array": np.zeros(31 * 60 * 10), "sampling_rate": 10}, "limit of 30 minutes"),
    ],
)
def test_what_is_not_usable_audio_is_refused(value, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "real.wav", melody(1))
    with pytest.raises(DataError, match=message):
        decoded(value, tmp_path)


@pytest.mark.parametrize("seconds", [0.001, 0.7, 1.97, 2, 3.33])
def test_skipping_the_silence_leaves_the_extractors_features(seconds, tmp_path):
    extractor = import_transformers().WhisperFeatureExtractor.from_pretrained(write_whisper(tmp_path))
    samples, whole = melody(seconds), {"truncation": False, "padding": "longest"} if seconds > 2 else {}
    expected = extractor(samples, sampling_rate=16000, return_tensors="np", **whole).input_features[0]
    np.testing.assert_allclose(Spectrograms(Repository(str(tmp_path)), 16, 200)(samples), expected, atol=1e-6)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_num_rows_leaves_an_audio_column_encoded(is_streamed, tmp_path, monkeypatch):
    import datasets

    write_wav(tmp_path / "a.wav", melody(1))
    wav = (tmp_path / "a.wav").read_bytes()
    dataset = datasets.Dataset.from_list([{"audio": {"bytes": wav, "path": None}}] * 3)
    dataset = dataset.cast_column("audio", datasets.Audio())
    if is_streamed:
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset.to_iterable_dataset())
    else:
        dataset.save_to_disk(tmp_path / "saved")
    config = SourceConfig(path="org/speech" if is_streamed else str(tmp_path / "saved"), num_rows=2)
    assert [read_audio(row["audio"], None).read() for _, row in open_source(config, {}, "train").rows()] == [wav] * 2


def encoded(suffix, codec, rate=16000, seconds=4, **options):
    file = io.BytesIO()
    samples = np.random.default_rng(0).uniform(-0.3, 0.3, (1, rate * seconds)).astype(np.float32)
    with av.open(file, "w", suffix, options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("mp3", "mp3"),
        ("ogg", "libopus"),
        ("ogg", "flac"),
        ("flac", "flac"),
        ("webm", "libopus"),
        ("aiff", "pcm_s16be"),
    ],
)
def test_a_file_that_was_cut_in_half_is_refused(suffix, codec):
    whole = encoded(suffix, codec)
    assert len(decoded(whole)) == pytest.approx(64000, abs=600)  # Some versions of FFmpeg keep the MP3 decoder's delay.
    with pytest.raises(DataError, match=r"is cut short|is broken"):
        decoded(whole[: len(whole) // 2])


def test_a_cover_image_neither_hides_a_cut_nor_breaks_a_join():
    cover = np.random.default_rng(0).bytes(30_000)
    tag = b"ID3\3\0\0" + bytes(len(cover) >> shift & 127 for shift in (21, 14, 7, 0)) + cover
    whole = encoded("mp3", "mp3")
    frames = whole[whole.index(b"\xff") :]
    assert len(decoded(2 * (tag + frames))) == pytest.approx(128000, abs=4000)
    with pytest.raises(DataError, match="is cut short"):
        decoded(tag + frames[: len(frames) // 2])


def test_a_wav_that_was_written_to_a_pipe_is_read():
    whole = encoded("wav", "pcm_s16le")
    at = whole.index(b"data") + 4
    np.testing.assert_array_equal(decoded(whole[:at] + b"\xff" * 4 + whole[at + 4 :]), decoded(whole))


@pytest.mark.parametrize("zeros", [7, 1000, 100_000])
def test_an_mp3_with_trailing_zeros_is_read(zeros):
    whole = encoded("mp3", "mp3")
    samples = decoded(whole + bytes(zeros))
    assert len(samples) == pytest.approx(64000, abs=1800)
    np.testing.assert_array_equal(samples[:60000], decoded(whole)[:60000])


@pytest.mark.parametrize("rate", [16000, 44100])
def test_two_mp3_files_that_were_joined_are_read_whole(rate):
    assert len(decoded(encoded("mp3", "mp3") + encoded("mp3", "mp3", rate, 2))) == pytest.approx(96000, abs=4000)
