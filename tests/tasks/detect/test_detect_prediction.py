import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

import swinkit
from swinkit.data.objects import rle
from swinkit.inference.runner import Runner
from swinkit.models import Network, Preprocessing, SwinConfig
from swinkit.tasks.detect.prediction import Prediction
from swinkit.tasks.detect.results import Box, Detection


class Corners(Network):
    """Finds the top left quarter of any image, and is less sure of the bottom right one."""

    task = "detect"

    def __init__(self, masks=True):
        super().__init__(SwinConfig(num_classes=2))
        self.labels, self.masks = ("cat", "=dog"), masks
        self.preprocessing = Preprocessing(size=(32, 64), resize=None)
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.eval()

    def forward(self, x, *, min_score, paste):
        boxes = torch.tensor([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]) * torch.tensor(x.shape[:1:-1]).repeat(2)
        found = {"boxes": boxes, "scores": torch.tensor([0.75, 0.25]), "labels": torch.tensor([1, 0])}
        found |= {"masks": torch.ones(2, 28, 28)} if self.masks else {}
        return [{name: values[found["scores"] >= min_score] for name, values in found.items()}] * len(x)


@pytest.fixture
def photo(tmp_path):
    """Upright, it is 20 wide and 40 high."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    return str(tmp_path / "a.jpg")


def test_boxes_and_masks_are_in_the_upright_images_pixels(photo):
    (result,) = swinkit.predict(Corners(), photo)
    expected = np.zeros((40, 20), bool)
    expected[:20, :10] = True
    box = {"label": "=dog", "index": 1, "score": 0.75, "xyxy": [0, 0, 10, 20]}
    assert json.loads(json.dumps(result.to_dict())) == {"path": photo, "boxes": [{**box, "mask": rle.encode(expected)}]}
    assert np.array_equal(result.boxes[0].mask_array(), expected)
    assert next(swinkit.predict(Corners(masks=False), photo)).to_dict()["boxes"] == [box]


@pytest.mark.parametrize(("min_score", "count"), [(0, 2), (0.25, 2), (None, 1), (0.8, 0)])
def test_min_score_filters_the_boxes(min_score, count, photo):
    (result,) = swinkit.predict(Corners(), photo, min_score=min_score)
    assert len(result.boxes) == count
    assert len(Prediction(Runner(Corners())).lines(result)) == max(count, 1)


@pytest.mark.parametrize("min_score", [-0.1, 50, float("nan")])
def test_min_score_outside_0_to_1_is_refused(min_score, photo):
    with pytest.raises(ValueError, match="min_score must be from 0 to 1"):
        swinkit.predict(Corners(), photo, min_score=min_score)


def test_the_table_has_a_row_for_each_object_and_for_each_image_with_none(photo, tmp_path):
    def table(min_score):
        swinkit.predict(Corners(), [photo, "gone.jpg"], min_score=min_score, csv=tmp_path / "a.csv", overwrite=True)
        return list(csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))

    assert table(0) == [
        ["path", "label", "score", "x_min", "y_min", "x_max", "y_max", "mask_area", "error"],
        [photo, "'=dog", "0.75", "0.0", "0.0", "10.0", "20.0", "200", ""],
        [photo, "cat", "0.25", "10.0", "20.0", "20.0", "40.0", "200", ""],
        ["gone.jpg", *[""] * 7, "No such file or directory"],
    ]
    assert table(1)[1] == [photo, *[""] * 8]


def test_pictures_of_files_and_of_a_reused_buffer(photo, tmp_path):
    def frames():
        yield from (photo, "gone.jpg")
        frame = np.zeros((20, 40, 3), np.uint8)
        for grey in 50, 200:
            frame[:] = grey
            yield frame

    swinkit.predict(Corners(), frames(), out=tmp_path / "out", batch_size=4)
    pictures = {file.name: Image.open(file) for file in (tmp_path / "out").iterdir()}
    corners = {name: picture.getpixel((-1, -1))[0] for name, picture in pictures.items()}
    assert corners == {"a.jpg.png": 0, "image-3.png": 50, "image-4.png": 200}
    assert pictures["a.jpg.png"].getbbox() == (0, 0, 100, 200)


def test_annotations_stay_inside_the_image_and_have_area(tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    boxes = tuple(Box("a", 0, 0.9, xyxy) for xyxy in [(-5, 2, 50, 35), (41, 0, 45, 9), (3, 4, 9, 4)])
    image = Prediction.annotation(None, Detection(str(tmp_path / "a.png"), boxes))
    assert [shape.xyxy for shape in image.shapes] == [(0, 2, 40, 30)]
