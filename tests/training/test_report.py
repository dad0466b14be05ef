import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from training_helpers import write_image

import swinkit
from swinkit.tasks.classify.metrics import classification_metrics
from swinkit.tasks.classify.report import sections

AWKWARD = ["<img src=x onerror=alert(1)>", "$x^$ & [b] 猫"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.sources, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += [data.strip()] if data.strip() else []


@pytest.fixture(scope="module")
def run(pretrained, tmp_path_factory):
    """One validation image has the wrong label, and one file is empty."""
    root, rng = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    rows = ["path,label,split", f"<b>.png,{AWKWARD[0]},train"]
    for index in range(24):
        write_image(root / f"{index}.png", ["blue" if index % 2 and index != 23 else "red"], rng)
        rows.append(f"{index}.png,{AWKWARD[index % 2]},{'train' if index < 18 else 'val'}")
    (root / "labels.csv").write_text("\n".join(rows), encoding="utf-8")
    return swinkit.train(root / "labels.csv", root / "run", model=pretrained, epochs=4, lr=3e-3, device="cpu").out


def check(page):
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 2 + ["data:image/jpeg"]
    text = "|".join(page.text)
    first, second = AWKWARD
    assert f"{second}|2|1|{first}|0|3" in text  # the confusion matrix
    assert f"{second}|3|1.000|0.667|0.800" in text and "Precision|Recall|F1|AUROC" in text
    assert "balanced accuracy" in text and "|val|0.833|0.833|" in text and "top5" not in text
    assert re.search(rf"predicted: {re.escape(first)} \(\d\.\d\d\)\|true: {re.escape(second)}\|23\.png", text)
    assert "<b>.png" in text
    assert "Threshold|Sensitivity|Specificity" in text


def test_the_report_is_self_contained_and_escapes_names(run):
    check(Page((run / "report.html").read_text(encoding="utf-8")))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_same_content(run, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    shown = subprocess.run([*command, (run / "report.html").as_uri()], capture_output=True, timeout=120, check=True)
    check(Page(shown.stdout.decode()))


def drawn(scores, targets):
    classes = [f"c{index}" for index in range(scores.shape[1])]
    figures = classification_metrics(scores, targets, classes)
    found = sections(figures, scores, targets, classes, lambda row: (str(row), Image.new("RGB", (4, 4))))
    return {section.title: section for section in found}


def test_many_classes_get_a_picture_and_their_worst_pairs():
    guesses, targets = np.array([*range(1000), 7, 7, 3]), np.array([*range(1000), 900, 900, 5])
    scores = np.eye(1000)[guesses] * np.linspace(0.5, 0.9, 1003)[:, None]
    found = drawn(scores, targets)
    assert len(found["Confusion matrix"].figure.axes[0].collections[0].get_offsets()) == 1002
    assert found["Most frequent confusions"].rows == [("c900", "c7", 2), ("c5", "c3", 1)]
    assert [picture.caption[-1] for picture in found["Most confident mistakes"].pictures] == ["1002", "1001", "1000"]


def test_a_multi_label_report_has_a_confusion_row_for_each_label():
    found = drawn(np.array([[0.9, 0.8], [0.1, 0.6], [0.7, 0.2]]), np.array([[1, 0], [1, 1], [1, 0]], bool))
    assert found["Confusion matrix of each label"].rows == [("c0", 2, 1, 0, 0), ("c1", 1, 0, 1, 1)]
    assert [picture.caption for picture in found["Most confident mistakes"].pictures] == [
        ["missed: c0 (0.10)", "true: c0, c1", "1"],
        ["predicted: c1 (0.80)", "true: c0", "0"],
    ]
