import json

import pytest

import elm
from elm.builders.generation import plan_batch, resolve_batch
from elm.builders.inference import resolve_inference
from elm.cli import main
from elm.config.schema.generate import GenerateConfig
from elm.errors import ConfigError, DataError
from elm.infer.batch_journal import Journal
from tests.hosts import TENSOR_PARALLEL, running_hosts
from tests.judged import train_plan
from tests.pictures import noise, write_vit
from tests.speech import melody, write_wav, write_whisper

pytestmark = pytest.mark.usefixtures("one_device")
SMALL = "loader.dtype=fp32", "inference.max_num_seqs=2", "inference.max_num_batched_tokens=16"
USER, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "gold"}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def plan_of(model, folder, rows, *overrides, name="out.jsonl", **fields):
    generate = GenerateConfig(input=str(write(folder / "in.jsonl", rows)), **{"max_tokens": 4} | fields)
    return resolve_batch(elm.load_config(str(model), *SMALL, *overrides), generate, folder / name)


def test_a_job_that_is_cut_short_again_and_again_ends_as_a_whole_one(llama, tmp_path, monkeypatch):
    rows = [{"prompt": "A shared start. " * 4 + "x" * (index % 5), "max_tokens": 2 + index % 4} for index in range(11)]
    settings = {"n": 2, "temperature": 1, "logprobs": 0}  # Log-probabilities show any change in rounding.
    figures = plan_of(llama, tmp_path, rows, name="whole.jsonl", **settings).run()
    plan, append, appended = plan_of(llama, tmp_path, rows, **settings), Journal.append, []

    def append_three(journal, entry):
        append(journal, entry)
        appended.append(entry)
        if len(appended) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "append", append_three)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            plan.run()
    assert (plan.run(), len(appended)) == (figures, 11)
    assert plan.output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    written = read(plan.output)
    tokens = sum(len(row["completion_logprobs"]) for row in written)
    truncated = sum(row["finish_reason"] == "length" for row in written)
    assert figures == {"rows": 11, "answers": 22, "tokens": tokens, "truncated": truncated, "errors": 0}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl", "whole.jsonl"]


def test_the_command_gives_the_stages_answers_and_equal_prompts_differ(llama, tmp_path):
    (plan := plan_of(llama, tmp_path, [{"prompt": "hi"}] * 3, n=2, temperature=1, limit=2)).run()
    flags = "--max-tokens=4", "--temperature=1", "-n2", "--limit=2", f"--input={tmp_path}/in.jsonl"
    assert main(["generate", str(llama), *SMALL, *flags, f"--output={tmp_path}/listed.jsonl"]) == 0
    listed = [text for row in read(tmp_path / "listed.jsonl") for text in row["completion"]]
    assert [(row["prompt_index"], row["completion"]) for row in read(plan.output)] == list(
        zip([0, 0, 1, 1], listed, strict=True)
    )
    assert len(set(listed)) == 4


@pytest.mark.parametrize(
    ("row", "overrides", "fields"),
    [
        ({"Question": "hi", "a": "gold"}, ["data.columns={prompt: question, completion: a}"], {"system": "Be brief."}),
        ({"Prompt": "hi", "system": "Mine.", "Completion": "gold"}, [], {"system": "Be brief."}),
        ({"messages": [USER, REPLY | {"content": "so"}, USER, REPLY]}, [], {"system": "Be brief."}),
        ({"instruction": "hi", "input": "there", "output": "gold"}, [], {}),
        ({"instruction": "hi", "history": [["a", "b"]], "output": "gold"}, [], {}),
        ({"prompt": "hi\n", "completion": "gold"}, [], {"raw": True}),
        ({"text": "hi\n", "note": "gold"}, [], {}),
    ],
)
def test_training_sees_the_prompt_that_was_answered_and_learns_only_the_answer(llama, tmp_path, row, overrides, fields):
    plan = plan_of(llama, tmp_path, [row], *overrides, n=2, **fields)
    asked, rows = next(plan.inputs.read()).request.result.prompt_token_ids, plan.stand_in_rows(5)
    assert len(rows) == 2 and "gold" in rows[0].values()
    training = train_plan(llama, rows[:1], tmp_path / "run", "packing: false")
    batch, decode = training.inputs.datasets.train[0], training.inputs.chat.tokenizer.decode
    ids, trained = batch["input_ids"][0], batch["trained"][0]
    assert ids[: trained.argmax()].tolist() == asked
    assert decode(ids[trained], skip_special_tokens=True) == "Answer 1.1"


def test_images_are_found_from_the_stages_folder(vlm, tmp_path):
    noise(8, 8).save(tmp_path / "a.png")
    parts = [{"type": "text", "text": "See"}, {"type": "image", "path": "a.png"}]
    plan = plan_of(vlm, tmp_path, [{"messages": [USER | {"content": parts}]}], "inference.max_num_batched_tokens=256")
    batch = train_plan(vlm, plan.stand_in_rows(1), tmp_path / "run", "packing: false").inputs.datasets.train[0]
    asked = next(plan.inputs.read()).request.result.prompt_token_ids
    assert batch["input_ids"][0, : batch["trained"][0].argmax()].tolist() == asked


def test_a_classifiers_rows_keep_their_own_label_and_find_their_images(tmp_path):
    noise(8, 8).save(image := tmp_path / "a.png")
    model, source = write_vit(tmp_path / "vit"), write(tmp_path / "in.jsonl", [{"image": "a.png", "label": "mine"}])
    plan = resolve_batch(elm.load_config(str(model)), GenerateConfig(input=str(source)), tmp_path / "out.jsonl")
    assert plan.run() == {"rows": 1, "answers": 1}
    for row in (*read(plan.output), *plan.stand_in_rows(1)):
        assert (row["image"], row["reference"]) == (str(image), "mine")
        assert row["label"] in json.loads((model / "config.json").read_bytes())["id2label"].values()


def test_a_transcript_takes_the_place_of_the_text_that_trains(tmp_path):
    write_wav(audio := tmp_path / "a.wav", melody(1))
    model, rows = write_whisper(tmp_path / "whisper"), [{"audio": "a.wav", "text": "gold"}]
    (plan := plan_of(model, tmp_path, rows, language="en")).run()
    for row in (*read(plan.output), *plan.stand_in_rows(1)):
        assert (row["audio"], row["text"], row["reference"]) == (str(audio), row["completion"], "gold")


def test_a_schema_in_a_file_holds_for_all_rows(llama, tmp_path):
    schema = write(tmp_path / "schema.json", [{"enum": ["yes", "no"]}])
    (plan := plan_of(llama, tmp_path, [{"prompt": "a"}, {"prompt": "b"}], json_schema=str(schema), max_tokens=9)).run()
    flags = f"--schema={schema}", f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/command.jsonl"
    assert main(["generate", str(llama), *SMALL, *flags]) == 0
    rows = read(plan.output) + read(tmp_path / "command.jsonl")
    assert [json.loads(row["completion"]) in ("yes", "no") for row in rows] == [True] * 4


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"translate": True}, "translate"),
        ({"json_schema": {"type": "x"}}, "json_schema"),
        ({"json_schema": "no"}, "json_schema"),
    ],
)
def test_a_wrong_setting_is_named(llama, tmp_path, fields, key):
    with pytest.raises(ConfigError) as refusal:
        plan_of(llama, tmp_path, [{"prompt": "a"}], **fields)
    assert refusal.value.key == f"generate.{key}"


def test_the_command_refuses_the_partial_file_of_another_job(llama, tmp_path, monkeypatch, capsys):
    source = write(tmp_path / "in.jsonl", [{"prompt": "a"}])
    command = ["generate", str(llama), *SMALL, "--max-tokens=2", f"--input={source}", f"--output={tmp_path}/out.csv"]
    with monkeypatch.context() as patch:
        patch.setattr("elm.builders.generation.write_rows", lambda *_: (tmp_path / "absent").read_text())
        assert main(command) == 2
    kept = (tmp_path / "out.csv.partial.jsonl").read_bytes()
    write(source, [{"prompt": "b"}])
    assert main([*command, "--seed=1", "model.config_overrides.rope_theta=5"]) == 2
    assert "differs in model, seed, input" in capsys.readouterr().err
    assert (tmp_path / "out.csv.partial.jsonl").read_bytes() == kept


@pytest.mark.slow
def test_two_hosts_write_the_answers_of_one(llama, tmp_path):
    source = write(tmp_path / "in.jsonl", [{"prompt": f"Say {index}"} for index in range(10)])
    words = "generate", "--max-tokens=4", f"--input={source}"
    assert main([*words, f"--output={tmp_path}/one.jsonl", str(llama), *SMALL]) == 0
    with running_hosts(
        tmp_path, "elm", *words, f"--output={tmp_path}/two.jsonl", llama, *SMALL, TENSOR_PARALLEL
    ) as hosts:
        assert [host.wait(300) for host in hosts] == [0, 0], [host.log for host in hosts]
    assert read(tmp_path / "two.jsonl") == read(tmp_path / "one.jsonl")


def test_a_text_file_is_refused_and_a_capitalized_completion_becomes_the_reference(llama, one_device, tmp_path):
    def rows_of(name, text):
        (tmp_path / name).write_text(text)
        config, generate = elm.load_config(str(llama)), GenerateConfig(input=str(tmp_path / name))
        plan = plan_batch(config, resolve_inference(config), generate, tmp_path / "out.jsonl", is_stage=False)
        return plan.stand_in_rows(1)

    with pytest.raises(DataError, match=r"prompts\.txt: A text file is one document"):
        rows_of("prompts.txt", "One?\nTwo?\n")
    assert rows_of("prompts.csv", "Prompt,Completion\nOne?,Mine\n") == [
        {"Prompt": "One?", "completion": "Answer 1.1", "finish_reason": "stop", "reference": "Mine"}
    ]
