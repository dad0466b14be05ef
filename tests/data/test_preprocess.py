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

from swinkit._errors import UsageError
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader, override_preprocessing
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


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_16_bit_file_is_read_at_the_depth_that_it_uses(caplog, bits):
    loader, deep = ImageLoader(plain()), (RGB / 255 * (2**bits - 1)).round().astype(np.uint16)
    for _ in range(2):
        torch.testing.assert_close(loader.prepare(deep), loader.prepare(RGB), atol=1.5 * LEVEL, rtol=0)
    assert len(caplog.records) == 1 and f"white is {2**bits - 1}" in caplog.text


@pytest.mark.parametrize("factor", [256, 257])
def test_a_dark_picture_that_was_widened_to_16_bits_stays_dark(factor):
    loader, dark = ImageLoader(plain()), RGB // 8
    torch.testing.assert_close(loader.prepare(dark * np.uint16(factor)), loader.prepare(dark), atol=LEVEL, rtol=0)


def test_a_released_model_reads_integers_as_it_was_trained_to(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.uint16([[4001, 65535]]), extratags=[(42113, "s", 0, "65535")])
    released = ImageLoader(plain(raw_integers=True))
    assert released.load(tmp_path / "a.tif")[0, 0].tolist() == pytest.approx([4001 / 65535, 1])
    assert ImageLoader(plain()).load(tmp_path / "a.tif")[0, 0].tolist() == pytest.approx([4001 / 4095, 0])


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
def test_missing_values_are_black(dtype, ranges):
    holed, filled = (RGB / 255).astype(dtype), (RGB / 255).astype(dtype)
    holed[40, 60:63], filled[40, 60:63] = (np.nan, np.inf, np.finfo(dtype).min), 0
    loader = ImageLoader(plain(ranges=ranges))
    assert torch.equal(loader.prepare(holed), loader.prepare(filled))
    assert loader.read(holed).missing.nonzero().tolist() == [[40, 60], [40, 61], [40, 62]]
    assert loader.read(holed, 45).missing.shape == (45, 65) and loader.read(filled).missing is None
    with pytest.raises(UnreadableImage, match="all of its values are missing"):
        loader.prepare(holed * np.nan)


def test_each_band_has_its_own_range():
    steps = plain(5, ranges=tuple((100 * band, 100 * band + 1000) for band in range(5)))
    x = ImageLoader(steps).prepare(np.full((9, 9, 5), 500, np.uint16))
    assert x.mean((1, 2)).tolist() == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1])
    with pytest.raises(UnreadableImage, match="3 bands, and the model takes 5"):
        ImageLoader(steps).prepare(RGB)


@pytest.mark.parametrize("value_type", [None, "integer"])
@pytest.mark.parametrize("limits", [(0, 4095), (-1000, 400), (0, 1)])
def test_an_8_bit_image_is_not_scaled_by_a_range_for_other_types(limits, value_type):
    loader = ImageLoader(plain(ranges=(limits,) * 3, value_type=value_type))
    assert torch.equal(loader.prepare(RGB), ImageLoader(plain()).prepare(RGB))


def test_8_bit_ranges_hold_for_a_deeper_copy():
    bands = np.dstack([RGB, RGB[..., :2]])
    loader = ImageLoader(plain(5, ranges=((20, 200),) * 5, value_type="8-bit"))
    for copy in bands * np.uint16(257), bands / 255:
        torch.testing.assert_close(loader.load(copy), loader.load(bands))


@pytest.mark.parametrize("value_type", [None, "integer"])
def test_values_in_another_unit_are_refused(value_type):
    loader, counts = ImageLoader(plain(ranges=((500, 4000),) * 3, value_type=value_type)), RGB * np.uint16(15)
    assert torch.equal(loader.load(counts.astype(np.float32)), loader.load(counts))
    with pytest.raises(UnreadableImage, match="the model takes values from 500 to 4000"):
        loader.load(counts / 10_000)
    with pytest.raises(UnreadableImage, match=r"the model takes values from 0 to 0\.4"):
        ImageLoader(plain(ranges=((0, 0.4),) * 3, value_type="float")).load(counts)


def test_picked_bands_become_the_channels():
    scene = np.dstack([RGB // 2, RGB[..., ::-1]])
    assert np.array_equal(
        ImageLoader(override_preprocessing(plain(), bands=[6, 5, 4])).load(scene).permute(1, 2, 0), RGB
    )
    assert (ImageLoader(override_preprocessing(plain(), bands=6)).load(scene).numpy() == RGB[..., 0]).all()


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
    "options",
    [{"size": 0}, {"size": (1, 2, 3)}, {"size": 10**6}, {"range": (5, 5)}, {"range": (0, np.nan)}]
    + [{"bands": bands} for bands in ((0, 1, 2), (1, 2), (), "4,3,2")],
)
def test_wrong_options(options):
    with pytest.raises(UsageError):
        override_preprocessing(plain(), **options)
