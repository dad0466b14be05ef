import csv

import numpy as np
import pytest
from helpers import tiny_swin
from image_files import write_images

import swinkit
from swinkit._errors import UsageError


@pytest.mark.parametrize("multi_label", [False, True])
def test_out_holds_each_images_prediction_and_adds_up_to_the_score(tmp_path, multi_label):
    model, out = tiny_swin(num_classes=3), tmp_path / "p.csv"
    model.labels, model.multi_label = ("dog", "eel", "cat"), multi_label
    data = write_images(tmp_path / "data", [f"{label}/{index}.png" for label in model.labels for index in range(4)])
    (data / "cat/2b.png").touch()
    report = swinkit.evaluate(model, data, out=out)
    *rows, failed = csv.DictReader(out.read_text("utf-8-sig").splitlines())
    assert (len(rows), failed["path"], failed["error"]) == (12, str(data / "cat/2b.png"), "the file is empty")
    assert np.mean([int(row["correct"]) for row in rows]) == report["exact_match" if multi_label else "top1"]
    for row, result in zip(rows, swinkit.predict(model, [row["path"] for row in rows], scores=True), strict=True):
        chosen = [name for name, score in result.scores.items() if score >= 0.5]
        assert row["predicted"] == (";".join(chosen) if multi_label else result.labels[0].label)
        assert row["true"] == row["path"].split("/")[-2]
        assert float(row["true_score"]) == pytest.approx(result.scores[row["true"]], abs=1e-4)


def test_out_never_replaces_the_labels(tmp_path):
    (labels := tmp_path / "labels.csv").write_text("path,label\na.png,0\n")
    for out, message in (labels, "being scored"), (tmp_path / "p.json", r"predictions\.csv"):
        with pytest.raises(UsageError, match=message):
            swinkit.evaluate(tiny_swin(), labels, out=out, overwrite=True)
