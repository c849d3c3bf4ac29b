"""`elm plan` at the sizes of published models, beside transformers on the meta device."""

import pytest
import torch
import transformers

import elm
from elm.models.family import families
from elm.plan.preflight import preflight
from tests.peers.families import class_of
from tests.tokenizer import write_tokenizer

# transformers' defaults are the sizes of a published model, except where these take their place.
SIZES = {
    "deepseek_v2": {"hidden_size": 2048, "intermediate_size": 10944, "num_hidden_layers": 27, "q_lora_rank": None}
    | {"num_attention_heads": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    "glm4_moe": {"head_dim": 128, "attention_bias": True},
    "hunyuan_v1_dense": {"head_dim": 128, "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128167},
    "lfm2_moe": {"num_hidden_layers": 24}
    | {"layer_types": ["full_attention" if at in (2, 6, 10, 14, 18, 21) else "conv" for at in range(24)]},
    "ministral": {"head_dim": 128, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 131072},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h": {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
    | {"hidden_size": 2688, "num_key_value_heads": 2, "mamba_num_heads": 64, "n_routed_experts": 128}
    | {"num_experts_per_tok": 6, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    # Their wrappers hold this key.
    **{name: {"tie_word_embeddings": False} for name in ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")},
    "seed_oss": {"hidden_size": 5120},
}


@pytest.mark.parametrize("model_type", families())
def test_the_plan_counts_the_parameters_that_transformers_counts(model_type, tmp_path, one_device, monkeypatch):
    config = transformers.AutoConfig.for_model(model_type, **SIZES.get(model_type, {}))
    tasks = families()[model_type].classes
    task = "embedding" if "Conditional" in tasks.get("causal-lm", "") else next(iter(tasks))
    with torch.device("meta"):
        peer = class_of(config, task)._from_config(config)
    config.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    for module in ("elm.infer.capacity", "elm.plan.preflight"):
        monkeypatch.setattr(f"{module}.device_memory", lambda _: 10**14)
    facts = preflight(elm.load_config(str(tmp_path), f"model.task={task}"))
    # An embedder has no use for BERT's pooler.
    assert facts["parameters"] == sum(p.numel() for name, p in peer.named_parameters() if "pooler" not in name)
