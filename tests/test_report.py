import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from helpers import blobs, quick
from torch.utils.data import TensorDataset

import phaseguard as pg

NAMES = ["<script>alert(1)</script>", '$\\frac{a$ " onload="x', "猫 \x1b[2J {{ 7 * 7 }}"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def images(self, kind):
        sources = (attributes["src"] for tag, attributes in self.tags if tag == "img")
        return [base64.b64decode(each.partition(",")[2]) for each in sources if kind in each[:20]]


def own_run(out, **settings):
    data = TensorDataset(*blobs())
    data.classes = NAMES
    return quick(data=data, eps=0.35, method="standard", out=out, **settings)


def test_a_report_is_self_contained_and_names_stay_text(tmp_path):
    page = Page(own_run(tmp_path / "<b>run").report)
    assert not {"script", "link", "b>run"} & {tag for tag, _ in page.tags}
    assert all(re.match("data:", a.get("src", "data:")) and "onload" not in a for _, a in page.tags)
    assert all(shown in page.text for shown in (*NAMES[:2], r"猫 \x1b[2J {{ 7 * 7 }}", "<b>run"))
    drawn = "".join("".join(ElementTree.fromstring(svg).itertext()) for svg in page.images("svg"))
    assert NAMES[1][:20] in drawn and "Learning rate" in drawn and "Along FGSM" in drawn


def test_own_images_appear_only_on_request(tmp_path):
    run = own_run(tmp_path / "run")
    assert "examples" not in json.loads((run.path / "analysis.json").read_text())
    assert not Page(run.report).images("png")
    assert Page(own_run(run.path, include_images=True).report).images("png")
    assert not Page(pg.write_report([run.path], tmp_path / "shared.html")).images("png")
    assert not Page(own_run(run.path).report).images("png")
    assert "examples" not in (run.path / "analysis.json").read_text()


def test_the_stored_confusion_matrix_agrees_with_the_robust_accuracy(tmp_path):
    run = quick("small-cnn", "mnist-5k", eps=0.1, train_size=256, test_size=60, out=tmp_path)
    analysis = json.loads((tmp_path / "analysis.json").read_text())
    assert sum(count for *_, count in analysis["confusion"]) == 60
    right = sum(count for label, seen, count in analysis["confusion"] if label == seen)
    assert 0 < right / 60 == run.final.robust_accuracy
    assert len(Page(run.report).images("png")) == 2 * len(analysis["examples"]) > 0


def test_runs_are_compared_by_what_differs(cli, tmp_path):
    for name, lr in (("a", 0.05), ("b", 0.0125)):
        quick(lr=lr, out=tmp_path / name)
    assert cli("report a b --json") == {"report": "report.html"}
    differences = Page(tmp_path / "report.html").text.split("Settings that differ")[1].split()
    assert " ".join(differences[:2]) == "Settingab method.lr0.050.0125" and differences[2] == "a"
    assert "not a Phaseguard report" in cli("report a --out set.npz", 2)
    assert "not a run folder" in cli("report nowhere", 2)


@pytest.mark.parametrize("settings", [{"lr": 1e30}, {"monitor": False}, {"classes": 40}])
def test_unusual_runs_have_reports_too(settings, tmp_path):
    x, y = blobs()
    run = quick("small-cnn", (torch.cat([x, x], 1), y), out=tmp_path, **settings)
    assert run.verdict.kind in Page(run.report).text
