"""Families that users wrote against the released `Architecture` compute what the built-in ones do."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm.layers.architecture import Architecture, Experts, LayerKind
from elm.models import family
from elm.models.config_json import with_defaults
from elm.models.families import llama
from elm.ops.rope import Rope
from tests.checkpoints import LLAMA, write_llama
from tests.training_runs import IDS, model_of, tensors

pytestmark = pytest.mark.usefixtures("one_device")
CONFIG = LLAMA | {"hidden_act": "silu", "initializer_range": 0.02}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(family, "_families", dict(family.families()))


def logits_as(folder, model_type, **settings):
    (folder / "config.json").write_text(json.dumps(CONFIG | settings | {"model_type": model_type}))
    return np.asarray(model_of(folder)(IDS).logits)


def register(architecture, names):
    classes = {"causal-lm": "CustomForCausalLM"}
    elm.register_family(elm.Family(model_type="custom", architecture=architecture, names=names, classes=classes))


def test_the_manuals_family_adds_biases_to_llamas_shape(tmp_path):
    def architecture(config):
        rope = {"rope_type": "default", "rope_theta": config["rope_theta"]}
        return replace(llama.shape(config | {"rope_parameters": rope}), qkv_bias=True)

    stored, random = tensors(write_llama(tmp_path)), np.random.default_rng(0)
    for name, weight in list(stored.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            stored[name.replace("weight", "bias")] = random.normal(size=len(weight)).astype(np.float32)
    save_file(stored, tmp_path / "model.safetensors")
    register(architecture, llama.NAMES)
    np.testing.assert_allclose(logits_as(tmp_path, "custom"), logits_as(tmp_path, "qwen2"), atol=1e-5)


def test_a_family_built_from_the_flat_constructors_has_windows_and_experts(tmp_path):
    def architecture(config):
        return Architecture(
            vocab_size=config["vocab_size"],
            hidden_size=64,
            mlp_size=128,
            heads=4,
            kv_heads=2,
            head_size=16,
            layers=(LayerKind(Rope(16, config["rope_theta"]), window=5, sparse=True),) * 2,
            max_positions=512,
            norm_eps=config["rms_norm_eps"],
            activation="silu",
            tied_head=False,
            init_std=0.02,
            experts=Experts(count=3, chosen=2, mlp_size=128, normalized=True, balance_weight=0.001),
        )

    stored = {name: weight for name, weight in tensors(write_llama(tmp_path)).items() if ".mlp." not in name}
    shapes = {"gate": (3, 64)}
    for expert in range(3):
        shapes |= {f"experts.{expert}.w1": (128, 64), f"experts.{expert}.w3": (128, 64)}
        shapes |= {f"experts.{expert}.w2": (64, 128)}
    random = np.random.default_rng(0)
    for layer in range(2):
        for name, shape in shapes.items():
            weight = random.normal(0, 0.15, shape).astype(np.float32)
            stored[f"model.layers.{layer}.block_sparse_moe.{name}.weight"] = weight
    save_file(stored, tmp_path / "model.safetensors")
    moe = "model.layers.{layer}.block_sparse_moe"
    names = {
        "layers.{layer}.mlp.router": moe + ".gate",
        "layers.{layer}.mlp.gate_experts": moe + ".experts.{expert}.w1",
        "layers.{layer}.mlp.up_experts": moe + ".experts.{expert}.w3",
        "layers.{layer}.mlp.down_experts": moe + ".experts.{expert}.w2",
    }
    register(architecture, llama.NAMES | names)
    mixtral = logits_as(tmp_path, "mixtral", num_local_experts=3, num_experts_per_tok=2, sliding_window=5)
    np.testing.assert_allclose(logits_as(tmp_path, "custom"), mixtral, atol=1e-5)


def test_every_released_field_of_architecture_still_builds_the_same_model():
    config = with_defaults({"model_type": "qwen3", "num_hidden_layers": 2})
    shorthand = replace(llama.shape(config), qk_norm="each_head")
    assert shorthand.spec() == family.families()["qwen3"].architecture(config)
    released = """causal norm norm_place parallel_residual qk_norm qkv mlp transposed attention_scale attention_cap
        embedding_scale residual_scale logit_scale logit_cap first_position token_types pooler_activation encoder"""
    assert set(released.split()) <= vars(shorthand).keys()
