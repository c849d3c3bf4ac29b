"""Sound files into mono samples at a model's rate."""

import io
import struct
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from elm.data.audio_headers import is_truncated, without_inner_tags
from elm.data.media import Media, read_media
from elm.errors import DataError

MAX_MINUTES = 30
# FFmpeg also reads playlists and scripts, which name other files and hosts. It gets these containers, and no protocol.
_ONLY_SOUND = {"format_whitelist": "wav,mp3,flac,mov,ogg,matroska,aac,aiff", "protocol_whitelist": "none"}
_MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS")
_FORMATS = "WAV, MP3, FLAC, M4A, Ogg, WebM, AAC and AIFF"


def read_audio(value: Any, folder: Path | None, name: str = "audio") -> Media:
    """What `read_media` takes, or decoded samples as `{"array": ..., "sampling_rate": ...}`."""
    if isinstance(value, Mapping) and value.get("array") is not None:
        return Media(name, _as_wav(value["array"], value.get("sampling_rate"), name))
    if isinstance(value, np.ndarray):
        raise DataError(f'{name} is an array with no rate. Give {{"array": samples, "sampling_rate": rate}}.')
    return read_media(value, name, folder)


def decode_audio(media: Media, rate: int) -> np.ndarray:
    """fp32 samples, the mean of the channels."""
    import av

    # Before version 19, PyAV by default fails on a tag that is not UTF-8.
    options: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    data = without_inner_tags(media.read())
    try:
        with av.open(io.BytesIO(data), "r", container_options=_ONLY_SOUND, **options) as container:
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
        raise DataError(f"{media.name} is broken, or is no sound file: {cause}. elm reads {_FORMATS}.") from error
    if not parts:
        raise DataError(f"{media.name} holds no sound.")
    samples = np.concatenate(parts)
    if not np.isfinite(samples).all():
        raise DataError(f"{media.name} has samples that are NaN or infinite.")
    return samples


def _resampled(media: Media, container: Any, rate: int, times: list[float]) -> Iterator[Any]:
    """`times` gets the start and the end of each frame."""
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


def _frames(container: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(audio=0):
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


def _as_wav(array: Any, rate: Any, name: str) -> bytes:
    """With fp32 samples, so that nothing is lost."""
    samples = np.asarray(array)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise DataError(f"{name}.array must be one channel of floats, and is {samples.dtype} {list(samples.shape)}.")
    if not isinstance(rate, int | np.integer) or not 0 < rate < 2**24:
        raise DataError(f"{name}.sampling_rate must be a whole number of samples a second, and is {rate!r:.40}.")
    data = samples.astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    return (
        struct.pack("<4sI4s", b"RIFF", 36 + len(data), b"WAVE") + form + struct.pack("<4sI", b"data", len(data)) + data
    )
