"""What transcription gives back, and how a window's tokens are cut into segments."""

import zlib
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


@dataclass
class Segment:
    start: float
    """In seconds from the start of the sound."""
    end: float
    text: str
    tokens: list[int]
    seek: int
    """The frame at which its window begins."""
    avg_logprob: float | None = None
    """Of its window's tokens. This and the next are set where `scores` were asked for."""
    no_speech_prob: float | None = None

    @property
    def compression_ratio(self) -> float:
        """It is high where the model repeats itself."""
        return len(text := self.text.encode()) / len(zlib.compress(text))


@dataclass
class Transcript:
    text: str
    language: str
    """Its code, as given or detected."""
    duration: float
    segments: list[Segment]
    """Without timestamps, the whole sound is one."""


class Span(NamedTuple):
    """Its times count the encoder's positions."""

    start: int
    end: int
    tokens: list[int]


def split_window(tokens: list[int], first_timestamp: int, length: int) -> tuple[list[Span], int | None]:
    """The finished segments of a window of `length` positions, and where the next begins if not after this one.

    Two timestamps in a row part two segments. What follows the last pair was cut off by the window's end, and is heard
    again, unless a single timestamp closes it.
    """
    times = [token - first_timestamp for token in tokens]
    cuts = [at for at in range(1, len(times)) if times[at - 1] >= 0 and times[at] >= 0]
    if not cuts:
        last = next((time for time in reversed(times) if time >= 0), 0)
        return [Span(0, last or length, tokens)], None
    is_closed = times[-2] < 0 <= times[-1]
    bounds = pairwise([0, *cuts, *([len(tokens)] if is_closed else [])])
    spans = [Span(max(times[start], 0), times[stop - 1], tokens[start:stop]) for start, stop in bounds]
    return spans, None if is_closed else spans[-1].end or None
