from dataclasses import replace
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_files import picture
from PIL import Image, ImageOps
from torchvision import transforms

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader, fit_bands, override_preprocessing
from swinkit.models import Preprocessing

LEVEL = 1 / 255
RGB = picture(90, 130)


def plain(channels=3, **fields):
    """No normalising, so that a difference reads in levels."""
    return Preprocessing(**{"size": (32, 32), "resize": 36, "mean": (0,) * channels, "std": (1,) * channels, **fields})


def torchvision_input(image, steps):
    resize = transforms.Resize(steps.resize or steps.size, transforms.InterpolationMode(steps.interpolation))
    cropped = transforms.CenterCrop(steps.size)(resize(image))
    return transforms.Normalize(steps.mean, steps.std)(transforms.ToTensor()(cropped))


@given(
    st.integers(1, 200),
    st.integers(1, 200),
    st.sampled_from([32, 36, 37, None]),
    st.sampled_from(["bilinear", "bicubic", "lanczos"]),
)
def test_equals_torchvision_at_any_shape(height, width, resize, interpolation):
    image, steps = Image.fromarray(picture(height, width)), plain(resize=resize, interpolation=interpolation)
    difference = (ImageLoader(steps).prepare(image) - torchvision_input(image, steps)).abs()
    assert difference.max() < (1e-6 if max(height, width) < 2.9 * min(height, width) else 2.01 * LEVEL)


def test_equals_torchvision_on_real_photos(real_data):
    steps = Preprocessing()
    for path in sorted((real_data("ants-bees") / "val" / "bees").glob("*.jpg"))[:20]:
        expected = torchvision_input(Image.open(path).convert("RGB"), steps)
        assert (ImageLoader(steps).prepare(path) - expected).abs().mean() < 1e-5


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(867, 1153), (1200, 800)])
def test_a_megapixel_jpeg_differs_from_torchvision_only_in_rounding(tmp_path, shape, interpolation):
    Image.fromarray(picture(*shape)).save(tmp_path / "a.jpg")
    steps = plain(size=(224, 224), resize=256, interpolation=interpolation)
    expected = torchvision_input(Image.open(tmp_path / "a.jpg"), steps)
    assert (ImageLoader(steps).prepare(tmp_path / "a.jpg") - expected).abs().max() < 2.01 * LEVEL


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_jpeg_decoded_small_stays_close(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture(601, 803)).save(tmp_path / "a.jpg", exif=exif)
    expected = torchvision_input(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")), plain())
    assert 0 < (ImageLoader(plain()).prepare(tmp_path / "a.jpg") - expected).abs().mean() < 0.6 * LEVEL


@pytest.mark.parametrize("shape", [(1, 400_000), (400_000, 1), (1, 1)])
def test_extreme_shapes(shape):
    x = ImageLoader(Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))).prepare(np.full(shape, 51, np.uint8))
    torch.testing.assert_close(x, torch.full((3, 224, 224), 0.2))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("kind", ["png16", "tiff16", "float32", "float64", "float16", "ranged"])
def test_a_deep_copy_gives_what_the_8_bit_picture_gives(tmp_path, caplog, kind, grey, channels):
    write = partial(tifffile.imwrite, tmp_path / "a", photometric="minisblack" if grey else "rgb")
    pixels, steps = RGB[..., 0].copy() if grey else RGB, plain(channels)
    expected = ImageLoader(steps).prepare(pixels)
    if kind == "png16":
        (tmp_path / "a").write_bytes(imagecodecs.png_encode(pixels * np.uint16(257)))
    elif kind == "ranged":
        write(pixels * np.int16(8) - 1000)
        steps = override_preprocessing(steps, range=(-1000, 1040))
    else:
        write(pixels * np.uint16(257) if kind == "tiff16" else (pixels / 255).astype(kind))
    torch.testing.assert_close(ImageLoader(steps).prepare(tmp_path / "a"), expected, atol=1.3 * LEVEL, rtol=0)
    assert not caplog.records


def test_dim_16_bit_images_are_not_stretched_and_are_named_once(caplog):
    loader = ImageLoader(plain())
    for value in 4000, 3000:
        assert loader.prepare(np.full((8, 8), value, np.uint16)).mean() == pytest.approx(value / 65535)
    assert len(caplog.records) == 1 and "--range" in caplog.text


def test_negative_values_are_not_clipped_unless_a_range_says_so():
    pixels = np.full((8, 8), -16384, np.int16)
    assert ImageLoader(plain()).prepare(pixels).mean() == pytest.approx(-0.5, abs=1e-4)
    assert ImageLoader(override_preprocessing(plain(), range=(0, 10))).prepare(pixels).abs().max() == 0


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_values_with_no_evident_scale_need_a_range(dtype):
    with pytest.raises(UnreadableImage, match="--range"):
        ImageLoader(plain()).prepare(RGB.astype(dtype))
    x = ImageLoader(override_preprocessing(plain(), range=(0, 255))).prepare(RGB.astype(dtype))
    torch.testing.assert_close(x, ImageLoader(plain()).prepare(RGB), atol=1.3 * LEVEL, rtol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ranges", [None, ((0, 0.5),) * 3])
def test_missing_values_are_black(caplog, dtype, ranges):
    holed, filled = (RGB / 255).astype(dtype), (RGB / 255).astype(dtype)
    holed[40, 60:63], filled[40, 60:63] = (np.nan, np.inf, np.finfo(dtype).min), 0
    loader = ImageLoader(plain(ranges=ranges))
    assert torch.equal(loader.prepare(holed), loader.prepare(filled))
    assert "missing values" in caplog.text


def test_each_band_has_its_own_range():
    steps = plain(5, ranges=tuple((100 * band, 100 * band + 1000) for band in range(5)))
    x = ImageLoader(steps).prepare(np.full((9, 9, 5), 500, np.uint16))
    assert x.mean((1, 2)).tolist() == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1])
    with pytest.raises(UnreadableImage, match="3 bands, and the model takes 5"):
        ImageLoader(steps).prepare(RGB)


def test_an_8_bit_image_under_a_deep_range_is_pointed_out(caplog):
    ImageLoader(override_preprocessing(plain(), range=(0, 4095))).prepare(RGB)
    assert "--range 0 255" in caplog.text


def test_load_keeps_the_whole_image():
    loader = ImageLoader(plain())
    assert np.array_equal(loader.load(RGB).permute(1, 2, 0), RGB)
    small = loader.load(RGB[..., 0] * np.uint16(257), short_side=45)
    assert (small.shape, small.dtype) == ((3, 45, 65), torch.float32)
    assert loader.thumbnail(RGB, 26).size == (26, 18)


def test_a_new_size_keeps_the_crop_share_and_the_proportions():
    assert override_preprocessing(Preprocessing(), size=448) == replace(Preprocessing(), size=(448, 448), resize=512)
    square = np.zeros((200, 200), np.uint8)
    square[90:110, 90:110] = 255
    x = ImageLoader(override_preprocessing(plain(resize=32), size=(50, 100))).prepare(square)[0] > 0.5
    assert (x.shape, x.any(0).sum(), x.any(1).sum()) == ((50, 100), 10, 10)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"size": (1, 2, 3)}, {"size": 10**6}, {"range": (5, 5)}, {"range": (0, np.nan)}]
)
def test_wrong_options(options):
    with pytest.raises(UsageError):
        override_preprocessing(plain(), **options)


def write_tiffs(folder, arrays):
    for index, array in enumerate(arrays):
        tifffile.imwrite(folder / f"{index}.tif", array)
    return [str(folder / f"{index}.tif") for index in range(len(arrays))]


def test_fitted_ranges_ignore_hot_pixels_gaps_and_bad_files(tmp_path):
    scenes = np.random.default_rng(0).random((4, 64, 64, 5), np.float32) * [1, 10, 100, 1000, 0] + [0, 0, -50, 0, 7]
    scenes[0, 0, 0, :4], scenes[1, :9] = 1e6, np.nan
    channels, ranges = fit_bands([*write_tiffs(tmp_path, scenes), str(tmp_path / "gone.tif")])
    assert channels == 5
    for found, (low, high) in zip(ranges, [(0, 1), (0, 10), (-50, 50), (0, 1000), (7, 8)], strict=True):
        assert found == pytest.approx((low, high), abs=0.01 * (high - low))


def test_photos_need_no_ranges_and_a_mix_gets_none(tmp_path, caplog):
    assert fit_bands(write_tiffs(tmp_path, [RGB, RGB[..., 0]])) == (3, None)
    assert not caplog.records
    assert fit_bands(write_tiffs(tmp_path, [RGB, RGB * np.uint16(257)])) == (3, None)
    assert "mixes" in caplog.text
    with pytest.raises(SwinkitError, match=r"gone\.tif"):
        fit_bands([str(tmp_path / "gone.tif")])
