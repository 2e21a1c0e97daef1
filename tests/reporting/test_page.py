import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from hvdtrain.cli import main
from hvdtrain.reporting import charts, history, overview
from tests.support import jobs, toy

HOSTILE = "<script>$\\x$ & {{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_the_page_overlays_runs_needs_nothing_else_and_keeps_text_as_text():
    data = toy.Images()
    data.classes = [f"{HOSTILE}{number}" for number in range(7)]
    toy.trainer(HOSTILE, train=data, max_steps=10).fit()
    best = toy.trainer(HOSTILE, train=data).fit().best
    with Path(HOSTILE, "starts.jsonl").open("a") as starts:
        starts.write(json.dumps({"step": 15, "world_size": 3}) + '\n{"ste')
    toy.trainer("other", lr=0.01, ema_decay=0.5).fit()
    assert main(["report", HOSTILE, "other"]) == 0

    page = Page("report.html")
    assert page.tags.count("svg") == 6
    assert not {"script", "link", "img"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    for text in (
        HOSTILE,
        f"{best.metrics['acc1']:.2f}%",
        "After step 10: restarted",
        "Settings that differ",
        "Communication",
    ):
        assert text in page.texts
    assert "After step 15: resized from 1 to 3 workers" in page.texts
    counts = [re.fullmatch(r"(\d+) of (\d+)", text) for text in page.texts]
    assert sum(int(count[2]) - int(count[1]) for count in counts if count) == best.total - best.correct_top1


def test_a_diverged_or_barely_started_run_has_a_page():
    toy.trainer("run", max_steps=1).fit()
    (record,) = jobs.records("run", "step")
    Path("run/metrics.jsonl").write_text(json.dumps(record | {"loss": None}) + "\n")
    Path("run/config.yaml").write_text("[")
    assert main(["report", "run"]) == 0
    assert "Learning rate" in Page("run/report.html").texts


def test_the_page_leads_with_scores_and_mistakes_names_the_parent_and_has_nothing_empty():
    data = toy.Images()
    data.classes = [f"class\x1b{number}" for number in range(7)]
    toy.trainer("parent", train=data, epochs=1).fit()
    best = toy.trainer("child", train=data, epochs=1, weights="parent/best.pt").fit().best
    assert main(["report", "child"]) == main(["report", "parent", "child"]) == 0

    texts = list(filter(None, Page("child/report.html").texts))
    top = texts[texts.index("Training report") + 1 :]
    assert top[:5] == ["Run", "Score", "95% interval", "Validation images", "Mistakes"]
    assert top[5:7] == ["child", f"top-1 {best.metrics['acc1']:.2f}%"]
    assert top[8:11] == [
        "45",
        str(45 - best.correct_top1),
        f"child started from best.pt of its parent run, {Path('parent').resolve()}.",
    ]
    assert top[11] == "Mistakes of child" and r"class\x1b0" in top[: top.index("Training")]
    page = Path("child/report.html").read_text()
    assert "thin: training; dots: validation" in texts
    for empty in (
        "Restarts",
        "Test ",
        "averaged weights",
        "dotted lines",
        "<small></small>",
        '<td class="n"></td>',
        "\x1b",
    ):
        assert empty not in page
    assert "child started from best.pt of its parent run, parent." in Page("report.html").texts


def test_a_parent_is_named_when_weights_is_its_folder():
    toy.trainer("parent", epochs=1).fit()
    toy.trainer("child", epochs=1, weights="parent").fit()
    assert main(["report", "child"]) == main(["report", "parent", "child"]) == 0
    assert f"child started from its parent run, {Path('parent').resolve()}." in Page("child/report.html").texts
    assert any(text.endswith("started from its parent run, parent.") for text in Page("report.html").texts)


def test_each_chart_of_scores_names_the_runs_that_were_scored_with_flips():
    toy.trainer("plain", epochs=1).fit()
    toy.trainer("flipped", epochs=1, flip_tta=True).fit()
    drawn = charts.charts([history.read(Path("plain")), history.read(Path("flipped"))])
    captions = {chart.title: chart.caption for chart in drawn}
    marked = "thin: training; dots: validation; validation of flipped (with --flip-tta)"
    assert (captions["Loss"], captions["Top-1 accuracy, %"]) == (marked, marked)
    assert "flip" not in captions["Learning rate"] and "flip_tta" not in captions


@pytest.mark.parametrize("other_way", [{"flip_tta": True}, {"total": 20}, {"class_subset": 2}])
def test_a_score_of_eval_is_not_shown_under_the_description_of_another(other_way):
    usual = {"event": "validation", "command": "eval", "step": 7, "loss": 1.0, "total": 40, "correct_top5": 20}
    records = [usual | {"acc1": 60.0}, usual | {"acc1": 90.0} | other_way, usual | {"acc1": 50.0}]
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    table = overview.scores([history.read(Path("run"))])
    assert (table.titles, table.rows) == (["Score", "Validation images"], {0: ["top-1 60.00%", "40"]})


def test_a_score_among_a_subset_of_the_classes_is_marked():
    record = {"event": "validation", "command": "eval", "step": 7, "loss": 1.0, "total": 40, "correct_top5": 20}
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text(json.dumps(record | {"acc1": 60.0, "class_subset": 2}) + "\n")
    run = history.read(Path("run"))
    assert overview.scores([run]).rows == {0: ["top-1 60.00%", "40", "among 2 classes"]}
    assert run.scored_name == "run (among 2 classes)"


def test_a_run_without_stored_outcomes_still_leads_with_its_score():
    best = toy.trainer("run", epochs=1).fit().best
    Path("run/outcomes.safetensors").unlink()
    assert main(["report", "run"]) == 0
    texts = list(filter(None, Page("run/report.html").texts))
    top = texts[texts.index("Training report") + 1 :]
    assert top[:6] == ["Run", "Score", "Validation images", "run", f"top-1 {best.metrics['acc1']:.2f}%", "45"]
