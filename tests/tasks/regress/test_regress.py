import csv
import json

import numpy as np
import pytest
import torch
from helpers import tiny_swin, tiny_vit
from PIL import Image
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from training_helpers import same, weights_of

import swinkit
from swinkit import SwinkitError
from swinkit.cli import main
from swinkit.data.preprocess import ImageLoader
from swinkit.tasks.regress import ridge
from swinkit.tasks.regress.metrics import regression_metrics
from swinkit.training import report

OPTIONS = {"epochs": 2, "size": 16, "device": "cpu"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """An image's red gives one number and its blue the other, in very different units."""
    root, rng, rows = tmp_path_factory.mktemp("numbers"), np.random.default_rng(0), ["path,year,<b>grams"]
    for index, (red, blue) in enumerate(rng.random((60, 2))):
        pixels = rng.integers(0, 40, (16, 16, 3)) + np.array([200 * red, 100, 200 * blue])
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{index}.png")
        rows.append(f"{index}.png,{1900 + 100 * red:.2f},{blue / 1000:.7f}")
    (root / "numbers.csv").write_text("\n".join(rows))
    return root / "numbers.csv"


@pytest.fixture(scope="module")
def run(table):
    torch.manual_seed(0)
    return swinkit.train(table, table.parent / ".run", model=tiny_swin(), label_column=["year", "<b>grams"], **OPTIONS)


def test_metrics_equal_scikit_learns():
    predicted, true = np.random.default_rng(0).normal(size=(2, 30, 3))
    figures = regression_metrics(predicted, true, "abc")
    expected = [score(true, predicted) for score in (mean_absolute_error, root_mean_squared_error, r2_score)]
    assert [figures[name] for name in ("mae", "rmse", "r2")] == pytest.approx(expected)
    assert regression_metrics(predicted, true * 0 + 0.1, "abc")["r2"] is None


def test_the_first_head_is_scikit_learns_ridge_by_leave_one_out():
    rng = np.random.default_rng(0)
    features = rng.normal(3, 1, (30, 50))
    targets = features[:, :2] * [1, 100] + rng.normal(size=(30, 2)) * [2, 1]
    penalties = ridge._PENALTIES * np.linalg.norm(features - features.mean(0), 2) ** 2
    expected = RidgeCV(penalties, alpha_per_target=True).fit(features, targets)
    weights, biases = ridge.ridge(features, targets)
    assert weights == pytest.approx(expected.coef_) and biases == pytest.approx(expected.intercept_)


def test_it_learns_columns_of_any_scale_and_eval_agrees(run, table, tmp_path):
    scores = swinkit.evaluate(run.out, table, out=tmp_path / "each.csv")
    assert scores["images"] == 12 and min(row["r2"] for row in scores["per_column"].values()) > 0.8
    for name in "mae", "rmse", "r2":
        assert scores[name] == pytest.approx(run.metrics[name], rel=1e-3)
        assert scores["intervals"][name] == pytest.approx(run.intervals[name], rel=1e-2)
    rows = list(csv.DictReader((tmp_path / "each.csv").read_text("utf-8-sig").splitlines()))
    errors = [abs(float(row["true_year"]) - float(row["predicted_year"])) for row in rows]
    assert np.mean(errors) == pytest.approx(scores["per_column"]["year"]["mae"], rel=1e-3)
    page = (run.out / "report.html").read_text()
    assert "Predicted against true" in page and "&lt;b&gt;grams" in page and "<b>" not in page


def test_predict_gives_values_by_column_and_the_model_itself_the_same(run, table, tmp_path, capsys):
    image, model = table.with_name("0.png"), swinkit.load(run.out)
    for flags in ["--json"], ["--csv", str(tmp_path / "t.csv"), "--out", str(tmp_path / "drawn")]:
        with pytest.raises(SystemExit, match="0"):
            main(["predict", str(image), "--model", str(run.out), *flags])
    values = json.loads(capsys.readouterr().out.splitlines()[0])["values"]
    assert list(values) == ["year", "<b>grams"] and 1890 < values["year"] < 2010
    assert model(ImageLoader(model.preprocessing).prepare(image)[None])[0].tolist() == pytest.approx(
        list(values.values())
    )
    assert (tmp_path / "t.csv").read_text("utf-8-sig").startswith("path,year,<b>grams,error")
    assert (tmp_path / "drawn/0.png.png").exists()


def test_eval_never_writes_over_the_labels(run, table):
    with pytest.raises(SwinkitError, match="holds the labels that are being scored"):
        swinkit.evaluate(run.out, table, out=table, overwrite=True)


def test_a_later_run_starts_from_the_columns_that_the_model_knows(run, table, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *args: "")
    later = swinkit.train(table, tmp_path, model=run.out, label_column="year", epochs=1, lr=1e-9, head_lr=1e-9)
    assert later.metrics["mae"] == pytest.approx(swinkit.evaluate(run.out, table, label_column="year")["mae"], rel=1e-3)


def test_a_distilled_vit_resumes_to_the_same_weights(table, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *args: "")
    options = {"model": tiny_vit(distilled=True), "label_column": "year", "schedule": "plateau", "warmup_epochs": 0}
    whole = swinkit.train(table, tmp_path / "a", epochs=2, **options)
    swinkit.train(table, tmp_path / "b", epochs=1, **options)
    assert same(weights_of(swinkit.train(table, tmp_path / "b", epochs=2, resume=True).out), weights_of(whole.out))
    assert swinkit.evaluate(whole.out, table)["mae"] == pytest.approx(whole.metrics["mae"], rel=1e-3)


@pytest.mark.parametrize(
    ("values", "message"), [([0.5] * 9, "has the same"), ([0.5] * 8 + [1e30], r"1e\+30 for 8\.png")]
)
def test_targets_that_cannot_be_learnt_are_refused(table, tmp_path, values, message):
    rows = [f"{table.with_name(f'{index}.png')},{value}" for index, value in enumerate(values)]
    (tmp_path / "t.csv").write_text("\n".join(["path,target", *rows]))
    with pytest.raises(SwinkitError, match=message.replace("for ", "for .*")):
        swinkit.train(tmp_path / "t.csv", tmp_path / "run", task="regress")


@pytest.mark.slow
def test_the_exported_file_gives_the_same_scores(run, table, tmp_path):
    assert swinkit.export(run.out, tmp_path / "m.onnx", size=16)["task"] == "regress"
    assert swinkit.evaluate(tmp_path / "m.onnx", table)["r2"] == pytest.approx(run.metrics["r2"], abs=1e-3)
