"""A speech model from its engine to its route and its training. tests/peers compares it with transformers."""

import json
import re

import jax
import numpy as np
import openai
import pytest
from starlette.testclient import TestClient

import elm
from elm.builders.evaluation import evaluate
from elm.cli import main
from elm.data.media.audio import read_audio
from elm.infer.transcriber import TranscriptionParams
from elm.serve.app import create_app
from tests.speech import GENERATION, melody, write_speech_rows, write_wav, write_whisper
from tests.training_runs import logged, run_config, tensors


@pytest.fixture(scope="module", autouse=True)
def on_one_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        yield


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    return [write_wav(folder / f"{seed}.wav", melody(seconds, seed)) for seed, seconds in enumerate((1, 1, 5))]


@pytest.fixture(scope="module")
def engine(whisper):
    return elm.build_engine(
        elm.load_config(
            str(whisper), "loader.dtype=fp32", "inference.max_num_seqs=2", "inference.max_num_batched_tokens=2"
        )
    )


@pytest.fixture(scope="module")
def client(engine, whisper):
    with TestClient(create_app(engine, elm.load_config(str(whisper)).inference, "tiny"), "http://127.0.0.1") as http:
        yield openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http, max_retries=0)


@pytest.mark.slow
def test_sounds_in_one_batch_give_what_each_gives_alone_and_share_no_pages(engine, sounds):
    together, alone = engine.transcribe(sounds), []
    for sound in sounds:
        engine.scheduler.state.reset_prefix_cache()
        alone += engine.transcribe(sound)
    assert together == alone and together[0].text != together[1].text
    assert len({segment.seek for segment in together[2].segments}) > 2
    assert not {token for each in together for segment in each.segments for token in segment.tokens} & {
        *GENERATION["suppress_tokens"]
    }
    assert engine.scheduler.state.num_free_pages == engine.scheduler.state.num_pages


def test_detecting_the_language_encodes_nothing_twice(engine, monkeypatch):
    sources, calls = engine.runner._sources, []
    monkeypatch.setattr(sources, "_encode", lambda *inputs, encode=sources._encode: calls.append(1) or encode(*inputs))
    clips = [{"array": melody(1, seed), "sampling_rate": 16000} for seed in range(10, 16)]
    results = engine.transcribe(clips, max_tokens=1, scores=True)
    assert len(calls) == len(results) == 6


def test_closing_early_frees_the_engine(engine, sounds):
    results = engine.transcripts(
        engine.speech.read(read_audio(each, each.parent), TranscriptionParams()) for each in sounds
    )
    next(results)
    assert engine.busy
    results.close()
    assert not engine.busy


def test_the_route_answers_in_each_format(client, engine, sounds):
    def ask(**fields):
        return client.audio.transcriptions.create(model="tiny", file=sounds[2], language="de", prompt="Hi", **fields)

    (expected,) = engine.transcribe(sounds[2], language="de", prompt="Hi")
    assert ask().text == ask(response_format="text").strip() == expected.text
    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"], temperature=0)
    assert (verbose.language, verbose.duration) == ("german", 5)
    assert [(s.start, s.end, s.text) for s in verbose.segments] == [(s.start, s.end, s.text) for s in expected.segments]
    assert all(segment.avg_logprob < 0 < segment.no_speech_prob < 1 for segment in verbose.segments)
    first = next(segment for segment in expected.segments if segment.text.strip())
    times = f"00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}"
    assert ask(response_format="vtt").startswith(f"WEBVTT\n\n{times}\n{first.text.strip()}\n\n")
    assert ask(response_format="srt").startswith(f"1\n{times.replace('.', ',')}\n{first.text.strip()}\n\n2\n")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b"noise"}, "file"),
        ({"language": "elvish"}, "language"),
        ({"prompt": "<|de|>"}, "prompt"),
        ({"temperature": 2}, "temperature"),
        ({"stream": True}, "stream"),
        ({"include": ["logprobs"]}, "include"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "verbose_json", "timestamp_granularities": ["word"]}, "timestamp_granularities"),
    ],
)
def test_the_route_names_what_it_refuses(client, sounds, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.audio.transcriptions.create(**{"model": "tiny", "file": sounds[0]} | fields)
    assert caught.value.param == param


def test_a_large_upload_and_another_tasks_route_are_refused(client):
    with pytest.raises(openai.APIStatusError, match=r"413.*25 MiB"):
        client.audio.transcriptions.create(model="tiny", file=bytes(25 * 2**20))
    with pytest.raises(openai.BadRequestError, match="Use /v1/audio/transcriptions"):
        client.embeddings.create(model="tiny", input="Hi")


def test_the_command_transcribes_rows_in_order(whisper, engine, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("elm.builders.inference.InferencePlan.build", lambda _: engine)
    rows, out = write_speech_rows(tmp_path / "rows.jsonl"), tmp_path / "out.jsonl"
    expected = [each.text for each in engine.transcribe(sorted(tmp_path.glob("*.wav")), language="en")]
    assert main(["generate", str(whisper), "--input", str(rows), "--output", str(out)]) == 0
    assert [json.loads(line)["completion"] for line in out.read_text().splitlines()] == expected
    assert main(["generate", str(whisper), "--audio", str(tmp_path / "rows-1.wav"), "--language", "English"]) == 0
    assert capsys.readouterr().out == expected[1] + "\n"
    assert main(["generate", str(whisper), "--image", "a.png"]) == 2
    assert "--image is not for a speech model" in capsys.readouterr().err


def test_a_broken_file_is_named_with_its_row_before_the_weights_load(whisper, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr("elm.builders.model.ModelPlan.build")
    rows = write_speech_rows(tmp_path / "rows.jsonl")
    (tmp_path / "rows-1.wav").write_bytes(b"noise")
    for command in (
        ["train", f"data.train={rows}", f"trainer.save_directory={tmp_path / 'run'}"],
        ["eval", f"data.eval={rows}"],
        ["generate", "--input", str(rows), "--output", str(tmp_path / "out.jsonl")],
    ):
        assert main([command[0], str(whisper), *command[1:]]) == 2
        assert re.search(r"rows.jsonl\D+2\b.*rows-1.wav is broken", capsys.readouterr().err)


def test_what_a_speech_model_cannot_do_is_refused(whisper, engine):
    with pytest.raises(elm.RequestError, match="transcribe"):
        engine.generate("Hi")
    for setting, message in (("num_pages=6", "one audio window needs 7"), ("speculation.tokens=2", "speculation")):
        with pytest.raises(elm.ConfigError, match=message):
            elm.build_engine(elm.load_config(str(whisper), f"inference.{setting}"))


@pytest.mark.slow
def test_training_learns_the_transcripts_and_reports_wer(whisper, tmp_path, no_read_back, monkeypatch):
    monkeypatch.setattr("elm.infer.capacity.Capacity.bucket", lambda self, tokens: 16)
    rows, out = write_speech_rows(tmp_path / "rows.jsonl"), tmp_path / "run"
    settings = [
        "max_training_steps=20",
        "max_length=16",
        "total_batch_size=3",
        "evaluation_steps=4",
        "learning_rate=2e-2",
    ]
    config = run_config(whisper, rows, out, f"data.eval={rows}", *(f"trainer.{each}" for each in settings))
    trainer = elm.build_trainer(config)
    trainer.train()
    assert logged(out, "eval_wer")[0] > logged(out, "eval_wer")[-1] == 0
    before, after, table = tensors(whisper), tensors(out / "model"), "model.encoder.embed_positions.weight"
    assert [name for name in before if np.array_equal(before[name], after[name])] == [table]
    assert (out / "model/preprocessor_config.json").is_file()
    write_speech_rows(rows, ("one", "two four", "three"))
    assert evaluate(config, lambda: trainer.model)["wer"]["wer"] == 1 / 4
