"""Training, eval and check on masks, through the public verbs."""

import itertools
import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
from helpers import tiny_vit
from mask_files import NAMES, blocks, save, write_masks, write_scenes
from PIL import Image
from sklearn.metrics import jaccard_score
from training_helpers import assert_same_run, before_call, same, save_model, weights_of

import swinkit
from swinkit._errors import SwinkitError, UsageError
from swinkit.tasks.options import read_config
from swinkit.tasks.segment.training import Training
from swinkit.training import report

SHORT = {"epochs": 1, "size": 16, "head_width": 8, "ignore_index": 9, "device": "cpu", "workers": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(scope="module")
def run(data, pretrained, tmp_path_factory):
    """A model that has learnt the scenes. One validation mask is partly wrong."""
    root = shutil.copytree(data, tmp_path_factory.mktemp("run") / "data")
    wrong = np.array(Image.open(root / "masks/val/1.png"))
    wrong[:8] = 0
    save(root / "masks/val/1.png", wrong)
    options = {"epochs": 8, "head_width": 16, "head_lr": 0.02, "scales": (1, 1)}
    return swinkit.train(root, root.parent / "run", model=pretrained, **SHORT | options)


@pytest.fixture
def fit(data, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *args: "")
    numbers = itertools.count()

    def train(data=data, out=None, **options):
        return swinkit.train(data, out or tmp_path / f"run{next(numbers)}", **{"model": pretrained} | SHORT | options)

    return train


def test_it_learns_and_eval_agrees(run, data):
    scores = swinkit.evaluate(run.out, run.out.parent / "data")  # ignore_index is read from the run
    assert (scores["split"], scores["images"], scores["miou"]) == ("val", 3, pytest.approx(run.metrics["miou"]))
    model = swinkit.load(run.out)
    assert (model.labels, model.label_ids) == (NAMES, ("0", "1", "2"))
    guess = np.stack([result.array for result in swinkit.predict(model, data / "images/val")])
    true = np.stack([Image.open(path) for path in sorted((data / "masks/val").iterdir())])
    expected = jaccard_score(true[true != 9], guess[true != 9], average="macro")
    assert swinkit.evaluate(model, data)["miou"] == pytest.approx(expected) and expected > 0.8


def test_the_report_shows_the_worst_image_first(run):
    page = (run.out / "report.html").read_text()
    assert page.count("data:image/jpeg") == 3 and "Largest confusions" in page
    assert min(range(3), key=lambda index: page.index(f"images/val/{index}.png")) == 1


def test_resuming_is_exact(fit, data, tmp_path, monkeypatch):
    options = {"epochs": 2, "augment": "aerial", "drop_path": 0.2, "ema": 0.9, "save_minutes": 0, "batch_size": 6}
    whole = fit(**options).out
    before_call(monkeypatch, Training, "loss", 5, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(out=tmp_path / "cut", **options)
    assert_same_run(swinkit.train(data, tmp_path / "cut", resume=True).out, whole)


def test_a_changed_mask_stops_a_resume(fit, data, tmp_path):
    out = fit(copy := shutil.copytree(data, tmp_path / "copy")).out
    save(copy / "masks/train/0.png", blocks([0, 0, 1, 2]))
    with pytest.raises(SwinkitError, match="are not those"):
        fit(copy, out, resume=True, epochs=2)


@pytest.mark.slow
def test_each_option_changes_the_weights(fit):
    changes = [{"dice": 0}, {"class_weights": "blue=5"}, {"label_smoothing": 0.2}, {"scales": (1, 2)}, {"resize": 32}]
    changes += [{"rand_augment": 0}, {"augment": "medical", "freeze": 1, "scales": (0.75, 1.5)}]
    plain = weights_of(fit().out)
    assert same(plain, weights_of(fit().out))
    for change in changes:
        assert not same(plain, weights_of(fit(**change).out)), change


def test_the_resize_option_is_saved_with_the_model(fit, data):
    result = fit(resize=48, size=(32, 16))
    steps = swinkit.load(result.out).preprocessing
    assert (steps.size, steps.resize, result.history[0]["images"]) == ((32, 16), 48, 6 * 6)
    assert sum(row["pixels"] for row in swinkit.evaluate(result.out, data)["per_class"].values()) == 3 * 24 * 24
    with pytest.raises(UsageError, match="resize takes 0"):
        fit(resize=5)


def test_unlabelled_crops_at_batch_size_one_keep_the_loss_finite(fit, tmp_path):
    root = write_scenes(tmp_path / "data", train=2, val=1)
    save(root / "masks/train/0.png", blocks([9]))
    (line,) = fit(root, batch_size=1).history
    assert line["skipped_steps"] == 0 and np.isfinite([line["loss"], line["val_loss"]]).all()


def test_a_vit_from_scratch_on_unsplit_black_and_white(fit, tmp_path):
    root = write_scenes(tmp_path / "data", (0, 255), None, all=5)
    result = fit(root, model=tiny_vit(), scratch=True, ignore_index=None)
    assert swinkit.load(result.out).label_ids == ("0", "255")
    scores = swinkit.evaluate(result.out, root)
    assert (scores["images"], scores["miou"]) == (1, pytest.approx(result.metrics["miou"]))
    ones = write_scenes(tmp_path / "ones", (0, 1), ("land", "road"), all=5)
    assert swinkit.evaluate(result.out, ones, split="all") == swinkit.evaluate(result.out, root, split="all")


def test_many_bands(fit, tmp_path):
    for index in range(4):
        save(tmp_path / f"data/masks/{index}.tif", mask := blocks([0, 1], index))
        (tmp_path / "data/images").mkdir(exist_ok=True)
        bands = (mask * np.arange(500, 3500, 500)[:, None, None] + 99).astype(np.uint16)
        tifffile.imwrite(
            tmp_path / f"data/images/{index}.tif", bands, photometric="minisblack", planarconfig="separate"
        )
    out = fit(tmp_path / "data", augment="aerial", ignore_index=None).out
    assert swinkit.load(out).preprocessing.ranges[5] == (99, 3099) and read_config(out / "config.toml").freeze == 0


def test_fine_tuning_a_segmenter_keeps_its_head_and_known_classes(fit, run, tmp_path):
    root = write_scenes(tmp_path / "data", names=("Blue", "new", "ground"))
    old = weights_of(run.out, "best")
    new = weights_of(fit(root, model=run.out, head_width=None, lr=1e-12, head_lr=1e-12).out)
    torch.testing.assert_close(new["head.fuse_levels.conv.weight"], old["head.fuse_levels.conv.weight"])
    for name in "head.classifier.weight", "head.classifier.bias", "auxiliary_head.classifier.weight":
        torch.testing.assert_close(new[name][[0, 2]], old[name][[2, 0]])
        assert not torch.allclose(new[name][1], old[name][1])
    assert swinkit.load(fit(root, model=run.out, head_width=4).out).config.width == 4


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ((0, 1, 2, 9), None),
        ((2, 0, 1, 9), ("Green", "blue", "ground", "never seen")),
        ((30, 20, 10, 9), ("10 blue", "20 green", "30 ground")),
    ],
)
def test_eval_matches_classes_by_name_or_else_by_value(run, data, tmp_path, values, names):
    assert swinkit.evaluate(run.out, write_scenes(tmp_path, values, names)) == swinkit.evaluate(run.out, data)


def test_eval_refuses_unknown_class_names_and_mask_values(run, data, tmp_path):
    with pytest.raises(SwinkitError, match="no class called 'red'"):
        swinkit.evaluate(run.out, write_scenes(tmp_path / "names", names=("red", "green", "blue")))
    with pytest.raises(SwinkitError, match="value 5, which is none of the 3 classes of the model"):
        swinkit.evaluate(run.out, write_scenes(tmp_path / "values", (0, 1, 5), None))
    swinkit.save(swinkit.load(run.out), tmp_path / "alone")
    with pytest.raises(SwinkitError, match="--ignore-index 9"):
        swinkit.evaluate(tmp_path / "alone", data)
    assert swinkit.evaluate(tmp_path / "alone", data, ignore_index=9) == swinkit.evaluate(run.out, data)


@pytest.mark.parametrize("options", [{"flip": True}, {"scales": (0.5, 1)}, {"resize": 32}, {"tile": 0, "size": 8}])
def test_eval_scores_what_predict_gives_with_the_same_options(run, data, options):
    guess = np.stack([result.array for result in swinkit.predict(run.out, data / "images/val", **options)])
    true = np.stack([Image.open(path) for path in sorted((data / "masks/val").iterdir())])
    accuracy = swinkit.evaluate(run.out, data, **options)["pixel_accuracy"]
    assert accuracy == pytest.approx((true == guess)[true != 9].mean())
    assert accuracy != swinkit.evaluate(run.out, data, size=options.get("size"))["pixel_accuracy"]


@pytest.mark.parametrize(("values", "listed"), [([0, 1, 3], False), ([0, 1, 3], True), ([255, 0, 2], False)])
def test_ade20k_mask_values_start_at_one(tmp_path, values, listed):
    model = swinkit.create("upernet_swin_t", width=6, depths=(1, 1), heads=1, head_width=4, auxiliary_width=0, size=32)
    model.labels = ("wall", "building", "sky", *(f"thing {index}" for index in range(147)))
    model.preprocessing = swinkit.models.Preprocessing(size=(32, 32), resize=None)
    model.head.classifier.bias.data[2] = 100
    path = write_masks(tmp_path, blocks(values))
    if listed:
        names = ["wall", "building, edifice", "heavens", *model.labels[3:]]
        rows = (f"{value}\t0.1\t5\t5\t{name}" for value, name in enumerate(names, 1))
        (tmp_path / "objectInfo150.txt").write_text("\n".join(["Idx\tRatio\tTrain\tVal\tName", *rows]))
    rows = swinkit.evaluate(model, path)["per_class"]
    assert {name: row["iou"] for name, row in rows.items() if row["pixels"]} == {"wall": 0, "sky": 0.5}


def test_predicted_masks_can_be_trained_on(run, data, tmp_path):
    shutil.copytree(data / "images/val", tmp_path / "images")
    list(swinkit.predict(run.out, tmp_path / "images", out=tmp_path / "out"))
    shutil.move(tmp_path / "out/images", tmp_path / "masks")
    assert swinkit.evaluate(run.out, tmp_path, split="all")["miou"] == 1


def test_check_and_eval_report_an_image_with_no_mask(run, data, tmp_path):
    root = shutil.copytree(data, tmp_path / "data")
    (root / "masks/val/0.png").unlink()
    missing = [{"path": str(root / "images/val/0.png"), "error": "it has no mask"}]
    assert swinkit.evaluate(run.out, root)["unreadable"] == missing
    found = json.loads(json.dumps(swinkit.check(root, ignore_index=9, out=tmp_path / "out")))
    assert (found["task"], found["unreadable"], found["values"]["blue"]) == ("segment", missing, "2")
    assert found["pixels"] == dict.fromkeys(NAMES, 8 * 192) and found["ignored_pixels"] == 8 * 192
    pictures = [np.array(Image.open(path), int) for path in (tmp_path / "out").rglob("*.png")]
    painted = (pictures[0][:480, :640] != pictures[0][:480, -640:]).any(2)
    assert len(pictures) == 8 and painted.mean() == pytest.approx(0.75, abs=0.01)
