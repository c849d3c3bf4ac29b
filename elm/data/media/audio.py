"""Decoding audio files into mono samples at a model's sampling rate."""

import io
import re
import struct
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from elm.data.media import Media, read_media
from elm.errors import DataError

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

# A recorder that writes to a pipe cannot know the size, and gives one of about 2 or 4 GiB.
_UNKNOWN_SIZE = 0x7F000000
# Encoders add and trim up to a few frames at each end.
_SLACK_SECONDS = 0.2
_END_OF_STREAM = 4
_XING_COUNTS = 0b11
_ID3 = re.compile(rb"ID3[\x02-\x04]\x00[\x00-\xf0][\x00-\x7f]{4}")

MAX_MINUTES = 30
# FFmpeg also reads playlists and scripts, which name other files and hosts. It gets these containers, and no protocol.
_AUDIO_ONLY = {"format_whitelist": "wav,mp3,flac,mov,ogg,matroska,aac,aiff", "protocol_whitelist": "none"}
_MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS")
_FORMATS = "WAV, MP3, FLAC, M4A, Ogg, WebM, AAC and AIFF"


def is_truncated(data: bytes, container: "InputContainer", seconds: float) -> bool:
    """Whether the header promises more than the decoded `seconds`. Raw AAC and plain MP3 state no length."""
    kind, stream = container.format.name.partition(",")[0], container.streams.audio[0]
    if kind == "wav":
        return _lacks_wav_samples(data)
    if kind == "ogg":
        return _lacks_last_ogg_page(data)
    if kind == "mp3":
        return _lacks_mp3_frames(data)
    if kind == "aac":
        return False
    if stream.duration is not None and stream.time_base is not None:
        stated = float(stream.duration * stream.time_base)
    else:  # The container's length is that of its longest track, from time 0.
        stated = ((container.duration or 0) - (container.start_time or 0)) / 1e6 if len(container.streams) == 1 else 0
    return seconds < stated - _SLACK_SECONDS


def without_inner_tags(data: bytes) -> bytes:
    """Remove ID3 tags between joined MP3 files. FFmpeg would try to decode them, cover image included."""
    if not data.startswith((b"ID3", b"\xff")):
        return data
    parts, kept = [], 0
    for tag in _ID3.finditer(data, _id3_size(data, 0) if data.startswith(b"ID3") else 0):
        end = tag.start() + _id3_size(data, tag.start())
        if tag.start() >= kept and data.startswith(b"\xff", end):  # A real tag is followed by a frame.
            parts.append(data[kept : tag.start()])
            kept = end
    return b"".join([*parts, data[kept:]])


def _id3_size(data: bytes, offset: int) -> int:
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(data[offset + 6 : offset + 10])))


def _lacks_wav_samples(data: bytes) -> bool:
    if data.startswith(b"RF64") and data.startswith(b"ds64", 12):
        return len(data) < int.from_bytes(data[28:36], "little")
    offset = 12
    while data.startswith(b"RIFF") and offset + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, offset)
        if name == b"data":
            # Some writers count the header in the size.
            return len(data) < size < _UNKNOWN_SIZE
        offset += 8 + size + size % 2
    return False


def _lacks_last_ogg_page(data: bytes) -> bool:
    offset, flags = 0, _END_OF_STREAM
    while data.startswith(b"OggS", offset) and offset + 27 <= len(data):
        flags, segments = data[offset + 5], data[offset + 26]
        offset += 27 + segments + sum(data[offset + 27 : offset + 27 + segments])
    return offset > len(data) or not flags & _END_OF_STREAM


def _lacks_mp3_frames(data: bytes) -> bool:
    """The first frame, after any ID3 tag, may give the count of all frames' bytes."""
    start = _id3_size(data, 0) if data.startswith(b"ID3") else 0
    tag_start = max(data.find(tag, start, start + 64) for tag in (b"Xing", b"Info", b"VBRI"))
    is_vbri, flags = data.startswith(b"VBRI", tag_start), int.from_bytes(data[tag_start + 4 : tag_start + 8])
    if tag_start < 0 or not (is_vbri or flags & _XING_COUNTS == _XING_COUNTS):
        return False
    place = tag_start + (10 if is_vbri else 12)
    # Some encoders count tags too, which may since have been removed.
    return len(data) - start < 0.95 * int.from_bytes(data[place : place + 4])


def read_audio(value: object, folder: Path | None, name: str = "audio") -> Media:
    """Read anything that `read_media` does, or decoded samples as `{"array": ..., "sampling_rate": ...}`."""
    if isinstance(value, Mapping) and value.get("array") is not None:
        return Media(name, _as_wav(value["array"], value.get("sampling_rate"), name))
    if isinstance(value, np.ndarray):
        raise DataError(f'{name} is an array with no rate. Give {{"array": samples, "sampling_rate": rate}}.')
    return read_media(value, name, folder)


def decode_audio(media: Media, rate: int) -> np.ndarray:
    """Return fp32 samples, averaged over the channels."""
    import av

    # Before version 19, PyAV by default fails on a tag that is not UTF-8.
    options: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    data = without_inner_tags(media.read())
    try:
        with av.open(io.BytesIO(data), "r", container_options=_AUDIO_ONLY, **options) as container:
            if not container.streams.audio:
                raise DataError(f"{media.name} has no audio track.")
            _check_length(media, (container.duration or 0) / av.time_base)
            times: list[float] = []
            parts = [frame.to_ndarray().mean(0) for frame in _resampled(media, container, rate, times)]
            # A recording that was paused spans more time than its samples fill.
            span = max(sum(map(len, parts)) / rate, max(times, default=0) - min(times, default=0))
            if parts and is_truncated(data, container, span):
                raise DataError(f"{media.name} is cut short: it holds less audio than its header says. Copy it again.")
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{media.name} is broken, or is not an audio file: {cause}. elm reads {_FORMATS}.") from error
    if not parts:
        raise DataError(f"{media.name} holds no audio.")
    samples = np.concatenate(parts)
    if not np.isfinite(samples).all():
        raise DataError(f"{media.name} has samples that are NaN or infinite.")
    return samples


def _resampled(media: Media, container: "InputContainer", rate: int, times: list[float]) -> Iterator["AudioFrame"]:
    """Yield resampled frames, and append each frame's start and end to `times`."""
    import av

    seconds = 0.0
    # Files that were joined may differ in their rate and channels.
    for _, frames in groupby(_frames(container), lambda frame: (frame.sample_rate, frame.layout.name)):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in frames:
            seconds += (length := frame.samples / frame.sample_rate)
            times += [] if frame.time is None else [frame.time, frame.time + length]
            _check_length(media, seconds)  # A header need not give the length, or the true one.
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Padding, and the tags between joined MP3 files, reach the decoder as packets.
            is_filler = bytes(packet).lstrip(b"\0").startswith(_MP3_TAGS) or not any(bytes(packet))
            if container.format.name != "mp3" or not is_filler:
                raise


def _check_length(media: Media, seconds: float) -> None:
    if seconds > 60 * MAX_MINUTES:
        raise DataError(f"{media.name} is longer than the limit of {MAX_MINUTES} minutes. Cut it into parts.")


def _as_wav(array: object, rate: object, name: str) -> bytes:
    """Encode samples as an fp32 WAV file, which loses nothing."""
    samples = np.asarray(array)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise DataError(f"{name}.array must be one channel of floats, and is {samples.dtype} {list(samples.shape)}.")
    if not isinstance(rate, int | np.integer) or not 0 < rate < 2**24:
        raise DataError(f"{name}.sampling_rate must be a whole number of samples a second, and is {rate!r:.40}.")
    data = samples.astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    header = struct.pack("<4sI4s", b"RIFF", 36 + len(data), b"WAVE") + form
    return header + struct.pack("<4sI", b"data", len(data)) + data
