"""Sparse R-CNN, written in mmdet's layout and read again."""

from dataclasses import replace

import pytest
import torch
from tiny_detectors import SWIN, tiny_detector

import swinkit
from swinkit import SwinkitError


def written(tmp_path, **fields):
    model = tiny_detector("sparse-rcnn", backbone=replace(SWIN, keep_shift=True), light=False, **fields).eval()
    return model, swinkit.convert(model, tmp_path / "a.pth", to="openmmlab")


@pytest.mark.parametrize(
    "fields", [{"class_layers": 0, "stages": 1}, {"class_layers": 2, "width": 12, "min_stride": 8}]
)
def test_a_round_trip_keeps_every_weight_and_detection(tmp_path, fields):
    model, path = written(tmp_path, clip_boxes=False, min_score=0.0, **fields)
    again, x = swinkit.load(path), torch.randn(1, 3, 50, 70)
    torch.testing.assert_close(again.head.state_dict(), model.head.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(again(x), model(x))


def test_the_duplicate_penalty_cannot_be_written(tmp_path):
    with pytest.raises(SwinkitError, match="duplicate_penalty"):
        written(tmp_path, duplicate_penalty=8.0)


@pytest.mark.parametrize(("old", "new"), [("ReLU", "GELU"), ("SparseRCNN", "QueryInst"), ("DIIHead", "OtherHead")])
def test_a_part_that_we_lack_is_refused_by_name(tmp_path, old, new):
    _, path = written(tmp_path)
    file = torch.load(path)
    file["meta"]["cfg"] = file["meta"]["cfg"].replace(old, new)
    torch.save(file, path)
    with pytest.raises(SwinkitError, match=new):
        swinkit.load(path)
