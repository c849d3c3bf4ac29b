"""Whether an audio file holds all that its headers announce. FFmpeg decodes a truncated one without complaint."""

import re
import struct
from typing import Any

# A recorder that writes to a pipe cannot know the size, and gives one of about 2 or 4 GiB.
_UNKNOWN_SIZE = 0x7F000000
# Encoders add and trim up to a few frames at each end.
_SLACK_SECONDS = 0.2
_END_OF_STREAM = 4
_XING_COUNTS = 0b11
_ID3 = re.compile(rb"ID3[\x02-\x04]\x00[\x00-\xf0][\x00-\x7f]{4}")


def is_truncated(data: bytes, container: Any, seconds: float) -> bool:
    """The frames of PyAV's `container` span `seconds`. Raw AAC, and MP3 with no Xing or VBRI, state no length."""
    kind, stream = container.format.name.partition(",")[0], container.streams.audio[0]
    if kind == "wav":
        return _lacks_wav_samples(data)
    if kind == "ogg":
        return _lacks_last_ogg_page(data)
    if kind == "mp3":
        return _lacks_mp3_frames(data)
    if kind == "aac":
        return False
    if stream.duration is not None:
        stated = float(stream.duration * stream.time_base)
    else:  # The container's length is that of its longest track, from time 0.
        stated = ((container.duration or 0) - (container.start_time or 0)) / 1e6 if len(container.streams) == 1 else 0
    return seconds < stated - _SLACK_SECONDS


def without_inner_tags(data: bytes) -> bytes:
    """Where MP3 files were joined, FFmpeg tries to decode the later ones' tags, such as a cover picture."""
    if not data.startswith((b"ID3", b"\xff")):
        return data
    parts, kept = [], 0
    for tag in _ID3.finditer(data, _id3_size(data, 0) if data.startswith(b"ID3") else 0):
        end = tag.start() + _id3_size(data, tag.start())
        if tag.start() >= kept and data.startswith(b"\xff", end):  # A frame follows, so it is no chance pattern.
            parts.append(data[kept : tag.start()])
            kept = end
    return b"".join([*parts, data[kept:]])


def _id3_size(data: bytes, at: int) -> int:
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(data[at + 6 : at + 10])))


def _lacks_wav_samples(data: bytes) -> bool:
    if data.startswith(b"RF64") and data.startswith(b"ds64", 12):
        return len(data) < int.from_bytes(data[28:36], "little")
    at = 12
    while data.startswith(b"RIFF") and at + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"data":
            # Some writers count the header in the size.
            return len(data) < size < _UNKNOWN_SIZE
        at += 8 + size + size % 2
    return False


def _lacks_last_ogg_page(data: bytes) -> bool:
    at, flags = 0, _END_OF_STREAM
    while data.startswith(b"OggS", at) and at + 27 <= len(data):
        flags, segments = data[at + 5], data[at + 26]
        at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
    return at > len(data) or not flags & _END_OF_STREAM


def _lacks_mp3_frames(data: bytes) -> bool:
    """The first frame, after any ID3 tag, may give the count of all frames' bytes."""
    start = _id3_size(data, 0) if data.startswith(b"ID3") else 0
    at = max(data.find(tag, start, start + 64) for tag in (b"Xing", b"Info", b"VBRI"))
    is_vbri = data.startswith(b"VBRI", at)
    if at < 0 or not (is_vbri or int.from_bytes(data[at + 4 : at + 8]) & _XING_COUNTS == _XING_COUNTS):
        return False
    place = at + (10 if is_vbri else 12)
    # Some encoders count tags too, which may since have been removed.
    return len(data) - start < 0.95 * int.from_bytes(data[place : place + 4])
