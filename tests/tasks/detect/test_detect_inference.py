"""The path from images to scores, with a stand-in whose right answers are known: it finds pure colours."""

import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapes import CATEGORIES, annotation_file, box_of, draw_shapes, edit_coco, write_coco

import swinkit
from swinkit import SwinkitError
from swinkit.data.objects import rle
from swinkit.data.stream import Input
from swinkit.data.tensors import fit_within
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Runner
from swinkit.models import Network, Preprocessing, SwinConfig
from swinkit.tasks.detect.finder import ObjectFinder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
SIZES = [(90, 120), (150, 100), (60, 80)]


class ColourFinder(Network):
    task = "detect"

    def __init__(self, labels=tuple(CATEGORIES), noise=0.0, score=0.9):
        super().__init__(SwinConfig(num_classes=len(labels)))
        self.labels, self.noise, self.score, self.shapes = labels, noise, score, []
        self.preprocessing = Preprocessing(size=(180, 300), resize=None, mean=(0,) * 3, std=(1,) * 3)
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.eval()

    def forward(self, x, *, min_score=0.05, paste):
        self.shapes.append(tuple(x.shape))
        return [self.find(image > 0.57, min_score) for image in x]

    def find(self, bright, min_score):
        rows, half = [], torch.arange(bright.shape[2]) >= bright.shape[2] // 2
        for label, mask in ((label, bright[label] & (half == side)) for label in range(3) for side in (0, 1)):
            if mask.sum() > 400 and not self.score < min_score:
                left, top, right, bottom = box = box_of(mask)
                grid = torch.nn.functional.interpolate(mask[None, None, top:bottom, left:right].float(), (56, 56))
                box = torch.tensor(box) + self.noise * torch.randn(4)
                rows.append((box, self.score - torch.rand(()) / 9, torch.tensor(label), grid[0, 0]))
        empty = torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=int), torch.zeros(0, 56, 56)
        columns = map(torch.stack, zip(*rows, strict=True)) if rows else empty
        return dict(zip(("boxes", "scores", "labels", "masks"), columns, strict=True))


@pytest.fixture
def data(tmp_path):
    return write_coco(tmp_path / "data", sizes=SIZES, train=2, val=9)


def test_an_image_is_scaled_to_fit_the_model_size():
    assert fit_within((480, 640), (800, 1333)) == (800, 1067)
    assert fit_within((640, 480), (800, 1333)) == fit_within((640, 480), (1333, 800)) == (1067, 800)
    assert fit_within((100, 1000), (800, 1333)) == (133, 1333)
    assert fit_within((640, 480), (800, 1333), any_orientation=False) == (800, 600)
    assert fit_within((1, 9000), (64, 64)) == (1, 64)


def test_detections_are_in_the_upright_images_pixels(tmp_path):
    pixels, shapes = draw_shapes(np.random.default_rng(0), (400, 620), ["red"])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=exif)
    found = next(ObjectFinder(Runner(ColourFinder())).run([Input(str(tmp_path / "turned.png"))])).value
    assert found.size == (400, 620)
    for box, encoded, (_, mask) in zip(found.boxes, found.masks, shapes, strict=True):
        assert box.tolist() == pytest.approx(box_of(mask), abs=1.5)
        assert (rle.decode(encoded) != mask).sum() < 0.04 * mask.sum()


def test_only_images_of_one_size_run_together_and_the_order_is_kept():
    images, model = [draw_shapes(np.random.default_rng(0), size)[0] for size in SIZES], ColourFinder()
    results = ObjectFinder(Runner(model, RunOptions(batch_size=3))).run(map(Input, images))
    assert [outcome.value.size for outcome in results] == SIZES
    assert sorted(model.shapes) == [(1, 3, 270, 180), (2, 3, 180, 240)]


def test_a_fixed_size_model_gets_images_that_fit_its_size():
    model = ColourFinder()
    model.fixed_size = (180, 300)
    list(ObjectFinder(Runner(model)).run([Input(np.zeros((150, 100, 3), np.uint8))]))
    assert model.shapes == [(1, 3, 180, 120)]


def test_the_results_file_gives_pycocotools_the_same_figures(data, tmp_path, capsys):
    edit_coco(data, "val", lambda content: content["annotations"][3].update(iscrowd=1))
    report = swinkit.evaluate(ColourFinder(noise=4), data, out=tmp_path / "results.json")
    assert not capsys.readouterr().out and 0.3 < report["box_ap"] < 0.9
    for kind, theirs in ("box", "bbox"), ("mask", "segm"):
        truth, results = COCO(annotation_file(data, "val")), json.loads((tmp_path / "results.json").read_text())
        if kind == "mask":  # or pycocotools takes a mask's area from its box
            results = [{key: value for key, value in entry.items() if key != "bbox"} for entry in results]
        evaluation = COCOeval(truth, truth.loadRes(results), theirs)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        names = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large", "recall")
        ours = [-1 if (value := report[f"{kind}_{name}"]) is None else value for name in names]
        assert ours == pytest.approx(evaluation.stats[[0, 1, 2, 3, 4, 5, 8]], abs=1e-12)
        blue = evaluation.eval["precision"][:, :, sorted(CATEGORIES.values()).index(CATEGORIES["blue"]), 0, 2]
        assert report["per_class"]["blue"][f"{kind}_ap"] == pytest.approx(blue.mean())


def test_a_bad_results_path_is_refused_before_the_model_runs(data, tmp_path):
    model, file = ColourFinder(), tmp_path / "results.json"
    file.write_text("mine")
    for options, message in [
        ({"out": file}, "already exists"),
        ({"out": tmp_path / "results.csv"}, "COCO results file"),
        ({"out": file, "overwrite": True, "split": "all"}, "ids overlap"),
    ]:
        with pytest.raises(SwinkitError, match=message):
            swinkit.evaluate(model, data, **options)
    assert file.read_text() == "mine" and not model.shapes
    assert swinkit.evaluate(model, data, split="all")["box_ap50"] == pytest.approx(1)


def test_no_detections_at_all(data, tmp_path):
    report = swinkit.evaluate(ColourFinder(score=0), data, out=tmp_path / "results.json")
    assert (report["box_ap"], report["mask_ap"], (tmp_path / "results.json").read_text()) == (0, 0, "[]")


def test_images_with_no_annotations_get_results_and_no_score(data, tmp_path):
    edit_coco(data, "val", lambda content: content.update(annotations=[]))
    assert swinkit.evaluate(ColourFinder(), data, out=tmp_path / "results.json")["box_ap"] is None
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) == 18 and {entry["category_id"] for entry in results} == set(CATEGORIES.values())


def test_classes_match_by_name(data, tmp_path):
    assert swinkit.evaluate(ColourFinder(("RED", "Green", "blue", "spare")), data)["box_ap50"] == pytest.approx(1)
    swapped = swinkit.evaluate(ColourFinder(("green", "red", "blue")), data)["per_class"]
    assert {name: round(row["box_ap50"], 6) for name, row in swapped.items()} == {"red": 0, "green": 0, "blue": 1}
    with pytest.raises(SwinkitError, match="no class called 'blue'"):
        swinkit.evaluate(ColourFinder(("red", "green", "navy")), data)

    def without_red(content):
        content["annotations"] = [each for each in content["annotations"] if each["category_id"] != CATEGORIES["red"]]

    edit_coco(data, "val", without_red)
    assert swinkit.evaluate(ColourFinder(("other", "green", "blue")), data)["box_ap50"] == pytest.approx(1)


@pytest.mark.parametrize("annotated", ["upright", "as stored"])
def test_a_rotated_photo_is_scored_in_the_orientation_of_its_annotations(data, annotated):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for path in (data / "val").iterdir():
        pixels = np.asarray(Image.open(path))
        Image.fromarray(np.rot90(pixels) if annotated == "upright" else pixels).save(path, exif=exif)
    report = swinkit.evaluate(ColourFinder(), data)
    assert report["images"] == 9 and min(report["box_ap"], report["mask_ap"]) > 0.85


def test_failures_are_listed_and_left_out(data):
    (data / "val" / "val1.png").write_bytes(b"not an image")
    Image.new("RGB", (50, 50)).save(data / "val" / "val2.png")
    report = swinkit.evaluate(ColourFinder(), data)
    assert (report["images"], report["box_ap50"]) == (7, pytest.approx(1))
    assert [entry["path"][-8:] for entry in report["unreadable"]] == ["val1.png", "val2.png"]
    with pytest.raises(SwinkitError, match="None of the images"):
        swinkit.evaluate(ColourFinder(score=float("nan")), data)


@pytest.mark.parametrize("noise", [2, 15])
def test_matching_in_crowded_images_gives_pycocotools_figures(data, monkeypatch, noise):
    def crowd_and_repeat(content):
        objects = content["annotations"]
        objects += [
            each | {"id": 900 + each["id"], "bbox": [side + 1 for side in each["bbox"]]} for each in objects[::3]
        ]
        objects[4].update(iscrowd=1)

    edit_coco(data, "val", crowd_and_repeat)
    reports = []
    for most_pairs in 10_000, 0:
        monkeypatch.setattr("swinkit.tasks.detect.crowded.MOST_PAIRS", most_pairs)
        torch.manual_seed(0)
        reports.append(swinkit.evaluate(ColourFinder(noise=noise), data))
    assert reports[0] == reports[1] and 0 < reports[0]["mask_ap"] < 0.9
