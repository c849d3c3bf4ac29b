"""A tiny Whisper with windows of 2 s, a tiny BART, and sounds. They are written without elm's own code."""

import json
import wave

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.tiny_configs import BART, COMMON, WHISPER
from tests.tokenizer import write_tokenizer

SPECIAL = ["endoftext", "startoftranscript", "en", "zh", "de", "translate", "transcribe", "startoflm", "startofprev"]
SPECIAL += ["nospeech", "notimestamps"]
TOKEN = {name: 256 + at for at, name in enumerate(SPECIAL)}
FIRST_TIMESTAMP = 256 + len(SPECIAL)
IDS = {"decoder_start_token_id": TOKEN["startoftranscript"]}
IDS |= dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), TOKEN["endoftext"])
GENERATION = IDS | {
    "is_multilingual": True,
    "lang_to_id": {f"<|{code}|>": TOKEN[code] for code in ("en", "zh", "de")},
    "task_to_id": {name: TOKEN[name] for name in ("transcribe", "translate")},
    "forced_decoder_ids": [[1, None], [2, TOKEN["transcribe"]]],
    "no_timestamps_token_id": TOKEN["notimestamps"],
    "prev_sot_token_id": TOKEN["startofprev"],
    "max_initial_timestamp_index": 20,
    "max_new_tokens": 12,
    "suppress_tokens": [*range(94, 220), *range(221, 256), *range(TOKEN["startoftranscript"], TOKEN["notimestamps"])],
    "begin_suppress_tokens": [*range(40), TOKEN["endoftext"]],
}


def write_whisper(folder):
    config = WHISPER | IDS | {"model_type": "whisper", "vocab_size": FIRST_TIMESTAMP + 101}
    config |= {"architectures": ["WhisperForConditionalGeneration"], "begin_suppress_tokens": None}
    hidden = config["d_model"]
    shapes = {
        "encoder.conv1": (hidden, config["num_mel_bins"], 3),
        "encoder.conv2": (hidden, hidden, 3),
        "encoder.embed_positions": (config["max_source_positions"], hidden),
        "decoder.embed_positions": (config["max_target_positions"], hidden),
        "decoder.embed_tokens": (config["vocab_size"], hidden),
        **{f"{half}.layer_norm": (hidden,) for half in ("encoder", "decoder")},
    }
    _write_weights(folder, config, shapes, unbiased=("embed_", "k_proj"))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "processor_class": "WhisperProcessor"}
    extractor |= {"chunk_length": 2, "feature_size": config["num_mel_bins"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(extractor))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "WhisperTokenizer"}))
    return folder


def write_bart(folder, **generation):
    """As older checkpoints are: with no final_logits_bias, and the table under the decoder's name."""
    config = COMMON | BART | {"model_type": "bart", "architectures": ["BartForConditionalGeneration"]}
    shapes = {"decoder.embed_tokens": (config["vocab_size"], config["d_model"])}
    for half in ("encoder", "decoder"):
        shapes[f"{half}.embed_positions"] = config["max_position_embeddings"] + 2, config["d_model"]
        shapes[f"{half}.layernorm_embedding"] = (config["d_model"],)
    _write_weights(folder, config, shapes, unbiased=("embed_",))
    (folder / "generation_config.json").write_text(json.dumps(COMMON | {"decoder_start_token_id": 0} | generation))
    return write_tokenizer(folder)


def _write_weights(folder, config, shapes, unbiased):
    hidden, random, tensors = config["d_model"], np.random.default_rng(0), {}
    for half, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        inner = config[f"{half}_ffn_dim"]
        block = {"fc1": (inner, hidden), "fc2": (hidden, inner), "final_layer_norm": (hidden,)}
        block |= {f"{name}_layer_norm": (hidden,) for name in attentions}
        block |= {f"{name}.{part}_proj": (hidden, hidden) for name in attentions for part in ("q", "k", "v", "out")}
        shapes |= {f"{half}.layers.{n}.{k}": v for n in range(config[f"{half}_layers"]) for k, v in block.items()}
    for name, shape in shapes.items():
        tensors[f"model.{name}.weight"] = random.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        if not any(part in name for part in unbiased):
            tensors[f"model.{name}.bias"] = random.normal(0, 0.1, shape[0]).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def melody(seconds, seed=0, rate=16000):
    """A new tone every tenth of a second, in values that 16 bits hold."""
    count = int(seconds * rate)
    pitches = np.random.default_rng(seed).uniform(100, 3000, int(10 * seconds) + 1)[np.arange(count) * 10 // rate]
    return (np.round(8000 * np.sin(2 * np.pi * pitches.cumsum() / rate)) / 2**15).astype(np.float32)


def write_wav(path, samples, rate=16000):
    """`samples` are [time] or [time, channels]."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.size // len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 2**15).astype("<i2").tobytes())
    return path


def write_speech_rows(path, texts=("one", "two two", "three")):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"audio": f"{path.stem}-{at}.wav", "text": text, "language": "en"} for at, text in enumerate(texts)]
    for seed, row in enumerate(rows):
        write_wav(path.parent / row["audio"], melody(1.5, seed))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
