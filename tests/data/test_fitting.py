import numpy as np
import pytest
import tifffile
import torch
from image_files import picture

from swinkit._errors import SwinkitError
from swinkit.data.fitting import InputRule, fit_input
from swinkit.data.preprocess import ImageLoader
from swinkit.models import Preprocessing

RGB = picture()
COUNTS = np.random.default_rng(0).integers(500, 4000, (40, 50, 5), np.uint16)


def model_of(rule):
    return rule.apply_to(Preprocessing().for_new_channels(rule.channels))


def write_tiffs(folder, arrays, **options):
    for index, array in enumerate(arrays):
        tifffile.imwrite(folder / f"{index}.tif", array, **options)
    return [str(folder / f"{index}.tif") for index in range(len(arrays))]


def test_fitted_ranges_ignore_hot_pixels_gaps_and_bad_files(tmp_path):
    scenes = np.random.default_rng(0).random((4, 64, 64, 5), np.float32) * [1, 10, 100, 1000, 0] + [0, 0, -50, 0, 7]
    scenes[0, 0, 0, :4], scenes[1, :9] = 1e6, np.nan
    rule = fit_input([*write_tiffs(tmp_path, scenes), str(tmp_path / "gone.tif")])
    assert (rule.channels, rule.value_type) == (5, "float")
    for found, (low, high) in zip(rule.ranges, [(0, 1), (0, 10), (-50, 50), (0, 1000), (7, 8)], strict=True):
        assert found == pytest.approx((low, high), abs=0.01 * (high - low))


def test_photos_need_no_ranges(tmp_path):
    assert fit_input([RGB, RGB[..., 0]]) == InputRule(3)
    with pytest.raises(SwinkitError, match=r"gone\.tif"):
        fit_input([str(tmp_path / "gone.tif")])


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("u2", 65535), ("u2", 0), ("i2", -9999), ("i2", 0), ("u4", 2**32 - 1), ("f4", -9999.9)]
)
def test_no_data_of_any_type_stays_out_of_the_ranges(tmp_path, dtype, nodata):
    scene = COUNTS.astype(dtype)
    scene[:, :20] = scene[:5, :, 2] = nodata
    paths = write_tiffs(tmp_path, [scene], planarconfig="contig", extratags=[(42113, "s", 0, str(nodata))])
    rule = fit_input(paths)
    np.testing.assert_allclose(rule.ranges, [(500, 4000)] * 5, atol=30)
    pixels, _, missing = ImageLoader(model_of(rule)).read(paths[0])
    assert missing[:, :20].all() and not missing[:, 20:].any()
    assert not pixels[:, :, :20].any() and not pixels[2, :5].any()


@pytest.mark.parametrize("counts", [(9, 1, 0), (1, 9, 0), (0, 5, 4), (1, 2, 6)])
def test_in_a_set_of_several_types_a_picture_looks_the_same_in_each(counts):
    copies = [RGB, (RGB / 255 * 4095).round().astype(np.uint16), (RGB / 255).astype(np.float32)]
    loader = ImageLoader(model_of(fit_input([copy for copy, n in zip(copies, counts, strict=True) for _ in range(n)])))
    for copy, count in zip(copies[1:], counts[1:], strict=True):
        if count:
            torch.testing.assert_close(loader.load(copy), loader.load(RGB) / 255, atol=1e-3, rtol=0)


def test_picked_bands_are_measured_in_their_order():
    rule = fit_input([COUNTS // np.uint16([1, 1, 2, 4, 1])], bands=[4, 3, 2])
    assert (rule.channels, rule.bands) == (3, (4, 3, 2))
    np.testing.assert_allclose(rule.ranges, [(125, 1000), (250, 2000), (500, 4000)], rtol=0.03)


GIVEN = InputRule(3, ranges=((-160, 240),) * 3)
CT = COUNTS[..., 0].astype(np.int16) - 1500


@pytest.mark.parametrize(
    ("before", "image"),
    [
        (fit_input([COUNTS]), COUNTS // 2),
        (fit_input([COUNTS], bands=(4, 3, 2)), COUNTS + 300),
        (fit_input([np.dstack([RGB, RGB])], bands=(4, 3, 2)), np.dstack([RGB, RGB])),
        (fit_input([RGB, RGB, COUNTS[..., :3]]), RGB),
        (GIVEN, CT),
        (InputRule(1, ranges=((0, 4095),), raw_integers=True), COUNTS[..., 0]),
        (InputRule(1), RGB[..., 0]),
    ],
)
def test_what_a_model_knows_is_kept_on_data_of_its_kind(before, image):
    assert fit_input([image], known=model_of(before)) == before


@pytest.mark.parametrize(
    ("before", "image"),
    [
        (fit_input([COUNTS]), COUNTS * 16),
        (fit_input([COUNTS]), COUNTS + 5000),
        (fit_input([COUNTS]), COUNTS / 10_000),
        (fit_input([COUNTS]), COUNTS[..., :3]),
        (fit_input([COUNTS], bands=(4, 3, 2)), RGB),
        (fit_input([COUNTS], bands=(3, 2, 1)), RGB),
        (InputRule(3, ranges=((0, 4095),) * 3), RGB),
        (InputRule(3, ranges=((0, 4095),) * 3), RGB / 255),
        (InputRule(1), RGB),
    ],
)
def test_data_of_another_kind_is_measured_anew(before, image):
    assert fit_input([image], known=model_of(before)) == fit_input([image])


def test_other_bands_are_measured_anew():
    known = model_of(fit_input([COUNTS], bands=(4, 3, 2)))
    assert fit_input([COUNTS], (1, 2, 3), known) == fit_input([COUNTS], (1, 2, 3))
