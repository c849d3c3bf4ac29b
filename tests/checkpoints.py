"""Tiny checkpoints, written without elm's own code."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.tokenizer import write_tokenizer

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_llama(folder, seed=0, **changes):
    config = LLAMA | changes
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,)}
    shapes |= {f"model.layers.{n}.{k}": v for n in range(config["num_hidden_layers"]) for k, v in block.items()}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (vocab, hidden)}
    random = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_chats(path, count=24, seed=0):
    random = np.random.default_rng(seed)
    rows = [
        {"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(1, n + 1)))}
        for n in random.integers(1, 12, count).tolist()
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_mistral3(folder, **changes):
    """`write_llama`'s tensors as Mistral 3 publishes its text model, beside a tower of one tensor."""
    text = load_file(write_llama(folder) / "model.safetensors")
    tensors = {f"language_model.{name}": value for name, value in text.items()}
    tensors["vision_tower.ln_pre.weight"] = np.arange(4, dtype=np.float16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    inner = {key: value for key, value in LLAMA.items() if key != "architectures"} | {"model_type": "mistral"}
    config = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"], "text_config": inner}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder
