"""Vision-language models with images, against transformers' models and processors, and PEFT."""

import json
import sys
from importlib import import_module
from types import SimpleNamespace

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import elm
from elm.cli import main
from elm.formats.hf.export import export_model
from elm.formats.names import StoredNames
from elm.formats.tensors import model_tensors
from elm.models.family import wrappers
from elm.models.vision.idefics3 import _buckets
from elm.plan.preflight import preflight
from tests.peers.wrappers import AUTO, edit_config, reload, write_wrapper
from tests.pictures import END_ID, IMAGE_ID, START_ID, noise, write_image_tokenizer
from tests.training_runs import assert_same_tensors, logged, model_of, train

pytestmark = pytest.mark.usefixtures("one_device")

SQUARE = {"size": {"height": 8, "width": 8}}
CROPS = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
GRID = {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 400}}
GEMMA = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
GEMMA |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<end_of_utterance>")
# The stem of the image processor's class and its settings, and the same for the processor.
QWEN = "Qwen2VL", GRID, "Qwen2VL", {}
GEMMA4 = "Gemma4", {"patch_size": 2, "max_soft_tokens": 70}, "Gemma4", {}
PROCESSORS = {
    "idefics3": ("Idefics3", CROPS, "Idefics3", {"image_seq_len": 4}),
    "smolvlm": (
        "SmolVLM",
        {"do_image_splitting": False, "max_image_size": {"longest_edge": 55}},
        "Idefics3",
        {"image_seq_len": 9},
    ),
    "llava": (
        "CLIP",
        {"size": {"shortest_edge": 8}, "crop_size": 8},
        "Llava",
        {"patch_size": 2, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    ),
    "gemma3": ("Gemma3", SQUARE, "Gemma3", {"image_seq_length": 4}),
    "gemma4": GEMMA4,
    "gemma4-whole": GEMMA4,
    "mistral3": (
        "Pixtral",
        {"size": {"longest_edge": 16}, "patch_size": 2},
        "Pixtral",
        {"patch_size": 2, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
} | dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], QWEN)
IMAGES = [noise(22, 13), noise(9, 14)]


def write_model(folder, name):
    """transformers' model and processor."""
    key = "index" if name in ("llava", "gemma3", "mistral3") else "id"
    ids = {"image": IMAGE_ID} | ({"boi": START_ID, "eoi": END_ID} if "gemma" in name else {})
    changes = {f"{token}_token_{key}": value for token, value in ids.items()}
    peer = write_wrapper(folder, name, changes=changes | {"text_config": {"max_position_embeddings": 256}})
    placeholder = "<boi>" if name == "gemma3" else "<boi><image><eoi>" if "qwen" in name else "<image>"
    write_image_tokenizer(folder, placeholder)
    stem, settings, processor_stem, own = PROCESSORS[name]
    images = getattr(transformers, f"{stem}ImageProcessorPil")(**settings)
    images.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=GEMMA)
    # The module's own class does not ask for torchvision.
    module = {"Qwen2VL": "qwen2_vl"}.get(processor_stem, processor_stem.lower())
    pixtral = "transformers.models.pixtral.image_processing_"
    sys.modules.setdefault(f"{pixtral}pixtral", import_module(f"{pixtral}pil_pixtral"))
    kind = getattr(import_module(f"transformers.models.{module}.processing_{module}"), f"{processor_stem}Processor")
    # The processors of video and sound need torchvision, and have no part in this.
    names = kind.get_attributes()
    unchecked = {"check_argument_for_proper_class": lambda *_: None, "get_attributes": classmethod(lambda _: names)}
    kind = type(kind.__name__, (kind,), unchecked)
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images, "tokenizer": tokenizer}
    return peer, kind(**parts, **own)


def question(parts):
    first, second = parts
    return [
        {"role": "user", "content": [first, {"type": "text", "text": "and"}, second, {"type": "text", "text": "?"}]}
    ]


def processed(processor, conversations, images, **options):
    texts = [processor.tokenizer.apply_chat_template(each, tokenize=False, **options) for each in conversations]
    return dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))


@pytest.fixture(scope="module", params=PROCESSORS)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    peer, processor = write_model(folder, request.param)
    turns = question([{"type": "image"}] * 2)
    inputs = processed(processor, [turns], [IMAGES], add_generation_prompt=True)
    return SimpleNamespace(name=request.param, folder=folder, peer=peer, processor=processor, inputs=inputs)


def test_every_tower_is_tested():
    assert {name.partition("-")[0] for name in PROCESSORS} == {name for name, each in wrappers().items() if each.vision}


@pytest.mark.exhaustive_except("smolvlm", "llava", "gemma3", "gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl")
def test_logits_and_gradients_with_two_images_of_different_sizes(case):
    model, arrays = model_of(case.folder), {name: value.numpy() for name, value in case.inputs.items()}
    assert model.task == "image-text-to-text"
    expected = case.peer(**case.inputs).logits
    direction = np.random.default_rng(1).normal(size=expected.shape).astype(np.float32)

    def weighted(model):
        logits = model(**arrays).logits
        return (logits * direction).mean(), logits

    gradients, logits = jax.jit(jax.grad(weighted, has_aux=True))(model)
    # Some random models magnify rounding, in transformers too.
    pixels = case.inputs["pixel_values"]
    nudged = (case.inputs | {"pixel_values": pixels * (1 + 2e-7 * torch.randn_like(pixels))} for _ in range(3))
    tolerance = max(1e-4, *(3 * (case.peer(**each).logits - expected).abs().max().item() for each in nudged))
    assert tolerance < 5e-3
    np.testing.assert_allclose(logits, expected.detach(), atol=tolerance)
    (expected * torch.tensor(direction)).mean().backward()
    found = {name: value for name, value in model_tensors(gradients) if model.description.is_in_tower(name)}
    wanted = {name: weight.grad for name, weight in case.peer.named_parameters() if weight.grad is not None}
    wanted = {name: gradient for name, gradient in wanted.items() if model.description.is_in_tower(name)}
    assert wanted
    largest = max(gradient.abs().max().item() for gradient in wanted.values())
    for name, gradient in wanted.items():
        np.testing.assert_allclose(found[name], gradient, atol=5 * tolerance * largest, err_msg=name)


@pytest.mark.exhaustive_except("gemma3", "qwen3_vl")
def test_the_engine_gives_the_processors_ids_and_the_same_greedy_tokens(case):
    # Steps end inside images wherever the model allows it, and the second request begins inside the first's pages.
    inference = {"max_num_seqs": 2, "page_size": 4, "max_num_batched_tokens": 72 if "whole" in case.name else 6}
    engine = elm.build_engine(
        elm.load_config({"model": {"name_or_path": str(case.folder)}, "inference": inference}, "loader.dtype=fp32")
    )
    turns = question([{"type": "image", "image": image} for image in IMAGES])
    params = elm.SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=0)
    first, again = (engine.chat(turns, params)[0] for _ in range(2))
    assert first.prompt_token_ids == case.inputs["input_ids"][0].tolist()
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    greedy = case.peer.generate(**case.inputs, max_new_tokens=5, **options)
    expected = [logits.log_softmax(-1).max().item() for logits in greedy.logits]
    assert again.cached_tokens > 0
    for result in first, again:
        assert result.outputs[0].token_ids == greedy.sequences[0, -5:].tolist()
        np.testing.assert_allclose([entry.logprob for entry in result.outputs[0].logprobs], expected, atol=2e-4)


def test_an_export_is_the_checkpoint_again(case, tmp_path, no_read_back):
    assert main(["export", str(case.folder), "loader.dtype=fp32", "--out", str(tmp_path / "out")]) == 0
    assert_same_tensors(tmp_path / "out", case.folder)
    with torch.no_grad():
        np.testing.assert_array_equal(reload(tmp_path / "out")(**case.inputs).logits, case.peer(**case.inputs).logits)


def write_rows(folder):
    for number, image in enumerate(IMAGES):
        image.save(folder / f"{number}.png")
    rows = [([0, 1], "<image>and<image>?", "two"), ([1], "what is <image>", "one"), ([], "none?", "no")]
    lines = [
        {"images": [f"{at}.png" for at in shown], "prompt": prompt, "completion": reply}
        for shown, prompt, reply in rows
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return rows


def peer_loss(peer, processor, rows):
    """The mean over the replies' tokens, each row by itself."""
    losses = []
    for shown, prompt, reply in rows:
        first, *rest = prompt.split("<image>")
        parts = [{"type": "text", "text": first}]
        parts += [part for text in rest for part in ({"type": "image"}, {"type": "text", "text": text})]
        turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]
        inputs = processed(processor, [turns], [[IMAGES[at] for at in shown]] if shown else None)
        count = len(processor.tokenizer.encode(f"{reply}<|im_end|>"))
        peer.base_model.rope_deltas = None
        logits, ids = peer(**inputs).logits[0], inputs["input_ids"][0]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[-count - 1 : -1])
    return torch.cat(losses).mean()


@pytest.mark.parametrize(("name", "vision"), [("qwen3_vl", True), ("gemma3", False), ("idefics3", "projector")])
@pytest.mark.exhaustive_except("qwen3_vl-True")
def test_packed_rows_have_the_same_loss_and_peft_loads_the_adapter(name, vision, tmp_path, no_read_back):
    peer, processor = write_model(tmp_path / "base", name)
    rows, run = write_rows(tmp_path), tmp_path / "run"
    settings = "trainer.max_training_steps=2", "trainer.lora.rank=2", f"trainer.train_vision={vision}"
    train(
        tmp_path / "base",
        tmp_path / "rows.jsonl",
        run,
        "trainer.max_length=256",
        "trainer.learning_rate=0.05",
        *settings,
        f"data.eval={tmp_path / 'rows.jsonl'}",
    )
    np.testing.assert_allclose(logged(run)[0], peer_loss(peer, processor, rows).item(), atol=1e-4)
    adapted = peft.PeftModel.from_pretrained(peer, run / "adapter").base_model.model
    for tuned in adapted, reload(run / "model"):
        np.testing.assert_allclose(logged(run, "eval_loss")[-1], peer_loss(tuned, processor, rows).item(), atol=2e-4)
    factors = load_file(run / "adapter" / "adapter_model.safetensors")
    moved = {name for name, value in factors.items() if "lora_B" in name and value.any()}
    assert any("blocks" in name or "vision_" in name for name in moved) == (vision is True)
    assert any("merger" in name or "connector" in name for name in moved) == bool(vision)
    again = model_of(tmp_path / "base", f"model.adapter={run / 'adapter'}")
    spell, merged = StoredNames(again.description), load_file(run / "model" / "model.safetensors")
    for name, value in model_tensors(again):
        np.testing.assert_allclose(value, merged[spell(name)], atol=1e-6)


def test_a_flat_config_and_experts_in_either_layout(tmp_path, no_read_back):
    peer, processor = write_model(tmp_path / "flat", "qwen2_5_vl")
    config = json.loads((tmp_path / "flat" / "config.json").read_text())
    text = config["text_config"]
    rope = text.pop("rope_parameters")
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (tmp_path / "flat" / "config.json").write_text(json.dumps(config.pop("text_config") | config | older))
    moe, _ = write_model(tmp_path / "moe", "qwen3_vl_moe")
    moe.save_pretrained(tmp_path / "moe", save_original_format=False)
    inputs = processed(processor, [question([{"type": "image"}] * 2)], [IMAGES])
    for name, model in ("flat", peer), ("moe", moe):
        export_model(model_of(tmp_path / name), None, tmp_path / f"{name}-out")
        assert_same_tensors(tmp_path / f"{name}-out", tmp_path / name)
        with torch.no_grad():
            np.testing.assert_array_equal(reload(tmp_path / f"{name}-out")(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["gemma3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_the_plan_counts_a_real_towers_parameters(name, tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model(name)
    if "qwen" in name:
        config.vision_config.out_hidden_size = config.text_config.hidden_size
    config.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=[wrappers()[name].classes["causal-lm"]])
    write_image_tokenizer(tmp_path)
    with torch.device("meta"):
        peer = AUTO.from_config(config)
    for module in ("elm.infer.capacity", "elm.plan.preflight"):
        monkeypatch.setattr(f"{module}.device_memory", lambda _: 10**14)
    unused = (
        "vision_tower.head",
        *(("vision_tower.post_layernorm", "vision_tower.encoder.layers.23.") * (name == "llava")),
    )
    expected = sum(
        weight.numel() for path, weight in peer.named_parameters() if not any(part in path for part in unused)
    )
    assert preflight(elm.load_config(str(tmp_path)))["parameters"] == expected


@pytest.mark.parametrize("side", [26, 27, 32, 70])
def test_positions_fall_into_the_same_buckets(side):
    fractions = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    assert (
        list(_buckets(side)) == torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True).tolist()
    )
