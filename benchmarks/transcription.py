"""whisper-tiny beside `transformers.generate`, from WAV files to text, with language detection. It needs espeak-ng."""

import json
import subprocess
import time
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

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

    engine = elm.build_engine(elm.load_config(MODEL, "loader.dtype=fp32"))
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


def case(files: list[Path]) -> Case:
    elm, peers = partial(elm_transcribe, files), {"transformers": partial(torch_transcribe, files)}
    return Case("seconds of sound/s", elm, peers, prepare, model="openai/whisper-tiny")


CASES = {"batch": case(CLIPS), "long": case(LONG)}
