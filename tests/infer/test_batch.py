import io
import json

import pytest

from elm import SamplingParams
from elm.cli import main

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
