"""Whisper against transformers, PEFT and jiwer: a tiny one, and the published whisper-tiny."""

import json
import shutil

import jax
import jiwer
import numpy as np
import peft
import pytest
import torch
import transformers

import elm
from elm.evaluate.metrics import transcript_scores
from elm.formats.tensors import model_tensors
from tests.speech import GENERATION, TOKEN, melody, write_speech_rows, write_whisper
from tests.training_runs import logged, model_of, train

RANDOM = np.random.default_rng(0)
INPUTS = {
    "input_features": RANDOM.normal(size=(2, 16, 200)).astype("f4"),
    "decoder_input_ids": RANDOM.integers(0, 368, (2, 12)),
}
TORCH_INPUTS = {name: torch.tensor(value) for name, value in INPUTS.items()}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


def peer_of(folder):
    peer, report = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return peer


def engine_of(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        sizes = "inference.max_num_seqs=2", "inference.max_num_batched_tokens=2"
        engine = elm.build_engine(elm.load_config(str(name), "loader.dtype=fp32", *sizes))
    engine.runner.capacity.__dict__["buckets"] = (2,)  # One compile.
    return engine, peer_of(name), transformers.AutoProcessor.from_pretrained(name)


@pytest.fixture(scope="module")
def tiny(whisper):
    return engine_of(whisper)


def assert_same_transcripts(
    engine, peer, processor, sounds, *, prompt=None, timestamps=None, max_tokens=None, **options
):
    clips = [{"array": samples, "sampling_rate": 16000} for samples in sounds]
    found = engine.transcribe(clips, prompt=prompt, timestamps=timestamps, max_tokens=max_tokens, **options)
    options |= {"prompt_ids": processor.get_prompt_ids(prompt, "pt")} if prompt else {}
    options |= {"max_new_tokens": max_tokens} if max_tokens else {}
    for samples, ours in zip(sounds, found, strict=True):
        is_long = len(samples) > processor.feature_extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
        theirs = peer.generate(features, return_timestamps=bool(timestamps or is_long), return_segments=True, **options)
        assert ours.text == processor.decode(theirs["sequences"][0], skip_special_tokens=True).strip()
        for own, segment in zip(ours.segments, theirs["segments"][0], strict=True):
            # transformers leaves the next segment's opening timestamp at the end of a window's last.
            assert (
                segment["tokens"].tolist()[: len(own.tokens)] == own.tokens
                and len(segment["tokens"]) <= len(own.tokens) + 1
            )
            if timestamps or is_long:
                assert (own.start, own.end) == pytest.approx((float(segment["start"]), float(segment["end"])))
    return found


def test_logits_and_gradients_match_on_a_sharded_mesh(whisper):
    model, peer = model_of(whisper, "sharding.axis_dims=[2,2,1,2,1]"), peer_of(whisper)
    expected = peer(**TORCH_INPUTS).logits
    direction = RANDOM.normal(size=expected.shape).astype("f4")
    (expected * torch.tensor(direction)).mean().backward()

    def loss(model):
        return ((logits := model(**INPUTS).logits) * direction).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)
    found = dict(model_tensors(gradients))
    for name, weight in peer.named_parameters():
        if name != "model.encoder.embed_positions.weight":
            np.testing.assert_allclose(found[name], weight.grad, atol=1e-4 * weight.grad.abs().max(), err_msg=name)


@pytest.mark.parametrize(
    "options", [{}, {"timestamps": True}, {"language": "german", "task": "translate", "prompt": "Ahoy"}], ids=str
)
def test_transcripts_match(tiny, options):
    assert_same_transcripts(*tiny, [melody(seconds, seed) for seed, seconds in enumerate((0.8, 2, 5.3))], **options)


def test_the_language_and_the_probability_of_silence_match(tiny):
    engine, peer, processor = tiny
    (found,) = engine.transcribe({"array": melody(1), "sampling_rate": 16000}, scores=True)
    features, token = (
        processor(melody(1), sampling_rate=16000, return_tensors="pt").input_features,
        processor.tokenizer.vocab,
    )
    assert token[f"<|{found.language}|>"] == peer.detect_language(features).item()
    logits = peer(features, decoder_input_ids=torch.tensor([[token["<|startoftranscript|>"]]])).logits[0, 0]
    assert found.segments[0].no_speech_prob == pytest.approx(logits.softmax(0)[token["<|nospeech|>"]].item(), rel=1e-3)


@pytest.mark.filterwarnings("error:.*adapter keys")
def test_a_lora_run_has_transformers_loss_and_its_results_load(whisper, tmp_path, one_device):
    rows = write_speech_rows(tmp_path / "rows.jsonl")
    out = train(
        whisper, rows, tmp_path / "run", "trainer=lora", "trainer.total_batch_size=3", "trainer.learning_rate=1e-2"
    )
    processor = transformers.AutoProcessor.from_pretrained(out / "model", language="en", task="transcribe")
    features = processor([melody(1.5, seed) for seed in range(3)], sampling_rate=16000, return_tensors="pt")
    texts = [" " + json.loads(line)["text"] for line in rows.read_text().splitlines()]
    ids = processor.tokenizer(texts).input_ids
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row[1:]) for row in ids], True, -100)
    assert logged(out)[0] == pytest.approx(peer_of(whisper)(**features, labels=labels).loss.item(), rel=1e-4)
    adapted, merged = peft.PeftModel.from_pretrained(peer_of(whisper), out / "adapter"), peer_of(out / "model")
    expected = adapted(**TORCH_INPUTS).logits.detach()
    assert (expected - peer_of(whisper)(**TORCH_INPUTS).logits).abs().max() > 0.1
    np.testing.assert_allclose(merged(**TORCH_INPUTS).logits.detach(), expected, atol=2e-4)
    np.testing.assert_allclose(
        model_of(whisper, f"model.adapter={out / 'adapter'}")(**INPUTS).logits, expected, atol=2e-4
    )


@pytest.mark.parametrize("language", [None, "german"])
def test_rows_with_no_language_train_in_the_detected_one_or_the_runs(whisper, tmp_path, one_device, language):
    # This tiny model always chooses one token, which must not be the one for English.
    whisper, swapped = shutil.copytree(whisper, tmp_path / "base"), {"<|en|>": TOKEN["zh"], "<|zh|>": TOKEN["en"]}
    languages = {"lang_to_id": GENERATION["lang_to_id"] | swapped}
    (whisper / "generation_config.json").write_text(json.dumps(GENERATION | languages))
    file = write_speech_rows(tmp_path / "rows.jsonl")
    rows = [json.loads(line) | {"language": None} for line in file.read_text().splitlines()]
    file.write_text("\n".join(map(json.dumps, rows)))
    settings = ["trainer={total_batch_size: 3, max_training_steps: 1}", f"data.language={language or 'null'}"]
    out, peer = train(whisper, file, tmp_path / "run", *settings), peer_of(whisper)
    processor = transformers.AutoProcessor.from_pretrained(whisper, language="de", task="transcribe")
    features = processor([melody(1.5, seed) for seed in range(3)], sampling_rate=16000, return_tensors="pt")
    ids = processor.tokenizer([" " + row["text"] for row in rows]).input_ids
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row[1:]) for row in ids], True, -100)
    labels[:, 0] = TOKEN["de"] if language else peer.detect_language(features.input_features)
    assert (labels[:, 0] != swapped["<|en|>"]).all()
    assert logged(out)[0] == pytest.approx(peer(**features, labels=labels).loss.item(), rel=1e-4)


def test_error_rates_are_jiwers():
    references, transcripts = (
        [" ".join(RANDOM.choice(list("abc"), RANDOM.integers(1, 20))) for _ in range(30)] for _ in "rt"
    )
    found = transcript_scores(zip(references, transcripts, strict=True)).metrics
    assert (found["wer"], found["cer"]) == pytest.approx(
        (jiwer.wer(references, transcripts), jiwer.cer(references, transcripts))
    )


def test_the_published_checkpoint_gives_transformers_transcript():
    (found,) = assert_same_transcripts(*engine_of("openai/whisper-tiny"), [melody(4)], max_tokens=8)
    assert found.text
