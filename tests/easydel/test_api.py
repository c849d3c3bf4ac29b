import json

import numpy as np
import pytest
import yaml
from jax import lax
from jax import numpy as jnp

import elm
import elm.easydel as ed
from elm.builders.training import resolve_training
from elm.cli import main
from tests.checkpoints import write_llama
from tests.reference import llama_logits
from tests.training_runs import IDS, model_of

pytestmark = pytest.mark.usefixtures("one_device")


def test_a_model_card_runs_with_only_its_import_changed(llama, tmp_path):
    model = ed.AutoEasyDeLModelForCausalLM.from_pretrained(
        llama,
        dtype=jnp.float32,
        param_dtype=jnp.float32,
        precision=lax.Precision("fastest"),
        sharding_axis_names=("dp", "fsdp", "ep", "tp", "sp"),
        sharding_axis_dims=(1, -1, 1, 1, 1),
        config_kwargs=ed.EasyDeLBaseConfigDict(
            attn_dtype=jnp.bfloat16,
            attn_mechanism=ed.AttentionMechanisms.VANILLA,
            fsdp_is_ep_bound=True,
            moe_method=ed.MoEMethods.FUSED_MOE,
            rope_theta=50.0,
        ),
        auto_shard_model=True,
        partition_axis=ed.PartitionAxis(),
        from_torch=True,
    )
    assert model.runtime.attention == "vanilla"
    overridden = write_llama(tmp_path, rope_theta=50.0)
    np.testing.assert_allclose(model(IDS).logits, [llama_logits(overridden, ids) for ids in IDS], atol=1e-4)
    with pytest.raises(elm.ConfigError, match="Did you mean rope_theta"):
        ed.AutoEasyDeLModelForCausalLM.from_pretrained(llama, config_kwargs={"rope_thta": 1})


def test_the_quantizer(llama):
    quantizer = ed.EasyQuantizer(ed.EasyDeLQuantizationConfig(dtype=ed.QuantizationType.INT8, block_size=32))
    model = quantizer.quantize_linears(model_of(llama), quantization_pattern="mlp")
    same = model_of(llama, "quantization={dtype: int8, block_size: 32, pattern: mlp}")
    np.testing.assert_array_equal(model(IDS).logits, same(IDS).logits)
    assert ed.EasyQuantizer(None).quantize_array(IDS) is IDS
    with pytest.raises(elm.ConfigError, match="nf4"):
        ed.EasyDeLQuantizationConfig(dtype="nf5")


@pytest.mark.slow
def test_a_large_model_is_set_up_trained_scored_and_asked(llama, chats, tmp_path):
    large = (
        elm.eLargeModel.from_pretrained(str(llama), eval={"max_length": 64}, data={"eval": str(chats)})
        .set_dtype("fp32")
        .set_sharding(axis_dims=(1, -1, 1, 1, 1))
        .set_esurge(max_model_len=64, max_num_seqs=2)
        .add_dataset(str(chats), dataset_type="jsonl")
        .set_trainer(
            "sft", max_sequence_length=128, total_batch_size=2, learning_rate=3e-3, save_directory=tmp_path / "run"
        )
    )
    assert (large.task, large.model_name, large.config["esurge"]["max_num_seqs"]) == ("causal-lm", str(llama), 2)
    assert large.build_model() is large.build_model()
    large.to_json(tmp_path / "saved.json")
    assert elm.eLargeModel.from_json(tmp_path / "saved.json").config["trainer"]["max_length"] == 128

    before = large.eval("perplexity")["results"]["perplexity"]["perplexity"]
    large.train()
    assert large.eval(["perplexity"])["results"]["perplexity"]["perplexity"] < before / 2
    (result,) = large.build_esurge().generate("Count", sampling_params=ed.SamplingParams(max_tokens=3, ignore_eos=True))
    assert result.get_text() == result.outputs[0].text
    assert large.set_quantization("int8", 32).build_model().head.weight.get_value().scheme.block_size == 32
    scores = large.eval(["perplexity", "kl"])["results"]
    assert scores["perplexity"]["perplexity"] < before / 2
    assert scores["kl"]["kl"] < 0.01  # int8 rounding alone. The untrained model is far off.


def test_a_call_keeps_the_settings_that_it_does_not_name(monkeypatch):
    monkeypatch.setattr("elm.builders.evaluation.evaluate", lambda config, _: config)
    large = elm.eLargeModel.from_pretrained("org/model", eval={"num_fewshot": 5}, quantization={"kv_cache": "int8"})
    config = large.set_quantization("nf4").eval("arc_easy")["results"]
    assert (config.eval.num_fewshot, config.quantization.dtype, config.quantization.kv_cache) == (5, "nf4", "int8")


def test_elm_run_carries_out_the_actions_in_order(llama, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {
        "model": {"name_or_path": str(llama)},
        "loader": {"dtype": "fp32"},
        "data": {"train": str(chats), "eval": str(chats)},
        "eval": {"max_length": 64},
        "trainer": {"max_length": 128, "total_batch_size": 2, "learning_rate": 3e-3},
    }
    actions = [
        "validate",
        {"eval": {"output_path": "a.json"}},
        "train",
        {"eval": {"output_path": "b.json"}},
        {"to_yaml": "c.yaml"},
    ]
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"elm": config, "actions": actions}))
    assert main(["run", "run.yaml"]) == 0
    before, after = (
        json.loads((tmp_path / name).read_text())["perplexity"]["perplexity"] for name in ("a.json", "b.json")
    )
    assert after < before / 2
    assert elm.load_config("c.yaml").trainer.max_length == 128


def test_grpo_takes_its_prompts_from_preference_pairs(one_device, llama, tmp_path):
    question = [{"role": "user", "content": "hi"}]
    pair = {side: [*question, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    settings = "trainer={trainer_type: grpo, group_size: 2, rewards: [{length: 4}], max_length: 300}"
    config = elm.load_config(str(llama), settings, f"trainer.save_directory={tmp_path}")
    inputs = resolve_training(config, [pair] * 4).inputs
    batch = inputs.datasets.train[0]
    assert batch["input_ids"][0][batch["segment_ids"][0] > 0].tolist() == inputs.chat.prompt_ids(question)
