import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from openmmlab_files import model_of
from torch import nn

import swinkit
from swinkit._errors import UsageError
from swinkit.models import DenseConfig, Network, Preprocessing, SwinConfig, ViTConfig
from swinkit.models.heads.upernet import UperNet, UperNetConfig
from swinkit.tasks.scale import InferenceError
from swinkit.tasks.segment import inference, tiles
from swinkit.tasks.segment.inference import Segmenter

SWIN = SwinConfig(width=8, depths=(1, 1), heads=(1, 1), window=(4, 4)).headless()
VIT = ViTConfig(width=8, depth=1, heads=1, image_size=(32, 32)).headless()


class Plain(Network):
    """Offers only `model(x)`. Its logits depend on where a pixel lies in its tile, so a wrong blend shows."""

    def __init__(self, classes=5, size=(32, 32), resize=None):
        super().__init__(DenseConfig(backbone=SWIN, num_classes=classes))
        self.preprocessing = Preprocessing(size=size, resize=resize, interpolation="bilinear")
        self.conv, self.seen = nn.Conv2d(5, classes, 3, padding=1), []

    def forward(self, x):
        self.seen.append(tuple(x.shape))
        where = torch.stack(torch.meshgrid(*(torch.linspace(-2, 2, side) for side in x.shape[2:]), indexing="ij"))
        return self.conv(torch.cat([x, where.expand(len(x), -1, -1, -1)], 1))


def upernet(backbone=SWIN):
    model = UperNet(UperNetConfig(backbone=backbone, num_classes=6, width=8, auxiliary_width=0, norm="group")).eval()
    nn.init.normal_(model.head.classifier.weight)
    model.preprocessing = replace(model.preprocessing, size=(32, 32))
    return model


def normalised(model, image):
    mean, std = torch.tensor([model.preprocessing.mean, model.preprocessing.std])[..., None, None]
    return ((image - mean) / std)[None]


def starts(length, tile):
    """The offsets of the fewest evenly spaced tiles that overlap by at least a quarter."""
    count = next(n for n in range(1, 999) if tile + (n - 1) * (tile * 3 // 4) >= length)
    return [(length - tile) * i // max(count - 1, 1) for i in range(count)]


@torch.no_grad()
def brute_force(model, image, size, tile, scales=(1,), flip=False, stride=1):
    """Probabilities, with every class's scores held for the whole image."""
    total = 0
    for scale in scales:
        sides = [round(side * scale) for side in image.shape[1:]]
        x = F.interpolate(normalised(model, image), sides, mode="bilinear", antialias=True)
        height, width = (math.ceil(side / stride) for side in sides)
        rows, columns = min(tile // stride, height), min(tile // stride, width)
        weight = torch.tensor(
            [
                [min(i + 0.5, rows - i - 0.5) * min(j + 0.5, columns - j - 0.5) for j in range(columns)]
                for i in range(rows)
            ]
        )
        for axes in ([], [3]) if flip else ([],):
            sums, weights = torch.zeros(1, model.config.num_classes, height, width), torch.zeros(height, width)
            for top in starts(height, rows):
                for left in starts(width, columns):
                    part = x[..., top * stride : (top + rows) * stride, left * stride : (left + columns) * stride]
                    logits = model(part.flip(axes), coarse=True) if stride > 1 else model(part.flip(axes))
                    sums[..., top : top + rows, left : left + columns] += logits.flip(axes) * weight
                    weights[top : top + rows, left : left + columns] += weight
            total = total + F.interpolate(sums / weights, size, mode="bilinear")[0].softmax(0)
    return total


def assert_best(mask, scores):
    """Each pixel has the best class, or one within rounding of it."""
    assert mask.shape == scores.shape[1:]
    assert len(mask.unique()) > 1
    assert (scores.amax(0) - scores.gather(0, mask.long()[None])[0]).max() < 1e-4


@pytest.mark.parametrize("seed", range(24))
def test_blended_tiles_equal_brute_force(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(inference, "MAX_BUFFERED_SCORES", draw.choice([1, 2**27]))
    monkeypatch.setitem(inference.BLOCK_SCORES, "cpu", draw.choice([2000, 2**20]))
    model, stride = (upernet(), 4) if seed % 4 == 0 else (Plain(), 1)
    image = torch.rand(3, draw.randint(20, 90), draw.randint(20, 200))
    size = draw.choice([image.shape[1:], (draw.randint(3, 150), draw.randint(3, 250))])
    options = {"tile": draw.choice([32, 44]), "scales": draw.choice([(1,), (1,), (0.5, 1.25)]), "flip": seed % 3 == 0}
    segment = Segmenter(model, batch_size=draw.randint(1, 3), **options)
    expected = brute_force(model, image, size, stride=stride, **options)
    assert_best(segment(image, size), expected)
    found = torch.zeros_like(expected)
    for rows, columns, logits in segment.scores(image, size):
        found[:, rows, columns] += logits.softmax(2).permute(2, 0, 1)
    torch.testing.assert_close(found, expected / expected.sum(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backbone", [SWIN, VIT, replace(VIT, patch_size=14)])
def test_a_single_tile_matches_the_model_output(backbone):
    torch.manual_seed(0)
    model, image = upernet(backbone), torch.randint(256, (3, 45, 61), dtype=torch.uint8)
    assert_best(Segmenter(model, tile=0)(image), model(normalised(model, image / 255))[0])


@pytest.mark.parametrize(
    ("resize", "options", "size", "seen"),
    [
        (None, {}, (50, 80), {(50, 80)}),
        (None, {}, (50, 90), {(32, 32)}),
        (None, {}, (8, 900), {(8, 32)}),
        (None, {"tile": 40}, (50, 60), {(40, 40)}),
        (None, {"tile": 0}, (90, 90), {(90, 90)}),
        (None, {"resize": 40}, (300, 450), {(40, 60)}),
        (32, {}, (300, 450), {(32, 48)}),
        (32, {}, (8, 4), {(64, 32)}),
        (32, {"resize": 0}, (50, 60), {(50, 60)}),
        (32, {"scales": (0.5, 2)}, (60, 90), {(16, 24), (64, 96)}),
    ],
)
def test_tile_resize_and_scales_set_the_input_sizes(resize, options, size, seen):
    model = Plain(resize=resize)
    assert Segmenter(model, **options)(torch.rand(3, *size)).shape == size
    assert {shape[2:] for shape in model.seen} == seen


def test_a_vit_and_a_file_of_fixed_size_are_always_tiled():
    vit, fixed = Plain(), Plain()
    vit.config, fixed.fixed_size = replace(vit.config, backbone=VIT), (32, 32)
    for model in (vit, fixed):
        Segmenter(model)(torch.rand(3, 33, 40))
        assert model.seen == [(1, 3, 32, 32)] * 4
    with pytest.raises(UsageError, match="at most 32"):
        Segmenter(fixed, tile=64)


def test_memory_for_scores_is_bounded_and_few_tiles_run_twice(monkeypatch):
    monkeypatch.setattr(inference, "MAX_BUFFERED_SCORES", 32 * 300 * 5)
    monkeypatch.setitem(inference.BLOCK_SCORES, "cpu", 16 * 16 * 5)
    held, read = [], tiles.BlendedStrip.read
    monkeypatch.setattr(
        tiles.BlendedStrip, "read", lambda band, rows: (read(band, rows), held.append(band.held.numel()))[0]
    )
    model = Plain()
    Segmenter(model)(torch.rand(3, 128, 1184))
    assert max(held) <= 1.5 * inference.MAX_BUFFERED_SCORES
    assert 5 * 49 <= len(model.seen) <= 5 * (49 + 2 * 3)


def test_classes_beyond_255_keep_their_number():
    model = Plain(classes=300)
    model.conv.bias.data[299] = 100
    assert Segmenter(model)(torch.rand(3, 9, 9)).unique().tolist() == [299]


def test_an_image_that_gets_no_mask_says_why():
    model = Plain(resize=512)
    with pytest.raises(InferenceError, match="--resize 0"):
        Segmenter(model)(torch.rand(3, 1, 5000))
    model.conv.bias.data[0] = math.nan
    with pytest.raises(InferenceError, match="not finite"):
        Segmenter(model, resize=0)(torch.rand(3, 9, 9))


@pytest.mark.parametrize("options", [{"tile": 3}, {"tile": 64.5}, {"resize": -1}, {"scales": [0]}, {"scales": [512]}])
def test_an_invalid_option_is_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))[:5]):
        Segmenter(Plain(), **options)


@torch.no_grad()
def test_logits_can_be_resized_to_the_input_and_then_to_the_image():
    model, image = model_of("upernet"), torch.randint(256, (3, 70, 101), dtype=torch.uint8)
    logits = model(swinkit.transform(model)(image.permute(1, 2, 0).numpy())[None])
    expected = torch.nn.functional.interpolate(logits, (70, 101), mode="bilinear")[0].permute(1, 2, 0)
    segmenter = Segmenter(model)
    segmenter._block_side = 16
    for rows, columns, found in segmenter.scores(image):
        torch.testing.assert_close(found, expected[rows, columns], atol=1e-4, rtol=0)
