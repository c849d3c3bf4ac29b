import re
import threading
import time

import numpy as np
import pytest

import elm
from elm.builders.rewards import resolve_rewards
from elm.config import dump_config
from elm.config.schema.rewards import JudgeConfig, RewardConfig
from elm.errors import ConfigError, DataError, TrainingError
from elm.rewards import SampledAnswer, check_rewards
from elm.rewards.judge import question, read_score
from tests.fake_judge import judging
from tests.judged import PAIRS
from tests.training_runs import logged, run_config

GRPO = "trainer={trainer_type: grpo, num_generations: 2, total_batch_size: 4, max_completion_length: 4}"


def score(judge, texts, *others):
    rewards = resolve_rewards([RewardConfig(judge=judge), *others], None, "rewards").build()
    return rewards.score([{"prompt": "Q"}] * len(texts), [SampledAnswer([], text) for text in texts])


def with_judge(judge):
    trainer = {"trainer_type": "grpo", "rewards": [{"judge": judge}]}
    return elm.load_config({"model": {"name_or_path": "a/b"}, "trainer": trainer})


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("7", 7),
        (" 0.85\n", 0.85),
        ("-1", -1),
        ("8/10", 8),
        ("I give it 3 out of 5.", 3),
        ("On a scale of 1 to 10, this is a 9.", 9),
        ("2 + 2 is 4, not 5.\n**Score:** 1", 1),
        ("Score (1-10): 6, for 2 reasons", 6),
        ('{"errors": 2, "score": 4.5}', 4.5),
        ("It has 2 errors. Rating: [[6]]", 6),
        ("<think>Score: 2</think>9", 9),
        ("7\nStep 2 is unclear.", 7),
        ("GPT-4 would say 5", 5),
        ("Between us, 3 or 4", None),
        ("Score: 7-8", None),
        ("I cannot judge this.", None),
        ("The answer 16 is wrong.", None),
        ("Accuracy score: 9\nStyle score: 2\n**Overall:** 6", 6),
        ("Score: 3, for a total of 2 errors", 3),
        ("Score: \u22121", -1),
        ("Score: 17,5", None),
        ("Score: 1e2", None),
        ("<think>Score: 3, or maybe", None),
        ("NaN", None),
        ("9" * 400, None),
    ],
)
def test_the_score_in_a_reply(reply, expected):
    assert read_score(reply, "It is 7 or 16.") == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Rate it.", "Rate it.\n\nPrompt:\nQ {gold}\n\nAnswer:\nA {prompt}"),
        ("Rate {prompt}", "Rate Q {gold}\n\nAnswer:\nA {prompt}"),
        ('{Gold}={completion} {"score": n} {{x}}', '7=A {prompt} {"score": n} {x}'),
        ("Is it {gold}?", "Is it 7?\n\nPrompt:\nQ {gold}\n\nAnswer:\nA {prompt}"),
    ],
)
def test_the_question_is_filled_in_once(template, expected):
    config = JudgeConfig(prompt=template, base_url="http://127.0.0.1", name="judge")
    assert question(config, {"prompt": "Q {gold}", "gold": 7}, SampledAnswer([], "A {prompt}")) == expected


def test_a_placeholder_needs_its_column():
    judge = {"prompt": "The right answer is {answer}.", "base_url": "http://127.0.0.1", "name": "judge"}
    with pytest.raises(DataError, match=r"no answer, which eval\.rewards\.0 reads.*{completion}"):
        resolve_rewards([RewardConfig(judge=judge)], None, "eval.rewards").check_row({"prompt": "Q"})


def test_a_failed_judgement_is_no_score_even_beside_another_reward(capsys):
    def reply(text):
        time.sleep(1 if text == "slow" else 0)
        return {"bad": 400, "down": 503, "busy": 429 if server.asked.count(text) < 2 else "4"}.get(text, text)

    with judging(reply) as server:
        judge = server.config | {"prompt": "{completion}", "retries": 1, "timeout_seconds": 0.3}
        scores = score(judge, ["0", "busy", "bad", "down", "slow", "words"], RewardConfig(regex="."))
    np.testing.assert_array_equal(scores.totals, [1, 5, *[np.nan] * 4])
    assert [server.asked.count(text) for text in ("0", "busy", "bad", "down", "slow", "words")] == [1, 2, 1, 2, 2, 1]
    assert "no score for 4 of 6 answers" in capsys.readouterr().err


def test_a_judge_that_goes_down_is_not_asked_about_the_rest():
    with judging(lambda text: 503 if len(server.asked) > 10 else "1") as server:
        with pytest.raises(TrainingError, match=r"in a row.*status 503"):
            score(server.config | {"retries": 0}, ["a"] * 1000)
        assert len(server.asked) < 100


def test_requests_run_concurrently_up_to_the_limit():
    running, most, together = [], [], threading.Barrier(3, timeout=10)

    def reply(_):
        running.append(None)
        together.wait()
        most.append(len(running))
        together.wait()
        running.pop()
        return "1"

    with judging(reply) as server:
        assert score(server.config | {"concurrency": 3}, ["a"] * 9).totals.tolist() == [1] * 9
    assert max(most) == 3


def test_only_the_named_key_is_sent_and_it_is_never_shown(monkeypatch):
    for name in ("OPENAI_API_KEY", "ELM_API_KEY", "MINE"):
        monkeypatch.setenv(name, f"secret-{name}")
    with judging(lambda _: 401) as server:
        keyed = with_judge(server.config | {"api_key": "${oc.env:MINE}"})
        for judge in (server.config, keyed.trainer.rewards[0].judge):
            with pytest.raises(TrainingError, match=r"no score.*status 401") as failure:
                score(judge, ["a"])
    assert server.keys == [None, "Bearer secret-MINE"]
    assert "secret-" not in str(failure.value) + dump_config(keyed)
    monkeypatch.delenv("MINE")
    with pytest.raises(ConfigError, match=r"0\.judge\.api_key .*MINE.* is not set"):
        check_rewards(with_judge(server.config | {"api_key": "${oc.env:MINE}"}).trainer.rewards, "trainer.rewards")


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        ({}, "either a local model"),
        ({"base_url": "http://127.0.0.1"}, "name is required"),
        ({"base_url": "http://me:secret@127.0.0.1", "name": "a"}, "no password"),
        ({"base_url": "http://127.0.0.1", "name": "a", "api_key": "secret"}, "must name an environment variable"),
        ({"model": {"name_or_path": "a/b"}, "retries": 9}, "retries applies only"),
    ],
)
def test_a_wrong_judge_is_refused(judge, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        with_judge(judge)
    assert "secret" not in str(refusal.value)


def test_a_local_judge_gives_the_number_that_it_decodes(llama, one_device):
    judge = {"model": {"name_or_path": str(llama), "loader": {"dtype": "fp32"}}, "prompt": "Rate {completion}"}
    scores = score(judge, ["a", "b c", "too long " * 500])
    params = elm.SamplingParams(
        max_tokens=8, temperature=0, structured_outputs={"regex": r" ?-?[0-9]{1,3}([^0-9](.|\n)*)?"}
    )
    engine = elm.build_engine(elm.load_config(str(llama), "loader.dtype=fp32"))
    turns = [[{"role": "user", "content": f"Rate {text}"}] for text in ("a", "b c")]
    prompts = engine.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    replies = engine.generate([f"{prompt}I give this answer a score of" for prompt in prompts], params)
    expected = [float(re.search(r"-?[0-9]+(\.[0-9]+)?", reply.get_text())[0]) for reply in replies]
    np.testing.assert_array_equal(scores.totals, [*expected, np.nan])
    assert "maximum context length" in scores.failures[2]


def test_a_local_judge_that_was_trained_to_reply_with_a_score_is_not_led(llama, one_device, tmp_path):
    rows = [{"prompt": "Rate a", "completion": "7"}, {"prompt": "Rate b", "completion": "-2"}]
    settings = "trainer={max_training_steps: 40, max_length: 32, learning_rate: 0.01}"
    elm.build_trainer(run_config(llama, "unused", tmp_path, settings), rows).train()
    judge = {"model": {"name_or_path": str(tmp_path)}, "prompt": "Rate {completion}"}
    assert score(judge, ["a", "b"]).totals.tolist() == [7, -2]


def test_grpo_adds_python_functions_to_a_judge_and_logs_its_failures(llama, one_device, tmp_path):
    async def two(completions):
        return [2] * len(completions)

    with judging(lambda text: "3" if "Short?" in text else "Pass.") as server:
        rewards = f"trainer.rewards=[{{judge: {{base_url: '{server.config['base_url']}', name: judge}}}}]"
        config = run_config(llama, "unused", tmp_path, GRPO, rewards, "trainer.max_training_steps=1")
        elm.build_trainer(config, PAIRS[:2], rewards=[two]).train()
    assert [logged(tmp_path, name) for name in ("reward", "reward_2_two", "unscored")] == [[5], [2], [0.5]]
    with pytest.raises(ConfigError, match=r"the content of trainer\.rewards has changed"):
        elm.build_trainer(config, PAIRS[:2], rewards=[lambda completions: []])
    with pytest.raises(ConfigError, match="rewards have no use in sft"):
        elm.build_trainer(run_config(llama, "unused", tmp_path / "sft"), PAIRS, rewards=[two])
