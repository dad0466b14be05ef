import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from swinkit.data import scenes
from swinkit.data.scenes import Scene, TensorImage
from swinkit.data.tensors import resize_image
from swinkit.models import Preprocessing


class Windowed(TensorImage):
    def load(self, window=None):
        self.reads.append(window.height * window.width)
        return super().load(window)


def windowed(pixels, missing=None):
    image = Windowed(pixels, missing)
    image.windowed, image.reads = True, []
    return image


@pytest.mark.parametrize("seed", range(12))
def test_parts_equal_the_whole_image_resized(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(scenes, "READ_VALUES", 3 * 4000)
    pixels, interpolation = (
        torch.rand(3, draw.randint(90, 200), draw.randint(90, 200)),
        ["bilinear", "bicubic"][seed % 2],
    )
    size = tuple(round(side * [1, 0.31, 1.7][seed % 3]) for side in pixels.shape[1:])
    expected, image = resize_image(pixels, size, interpolation), windowed(pixels)
    scene = Scene(image, replace(Preprocessing(), interpolation=interpolation))
    torch.testing.assert_close(scene.resized(size), expected, atol=1e-4, rtol=0)
    rows, spans = slice(7, 27), [slice(start, start + 20) for start in range(0, size[1] - 5, 15)]
    for span, tile in zip(spans, scene.tiles(size, rows, spans), strict=True):
        torch.testing.assert_close(tile, expected[:, rows, span], atol=1e-4, rtol=0)
    assert max(image.reads) <= 4000


@pytest.mark.parametrize("shrink", [1, 4])
def test_only_a_tile_with_no_data_at_all_is_skipped(shrink):
    missing = torch.ones(80, 240, dtype=torch.bool)
    missing[41, 122] = False
    scene, side = Scene(windowed(torch.rand(3, 80, 240), missing), Preprocessing()), 80 // shrink
    tiles = scene.tiles((side, 3 * side), slice(0, side), [slice(i * side, (i + 1) * side) for i in range(3)])
    assert [tile is None for tile in tiles] == [True, False, True]
    assert np.array_equal(scene.missing(slice(40, 50), slice(100, 130)), missing[40:50, 100:130])
