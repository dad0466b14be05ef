"""Maps and pictures against the photo. The models here are built to find red, so the answer is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import tiny_swin, tiny_vit
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import swinkit
from swinkit.models import Preprocessing

TO_STORED = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # the Image.Transpose that an EXIF orientation undoes


@torch.no_grad()
def red_finder(kind, size, resize):
    """Its first channel is a token's redness, which is what class 0 reads. Its tokens are 8 pixels a side."""
    model = tiny_swin(patch_norm=False) if kind == "swin" else tiny_vit(depth=1)
    for name, parameter in model.named_parameters():
        parameter.fill_(1 if "norm" in name and name.endswith("weight") else 0)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 100.0  # nearly linear
    proj = model.patch_embed.proj.weight
    proj[0, 0], proj[1, 0] = 1 / proj[0, 0].numel(), -1 / proj[0, 0].numel()
    if kind == "swin":
        merge = model.stages[1].downsample.reduction.weight
        merge[0, ::16], merge[1, 1::16] = 1, 1
    else:
        attn = model.blocks[0].attn
        attn.qkv.weight[48, 0] = attn.proj.weight[0, 0] = 1
    model.head.weight[0, 0] = 1
    model.preprocessing = Preprocessing(size=size, resize=resize, mean=(0, 0, 0), std=(1, 1, 1))
    return model


def red_spot(height, width, x, y, radius):
    rows, columns = np.ogrid[:height, :width]
    photo = np.zeros((height, width, 3), np.uint8)
    photo[..., 0] = 255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * radius**2))
    return Image.fromarray(photo)


def centre_of(heat):
    rows, columns = np.ogrid[: heat.shape[0], : heat.shape[1]]
    return (heat * columns).sum() / heat.sum(), (heat * rows).sum() / heat.sum()


@pytest.mark.parametrize("kind", ["swin", "vit"])
@pytest.mark.parametrize(
    ("shape", "size", "resize", "spot"),
    [
        ((201, 333), (64, 64), 73, (141, 112)),
        ((333, 201), (65, 89), 80, (118, 160)),
        ((150, 411), (73, 121), None, (300, 61)),
        ((120, 2001), (65, 65), 70, (1013, 52)),
    ],
)
def test_heat_is_centred_on_a_planted_spot(kind, shape, size, resize, spot):
    photo = red_spot(*shape, *spot, radius=10)
    (result,) = swinkit.explain(red_finder(kind, size, resize), photo, label=0)
    heat, (left, top, right, bottom) = result.heat_map, result.seen
    assert (heat.shape, heat.dtype, heat.min(), heat.max()) == (shape, np.float32, 0, 1)
    assert centre_of(heat) == pytest.approx(spot, abs=0.4)
    assert heat[result.peak[::-1]] > 0.97
    assert np.allclose(result.peak, spot, atol=4 * max((right - left) / size[1], (bottom - top) / size[0]) + 1)


@pytest.mark.parametrize("orientation", TO_STORED)
def test_the_heat_map_and_picture_line_up_with_a_rotated_downscaled_jpeg(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    red_spot(603, 901, 520, 260, radius=32).transpose(TO_STORED[orientation]).save(tmp_path / "a.jpg", exif=exif)
    (result,) = swinkit.explain(red_finder("swin", (57, 57), 64), tmp_path / "a.jpg", label=0, out=tmp_path / "out")
    assert result.heat_map.shape == (603, 901)
    assert centre_of(result.heat_map * (result.heat_map > 0.02)) == pytest.approx((520, 260), abs=2)

    with Image.open(result.pictures[0]) as picture:
        drawn = np.asarray(picture.crop((0, 0, 640, 428)).resize((901, 603), Image.NEAREST)).astype(int)
    left, top, right, bottom = map(round, result.seen)
    assert centre_of(np.ptp(drawn, axis=2) > 60) == pytest.approx((520, 260), abs=6)
    lit = drawn.min(2) > 100  # the hatching; the photo and the heat are darker
    assert not lit[top + 2 : bottom - 2, left + 2 : right - 2].any()
    assert all(part.all() for part in (lit[: top - 2], lit[bottom + 2 :], lit[:, : left - 2], lit[:, right + 2 :]))


def test_heat_covers_exactly_the_pixels_that_the_model_got():
    model = red_finder("swin", (32, 32), 40)
    (result,) = swinkit.explain(model, Image.new("RGB", (200, 80), "red"), label=0)
    expected = np.zeros((80, 200))
    expected[8:72, 68:132] = 1
    assert result.seen == (68, 8, 132, 72)
    np.testing.assert_allclose(result.heat_map, expected, atol=1e-5)


@settings(max_examples=25)
@given(st.integers(9, 70), st.integers(9, 70), st.sampled_from([None, 1.2]), st.floats(0, 1), st.floats(0, 1))
def test_attention_fills_the_window_around_the_pixel_and_nothing_else(height, width, margin, across, down):
    model = red_finder("swin", (height, width), margin and round(margin * min(height, width)))  # attends evenly
    photo = Image.new("RGB", (211, 157))
    rows, columns = np.ogrid[0.5:157, 0.5:211]
    left, top, right, bottom = next(swinkit.explain(model, photo)).seen
    x, y = int(left + 1 + across * (right - left - 2)), int(top + 1 + down * (bottom - top - 2))
    (result,) = swinkit.explain(model, photo, pixel=(x, y))
    assert [found.shifted for found in result.attention] == [0, max(height, width) > 16, 0, max(height, width) > 32]
    for found in result.attention:
        left, top, right, bottom = found.window
        depth = np.minimum(np.minimum(columns - left, right - columns), np.minimum(rows - top, bottom - rows))
        assert found.map[y, x] > 0.01
        assert (found.map[depth > 1e-6] > 0.01).all() and (found.map[depth < -1e-6] < 1e-9).all()


def test_window_borders_are_drawn_where_the_shift_puts_them(tmp_path):
    model = red_finder("swin", (44, 44), None)
    (result,) = swinkit.explain(model, Image.new("RGB", (44, 44)), pixel=(1, 1), out=tmp_path)
    with Image.open(result.pictures[1]) as sheet:
        light = np.asarray(sheet).min(2) > 120  # a panel is 440 pixels a side, ten times the input

    def lines(row):
        return [x for x in np.flatnonzero(row) if x > 0]

    assert lines(light[200, :440]) == lines(light[:440, 200]) == [160, 320]
    assert lines(light[472 + 200, :440]) == lines(light[472 : 472 + 440, 200]) == [80, 240, 400]


@pytest.mark.parametrize("shape", [(1, 1), (1, 1001), (3000, 2), (5, 7)])
@pytest.mark.parametrize("resize", [None, 36])
def test_extreme_shapes_are_drawn(tmp_path, shape, resize):
    for name, model in {"swin": tiny_swin(depths=(1, 3)), "vit": tiny_vit()}.items():
        model.preprocessing = replace(model.preprocessing, resize=resize)
        pixel = (shape[1] // 2, shape[0] // 2) if name == "swin" else None
        (result,) = swinkit.explain(model, Image.new("RGB", shape[::-1], "teal"), pixel=pixel, out=tmp_path / name)
        assert result.heat_map.shape == shape and len(result.pictures) == len(list((tmp_path / name).iterdir())) == 2
