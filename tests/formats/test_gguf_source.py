import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import elm
from elm.cli import main
from elm.errors import CheckpointError
from elm.models.quantizer import plan_of
from tests.adapters import write_adapter, write_merged
from tests.checkpoints import write_llama
from tests.families import write_config
from tests.gguf_files import exported, random_blocks, rewritten, unpack_all
from tests.reference import distance, llama_logits
from tests.tokenizer import TEMPLATE
from tests.training_runs import IDS, logged, model_of, train

pytestmark = pytest.mark.usefixtures("one_device")


def logits(model, *overrides):
    return np.asarray(model_of(model, *overrides)(IDS).logits)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    write_llama(folder / "model", hidden_size=256, intermediate_size=256, tie_word_embeddings=True)
    return exported(folder / "model", folder / "f16.gguf")


@pytest.fixture(scope="module")
def four_bits(llama, tmp_path_factory):
    return exported(llama, tmp_path_factory.mktemp("gguf") / "q4.gguf", "--gguf-type", "q4_0")


def test_an_export_has_the_logits_and_the_tokenizer_of_its_folder(llama, tmp_path):
    file = exported(llama, tmp_path / "m.gguf")
    assert distance(logits(file)[0], llama_logits(llama, IDS[0])) < 3e-3
    chat = [{"role": "user", "content": "Naïve 12345 你好\n\n  x"}]
    own, original = (elm.build_tokenizer(each) for each in (file, llama))
    assert own.apply_chat_template(chat)["input_ids"] == original.apply_chat_template(chat)["input_ids"]
    assert own.eos_token_id == original.eos_token_id


@pytest.mark.parametrize(
    ("names", "bits", "tolerance"),
    [
        (("Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "Q8_0"), {4, 8}, 1e-4),
        (("Q6_K", "Q5_K", "Q5_0", "Q2_K"), {8}, 0.05),
    ],
    ids=["exact", "rounded"],
)
def test_any_mix_of_types_stays_packed_and_has_the_librarys_values(wide, tmp_path, names, bits, tolerance):
    random = np.random.default_rng(0)

    def pack(tensors):
        for at, name in enumerate(name for name, (data, _) in tensors.items() if data.ndim == 2):
            tensors[name] = random_blocks(names[at % len(names)], tensors[name][0].shape, random)

    packed = rewritten(wide, tmp_path / "packed.gguf", change=pack)
    expected, model = logits(rewritten(packed, tmp_path / "plain.gguf", change=unpack_all)), model_of(packed)
    assert len(plan_of(model)) == 15 and {each.format.bits for each in plan_of(model).values()} == bits
    assert distance(model(IDS).logits, expected) < tolerance
    assert distance(logits(packed, "quantization.activations=int8"), expected) < 0.1


def test_a_type_that_is_rounded_is_decoded_once(wide, tmp_path, monkeypatch):
    blocks, kind = random_blocks("Q6_K", (320, 256), np.random.default_rng(0))
    file = rewritten(wide, tmp_path / "m.gguf", change=lambda own: own.update({"token_embd.weight": (blocks, kind)}))
    rounded = gguf.dequantize(gguf.quantize(gguf.dequantize(blocks, kind), Type.Q8_0), Type.Q8_0)
    decoded, dequantize = [], gguf.dequantize
    monkeypatch.setattr(gguf, "dequantize", lambda rows, of: decoded.extend([of] * len(rows)) or dequantize(rows, of))
    np.testing.assert_array_equal(model_of(file).embedding.weight.get_value().dequantize(), rounded)
    assert decoded.count(kind) == 320


@pytest.mark.slow
def test_packed_experts_load_from_one_tensor_onto_a_mesh(tmp_path, devices):
    folder = write_config(tmp_path / "model", "mixtral", hidden_size=64, initializer_range=0.2)
    apart = exported(folder, tmp_path / "apart.gguf", "model.from_scratch=true", "--gguf-type", "q4_0")

    def fuse(tensors):
        for layer in range(2):
            (gate, kind), (up, _) = (tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up"))
            tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], axis=1), kind

    expected = logits(rewritten(apart, tmp_path / "plain.gguf", change=unpack_all))
    devices(4)
    fused = rewritten(apart, tmp_path / "fused.gguf", change=fuse)
    assert distance(logits(fused, "sharding.axis_dims=[1,1,2,2,1]"), expected) < 1e-4


@pytest.mark.slow
def test_lora_trains_on_a_file_and_exports_for_llama_cpp(four_bits, chats, tmp_path, capsys):
    plain = rewritten(four_bits, tmp_path / "plain.gguf", change=unpack_all)
    runs = [train(file, chats, tmp_path / file.stem, "trainer.lora.rank=4") for file in (four_bits, plain)]
    np.testing.assert_allclose(*map(logged, runs), rtol=1e-3)
    adapter = f"model.adapter={runs[0] / 'adapter'}"
    assert distance(logits(runs[0] / "model"), logits(four_bits, adapter)) < 1e-4
    file = exported(runs[0], tmp_path / "lora.gguf", "--format", "gguf-lora")
    assert len(gguf.GGUFReader(file).tensors) == 2 * 7 * 2
    assert main(["export", str(runs[0]), "--gguf-type", "q4_0", "--out", str(tmp_path / "again.gguf")]) == 2
    assert "would round away much of what" in capsys.readouterr().err


def test_the_adapters_factors_multiply_to_what_merging_adds(llama, tmp_path):
    adapter = write_adapter(llama, tmp_path / "adapter", 4, ["0.self_attn.q", "k_proj", "down_proj", "lm_head"])
    write_merged(llama, adapter, tmp_path / "merged")
    files = exported(llama, tmp_path / "a.gguf"), exported(tmp_path / "merged", tmp_path / "b.gguf")
    files += (exported(llama, tmp_path / "c.gguf", f"model.adapter={adapter}", "--format", "gguf-lora"),)
    base, merged, factors = ({one.name: one.data for one in gguf.GGUFReader(file).tensors} for file in files)
    for name in base:
        added = factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"] if f"{name}.lora_a" in factors else 0
        np.testing.assert_allclose(base[name] + added, merged[name], atol=1e-3)


@pytest.mark.parametrize(("template", "warns"), [(None, False), (TEMPLATE, False), ("{{ messages }}", True)])
def test_only_an_adapter_with_another_template_is_warned_of(llama, tmp_path, capsys, template, warns):
    base = shutil.copytree(llama, tmp_path / "base")
    adapter = write_adapter(base, tmp_path / "adapter", 2, ["q_proj"])
    if template is None:
        (base / "tokenizer.json").unlink()  # It is not needed then.
    else:
        (adapter / "chat_template.jinja").write_text(template)
    exported(base, tmp_path / "a.gguf", f"model.adapter={adapter}", "--format", "gguf-lora")
    assert ("--chat-template-file" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("extra", "cause"), [({"model.norm.weight": np.ones(64)}, "norm.weight whole"), (None, "is not set")]
)
def test_an_adapter_that_llama_cpp_cannot_apply_is_refused(llama, tmp_path, capsys, extra, cause):
    words = ["export", str(llama), "--format", "gguf-lora", "--out", str(tmp_path / "a.gguf")]
    if extra:
        words.append(
            f"model.adapter={write_adapter(llama, tmp_path / 'a', 2, ['q_proj'], 8, extra, modules_to_save=['norm'])}"
        )
    assert main(words) == 2
    assert cause in " ".join(capsys.readouterr().err.split()) and not (tmp_path / "a.gguf").exists()


@pytest.mark.slow
def test_the_command_generates_as_from_the_values(four_bits, tmp_path, capsys):
    texts = []
    for file in (four_bits, rewritten(four_bits, tmp_path / "plain.gguf", change=unpack_all)):
        assert (
            main(["generate", str(file), "loader=fp32", "--prompt", "Hi", "--temperature", "0", "--max-tokens", "8"])
            == 0
        )
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and texts[0].strip()


def test_new_tokens_grow_a_packed_table(four_bits):
    grown = logits(four_bits, "model.added_tokens=[extra]")
    assert grown.shape[-1] > 320 and distance(grown[..., :320], logits(four_bits)) < 1e-4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("blk.1.ffn_up.weight"), "layers.1.mlp.up_proj.weight is missing"),
        (lambda tensors: tensors.update({"blk.2.ffn_up.weight": tensors["blk.1.ffn_up.weight"]}), "holds blk.2.ffn_up"),
        (lambda tensors: tensors.update({"blk.1.attn_k.weight": tensors["blk.1.attn_q.weight"]}), "has the shape"),
    ],
)
def test_tensors_that_do_not_fit_are_named(four_bits, tmp_path, change, cause):
    with pytest.raises(CheckpointError, match=cause):
        model_of(rewritten(four_bits, tmp_path / "m.gguf", change=change))
