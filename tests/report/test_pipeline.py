import json

from elm.evaluate import Scores
from elm.evaluate.comparison import compared
from elm.report import write_pipeline_report
from tests.report.test_pages import MARKUP, Page, make_run


def answers(rewards, text):
    prompt = [{"role": "user", "content": MARKUP}]
    samples = [{"prompt": prompt, "answer": f"{text} {n}", "scores": {"reward": x}} for n, x in enumerate(rewards)]
    return {"rewards": Scores({"reward": sum(rewards) / len(rewards)}, samples)}


def report(folder, *stages):
    entry = {"output": None, "metrics": {}, "seconds": 75.0, "reason": MARKUP, "inputs": [], "error": None}
    (folder / "pipeline.json").write_text(json.dumps([entry | stage for stage in stages]))
    return Page(write_pipeline_report(folder))


def test_the_page_shows_stages_the_gate_and_a_late_regression_all_as_text(tmp_path):
    (make_run(tmp_path / "sft", [{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.0}]) / "report.html").touch()
    (tmp_path / "elsewhere").mkdir()
    # Only the first rows are read, so the last does no harm.
    (tmp_path / "elsewhere/rows.jsonl").write_text(f"{json.dumps({MARKUP: 1, 'completion': 'a draft'})}\n" * 3 + "{")
    scores = compared(answers([1.0] * 49 + [0.0], "after"), answers([0.0] * 49 + [1.0], "before"))
    scores.judged({"rewards.reward": "> baseline and > 0.99"}).write(tmp_path / "gate")
    page = report(
        tmp_path,
        {"name": "drafts", "run": "generate", "status": "cached", "folder": str(tmp_path / "elsewhere")},
        {"name": "sft", "run": "train", "status": "done", "metrics": {"loss": 2.125, MARKUP: None}},
        {"name": "gate", "run": "eval", "status": "failed", "error": MARKUP},
        {"name": "api", "run": "serve", "status": "skipped", "seconds": None},
    )
    shown = {"2 of 4", "3 min 45 s", "1 of 2 conditions met", "2.125", "a draft", "49 better", "1 worse"}
    assert shown | {"before 49", "after 49", MARKUP, f"user: {MARKUP}"} <= set(page.text)
    assert any("The 95% interval of the difference is +0.8185 to +1" in text for text in page.text)
    assert not page.all("script") and len(page.all("polyline")) == 1
    assert page.all("a") == [{"href": "./sft/report.html"}]


def test_a_stage_that_did_not_run_does_not_show_earlier_scores(tmp_path):
    compared(answers([1.0, 1.0], "stale"), {}).judged({"rewards.reward": "> 0"}).write(tmp_path / "gate")
    for status, is_shown in (("skipped", False), ("failed", False), ("cached", True)):
        text = report(tmp_path, {"name": "gate", "run": "eval", "status": status}).text
        assert ("stale 0" in text) == ("Passed" in text) == is_shown
