"""A Llama forward pass in float64 NumPy, written from the paper's formulas and sharing no code with elm."""

import json

import numpy as np
from safetensors.numpy import load_file


def llama_logits(folder, ids):
    """Logits of one unpadded sequence."""
    config = json.loads((folder / "config.json").read_text())
    weights = {
        name.removesuffix(".weight"): w.astype(float) for name, w in load_file(folder / "model.safetensors").items()
    }
    heads, length = config["num_attention_heads"], len(ids)
    size = config["hidden_size"] // heads
    turns = np.exp(1j * np.outer(np.arange(length), config["rope_theta"] ** (-np.arange(0, size, 2) / size)))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def split(x, name):
        x = (x @ weights[name].T).reshape(length, -1, size).swapaxes(0, 1)
        return x.repeat(heads // len(x), axis=0)

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens"][np.asarray(ids)]
    for layer in (f"model.layers.{n}." for n in range(config["num_hidden_layers"])):
        h = norm(x, layer + "input_layernorm")
        q, k, v = (split(h, f"{layer}self_attn.{name}_proj") for name in "qkv")
        odds = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(size)))
        mixed = (odds / odds.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(length, -1)
        x = x + mixed @ weights[layer + "self_attn.o_proj"].T
        h = norm(x, layer + "post_attention_layernorm")
        gate, up = (h @ weights[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[layer + "mlp.down_proj"].T
    return norm(x, "model.norm") @ weights.get("lm_head", weights["model.embed_tokens"]).T


def distance(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
