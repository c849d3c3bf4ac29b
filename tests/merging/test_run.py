import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import elm
from elm.formats.source import SafetensorsSource
from elm.merging.inputs import MergeInputs
from tests.adapters import write_adapter
from tests.checkpoints import write_llama
from tests.encoders import write_embedder

LINEAR = "merge_method: linear\nmodels: [{model: a}, {model: b}]\nparameters: {weight: 1}\n"
DELLA = "merge_method: della\nbase_model: base\nmodels: [{model: a}]\nparameters: {weight: 1, density: 0.5}\n"
SLICES = """merge_method: passthrough
slices:
  - sources: [{model: a, layer_range: [0, 2]}]
  - sources: [{model: b, layer_range: [1, 3], parameters: {scale: [{filter: mlp, value: [2, 4]}]}}]
"""
UP = "model.layers.{}.mlp.up_proj.weight"


def write_tensors(folder, tensors, **config):
    folder.mkdir()
    save_file({name: np.asarray(value, np.float32) for name, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_gradients_run_over_the_layers_and_start_outside_them(merge, weights):
    _, a, b = weights
    result = merge(LINEAR, "models.0.parameters.weight=[0,3]")
    for name, weight in (UP.format(1), 1.5), (UP.format(2), 3), ("lm_head.weight", 0):
        np.testing.assert_allclose(result[name], (weight * a[name] + b[name]) / (weight + 1), atol=1e-6)


def test_slices_are_renumbered_and_the_result_loads(merge, weights, one_device):
    _, a, b = weights
    result = merge(SLICES)
    np.testing.assert_array_equal(result[UP.format(3)], 4 * b[UP.format(2)])
    np.testing.assert_array_equal(result["model.embed_tokens.weight"], a["model.embed_tokens.weight"])
    np.testing.assert_array_equal(result["lm_head.weight"], b["lm_head.weight"])
    assert len(elm.build_model(merge.folder).description.spec.blocks) == 4
    assert SLICES in (merge.folder / "README.md").read_text()


def test_the_seed_alone_decides_the_bytes(merge):
    def content(seed):
        merge(DELLA + "tokenizer_source: union\ndtype: bfloat16\n", seed=seed)
        return {path.name: path.read_bytes() for path in merge.folder.iterdir()}

    assert content(1) == content(1)
    assert content(1)["model.safetensors"] != content(2)["model.safetensors"]


def test_a_tied_model_gives_its_embedding_to_the_head(merge, weights, tmp_path):
    tied = write_llama(tmp_path / "tied", 5, num_hidden_layers=3, tie_word_embeddings=True)
    table = load_file(tied / "model.safetensors")["model.embed_tokens.weight"]
    result = merge(LINEAR, f"models.0.model={tied}")
    np.testing.assert_allclose(result["lm_head.weight"], (table + weights[2]["lm_head.weight"]) / 2, atol=1e-6)
    assert json.loads((merge.folder / "config.json").read_text())["tie_word_embeddings"] is False


def test_a_lora_is_applied_to_its_model(merge, weights, tmp_path):
    down, up = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((2, 64), (128, 2)))
    path = "base_model.model.model.layers.1.mlp.up_proj"
    save_file({f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6}))
    result = merge(f"merge_method: passthrough\nmodels: [{{model: a+{tmp_path}}}]")
    np.testing.assert_allclose(result[UP.format(1)], weights[1][UP.format(1)] + 3 * up @ down, atol=1e-5)


def test_gpt2_merges_with_or_without_its_prefix_and_masks(merge, tmp_path):
    old = write_tensors(tmp_path / "old", {"wte.weight": [[1]], "h.0.ln_1.bias": [1], "h.0.attn.bias": [1]})
    new = write_tensors(tmp_path / "new", {"transformer.wte.weight": [[3]], "transformer.h.0.ln_1.bias": [5]})
    result = merge(LINEAR, f"models.0.model={new}", f"models.1.model={old}")
    assert result == {"transformer.wte.weight": [[2]], "transformer.h.0.ln_1.bias": [3]}


def test_each_stack_of_t5_is_a_module(merge, tmp_path):
    tensors = {f"{side}.block.{n}.layer.0.w": [n] for side in ("encoder", "decoder") for n in range(2)}
    t5 = write_tensors(tmp_path / "t5", tensors | {"shared.weight": [[7]], "encoder.norm.weight": [8]}, num_layers=2)
    result = merge(f"""merge_method: passthrough
modules:
  encoder: {{slices: [{{sources: [{{model: {t5}, layer_range: [1, 2]}}]}}]}}
  decoder: {{models: [{{model: {t5}}}], parameters: {{scale: 2}}}}""")
    assert result == {
        "encoder.block.0.layer.0.w": [1],
        "encoder.norm.weight": [8],
        "shared.weight": [[14]],
        "decoder.block.0.layer.0.w": [0],
        "decoder.block.1.layer.0.w": [2],
    }
    config = json.loads((merge.folder / "config.json").read_text())
    assert (config["num_layers"], config["num_decoder_layers"]) == (1, 2)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (LINEAR, "models.0.parameters.weight=[0,-2]", r"sum to zero.*layers\.1\."),
        (LINEAR, "parameters.weight=[{filter:mlp,value:1}]", "no value for model.embed_tokens"),
        (LINEAR, "parameters.weight='0,5'", "decimal comma"),
        (LINEAR, "merge_method=tie", "Did you mean ties"),
        (LINEAR, "merge_method=ties", "base_model is required"),
        (LINEAR, "merge_method=passthrough", "takes exactly 1"),
        (LINEAR, "models.1.model=./a", "twice"),
        (LINEAR, "chat_template=chatlm", "takes auto"),
        (LINEAR + "slices: [{sources: [{model: a, layer_range: [0, 1]}]}]", "seed=0", "cannot stand beside"),
        (DELLA, "parameters.density=[0.5,0.9]", r"epsilon is 0.15.*layers\.2\."),
        (SLICES, "slices.0.sources.0.layer_range=[0,4]", r"within \[0, 3\]"),
    ],
)
def test_errors_are_found_before_any_tensor_is_read(merge, monkeypatch, tmp_path, text, override, message):
    monkeypatch.delattr(SafetensorsSource, "read")
    with pytest.raises(elm.ConfigError, match=message):
        merge(text, override)
    assert [path.name for path in tmp_path.iterdir()] == ["merge.yaml"]


def test_shapes_must_agree(merge, tmp_path):
    wider = write_llama(tmp_path / "wider", num_hidden_layers=3, vocab_size=328)
    with pytest.raises(elm.CheckpointError, match=r"\[328, 64\].*union"):
        merge(LINEAR, f"models.1.model={wider}")


def test_an_input_is_never_overwritten(merge):
    with pytest.raises(elm.CheckpointError, match="already exists"):
        elm.merge({"merge_method": "passthrough", "models": [{"model": "a"}]}, "a")


def test_warnings_name_what_does_nothing_and_change_nothing(merge, weights, capsys):
    base, a, _ = weights
    result = merge("""merge_method: task_arithmetic
base_model: base
name: mine
models:
  - model: base
    parameters: {weight: 9}
  - model: a
    parameters:
      lambda: 9
      density: 0.1
      weight:
        - {filter: router, value: 9}
        - value: [1, 0,10]
""")
    np.testing.assert_allclose(
        result[UP.format(2)], base[UP.format(2)] + 10 * (a[UP.format(2)] - base[UP.format(2)]), atol=1e-5
    )
    expected = {3: "ignored", 6: "the base", 9: "under a model", 10: "no such", 12: "`router`", 13: "`0,10`"}
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert len(warnings) == len(expected)
    assert all(any(f":{line}: " in one and words in one for one in warnings) for line, words in expected.items())


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("parameters: {weight: 1}\ndtpye: float16", r"merge.yaml:4: dtpye .*Did you mean dtype\?"),
        ("parameters: {weight: 1}\nnormalize: false", "merge.yaml:4: normalize .*belongs under `parameters`"),
        ("parameters: {weight: 1, normalise: false}", r"merge.yaml:3: parameters.normalise .*mean normalize\?"),
        ("parameters: {weight: [{filter: MLP, value: 0.5}, {value: 1}]}", r"`MLP`.*Did you mean mlp\?"),
        ("parameters:\n  weight:\n    - value: [1, 1,05]", "merge.yaml:5: `1,05` may have a decimal comma"),
    ],
)
def test_a_slip_that_would_change_the_result_is_refused(merge, tmp_path, more, cause):
    with pytest.raises(elm.ConfigError, match=cause):
        merge(f"merge_method: linear\nmodels: [{{model: a}}, {{model: b}}]\n{more}\n")
    assert not (tmp_path / "out0").exists()


def test_weights_that_are_not_finite_are_refused(merge, tmp_path):
    for name, value in ("nan", np.nan), ("large", 1e5), ("small", 1.0):
        write_tensors(tmp_path / name, {"h.0.w": [1, value]})
    small = f"models.1.model={tmp_path}/small"
    with pytest.raises(elm.CheckpointError, match=r"nan has values in h\.0\.w that are not finite"):
        merge(LINEAR, f"models.0.model={tmp_path}/nan", small)
    for cast in "dtype=float16", "out_dtype=float16":
        with pytest.raises(elm.CheckpointError, match=r"h\.0\.w .* overflow fp16"):
            merge(LINEAR, f"models.0.model={tmp_path}/large", small, "models.0.parameters.weight=9", cast)
    assert not list(tmp_path.glob("*out*"))


def test_ten_times_the_layers_need_no_more_memory(tmp_path):
    def peak(layers):
        model = write_tensors(tmp_path / str(layers), {f"h.{n}.w": np.ones((1024, 1024)) for n in range(layers)})
        tracemalloc.start()
        elm.merge({"merge_method": "passthrough", "models": [{"model": model}]}, tmp_path / f"out{layers}")
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(50) < peak(5) + 2 * 4 * 1024**2


def test_a_sweep_gives_each_job_a_folder(inputs, weights, tmp_path):
    (tmp_path / "m.yaml").write_text(LINEAR)
    words = ["merge", tmp_path / "m.yaml", "--out", tmp_path / "s", "-m", "models.0.parameters.weight=0,1"]
    table = subprocess.check_output([sys.executable, "-m", "elm", *words], cwd=inputs, text=True)
    np.testing.assert_equal(load_file(tmp_path / "s/weight-0/model.safetensors"), weights[2])
    assert "weight-1" in table and "Best" not in table


@pytest.mark.parametrize(("written", "cause"), [("0,5", "decimal comma before 5"), ("1, normalize:no", "a space")])
def test_a_slip_inside_braces_is_refused(merge, written, cause):
    with pytest.raises(elm.ConfigError, match=f"merge.yaml:4: parameters .*{cause}"):
        merge(f"merge_method: task_arithmetic\nbase_model: base\nmodels: [model: a]\nparameters: {{weight: {written}}}")


def test_a_dict_may_hold_numpy_numbers(inputs, weights, tmp_path):
    models = [{"model": inputs / "a", "parameters": {"scale": np.float64(2)}}]
    folder = elm.merge({"merge_method": "passthrough", "models": models}, tmp_path / "out")
    np.testing.assert_array_equal(load_file(folder / "model.safetensors")[UP.format(0)], 2 * weights[1][UP.format(0)])


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def test_an_embedder_keeps_its_pooling_and_its_prompt(merge, tmp_path, one_device):
    folder = write_llama(tmp_path / "embedder", num_hidden_layers=3)
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files = {
        "modules.json": [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules],
        "1_Pooling/config.json": {"pooling_mode_max_tokens": True},
        "config_sentence_transformers.json": {"prompts": {"query": "Find: "}, "default_prompt_name": "query"},
    }
    write_files(folder, files)
    merge(f"merge_method: passthrough\nmodels: [{{model: {folder}}}]\n")
    expected, found = (
        elm.build_engine({"model": {"name_or_path": each, "task": "embedding"}}).embed("a text")
        for each in (folder, merge.folder)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_an_embedders_dense_module_is_merged_too(merge, tmp_path):
    dense = write_embedder(tmp_path / "first")
    write_embedder(tmp_path / "second")
    tripled = {name: 3 * value.astype(np.float32) for name, value in dense.items()}
    save_file(tripled, tmp_path / "second/2_Dense/model.safetensors")
    merge(LINEAR, f"models.0.model={tmp_path}/first", f"models.1.model={tmp_path}/second")
    found = load_file(merge.folder / "2_Dense/model.safetensors")
    assert found.keys() == dense.keys() and (merge.folder / "2_Dense/config.json").exists()
    for name, value in dense.items():
        np.testing.assert_allclose(found[name], 2 * value, rtol=1e-6)


def test_every_file_of_the_tokenizer_is_copied_unless_it_is_outdated(merge, tmp_path):
    folder = write_llama(tmp_path / "model", num_hidden_layers=3)
    names = ["tekken.json", "sentencepiece.bpe.model", "additional_chat_templates/tool_use.jinja"]
    write_files(folder, dict.fromkeys(names, ""))
    merge(LINEAR, f"models.0.model={folder}")
    assert [name for name in names if (merge.folder / name).exists()] == names
    merge(LINEAR + "tokenizer_source: union\nchat_template: chatml\n", f"models.0.model={folder}")
    assert [name for name in names if (merge.folder / name).exists()] == ["sentencepiece.bpe.model"]


@pytest.mark.parametrize("head", ["score", "classifier", "classifier.out_proj"])
def test_classifiers_are_merged_by_the_names_of_their_labels(merge, tmp_path, head):
    rows = {"no": 1, "maybe": 10, "yes": 100, "other": 0}
    orders = {"first": ("no", "maybe", "yes"), "second": ("yes", "no", "maybe"), "third": ("yes", "no", "other")}
    for scale, (name, labels) in enumerate(orders.items(), 1):
        bias = [scale * rows[label] for label in labels]
        tensors = {"layers.0.weight": [1, 2, 3], f"{head}.weight": [[each] for each in bias], f"{head}.bias": bias}
        config = {"architectures": ["NewForSequenceClassification"], "id2label": dict(enumerate(labels))}
        write_tensors(tmp_path / name, tensors, **config)
    found = merge(LINEAR, f"models.0.model={tmp_path}/first", f"models.1.model={tmp_path}/second")
    assert found[f"{head}.bias"].tolist() == found[f"{head}.weight"][:, 0].tolist() == [1.5, 15, 150]
    assert found["layers.0.weight"].tolist() == [1, 2, 3]
    with pytest.raises(elm.CheckpointError, match="has the labels yes, no, other, but"):
        merge(LINEAR, f"models.0.model={tmp_path}/first", f"models.1.model={tmp_path}/third")


def test_a_hub_model_is_read_at_the_commit_of_its_adapter(llama, tmp_path, monkeypatch):
    settings = {"base_model_name_or_path": "org/base", "revision": "abc"}
    adapter = write_adapter(llama, tmp_path / "adapter", 2, ["q_proj"], **settings)
    monkeypatch.setattr("elm.merging.inputs.MergeInput", lambda repository, *_, **__: repository)
    names = "org/base", "org/base@v2", "org/other"
    assert [MergeInputs(None)[f"{name}+{adapter}"].revision for name in names] == ["abc", "v2", None]


def test_the_card_and_the_record_name_no_folder(merge, inputs):
    merge(f"merge_method: passthrough\nmodels:\n  - model: {inputs / 'b'}\n", f"models.0.model={inputs / 'a'}")
    card = (merge.folder / "README.md").read_text()
    assert "- model: b\n" in card and "models.0.model=a\n" in card
    assert inputs.name not in card + (merge.folder / "elm.json").read_text()
