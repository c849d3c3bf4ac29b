"""Every family against transformers."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

import elm
from elm.config import LoraConfig
from elm.formats.hf.export import export_model
from elm.formats.peft.export import export_adapter
from elm.formats.tensors import model_tensors
from elm.layers.initialize import initialize
from elm.layers.inputs import Inputs
from elm.models.lora import adapted_parts, attach_lora
from tests.peers.families import reload, write_checkpoint
from tests.tiny_configs import DECODERS, ENCODERS, HEADLESS, SEQ2SEQ
from tests.tokenizer import write_tokenizer
from tests.training_runs import model_of

CASES = [(name, "causal-lm") for name in DECODERS] + [(name, "seq2seq") for name in SEQ2SEQ]
CASES += [(name, "sequence-classification") for name in (*ENCODERS, "gpt2", "bart")] + [
    (name, "embedding") for name in ("bert", *HEADLESS)
]
RANDOM = np.random.default_rng(0)
IDS, TARGET = RANDOM.integers(3, 320, (3, 24)), RANDOM.integers(3, 320, (3, 20))
IDS[[0, 1, 2], [23, 12, 23]] = 2  # An encoder-decoder's classifier reads the end token.
# Rows are padded on either side, and one is shorter than the trained length of the scaled ropes.
MASK = np.array([[1] * 24, [1] * 13 + [0] * 11, [0] * 4 + [1] * 20])


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def case(request, tmp_path_factory):
    name, task = request.param
    folder = tmp_path_factory.mktemp(name)
    peer = write_checkpoint(folder, name, task)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("elm.parallel.mesh.all_devices", lambda: jax.devices()[:1])
        yield SimpleNamespace(folder=folder, peer=peer, task=task, model=model_of(folder))


def only(case, *tasks):
    if case.task not in tasks:
        pytest.skip(f"not for {case.task}")


def peer_outputs(peer, task):
    """Each row alone, with no padding."""
    outputs = []
    for row, (ids, mask) in enumerate(zip(IDS, MASK, strict=True)):
        target = {"decoder_input_ids": torch.tensor(TARGET[row : row + 1])} if task == "seq2seq" else {}
        # A dynamic rope remembers the longest sequence so far, until it sees a short one.
        peer(input_ids=torch.tensor([[2]]), **target)
        outputs.append(peer(input_ids=torch.tensor(ids[None, mask == 1]), **target)[0][0])
    return torch.cat(outputs)


def real_part(outputs, task):
    return outputs[MASK == 1] if task in ("causal-lm", "embedding") else outputs.reshape(-1, *outputs.shape[2:])


def outputs_of(model):
    target = {"decoder_input_ids": TARGET} if model.task == "seq2seq" else {}
    return real_part(model(IDS, MASK, **target)[0], model.task)


def test_the_familys_outputs_match(case):
    assert case.model.task == case.task
    expected = peer_outputs(case.peer, case.task).detach()
    np.testing.assert_allclose(jax.jit(outputs_of)(case.model), expected, atol=1e-4)


def test_a_classifiers_engine_scores_packed_inputs_as_if_each_were_alone(case):
    only(case, "sequence-classification")
    write_tokenizer(case.folder)
    engine = elm.build_engine(case.folder, case.model)
    found = engine.classify([ids[mask == 1].tolist() for ids, mask in zip(IDS, MASK, strict=True)])
    expected = peer_outputs(case.peer, case.task).detach()
    np.testing.assert_allclose(np.ravel([each.logits for each in found]), expected, atol=1e-4)


@pytest.mark.exhaustive_except(
    "llama",
    "gemma2",
    "gpt2",
    "qwen3_moe",
    "gpt_oss",
    "deepseek_v3",
    "gemma4_text",
    "llama4_text",
    "qwen3_5_text",
    "kimi_linear",
    "nemotron_h",
    "lfm2",
    "t5",
    "bert",
)
def test_the_familys_gradients_match(case, tmp_path):
    expected = peer_outputs(case.peer, case.task)
    direction = np.random.default_rng(1).normal(size=expected.shape).astype(np.float32)

    gradients = jax.jit(jax.grad(lambda model: (outputs_of(model) * direction).mean()))(case.model)

    # Saved as if they were weights, transformers' gradients take the names and layout of a checkpoint.
    (expected * torch.tensor(direction)).mean().backward()
    twin = reload(case.folder, case.task)
    for name, weight in case.peer.named_parameters():
        twin.get_parameter(name).data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    twin.save_pretrained(tmp_path)
    wanted, found = load_file(tmp_path / "model.safetensors"), dict(model_tensors(gradients))
    wanted = {case.model.description.usual_name(name): gradient for name, gradient in wanted.items()}
    # Buffers do not train, and what was saved in place of their gradients is their values.
    buffers = {name.rpartition(".")[2] for name, _ in twin.named_buffers()} - {"bias"}
    wanted, found = ({k: v for k, v in each.items() if k.rpartition(".")[2] not in buffers} for each in (wanted, found))
    assert all(name in found or not gradient.any() for name, gradient in wanted.items())
    for name, gradient in found.items():
        # transformers' own gradients differ by up to 2e-4 between fp32 and fp64.
        np.testing.assert_allclose(gradient, wanted[name], atol=5e-4 * np.abs(wanted[name]).max() + 1e-7, err_msg=name)


def test_the_export_reloads_in_transformers(case, tmp_path):
    export_model(case.model, None, tmp_path / "out")
    found, expected = (
        peer_outputs(peer, case.task).detach() for peer in (reload(tmp_path / "out", case.task), case.peer)
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.exhaustive_except("llama", "qwen3_moe", "gpt2")
def test_packed_examples_with_an_adapter_give_what_peft_gives_for_each_alone(case, tmp_path):
    only(case, "causal-lm")
    model = jax.tree.map(lambda leaf: leaf, case.model)
    attach_lora(model, LoraConfig(rank=2, alpha=4))
    initialize(model, model.runtime.layout, 0)
    for part in adapted_parts(model):
        part.module.lora.b.set_value(jnp.asarray(RANDOM.normal(0, 0.1, part.module.lora.b.get_value().shape), "f4"))
    export_adapter(model, tmp_path / "adapter")
    peer = peft.PeftModel.from_pretrained(reload(case.folder, case.task), tmp_path / "adapter")
    expected = torch.cat([peer(input_ids=torch.tensor(ids))[0] for ids in np.split(IDS[:1], [9], axis=1)], dim=1)
    positions = np.r_[:9, :15][None]
    packed = Inputs(IDS[:1], positions, (positions == 0).cumsum(1))
    logits = jax.jit(lambda model: model.vocabulary_head()(model.forward(packed).hidden))(model)
    np.testing.assert_allclose(logits, expected.detach(), atol=2e-4)


@pytest.mark.exhaustive_except("llama", "deepseek_v3", "qwen3_5_text", "t5", "bert")
def test_bf16_is_as_near_to_fp32_as_transformers_own(case):
    """By the median, since in either a near tie may send a token to other experts."""
    only(case, "causal-lm")
    ids = torch.tensor(IDS)
    with torch.no_grad():
        exact, theirs = (
            reload(case.folder, case.task, dtype=dtype)(ids)[0].float().numpy() for dtype in ("float32", "bfloat16")
        )
    ours = model_of(case.folder, "loader=bf16")(IDS)[0]
    assert np.median(np.abs(ours - exact)) <= 2 * np.median(np.abs(theirs - exact))


@pytest.mark.exhaustive_except("llama", "gemma3_text", "qwen3_moe", "gpt2", "bart")
def test_cached_decoding_equals_uncached(case):
    only(case, "causal-lm", "seq2seq")
    inference = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "page_size": 4}
    engine = elm.build_engine({"model": {"name_or_path": str(case.folder)}, "inference": inference}, case.model)
    engine.runner.capacity.__dict__["buckets"] = (4,)  # One compile.
    prompts = [IDS[0, :13].tolist(), IDS[0, :19].tolist()]
    params = elm.SamplingParams(max_tokens=7, temperature=0, ignore_eos=True, logprobs=0)
    for prompt, result in zip(prompts, engine.generate(prompts, params), strict=True):
        answer = result.outputs[0]
        for at, entry in enumerate(answer.logprobs):
            if case.task == "seq2seq":
                inputs = {"input_ids": [prompt], "decoder_input_ids": [[0, *answer.token_ids[:at]]]}
            else:
                case.peer(torch.tensor([[5]]))
                inputs = {"input_ids": [prompt + answer.token_ids[:at]]}
            logits = case.peer(**{key: torch.tensor(ids) for key, ids in inputs.items()}).logits[0, -1]
            assert entry.token_id == logits.argmax()
            assert entry.logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-4)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "qwen2_moe", "minimax_m2", "ernie4_5_moe"])
def test_the_balance_loss_matches(name, tmp_path, one_device):
    peer, model = write_checkpoint(tmp_path, name, "causal-lm"), model_of(tmp_path)
    expected = peer(torch.tensor(IDS[:2]), torch.tensor(MASK[:2]), output_router_logits=True).aux_loss.item()
    found = jax.jit(lambda model: model.forward(model.as_inputs(IDS[:2], MASK[:2])).balance_loss)(model)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "bert", "roberta", "bart"])
def test_peft_reads_an_adapter_with_its_head(name, tmp_path, one_device):
    task = "sequence-classification"
    peer, model = write_checkpoint(tmp_path, name, task), model_of(tmp_path)
    attach_lora(model, LoraConfig(rank=2, alpha=4))
    initialize(model, model.runtime.layout, 0)
    changed = [part.module.lora.b for part in adapted_parts(model)] + [
        part.module.weight for part in model.head_parts()
    ]
    for weight in changed:
        weight.set_value(jnp.asarray(RANDOM.normal(0, 0.2, weight.get_value().shape), jnp.float32))
    export_adapter(model, tmp_path / "adapter")
    expected = peer_outputs(peft.PeftModel.from_pretrained(peer, tmp_path / "adapter"), task).detach()
    np.testing.assert_allclose(outputs_of(model), expected, atol=1e-4)
    np.testing.assert_allclose(
        outputs_of(model_of(tmp_path, f"model.adapter={tmp_path / 'adapter'}")), expected, atol=1e-4
    )
