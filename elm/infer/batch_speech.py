"""Transcribe the rows of a file."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from elm.data.answers import with_absolute_media, with_columns
from elm.data.media.audio import read_audio
from elm.data.rows import Row, require
from elm.errors import DataError
from elm.infer.batch import row_seed
from elm.infer.batch_files import InputRow
from elm.infer.transcriber import DecodedAudio, SpeechPreprocessor, Transcriber, Transcript, TranscriptionParams

_ROW_FIELDS = ("language", "task", "prompt", "temperature", "seed", "max_tokens")
Clip = tuple[Row, DecodedAudio]


@dataclass(frozen=True)
class SpeechAnswerer:
    speech: SpeechPreprocessor
    settings: Mapping[str, Any]
    """The fields of `TranscriptionParams`, which a row's own replace."""
    for_training: bool = False
    """Write the transcript as `text` too, which training reads, and keep the row's own as `reference`."""
    media = ()

    def read(self, row: InputRow) -> Clip:
        fields, output = row.fields, dict(row.written)
        require(fields, ["audio"], "A speech model reads audio")
        if "completion" in fields:
            raise DataError("The transcript is written as `completion`, which this row has. Rename it.")
        settings = {**self.settings, "seed": row_seed(self.settings["seed"], row.number)}
        params = TranscriptionParams(**settings | {name: fields[name] for name in _ROW_FIELDS if name in fields})
        if self.for_training:
            reference = {"reference": fields["text"]} if "text" in fields and "reference" not in fields else {}
            output = with_columns(with_absolute_media(output, fields, fields.folder), reference, without=("text",))
        return output, self.speech.read(read_audio(fields["audio"], fields.folder), params)

    def answer(self, engine: Transcriber, questions: Iterable[Clip]) -> Iterator[list[Row]]:
        rows = deque[Row]()

        def clips() -> Iterator[DecodedAudio]:
            for row, audio in questions:
                rows.append(row)
                yield audio

        engine.scheduler.state.reset_prefix_cache()
        for transcript in engine.transcripts(clips()):
            yield self._rows(rows.popleft(), transcript)

    def stand_in(self, question: Clip, index: int) -> list[Row]:
        return self._rows(question[0], Transcript(f"Answer {index + 1}", question[1].params.language or "en", 0, []))

    def _rows(self, row: Row, transcript: Transcript) -> list[Row]:
        row = row | {"completion": transcript.text, "language": transcript.language}
        row |= {"segments": segments_of(transcript)} if self.settings["timestamps"] else {}
        return [row | ({"text": transcript.text} if self.for_training else {})]


def segments_of(transcript: Transcript) -> list[dict[str, Any]]:
    return [{"start": segment.start, "end": segment.end, "text": segment.text} for segment in transcript.segments]
