"""Multimodal checkpoints as text models alone, against transformers and PEFT."""

import json
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file as save_torch

import elm
from elm.builders.model import resolve_model
from elm.cli import main
from elm.config import LoraConfig
from elm.formats.hf.export import export_model
from elm.formats.peft.export import export_adapter
from elm.formats.source import SafetensorsSource
from elm.formats.tensors import model_tensors
from elm.layers.initialize import initialize
from elm.models.family import wrappers
from elm.models.lora import adapted_parts, attach_lora
from elm.models.quantizer import plan_of
from elm.plan.preflight import preflight
from tests.checkpoints import write_chats
from tests.peers.wrappers import (
    AUTO,
    IDS,
    WRAPPERS,
    add_tensors,
    assert_same_weights,
    edit_config,
    outputs_of,
    reload,
    write_wrapper,
)
from tests.tokenizer import write_tokenizer
from tests.training_runs import assert_same_tensors, tensors, train
from tests.training_runs import model_of as any_model_of

pytestmark = pytest.mark.usefixtures("one_device")


TEXT = "model.task=causal-lm"
# test_vision_language.py has these, and they spell their tensors as others here do.
ALIKE = {"gemma4-whole", "smolvlm", "llava", "qwen2_5_vl", "qwen3_vl"}


def model_of(folder, *overrides):
    return any_model_of(folder, *[TEXT] * (not any("model.task" in each for each in overrides)), *overrides)


@pytest.fixture(scope="module", params=[name for name in WRAPPERS if name not in ALIKE])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return SimpleNamespace(name=request.param, folder=folder, peer=write_wrapper(folder, request.param))


def is_text(name):
    return bool(re.search(r"language_model|text_model|lm_head|^model\.(layers|norm|embed_tokens)", name))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_every_wrapper_is_tested():
    assert {name.partition("-")[0] for name in WRAPPERS} == wrappers().keys()


def test_logits_match_and_no_tower_is_read(case, monkeypatch, capsys):
    names, read = [], SafetensorsSource.read
    monkeypatch.setattr(SafetensorsSource, "read", lambda self, *at: names.append(at[0]) or read(self, *at))
    np.testing.assert_allclose(model_of(case.folder)(IDS)[0], outputs_of(case.peer), atol=3e-4)
    assert names
    assert all(map(is_text, names))
    assert "does not load" in " ".join(capsys.readouterr().err.split())


def test_an_export_is_the_checkpoint_again_in_either_spelling(case, tmp_path, no_read_back):
    current = tmp_path / "current"
    write_wrapper(current, case.name, save_original_format=False)
    for folder, out in (case.folder, tmp_path / "first"), (current, tmp_path / "second"):
        export_model(model_of(folder), None, out)
        assert_same_tensors(out, folder)
        assert (out / "preprocessor_config.json").read_bytes() == (folder / "preprocessor_config.json").read_bytes()
        assert config_of(out)["architectures"] == [type(case.peer).__name__]
        assert config_of(out)["vision_config"] == config_of(folder)["vision_config"]
        np.testing.assert_array_equal(outputs_of(reload(out)), outputs_of(case.peer))


def test_the_plan_counts_the_text_models_parameters(case):
    expected = sum(weight.numel() for name, weight in case.peer.named_parameters() if is_text(name))
    assert preflight(elm.load_config(str(case.folder), TEXT))["parameters"] == expected


def with_random_adapter(model):
    attach_lora(model, LoraConfig(rank=2, alpha=4))
    initialize(model, model.runtime.layout, 0)
    random = np.random.default_rng(0)
    for part in adapted_parts(model):
        part.module.lora.b.set_value(jnp.asarray(random.normal(0, 0.1, part.module.lora.b.get_value().shape), "f4"))
    return model


@pytest.mark.exhaustive_except("gemma3", "qwen3_5_moe", "llama4")
def test_adapters_go_to_peft_and_come_back(case, tmp_path, no_read_back):
    model = with_random_adapter(model_of(case.folder))
    export_adapter(model, tmp_path / "ours")
    export_model(model, None, tmp_path / "merged")
    peer = peft.PeftModel.from_pretrained(reload(case.folder), tmp_path / "ours")
    np.testing.assert_allclose(outputs_of(peer), outputs_of(reload(tmp_path / "merged")), atol=2e-4)
    peer.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs"))
    assert all(map(is_text, theirs))
    assert len(ours) == len(theirs)
    assert_same_weights(model_of(case.folder, f"model.adapter={tmp_path / 'theirs'}"), model)


@pytest.mark.parametrize("trained", [True, False])
def test_an_adapter_of_the_tower_is_never_dropped_silently(trained, tmp_path, capsys, no_read_back):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    patterns = {"model.language_model.layers.1.self_attn.q_proj": 12}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], alpha_pattern=patterns)
    peer = peft.get_peft_model(write_wrapper(base, "gemma3"), config)
    for name, weight in peer.named_parameters():
        if "lora_B" in name and (trained or is_text(name)):
            weight.data.normal_(0, 0.1)
    peer.save_pretrained(adapter)
    model = model_of(base, f"model.adapter={adapter}")
    assert "tensors for towers" in " ".join(capsys.readouterr().err.split())
    if not trained:
        export_model(model, None, tmp_path / "out")
        np.testing.assert_allclose(outputs_of(reload(tmp_path / "out")), outputs_of(peer), atol=1e-4)
        return
    np.testing.assert_allclose(model(IDS)[0], outputs_of(peer), atol=1e-4)
    with pytest.raises(elm.CheckpointError, match=r"vision_tower.*elm merge"):
        export_model(model, None, tmp_path / "out")
    merged = elm.merge({"merge_method": "passthrough", "models": [{"model": f"{base}+{adapter}"}]}, tmp_path / "out")
    torch.testing.assert_close(reload(merged).state_dict(), peer.merge_and_unload().state_dict())
    data = write_chats(tmp_path / "chats.jsonl")
    with pytest.raises(elm.ConfigError, match=r"vision_tower.*could not save again"):
        train(base, data, tmp_path / "run", TEXT, f"model.adapter={adapter}", "trainer.lora.rank=2")


def test_gradients_and_greedy_tokens_of_a_family_that_has_a_head_only_in_its_wrapper(tmp_path):
    peer, model = write_wrapper(tmp_path, "muse_glimmer"), model_of(tmp_path)
    direction = np.random.default_rng(1).normal(size=(*IDS.shape, 320)).astype(np.float32)
    found = dict(model_tensors(jax.jit(jax.grad(lambda model: (model(IDS)[0] * direction).mean()))(model)))
    (peer(input_ids=torch.tensor(IDS)).logits * torch.tensor(direction)).mean().backward()
    expected = {name.replace("language_model.", ""): p.grad for name, p in peer.named_parameters() if is_text(name)}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, atol=1e-4 * gradient.abs().max().item() + 1e-7, err_msg=name)

    engine = elm.build_engine({"model": {"name_or_path": str(tmp_path)}, "inference": {"max_num_seqs": 1}}, model)
    result = engine.generate([IDS[0].tolist()], elm.SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))[0]
    greedy = peer.generate(torch.tensor(IDS[:1]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert list(result.outputs[0].token_ids) == greedy[0, IDS.shape[1] :].tolist()


def test_a_run_and_its_checkpoint_export_the_wrapper_with_its_towers(tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    write_wrapper(base, "qwen3_5_moe", save_original_format=False)
    add_tensors(base, {"mtp.fc.weight": np.ones((2, 3), np.float16)})
    data = write_chats(tmp_path / "chats.jsonl")
    train(base, data, run, "trainer.max_length=64", "trainer.max_training_steps=2", "trainer.save_steps=1")
    before, after = tensors(base), tensors(run / "model")
    assert before.keys() == after.keys()
    assert {name for name in before if before[name].tobytes() != after[name].tobytes()} == set(filter(is_text, before))
    reload(run / "model")
    main(["export", str(run / "checkpoints" / "2"), "--out", str(tmp_path / "step")])
    assert_same_tensors(tmp_path / "step", run / "model")


@pytest.mark.parametrize(
    ("name", "task", "is_wrapped"),
    [
        ("gemma3", "sequence-classification", True),
        ("mistral3", "sequence-classification", False),
        ("mistral3", "embedding", True),
        ("qwen3_5_moe", "embedding", True),
    ],
)
def test_other_tasks_keep_the_wrapper_where_it_has_a_class(name, task, is_wrapped, tmp_path):
    auto = transformers.AutoModel if task == "embedding" else transformers.AutoModelForSequenceClassification
    write_wrapper(tmp_path / "base", name)
    model = model_of(tmp_path / "base", f"model.task={task}")
    export_model(model, None, tmp_path / "plain")
    export_adapter(with_random_adapter(model), tmp_path / "adapter")
    assert ("text_config" in config_of(tmp_path / "plain")) == is_wrapped
    peer = peft.PeftModel.from_pretrained(reload(tmp_path / "plain", auto), tmp_path / "adapter")
    np.testing.assert_allclose(model(IDS)[0], outputs_of(peer), atol=2e-4)
    write_tokenizer(tmp_path / "plain")
    assert_same_weights(any_model_of(tmp_path / "plain", f"model.adapter={tmp_path / 'adapter'}"), model)


def test_overrides_reach_the_text_config_and_a_packed_export_keeps_the_towers(tmp_path, no_read_back):
    base = tmp_path / "base"
    write_wrapper(base, "mistral3")
    overrides = "model.config_overrides.num_hidden_layers=1", "model.config_overrides.text_config.rms_norm_eps=0.5"
    model = model_of(base, *overrides, "quantization=nf4")
    export_model(model, None, tmp_path / "packed")
    write_tokenizer(tmp_path / "packed")
    packed = model_of(tmp_path / "packed")
    assert_same_weights(packed, model)
    export_model(packed, None, tmp_path / "plain", packed=False)
    config = reload(tmp_path / "plain").config.text_config
    assert (config.num_hidden_layers, config.rms_norm_eps) == (1, 0.5)
    towers = {name: value for name, value in tensors(base).items() if not is_text(name)}
    np.testing.assert_equal({name: tensors(tmp_path / "plain")[name] for name in towers}, towers)


def test_what_an_fp8_checkpoint_carries_is_unpacked_with_the_rest(tmp_path, no_read_back):
    base = tmp_path / "base"
    write_wrapper(base, "mistral3")
    stored = load_torch(base / "model.safetensors")
    expected = dict(stored)
    for name in [name for name in stored if re.search(r"layers\.\d+\.(mlp|feed_forward)", name)]:
        codes = (stored[name] * 64).to(torch.float8_e4m3fn)
        scales = torch.rand(codes.shape[0] // 16, codes.shape[1] // 16) / 64
        stored |= {name: codes, f"{name}_scale_inv": scales}
        expected[name] = codes.float() * scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    save_torch(stored, base / "model.safetensors")
    skipped = [f"model.language_model.layers.{layer}.self_attn" for layer in range(2)]
    packing = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": skipped}
    edit_config(base, quantization_config=packing)
    model = model_of(base)
    planned = resolve_model(elm.load_config(str(base), TEXT)).abstract()
    assert plan_of(planned) == plan_of(model)
    assert any("vision_tower" in path for path in plan_of(any_model_of(base)))
    export_model(model, None, tmp_path / "out")
    torch.testing.assert_close(load_torch(tmp_path / "out" / "model.safetensors"), expected)
    reload(tmp_path / "out")


def test_a_published_config_that_omits_most_keys_has_transformers_sizes(tmp_path, monkeypatch):
    """As gemma-3-4b-it has it."""
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": [1, 106], "torch_dtype": "bfloat16"}))
    write_tokenizer(tmp_path)
    with torch.device("meta"):
        peer = AUTO.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    for module in ("elm.infer.capacity", "elm.plan.preflight"):
        monkeypatch.setattr(f"{module}.device_memory", lambda _: 10**14)
    expected = sum(weight.numel() for name, weight in peer.named_parameters() if is_text(name))
    assert preflight(elm.load_config(str(tmp_path)))["parameters"] == expected
