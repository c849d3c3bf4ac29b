import json
from html.parser import HTMLParser

from elm.report import write_run_report, write_sweep_report

MARKUP = '<script>alert("&")</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text.append(data.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def make_run(folder, rows, tail=""):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(f"model:\n  name_or_path: '{MARKUP}'\n")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    (folder / "samples.json").write_text(json.dumps([{"prompt": MARKUP, "output": "é\ud800"}]))
    return folder


def test_a_run_shows_its_figures_curves_and_samples_as_text(tmp_path):
    rows = [
        {"step": 1, "loss": 3.0, "tokens_per_second": 10, MARKUP: 1},
        {"step": 2, "loss": 2.0, "tokens_per_second": 1200, "grad_norm": float("nan")},
        {"step": 3, "loss": 1.0, "tokens_per_second": 1300, "eval_loss": 1.375},
    ]
    page = Page(write_run_report(make_run(tmp_path, rows, tail='{"step": 4, "lo')))
    assert {"1.375", "1,200", "from 3 at step 1", MARKUP, "é?"} <= set(page.text)
    assert len(page.all("svg")) == 3
    heights = [float(point.split(",")[1]) for point in page.all("polyline")[0]["points"].split()]
    assert heights[1] - heights[0] == heights[2] - heights[1] > 0
    assert not page.all("script") and not any({"src", "href"} & set(attributes) for _, attributes in page.tags)


def test_runs_of_no_step_and_of_many_give_small_pages(tmp_path):
    assert not Page(write_run_report(make_run(tmp_path, []))).all("svg")
    rows = ({"step": step, "loss": 1 / step} for step in range(1, 20_000))
    assert write_run_report(make_run(tmp_path, rows)).stat().st_size < 30_000


def test_a_sweep_links_its_jobs_and_leaves_a_runs_report_alone(tmp_path):
    write_run_report(make_run(tmp_path / "a", [{"step": 1, "loss": 0.5}]))
    job = {"folder": "a", "settings": {"k": MARKUP}, "metric": "loss", "value": 0.5, "model": None, "error": None}
    failed = job | {"folder": "b", "metric": None, "value": None, "error": "<b>bad row</b>"}
    (tmp_path / "sweep.json").write_text(json.dumps([one | {"seconds": 1} for one in (job, failed)]))
    page = Page(write_sweep_report(tmp_path))
    assert {"1 of 2", "0.5000", "<b>bad row</b>"} <= set(page.text) and not page.all("script")
    assert page.all("a") == [{"href": "./a/report.html"}]

    own = write_run_report(make_run(tmp_path, [])).read_text()
    assert "1 of 2" in Page(tmp_path / "sweep.html").text
    assert write_sweep_report(tmp_path).name == "sweep.html" and (tmp_path / "report.html").read_text() == own


def test_a_sweep_of_pipelines_draws_the_curves_of_their_last_training(tmp_path):
    (tmp_path / "a").mkdir()
    make_run(tmp_path / "a/dpo", [{"step": 1, "loss": 0.5, "tokens_per_second": 4321}])
    stages = [{"name": name, "run": kind, "status": "done"} for name, kind in (("dpo", "train"), ("gate", "eval"))]
    (tmp_path / "a/pipeline.json").write_text(json.dumps(stages))
    job = {"folder": "a", "settings": {}, "metric": "loss", "value": 0.5, "model": None, "error": None, "seconds": 1}
    (tmp_path / "sweep.json").write_text(json.dumps([job]))
    page = Page(write_sweep_report(tmp_path))
    assert page.all("svg") and "4,321" in page.text
