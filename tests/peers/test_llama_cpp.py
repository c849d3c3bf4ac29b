"""llama.cpp runs the GGUF files that elm writes, and the reverse. Its programs are in LLAMA_CPP_BIN or on PATH."""

import json
import os
import shutil
import socket
import subprocess
import time

import gguf
import httpx2
import numpy as np
import peft
import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

import elm
from elm.cli import main
from elm.data import Chat
from elm.data.chat.export import PortableTokenizer
from elm.data.notes import collecting
from tests.checkpoints import write_llama
from tests.data.chat.test_rewrites import MISTRAL, chatml
from tests.gguf_files import exported
from tests.peers.families import write_checkpoint
from tests.reference import distance
from tests.tiny_configs import LONGROPE, YARN
from tests.training_runs import model_of

TEXT = "It's 2024:  12345 cafés, I'LL say…\n\n  naïve HTTPServer 你好 🙂 x=1+2;\tdone  7 times"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def llama_cpp():
    path = os.environ.get("LLAMA_CPP_BIN")
    if not shutil.which("llama-tokenize", path=path):
        pytest.skip("llama.cpp's programs are neither in LLAMA_CPP_BIN nor on PATH")

    def run(program, *words):
        command = [shutil.which(program, path=path), *map(str, words)]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout

    return run


def export(model, out, kind="f16"):
    assert main(["export", str(model), "--format", "gguf", "--gguf-type", kind, "--out", str(out)]) == 0
    return out / f"model-{kind}.gguf"


def token_ids(llama_cpp, file, text):
    return json.loads(llama_cpp("llama-tokenize", "-m", file, "-p", text, "--ids", "--log-disable"))


def ask_server(file, route, **request):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))
    command = [program, "-m", file, "--jinja", "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "256"]
    transport = httpx2.HTTPTransport(retries=8)
    with (
        subprocess.Popen([*command, "--no-warmup", "--parallel", "1"]) as server,
        httpx2.Client(transport=transport, trust_env=False, base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):
        try:
            while client.get("/health").status_code == 503:
                time.sleep(0.1)
            answer = client.post(route, json=request)
        finally:
            server.terminate()
    assert answer.is_success, answer.text
    return answer.json()


def parts_of_characters(folder):
    """Random weights would string these tokens into bytes that are no UTF-8, and the server refuses to send those."""
    tokenizer = elm.build_tokenizer(folder)
    return [token for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([token])]


def continuation(file, prompt, count, banned=()):
    """The greedy ids. On a busy machine, `llama-completion` exits before it has printed all of its text."""
    request = {"n_predict": count, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    request["logit_bias"] = [[token, False] for token in banned]
    return ask_server(file, "/completion", prompt=prompt, **request)["tokens"]


def test_smollm2_keeps_its_ids_and_its_greedy_continuation(llama_cpp, tmp_path):
    name, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "The three largest cities of France are"
    file, tokenizer = export(name, tmp_path / "out"), elm.build_tokenizer(name)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    assert token_ids(llama_cpp, file, chat) == tokenizer.encode(chat)

    ids, model = tokenizer.encode(prompt), elm.build_model(elm.load_config(name, "loader.dtype=fp32"))
    written = continuation(file, prompt, 16)
    assert len(written) == 16
    assert np.asarray(model([ids + written]).logits)[0, len(ids) - 1 : -1].argmax(-1).tolist() == written


# Each tiny config, less what llama.cpp lacks.
NO_WINDOW = {"sliding_window": None}
FAMILIES = {
    "llama": {},
    "mistral": NO_WINDOW | {"rope_scaling": {"type": "linear", "factor": 2.0}, "max_position_embeddings": 256},
    "mixtral": NO_WINDOW,
    "qwen2": {"use_sliding_window": False, "rope_scaling": YARN | {"attention_factor": 1.5}},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text": {"linear_value_head_dim": 16},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "gemma4_text": {},
    "gemma4_text-moe": {},
    # llama.cpp chooses the factors by the size of its context, so both lists are the long one.
    "phi3": NO_WINDOW | {"rope_scaling": LONGROPE | {"short_factor": LONGROPE["long_factor"]}},
    "olmo2": {},
    "granite": {},
    "gpt2": {},
    "gpt_neox": {},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "mlp_bias": False},
}


def last_logits(llama_cpp, file, prompt, *words):
    folder = file.parent / "logits"
    saving = "--save-logits", "--logits-output-dir", folder
    llama_cpp("llama-debug", "-m", file, "-p", prompt, "-t", 1, "-c", 256, *saving, *words)
    return np.fromfile(folder / f"llamacpp-{file.stem}.bin", np.float32)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_transformers_logits_and_greedy_text(llama_cpp, tmp_path, name):
    folder, prompt = tmp_path / "model", "a rather long prompt, so that slow waves turn"
    peer = write_checkpoint(folder, name, "causal-lm", **FAMILIES[name])
    file, tokenizer = export(folder, tmp_path / "out"), elm.build_tokenizer(folder)
    ids = torch.tensor([tokenizer.encode(prompt)])
    expected = peer(ids).logits[0, -1].detach().numpy()
    assert distance(last_logits(llama_cpp, file, prompt), expected) < 0.01
    assert distance(model_of(file)(ids.numpy()).logits[0, -1], expected) < 0.01
    # llama.cpp knows the first two as end tokens by their text, and is told to pass them over.
    banned = [0, 2, *parts_of_characters(folder)]
    greedy = peer.generate(ids, max_new_tokens=6, suppress_tokens=banned, do_sample=False)[0, ids.shape[1] :]
    assert continuation(file, prompt, 6, banned) == greedy.tolist()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "qwen3_moe", "gpt_neox"])
def test_an_exported_adapter_gives_pefts_logits(llama_cpp, tmp_path, name):
    folder, prompt = tmp_path / "model", "a rather long prompt, so that slow waves turn"
    peer = write_checkpoint(folder, name, "causal-lm", **FAMILIES[name])
    ids = torch.tensor([elm.build_tokenizer(folder).encode(prompt)])
    before = peer(ids).logits[0, -1].detach().numpy()
    linear = {
        path.rpartition(".")[2] for path, each in peer.base_model.named_modules() if type(each) is torch.nn.Linear
    }
    experts = ["experts.gate_up_proj", "experts.down_proj"] if name == "qwen3_moe" else None
    lora = peft.LoraConfig(r=4, lora_alpha=6, target_modules=linear, target_parameters=experts, init_lora_weights=False)
    (peer := peft.get_peft_model(peer, lora)).save_pretrained(tmp_path / "adapter")
    expected, base = peer(ids).logits[0, -1].detach().numpy(), export(folder, tmp_path / "out")
    adapter = exported(base, tmp_path / "lora.gguf", f"model.adapter={tmp_path / 'adapter'}", "--format", "gguf-lora")
    assert distance(last_logits(llama_cpp, base, prompt, "--lora", adapter), expected) < 0.01
    assert distance(before, expected) > 0.1


def test_a_file_of_llama_quantize_gives_llama_cpps_logits(llama_cpp, tmp_path):
    changes = FAMILIES["qwen3_5_text"] | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    changes |= {"layer_types": None, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    write_checkpoint(folder := tmp_path / "model", "qwen3_5_text", "causal-lm", **changes)
    llama_cpp("llama-quantize", export(folder, tmp_path / "out"), packed := tmp_path / "packed.gguf", "Q4_K_S", 1)
    # On its values, llama.cpp does not round the activations.
    llama_cpp("llama-quantize", "--allow-requantize", packed, plain := tmp_path / "plain.gguf", "F32", 1)
    ids = elm.build_tokenizer(packed).encode(prompt := "a rather long prompt")
    assert distance(model_of(packed)([ids]).logits[0, -1], last_logits(llama_cpp, plain, prompt)) < 0.05


@pytest.mark.parametrize("kind", ["q4_k_m", "q6_k"])
def test_k_quants_have_the_types_of_llama_quantize_and_lose_no_more(llama_cpp, tmp_path, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 9}
    folder = write_llama(tmp_path / "model", **sizes)
    exact, own = export(folder, tmp_path / "exact"), export(folder, tmp_path / "own", kind)
    llama_cpp("llama-quantize", exact, theirs := tmp_path / "theirs.gguf", kind.upper(), 1)
    files = [{one.name: one for one in gguf.GGUFReader(file).tensors} for file in (exact, own, theirs)]
    errors = np.zeros(2)
    for name, tensor in files[0].items():
        assert files[1][name].tensor_type == files[2][name].tensor_type, name
        values = [gguf.dequantize(file[name].data, file[name].tensor_type) for file in files[1:]]
        errors += [np.square(each - tensor.data).sum() for each in values]
    assert errors[0] < 1.02 * errors[1]
    assert len(continuation(own, "hello", 8, parts_of_characters(folder))) == 8


@pytest.mark.parametrize("kind", ["bf16", "q8_0", "q4_0"])
def test_every_type_runs(llama_cpp, llama, tmp_path, kind):
    assert len(continuation(export(llama, tmp_path / "out", kind), "hello", 8, parts_of_characters(llama))) == 8


def assert_same_ids(llama_cpp, folder, file):
    assert token_ids(llama_cpp, file, TEXT) == elm.build_tokenizer(folder).encode(TEXT)
    read_back, marked = elm.build_tokenizer(file), f"{TEXT}</s>done"
    assert token_ids(llama_cpp, file, marked) == read_back.encode(marked)
    assert read_back.decode(read_back.encode(TEXT), skip_special_tokens=True) == TEXT


def byte_level(*steps, use_regex):
    tokenizer, last = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    # Trained with no cuts, so that there are merges across them, which only the right cuts prevent.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=["</s>"], initial_alphabet=last.alphabet())
    tokenizer.train_from_iterator([TEXT[at : at + 5] for at in range(len(TEXT))], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def sentencepiece_style(kind=LlamaTokenizer):
    pieces = [*"▁acdefimnost", "▁t", "im", "es", "▁tim", "▁times", "on", "▁s", "▁sa", "done", "do", "ne"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [(p[:at], p[at:]) for p in pieces for at in range(1, len(p)) if p[:at] in pieces and p[at:] in pieces]
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "mask_token": None}
    return kind({token: index for index, token in enumerate(tokens)}, merges, add_bos_token=True, **special)


@pytest.mark.parametrize(
    "make",
    [
        lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
        lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3), "isolated"), use_regex=False),
        lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3.replace("{1,3}", "")), "isolated"), use_regex=False),
        lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True), use_regex=False),
        lambda: byte_level(pre_tokenizers.Split(Regex(QWEN3_5), "isolated"), use_regex=False),
        lambda: byte_level(pre_tokenizers.Split(Regex(O200K), "isolated"), use_regex=False),
        sentencepiece_style,
        lambda: sentencepiece_style(GemmaTokenizer),
    ],
    ids=["smollm", "llama3", "qwen2", "olmo2", "qwen3.5", "o200k", "sentencepiece", "gemma"],
)
def test_each_kind_of_tokenizer_keeps_its_ids(llama_cpp, tmp_path, make):
    folder = write_llama(tmp_path / "model")
    make().save_pretrained(folder)
    assert_same_ids(llama_cpp, folder, export(folder, tmp_path / "out"))


def test_gemma_4s_tokenizer_keeps_its_ids(llama_cpp, tmp_path):
    write_checkpoint(folder := tmp_path / "model", "gemma4_text", "causal-lm")
    sentencepiece_style(GemmaTokenizer).save_pretrained(folder)
    assert_same_ids(llama_cpp, folder, export(folder, tmp_path / "out"))


@pytest.mark.parametrize("template", [chatml(), MISTRAL], ids=["chatml", "mistral"])
def test_an_exported_template_writes_tools_as_training_did(llama_cpp, tmp_path, template):
    function = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "call_0123456789", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    tools, messages = (
        [{"type": "function", "function": function}],
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
            {"role": "tool", "content": "42", "tool_call_id": call["id"]},
        ],
    )
    folder = write_llama(tmp_path / "model")
    tokenizer = elm.build_tokenizer(folder)
    tokenizer.chat_template = "{{ start }}" + template
    chat = Chat(tokenizer, {"start": "!"})
    with collecting() as notes:
        expected = tokenizer.decode(chat.rendered_ids(messages, tools))
    PortableTokenizer.of(chat, notes.rewrites).tokenizer.save_pretrained(folder)
    answer = ask_server(export(folder, tmp_path / "out"), "/apply-template", messages=messages, tools=tools)
    assert answer["prompt"].removesuffix("<|im_start|>assistant\n") == expected
