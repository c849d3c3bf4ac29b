"""`elm generate` for a speech model."""

import json
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.config.schema.data import DataConfig
from elm.console import console, counted, notice
from elm.errors import DataError, ElmError

if TYPE_CHECKING:
    from elm.infer.transcriber import SpeechPreprocessor, Transcriber, Transcript

SPEECH_FLAGS = ("audio", "language", "translate", "timestamps")
_TEXT_FLAGS = ("prompt", "image", "system", "raw", "top_k", "top_p", "stop")
_ROW_FIELDS = ("language", "task", "prompt", "temperature", "seed", "max_tokens")


def add_speech(parser: ArgumentParser) -> None:
    parser.add_argument("--language", metavar="CODE", help="the language of the speech; by default it is detected")
    parser.add_argument("--translate", action="store_true", help="translate the speech into English")
    parser.add_argument("--timestamps", action="store_true", help="give the transcript's segments, as JSON")


def refuse_flags(arguments: Namespace, names: tuple[str, ...], cause: str) -> None:
    for name in names:
        if (value := getattr(arguments, name)) not in (None, []) and value is not False:
            raise ElmError(f"--{name.replace('_', '-')} {cause}.")


def transcribe(
    speech: "SpeechPreprocessor", build: Callable[[], "Transcriber"], data: DataConfig, arguments: Namespace
) -> None:
    """Transcribe `--audio` or `--input`. All audio is decoded once before the weights load, to find errors early."""
    from elm.data.media.audio import read_audio
    from elm.infer.transcriber import TranscriptionParams

    refuse_flags(arguments, _TEXT_FLAGS, "is not for a speech model, which reads --audio or --input")
    fields = {name: getattr(arguments, name) for name in ("language", "temperature", "seed", "max_tokens")}
    fields |= {"task": "translate" if arguments.translate else None, "timestamps": arguments.timestamps or None}
    if arguments.input is not None:
        return _transcribe_file(speech, build, data, fields, arguments.input, arguments.output)
    audio = speech.read(read_audio(arguments.audio, Path()), TranscriptionParams(**fields))
    (transcript,) = build().transcripts([audio])
    whole = {"text": transcript.text, "language": transcript.language, "segments": _segments(transcript)}
    print(json.dumps(whole, ensure_ascii=False) if arguments.timestamps else transcript.text)


def _transcribe_file(
    speech: "SpeechPreprocessor",
    build: Callable[[], "Transcriber"],
    data: DataConfig,
    fields: dict[str, Any],
    path: Path,
    output: Path,
) -> None:
    from rich.progress import track

    from elm.data.media.audio import read_audio
    from elm.data.rows import Row, require
    from elm.infer.batch_files import answer_file, read_input_file, require_new_file
    from elm.infer.transcriber import DecodedAudio, TranscriptionParams

    def read(row: Row) -> DecodedAudio:
        require(row, ["audio"], "A speech model reads audio")
        if "completion" in row:
            raise DataError("The transcript is written as `completion`, which this row has. Rename it.")
        params = TranscriptionParams(**fields | {name: row[name] for name in _ROW_FIELDS if name in row})
        return speech.read(read_audio(row["audio"], path.parent), params)

    require_new_file(output)
    file, rows = read_input_file(path, data, read), deque[Mapping[str, Any]]()

    def clips() -> Iterator[DecodedAudio]:
        for row, audio in file.rows:
            rows.append(row)
            yield audio

    transcripts = build().transcripts(clips())
    with answer_file(output) as write:
        for transcript in track(transcripts, "Transcribing", file.size, console=console):
            segments = {"segments": _segments(transcript)} if fields["timestamps"] else {}
            write({**rows.popleft(), "completion": transcript.text, "language": transcript.language, **segments})
    notice(f"Wrote {counted(file.size, 'row')} to {output}.")


def _segments(transcript: "Transcript") -> list[dict[str, Any]]:
    return [{"start": segment.start, "end": segment.end, "text": segment.text} for segment in transcript.segments]
