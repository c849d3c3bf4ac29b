import csv
import io
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import elm
from elm import SamplingParams
from elm.cli import main
from elm.data.sources.text import read_table
from elm.infer.batch_files import write_rows
from tests.checkpoints import write_llama
from tests.training_runs import model_of, tensors

SETTINGS = ["loader.dtype=fp32", "inference.max_num_batched_tokens=1", "--temperature=0", "--max-tokens=6"]
TURNS = [{"role": "user", "content": "hi"}]


def answer(engine, prompt, count=6):
    return engine.generate([prompt], SamplingParams(max_tokens=count, temperature=0))[0].outputs[0].text


@pytest.fixture
def command(llama, one_device):
    return lambda name, *words: main([name, str(llama), *SETTINGS, *map(str, words)])


def test_a_prompt_prints_its_completion_alone(command, engine, capsys):
    assert command("generate", "--prompt", "hi", "--raw") == 0
    assert capsys.readouterr().out == answer(engine, "hi") + "\n"


def test_a_file_is_answered_in_order_and_nothing_is_overwritten(command, engine, tmp_path, capsys):
    rows = [{"id": 7, "prompt": "hi", "max_tokens": 12, "completion": "gold"}, {"messages": TURNS}]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8")
    assert command("generate", "--input", source, "--output", output) == 0
    written = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert written == [
        {**rows[0], "completion": answer(engine, TURNS, 12), "finish_reason": "length", "reference": "gold"},
        {**rows[1], "completion": answer(engine, TURNS), "finish_reason": "length"},
    ]
    assert command("generate", "--input", source, "--output", output) == 2
    assert "already exists" in capsys.readouterr().err


def test_a_bad_row_is_named_before_anything_is_written(command, tmp_path, capsys):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "top_p": 7}\n')
    assert command("generate", "--input", source, "--output", tmp_path / "out.jsonl") == 2
    assert "in.jsonl:2: top_p" in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


def test_chat_remembers_until_it_is_cleared(command, engine, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\nhi\n/clear\nhi\n"))
    assert command("chat") == 0
    first = answer(engine, TURNS)
    second = answer(engine, [*TURNS, {"role": "assistant", "content": first}, *TURNS])
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


def test_a_csv_is_read_by_data_columns_and_answered_as_a_csv(command, engine, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,Question\n007,hi\n")
    columns = "data.columns={prompt: question, completion: answer}"
    assert command("generate", columns, "--input", source, "--output", tmp_path / "out.csv") == 0
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        written = list(csv.DictReader(file))
    assert written == [{"id": "007", "Question": "hi", "completion": answer(engine, TURNS), "finish_reason": "length"}]


def test_text_stays_text_in_a_spreadsheet_and_is_read_back_unchanged(tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "- item", "\t=A1", "'=A1", "-5", "+1.5e-3", "-", "'tis", "a=b"]
    write_rows(lambda: iter([{"=x": text, "n": -1} for text in texts]), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        written = list(csv.reader(file))
    assert written == [["'=x", "n"], *([f"'{text}", "-1"] for text in texts[:6]), *([text, "-1"] for text in texts[6:])]
    assert [row["=x"] for _, row in read_table(tmp_path / "out.csv")] == texts


def test_sharegpt_and_alpaca_rows_are_asked_without_their_replies(command, engine, tmp_path):
    shared = {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "gold"}]}
    rows = [shared, {"instruction": "hi", "input": "", "output": "gold"}]
    (source := tmp_path / "in.json").write_text(json.dumps(rows))
    assert command("generate", "--input", source, "--output", tmp_path / "out.json") == 0
    result = {"completion": answer(engine, TURNS), "finish_reason": "length"}
    expected = [rows[0] | result | {"reference": "gold"}, rows[1] | result]
    assert json.loads((tmp_path / "out.json").read_bytes()) == expected


def test_a_classifiers_table_names_its_classes(one_device, tmp_path):
    names = {"0": "neg", "1": "pos"}
    folder = write_llama(tmp_path / "model", architectures=["LlamaForSequenceClassification"], id2label=names)
    head = np.random.default_rng(0).normal(0, 0.1, (2, 64)).astype(np.float32)
    save_file(tensors(folder) | {"score.weight": head}, folder / "model.safetensors")
    (source := tmp_path / "in.csv").write_text("review,label\nfine,pos\n")
    words = [folder, "loader.dtype=fp32", "data.columns.text=review", "--input", source, "--output", tmp_path / "o.csv"]
    assert main(["generate", *map(str, words)]) == 0
    with (tmp_path / "o.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    ids = elm.build_tokenizer(str(folder))("fine")["input_ids"]
    odds = np.exp(model_of(folder)(np.array([ids])).logits[0])
    np.testing.assert_allclose([float(row["prob_neg"]), float(row["prob_pos"])], odds / odds.sum(), atol=1e-5)
    assert (row["label"], row["reference"]) == (names[str(odds.argmax())], "pos")
