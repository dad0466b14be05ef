"""Resizing as OpenCV does."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from swinkit.data.scenes import Scene, TensorImage
from swinkit.data.tensors import resize_image
from swinkit.models import Preprocessing
from swinkit.tasks.detect import inference as detect
from swinkit.tasks.segment import inference as segment

OPENCV = Preprocessing(size=(800, 1333), resize=800, max_side=1333, interpolation="opencv")
PIXELS = torch.from_numpy((np.arange(23 * 31 * 3) ** 2 % 251).astype(np.uint8).reshape(23, 31, 3)).permute(2, 0, 1)


@pytest.mark.parametrize(("size", "digest"), [((50, 47), "7e3ced0986bf"), ((9, 14), "66c35e909f45")])
def test_bytes_are_those_of_opencv(size, digest):
    """The digests are of cv2.resize's results, in OpenCV 5.1."""
    resized = resize_image(PIXELS, size, "opencv").permute(1, 2, 0).contiguous().numpy()
    assert hashlib.sha256(resized.tobytes()).hexdigest()[:12] == digest


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (46, 62), (23, 5)])
def test_floats_match_torch_without_antialiasing(size):
    expected = F.interpolate(PIXELS[None] / 255, size, mode="bilinear")[0]
    torch.testing.assert_close(resize_image(PIXELS / 255, size, "opencv"), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [(60, 71), (11, 12)])
def test_a_part_of_a_scene_is_that_part_of_the_whole(size):
    scene = Scene(TensorImage(PIXELS), OPENCV)
    for rows, columns in (slice(0, 3), slice(8, 12)), (slice(9, size[0]), slice(0, 5)):
        assert torch.equal(scene.read(size, rows, columns)[0], scene.resized(size)[:, rows, columns])


def test_half_a_pixel_rounds_up_and_the_long_side_has_a_limit():
    assert detect.usual_size((640, 850), OPENCV) == segment.usual_size(OPENCV, (640, 850)) == (800, 1063)
    assert detect.usual_size((640, 850), replace(OPENCV, interpolation="bilinear")) == (800, 1062)
    assert segment.usual_size(OPENCV, (100, 1333)) == (100, 1333)
