"""Tiny checkpoints against the outputs that OpenMMLab's own code gave for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import swinkit
from swinkit.data.objects import rle

FOLDER = Path(__file__).parents[4] / "shared" / "data" / "openmmlab-checkpoints"
DETECTORS = ["mask_rcnn", "mask_rcnn.authors", "cascade_mask_rcnn", "cascade_mask_rcnn.authors", "atss", "sparse_rcnn"]

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="openmmlab-checkpoints is not in ../shared/data")


def oracle(name):
    record = json.loads((FOLDER / f"{name.partition('.')[0]}.json").read_text())
    return swinkit.load(FOLDER / f"{name}.pth"), record


def raw_input():
    pixels = torch.from_numpy(np.array(Image.open(FOLDER / "image.png"))).float()
    mean, std = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])
    return ((pixels - mean) / std).permute(2, 0, 1)[None]


def assert_same_detections(found, expected):
    """Near ties may swap, so each is paired by its label and box."""
    boxes, scores, labels = (torch.as_tensor(found[key]) for key in ("boxes", "scores", "labels"))
    assert len(boxes) == len(expected["boxes"])
    distances = (torch.tensor(expected["boxes"])[:, None] - boxes).abs().amax(2)
    errors, rows = (distances + 1e3 * (torch.tensor(expected["labels"])[:, None] != labels)).min(1)
    assert errors.max() < 0.02
    torch.testing.assert_close(scores[rows], torch.tensor(expected["scores"]), atol=1e-3, rtol=0)
    masks = zip(rows, expected["masks"], strict=True) if "masks" in expected else ()
    assert sum((np.asarray(found["masks"][row]) != rle.decode(mask)).sum() for row, mask in masks) <= 20


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("cascade" in name)) for name in DETECTORS]
)
def test_a_detector_gives_openmmlabs_results(name, caplog):
    model, record = oracle(name)
    assert model.labels == tuple(record["classes"]) and not caplog.text
    with torch.no_grad():
        assert_same_detections(model(raw_input())[0], record["raw"])
    (result,) = swinkit.predict(model, FOLDER / "image.png", min_score=0.05)
    rows = [(box.xyxy, box.score, box.index, box.mask_array()) for box in result.boxes[:100]]
    found = dict(zip(("boxes", "scores", "labels", "masks"), zip(*rows, strict=True), strict=True))
    assert_same_detections(found, record["pipeline"])


@pytest.mark.parametrize("name", ["upernet", "upernet.authors"])
def test_upernet_gives_openmmlabs_results(name, caplog):
    model, record = oracle(name)
    assert model.labels == tuple(record["classes"]) and model.palette[4] == (252, 182, 76) and not caplog.text
    with torch.no_grad():
        logits = model(raw_input())[0, :, ::4, ::4]
    torch.testing.assert_close(logits, load_file(FOLDER / "upernet.safetensors")["raw.logits"], atol=1e-3, rtol=0)
    (result,) = swinkit.predict(model, FOLDER / "image.png")
    assert (result.array != np.array(Image.open(FOLDER / record["pipeline"]["label_map"]))).sum() <= 2


@torch.no_grad()
def test_sparse_rcnn_gives_mmdets_losses():
    """The figures are from mmdet 3.3's `SparseRCNN.loss` in eval mode, summed over the stages."""
    x = torch.sin(torch.arange(2 * 3 * 96 * 128, dtype=torch.float64) ** 2 % 1009).float().view(2, 3, 96, 128)
    objects = ([[5, 9, 60, 70], [40, 20, 120, 90], [90, 3, 101, 17]], [0, 3, 3]), ([[12, 30, 55, 75]], [2])
    targets = [{"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)} for boxes, labels in objects]
    losses = oracle("sparse_rcnn")[0].losses(x, [(96, 128), (80, 70)], targets)
    assert [losses[name].item() for name in ("class", "l1", "box")] == pytest.approx(
        [167.878, 16.0416, 9.432], rel=1e-4
    )
