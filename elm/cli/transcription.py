"""`elm generate` for a speech model."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from elm.errors import ElmError

if TYPE_CHECKING:
    from elm.infer.transcriber import SpeechPreprocessor, Transcriber

SPEECH_FLAGS = ("audio", "language", "translate", "timestamps")
TEXT_FLAGS = ("prompt", "image", "system", "raw", "top_k", "top_p", "stop", "schema", "n")


def add_speech(parser: ArgumentParser) -> None:
    parser.add_argument("--language", metavar="CODE", help="the language of the speech; by default it is detected")
    parser.add_argument("--translate", action="store_true", help="translate the speech into English")
    parser.add_argument("--timestamps", action="store_true", help="give the transcript's segments, as JSON")


def refuse_flags(arguments: Namespace, names: tuple[str, ...], cause: str) -> None:
    for name in names:
        if (value := getattr(arguments, name)) not in (None, []) and value is not False:
            raise ElmError(f"--{name.replace('_', '-')} {cause}.")


def transcribe(speech: "SpeechPreprocessor", build: Callable[[], "Transcriber"], arguments: Namespace) -> None:
    """Transcribe `--audio`. It is decoded before the weights load, to find errors early."""
    from elm.builders.generation import transcription_fields
    from elm.data.media.audio import read_audio
    from elm.infer.batch_speech import segments_of
    from elm.infer.transcriber import TranscriptionParams

    audio = speech.read(read_audio(arguments.audio, Path()), TranscriptionParams(**transcription_fields(arguments)))
    (transcript,) = build().transcripts([audio])
    whole = {"text": transcript.text, "language": transcript.language, "segments": segments_of(transcript)}
    print(json.dumps(whole, ensure_ascii=False) if arguments.timestamps else transcript.text)
