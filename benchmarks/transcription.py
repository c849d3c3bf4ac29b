"""Whisper beside transformers and faster-whisper, from WAV files to text in a detected language. It needs espeak-ng."""

import json
import subprocess
import time
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import engines
from benchmarks.harness import MODEL, Case, Figures, shared_file

FOLDER = Path("runs/benchmarks/speech")
RATE = 16000
CLIPS = [FOLDER / f"clip-{number}.wav" for number in range(8)]
LONG = [FOLDER / "long.wav"]


def prepare() -> None:
    """Questions of GSM8K, of 5 to 30 s each, and four of them in one file. All are at the model's rate."""
    from elm.data.media import Media
    from elm.data.media.audio import decode_audio

    lines = shared_file("data/gsm8k_test.jsonl").read_text().splitlines()
    texts = [text for line in lines if len(text := json.loads(line)["question"]) < 300]
    FOLDER.mkdir(parents=True, exist_ok=True)
    for path, text in zip([*LONG, *CLIPS], [" ".join(texts[-4:]), *texts], strict=False):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "160", "-w", path, text], check=True)
        samples = decode_audio(Media(path.name, path), RATE)
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


def samples_of(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15


def timed(transcribe: Callable[[list[Path]], list[str]], files: list[Path]) -> Figures:
    """Equal counts of words show that both sides did the same work."""
    start = time.perf_counter()
    texts = transcribe(files)
    seconds = time.perf_counter() - start
    heard = sum(len(samples_of(path)) for path in files) / RATE
    return {"rate": heard / seconds, "words": sum(len(text.split()) for text in texts)}


def elm_transcribe(files: list[Path]) -> Figures:
    import elm

    engine = elm.build_engine(MODEL)
    engine.warm_up()
    engine.transcribe({"array": np.zeros(RATE), "sampling_rate": RATE}, max_tokens=4)
    return timed(lambda paths: [each.text for each in engine.transcribe(paths)], files)


def torch_transcribe(files: list[Path]) -> Figures:
    import torch
    import transformers

    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    extract = partial(processor, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    whole = {"truncation": False, "padding": "longest"} if files == LONG else {}

    def transcribe(paths: list[Path]) -> list[str]:
        ids = model.generate(**extract(list(map(samples_of, paths)), **whole), return_timestamps=files == LONG)
        return processor.batch_decode(ids, skip_special_tokens=True)

    model.generate(**extract(np.zeros(RATE)), max_new_tokens=4)
    return timed(transcribe, files)


def prepare_converted(model: str) -> None:
    from ctranslate2.converters import TransformersConverter

    prepare()
    if not (target := engines.model_file(model, "ctranslate2-int8")).exists():
        converter = TransformersConverter(model, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(str(target), quantization="int8")


def faster_whisper(files: list[Path]) -> Figures:
    """Greedy, as elm is. Its default of five beams is slower."""
    from faster_whisper import WhisperModel

    folder = engines.model_file(MODEL, "ctranslate2-int8")
    model = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=engines.THREADS)

    def text(samples: np.ndarray, **options: int) -> str:
        options |= {"beam_size": 1, "temperature": 0, "without_timestamps": files != LONG}
        return "".join(segment.text for segment in model.transcribe(samples, **options)[0])

    text(np.zeros(RATE, np.float32), max_new_tokens=4)
    return timed(lambda paths: [text(samples_of(path)) for path in paths], files)


def case(name: str, files: list[Path]) -> Case:
    model = f"openai/whisper-{name}"
    peers = {"transformers": partial(torch_transcribe, files), "faster-whisper int8": partial(faster_whisper, files)}
    return Case(
        "seconds of sound/s", partial(elm_transcribe, files), peers, partial(prepare_converted, model), model=model
    )


CASES = {"batch": case("tiny", CLIPS), "long": case("tiny", LONG), "small": case("small", CLIPS[:4])}
