import json
import logging
import re
import shutil

import pytest
from PIL import Image
from training_helpers import save_model, write_folders

import swinkit
from swinkit.cli import main
from swinkit.training import curves


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    data = write_folders(root / "data", train=(8, 8, 8), val=(3, 3, 3), test=(2, 3, 4))
    options = {"model": save_model(root / "model"), "device": "cpu", "workers": 0}
    names = {"_first $x^$": {"epochs": 1}, "second": {"epochs": 3, "size": 24, "lr": 3e-3}}
    return [swinkit.train(data, root / name, **options, **own) for name, own in names.items()]


def test_each_row_agrees_with_eval_and_info(runs):
    report = swinkit.compare([run.out for run in runs])
    assert report["metric"] == "top1" and [row["epochs"] for row in report["runs"]] == [1, 3]
    for run, row in zip(runs, report["runs"], strict=True):
        for split in ("val", "test"):
            assert row[split] == swinkit.evaluate(run.out, run.out.parent / "data", split=split)["top1"]
        assert row["parameters"] == sum(parameter.numel() for parameter in swinkit.load(run.out).parameters())
        assert row["multiply_adds"] == swinkit.info(run.out)["multiply_adds"]
        assert row["seconds"] == pytest.approx(sum(line["seconds"] for line in run.history))
    assert report["runs"][1]["multiply_adds"] > report["runs"][0]["multiply_adds"]


def test_another_metric_is_read_at_the_same_best_epoch(runs):
    (row,) = swinkit.compare(runs[1].out, metric="Loss")["runs"]
    assert (row["val"], row["test"]) == (runs[1].metrics["loss"], runs[1].test_metrics["loss"])


def test_a_test_score_from_an_earlier_best_epoch_is_not_shown(runs, tmp_path):
    run = shutil.copytree(runs[0].out, tmp_path / "run")
    better = runs[0].history[0] | {"epoch": 2, "val_top1": 1.0, "val_loss": 0.0}
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps(better), file=file)
    (row,) = swinkit.compare(run)["runs"]
    assert (row["best_epoch"], row["val"], row["test"]) == (2, 1.0, None)


def test_the_plot_has_every_runs_points_and_name(runs):
    figure = curves.plot_runs({run.out.name: run.history for run in runs}, "top1")
    for index, run in enumerate(runs):
        loss, score, timed = (axes.lines[index] for axes in figure.axes)
        assert list(loss.get_ydata()) == [line["loss"] for line in run.history]
        assert list(score.get_ydata()) == list(timed.get_ydata()) == [line["val_top1"] for line in run.history]
        assert timed.get_xdata()[-1] == pytest.approx(sum(line["seconds"] for line in run.history) / 60)
    assert [text.get_text() for text in figure.legends[0].texts] == [r"_first \$x^\$", "second"]


def test_the_command_prints_a_table_and_never_overwrites(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(runs[0].out.parent)
    line = ["compare", *(str(run.out) for run in runs), "--out", str(tmp_path / "curves.png")]
    for flags, status in (([], 0), ([], 2), (["--overwrite"], 0)):
        with pytest.raises(SystemExit) as stop:
            main(line + flags)
        assert stop.value.code == status
    rows = capsys.readouterr().out.splitlines()
    assert re.sub(r"±0\.\d+", "", rows[2]).split()[:4] == [
        "second",
        "3",
        *(f"{m['top1']:.4f}" for m in (runs[1].metrics, runs[1].test_metrics)),
    ]
    assert Image.open(tmp_path / "curves.png").width > 1000


def test_runs_on_different_data_get_a_warning(runs, tmp_path, caplog):
    run = shutil.copytree(runs[0].out, tmp_path / "run")
    with caplog.at_level(logging.WARNING, "swinkit"):
        swinkit.compare([run, runs[1].out])
        assert not caplog.records
        (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"fingerprint": "other"}))
        swinkit.compare([run, runs[1].out])
    assert "differ in their data" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "options", "message"),
    [
        ("run.json", None, {}, "run is not a run folder"),
        ("metrics.jsonl", None, {}, "has not finished an epoch"),
        ("metrics.jsonl", "", {}, "metrics.jsonl is damaged"),
        ("metrics.jsonl", '{"epoch": 1, "val_', {}, "metrics.jsonl is damaged"),
        ("test.json", "[]", {}, "test.json is damaged"),
        ("report.html", None, {"metric": "miou"}, "has no miou.*top1"),
        ("report.html", None, {"out": "curves.txt"}, "ends in one of .png"),
    ],
)
def test_an_incomplete_run_or_a_wrong_option_is_refused(runs, tmp_path, file, content, options, message):
    run = shutil.copytree(runs[0].out, tmp_path / "run")
    (run / file).unlink() if content is None else (run / file).write_text(content)
    with pytest.raises(swinkit.SwinkitError, match=message):
        swinkit.compare([runs[1].out, run], **options)
