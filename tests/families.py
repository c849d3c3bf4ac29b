"""Tiny configs of the other families, for models with random weights."""

import json

import jax
import numpy as np

import elm
from elm.builders.mesh import start_backend
from elm.builders.model import resolve_model
from elm.layers.weights import named_weights, weight_sharding
from tests.tiny_configs import COMMON, NEWER
from tests.tokenizer import write_tokenizer

SIZES = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.0, 2.0, 2.0], "long_factor": [2.0, 4.0, 6.0, 9.0]}
CONFIGS = {
    "mixtral": SIZES | {"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "phi3": SIZES | {"max_position_embeddings": 64, "original_max_position_embeddings": 12, "rope_scaling": LONGROPE},
    "bert": SIZES | {"max_position_embeddings": 64},
    "t5": {"vocab_size": 320, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    | {"tie_word_embeddings": False},
}
CONFIGS |= {name: COMMON | config for name, config in NEWER.items()}


def write_config(folder, family, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": family.partition("-")[0]} | CONFIGS[family] | changes)
    )
    write_tokenizer(folder)
    return folder


def random_model(folder, *overrides):
    """Drawn in NumPy, since `model.from_scratch` compiles a program for each weight."""
    config = elm.load_config(str(folder), "loader.dtype=fp32", *overrides)
    start_backend(config.sharding)
    model = resolve_model(config).abstract()
    random = np.random.default_rng(0)
    for _, weight in named_weights(model):
        values = random.normal(weight.start == "ones", 0.2, weight.get_value().shape).astype(np.float32)
        weight.set_value(jax.device_put(values, weight_sharding(weight, model.runtime.layout)))
    return model
