import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from image_files import picture
from PIL import Image, ImageFile, ImageOps

from swinkit._errors import UsageError
from swinkit.data.decoding import decode
from swinkit.data.images import UnreadableImage, open_image, read_size
from swinkit.data.readers.base import Window

RGB, SMALL = picture(), picture(20, 30)
DEEP = np.random.default_rng(0).integers(0, 65536, (20, 30, 6), np.uint16)


def read(source, **options):
    return np.atleast_3d(np.asarray(decode(source, **options).pixels))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_the_content_decides_the_format_not_the_name(tmp_path, kind):
    Image.fromarray(RGB).save(tmp_path / "фото 猫.JPG", kind, lossless=True)
    assert np.array_equal(read(tmp_path / "фото 猫.JPG"), RGB)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[("P", kind) for kind in ("PNG", "GIF", "BMP", "TIFF")],
        *[("CMYK", "TIFF"), ("1", "PNG"), ("1", "TIFF"), ("L", "PNG"), ("L", "TIFF")],
        *[("RGBA", "PNG"), ("RGBA", "TIFF"), ("LA", "PNG"), ("LA", "TIFF")],
    ],
)
def test_each_mode_gives_the_colours_that_it_shows(tmp_path, mode, kind):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / "a", kind)
    assert (read(tmp_path / "a") == np.asarray(image.convert("RGB"))).all()


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "JPEG"), ("YCbCr", "TIFF"), ("RGB", "AVIF")])
def test_lossy_kinds_come_close(tmp_path, mode, kind):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a", kind, compression="jpeg")
    assert np.abs(read(tmp_path / "a").astype(int) - RGB).mean() < 12


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "palette TIFF", "16-bit TIFF", "16-bit PNG"])
def test_every_orientation_is_turned_upright(tmp_path, kind, orientation):
    path, stored = tmp_path / "a", Image.fromarray(RGB).convert("P" if "palette" in kind else "RGB")
    if kind == "16-bit TIFF":
        tifffile.imwrite(path, RGB * np.uint16(257), extratags=[(274, "H", 1, orientation)])
    elif kind == "16-bit PNG":
        png = imagecodecs.png_encode(RGB * np.uint16(257))
        path.write_bytes(png[:33] + chunk(b"eXIf", exif(orientation).tobytes()[6:]) + png[33:])
    else:
        stored.save(path, kind.split()[-1], exif=exif(orientation), lossless=True)
    if kind == "JPEG":
        stored = Image.open(path)
    stored.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(stored).convert("RGB")).astype(int)
    assert np.array_equal(read(path), expected * (257 if "16" in kind else 1))
    if " " not in kind:  # Pillow itself misreads the others
        assert np.array_equal(read(Image.open(path)), expected)


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
def test_sixteen_bits_are_all_kept(tmp_path, encode, bands):
    (tmp_path / "a").write_bytes(encode(DEEP[..., :bands].squeeze().copy()))
    assert np.array_equal(read(tmp_path / "a"), DEEP[..., :bands])


def test_a_sixteen_bit_pgm(tmp_path):
    (tmp_path / "a").write_bytes(b"P5 30 20 65535\n" + DEEP[..., 0].astype(">u2").tobytes())
    pixels = read(tmp_path / "a")
    assert pixels.dtype == np.uint16 and np.array_equal(pixels, DEEP[..., :1])


@pytest.mark.parametrize(
    ("bands_first", "options"),
    [
        (False, {"photometric": "minisblack", "planarconfig": "contig"}),
        (False, {"photometric": "minisblack", "planarconfig": "contig", "byteorder": ">", "compression": "lzw"}),
        (True, {"photometric": "minisblack", "planarconfig": "separate", "tile": (16, 16), "bigtiff": True}),
        (True, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (True, {"ome": True, "metadata": {"axes": "CYX"}}),
        (True, {}),
        (False, {}),
    ],
)
def test_bands_in_each_tiff_layout(tmp_path, bands_first, options):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(DEEP, 2, 0) if bands_first else DEEP, **options)
    assert np.array_equal(read(tmp_path / "a.tif"), DEEP)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (1, 9, 3), (9, 1, 3), (9, 7, 1), (1, 9, 7)])
def test_thin_tiffs(tmp_path, shape):
    values = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    tifffile.imwrite(tmp_path / "a.tif", values)
    assert np.array_equal(read(tmp_path / "a.tif"), np.atleast_3d(values[0] if shape == (1, 9, 7) else values))


def test_min_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", 65535 - DEEP[..., 0], photometric="miniswhite")
    assert np.array_equal(read(tmp_path / "a.tif"), DEEP[..., :1])


@pytest.mark.parametrize(
    ("kind", "mode"), [("TIFF", "RGB"), ("TIFF", "L"), ("TIFF", "P"), ("GIF", "L"), ("PNG", "RGB"), ("WEBP", "RGB")]
)
def test_a_stack_is_refused_but_a_frame_that_the_caller_chose_is_read(tmp_path, kind, mode):
    pages = [Image.fromarray(picture(seed=seed)).convert(mode) for seed in range(3)]
    pages[0].save(tmp_path / "a", kind, save_all=True, append_images=pages[1:], lossless=True)
    with pytest.raises(UnreadableImage, match=r"holds 3 (pages|frames)"):
        read(tmp_path / "a")
    with Image.open(tmp_path / "a") as stack:
        stack.seek(2)
        assert (read(stack) == np.asarray(pages[2].convert("RGB"))).all()


@pytest.mark.parametrize("axes", ["ZYX", "TYX", "ZCYX"])
def test_slices_and_times_are_stacks(tmp_path, axes):
    tifffile.imwrite(
        tmp_path / "a", np.zeros((3, 2, 8, 8)[-len(axes) :], np.uint8), imagej=True, metadata={"axes": axes}
    )
    with pytest.raises(UnreadableImage, match="pages or slices"):
        read(tmp_path / "a")


def test_pages_of_different_sizes_are_a_stack(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a", "TIFF", save_all=True, append_images=[Image.fromarray(picture(33, 21))])
    with pytest.raises(UnreadableImage, match="holds 2 pages"):
        read(tmp_path / "a")


@pytest.mark.parametrize("preview_first", [False, True])
def test_a_preview_is_no_page(tmp_path, preview_first):
    with tifffile.TiffWriter(tmp_path / "a") as tiff:
        for values in (SMALL, RGB) if preview_first else (RGB, SMALL):
            tiff.write(values, subfiletype=int(values is SMALL), metadata=None)
    assert np.array_equal(read(tmp_path / "a"), RGB)


def test_a_cameras_preview_is_no_frame_but_a_stereo_view_is(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a", "MPO", save_all=True, append_images=[Image.fromarray(SMALL)])
    assert read(tmp_path / "a").shape == RGB.shape
    content = bytearray((tmp_path / "a").read_bytes())
    entries = content.index(b"MPF\0") + 54  # past a TIFF header and three tags
    content[entries : entries + 4] = content[entries + 16 : entries + 20] = struct.pack("<L", 0x020002)
    with pytest.raises(UnreadableImage, match="holds 2 frames"):
        read(content)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "16-bit PNG", "premultiplied", "array"])
def test_transparent_parts_are_white(tmp_path, kind):
    alpha = np.full((*RGB.shape[:2], 1), 255, np.uint8)
    alpha[:10], alpha[10:12] = 0, 102
    rgba, path = np.dstack([RGB, alpha]), tmp_path / "a"
    if kind == "16-bit PNG":
        path.write_bytes(imagecodecs.png_encode(rgba * np.uint16(257)))
    elif kind == "premultiplied":
        tifffile.imwrite(path, np.asarray(Image.fromarray(rgba).convert("RGBa")), extrasamples=["assocalpha"])
    elif kind != "array":
        Image.fromarray(rgba).save(path, kind)
    pixels = read(rgba if kind == "array" else path, channels=3) / (257 if "16" in kind else 1)
    assert np.abs(pixels - (RGB * (alpha / 255) + 255 - alpha)).max() <= 1


def test_a_transparent_palette_entry_is_white(tmp_path):
    image = Image.fromarray(RGB).quantize(4)
    image.save(tmp_path / "a.gif", transparency=0)
    assert (read(tmp_path / "a.gif")[np.asarray(image) == 0] == 255).all()


@pytest.mark.parametrize("border", [0, 20])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_fourth_band_marked_as_alpha_is_never_blended_when_it_is_data(tmp_path, dtype, border):
    bands = DEEP[..., :4].astype(dtype)
    bands[:, :border] = 0
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(read(tmp_path / "a.tif"), bands)
    assert np.array_equal(read(tmp_path / "a.tif", channels=4), bands)
    assert np.array_equal(read(tmp_path / "a.tif", channels=3), bands[..., :3])
    assert np.array_equal(read(tmp_path / "a.tif", channels=3, bands=(4, 1, 2)), bands[..., [3, 0, 1]])


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "array"])
def test_a_fourth_channel_that_is_0_under_a_picture_is_unused(tmp_path, kind):
    for colours, expected in (RGB, RGB), (np.zeros_like(RGB), np.full_like(RGB, 255)):
        source = np.dstack([colours, np.zeros_like(RGB[..., 0])])
        if kind != "array":
            Image.fromarray(source).save(source := tmp_path / "a", kind)
        assert np.array_equal(read(source), expected)
        assert np.array_equal(read(source, channels=3), expected)


def test_a_deep_image_may_be_opaque_at_255(tmp_path):
    bands = np.dstack([DEEP[..., :3], np.full((20, 30), 255, np.uint16)])
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(read(tmp_path / "a.tif"), DEEP[..., :3])


def test_a_band_that_the_file_lacks_is_named():
    with pytest.raises(UnreadableImage, match="it has 6 bands, and band 7"):
        read(DEEP, bands=(7, 1, 2))


@pytest.mark.parametrize("after_pixels", [False, True])
@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize("fault", ["profile", "comment", "checksum", "exif"])
def test_faulty_metadata_does_not_hide_a_whole_png(fault, deep, after_pixels):
    metadata = {
        "profile": chunk(b"iCCP", b"big\0\0" + zlib.compress(bytes(2**21))),
        "comment": chunk(b"zTXt", b"big\0\0" + zlib.compress(bytes(2**21))),
        "checksum": chunk(b"tEXt", b"a\0b")[:-4] + b"oops",
        "exif": chunk(b"eXIf", b"no TIFF header"),
    }[fault]
    values = DEEP[..., :3].copy() if deep else SMALL
    png, place = imagecodecs.png_encode(values), -12 if after_pixels else 33
    assert np.array_equal(read(png[:place] + metadata + png[place:]), values)


@pytest.mark.parametrize(("mode", "options"), [("RGB", {"compression": "jpeg"}), ("CMYK", {}), ("P", {}), ("1", {})])
def test_pillows_own_pixel_limit_does_not_apply(tmp_path, monkeypatch, mode, options):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.tif", tiffinfo={278: 16}, **options)
    expected = np.asarray(Image.open(tmp_path / "a.tif").convert("RGB")).astype(int)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert np.abs(read(tmp_path / "a.tif") - expected).mean() < 1


def test_bytes_and_open_files_are_images(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", DEEP, planarconfig="contig")
    content = (tmp_path / "a.tif").read_bytes()
    with (tmp_path / "a.tif").open("rb") as file:
        for source in content, bytearray(content), memoryview(content), io.BytesIO(content), file, file:
            assert np.array_equal(read(source), DEEP)
    with (tmp_path / "a.tif").open() as text, pytest.raises(UsageError, match="binary mode"):
        read(text)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_heic(tmp_path, orientation):
    heif = pytest.importorskip("pillow_heif")
    tags = exif(orientation)
    tags[0x010F] = "Maker"
    image = Image.fromarray(RGB)
    heif.from_pillow(image).save(tmp_path / "a", quality=-1, chroma=444, exif=tags.tobytes())
    image.getexif()[0x0112] = orientation
    assert np.abs(read(tmp_path / "a").astype(int) - np.asarray(ImageOps.exif_transpose(image))).max() <= 3
    with open_image(tmp_path / "a") as reader:
        assert reader.metadata.from_camera
        check_contract(reader)


@pytest.mark.parametrize(
    ("module", "header", "extra"),
    [
        ("pillow_heif", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "heic"),
        ("pydicom", bytes(128) + b"DICM", "medical"),
        ("rasterio", b"<VRTDataset>", "geo"),
        ("rasterio", b"\xff\x4f\xff\x51", "geo"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, header, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnreadableImage, match=rf"swinkit\[{extra}\]"):
        read(header)


def test_arrays_and_tensors_in_either_order():
    planar = np.moveaxis(RGB, 2, 0).copy()
    for source in RGB, planar, torch.from_numpy(RGB), torch.from_numpy(planar):
        assert np.array_equal(read(source), RGB)
    assert np.array_equal(read(DEEP, channels=6), DEEP)
    assert np.array_equal(read(np.moveaxis(DEEP, 2, 0), channels=6), DEEP)


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "deep PNG", "deep TIFF"])
def test_a_cut_off_file_is_refused_by_name(tmp_path, kind, share):
    path = tmp_path / "cut"
    if kind == "deep PNG":
        path.write_bytes(imagecodecs.png_encode(DEEP[..., :3].copy()))
    elif kind == "deep TIFF":
        tifffile.imwrite(path, DEEP, planarconfig="contig", compression="zlib")
    else:
        Image.fromarray(RGB).save(path, kind)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UnreadableImage, match=r"cut: .*cut off"):
        read(path)


@pytest.mark.parametrize(("content", "reason"), [(b"", "empty"), (b"<html>", "not a JPEG"), (None, "No such file")])
def test_other_unreadable_files(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImage, match=reason):
        read(tmp_path / "a.jpg")


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 50_000, 8, 2, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"no pixels here"))
    with pytest.raises(UnreadableImage, match="60,000 x 50,000 pixels"):
        read(tmp_path / "a.png")


@pytest.mark.parametrize(("limit", "reason"), [("base.MAX_PIXELS", "30 x 20 pixels"), ("base.MAX_BYTES", "GiB")])
def test_tiff_limits(tmp_path, monkeypatch, limit, reason):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(DEEP, 2, 0), planarconfig="separate")
    monkeypatch.setattr(f"swinkit.data.readers.{limit}", 599)
    with pytest.raises(UnreadableImage, match=reason):
        read(tmp_path / "a.tif")


def test_a_200_megapixel_photo_is_decoded_small(tmp_path):
    # Encoding so many pixels is slow. Each flat block is coded alike, so a header and repeated blocks make the file.
    Image.new("L", (32, 8), 128).save(tmp_path / "a.jpg")
    jpeg = (tmp_path / "a.jpg").read_bytes()
    header, four_blocks, end = jpeg[:-5], jpeg[-5:-2], jpeg[-2:]
    header = header.replace(struct.pack(">HH", 8, 32), struct.pack(">HH", 12_240, 16_320), 1)
    (tmp_path / "a.jpg").write_bytes(header + four_blocks * (2040 * 1530 // 4) + end)
    image = decode(tmp_path / "a.jpg", short_side=384).pixels
    assert image.size == (2040, 1530) and image.getextrema() == (128, 128)


# The contract that every reader keeps. A new reader adds its kinds of file to WRITERS.
WINDOW, SLICES = Window(3, 5, 9, 12), np.s_[3:12, 5:17]


def by_pillow(mode, kind):
    return lambda path, turn: Image.fromarray(SMALL).convert(mode).save(path, kind, exif=exif(turn))


def by_tifffile(values, **options):
    return lambda path, turn: tifffile.imwrite(path, values, extratags=[(274, "H", 1, turn)], **options)


def png16(bands, chunks=b""):
    def write(path, turn):
        png = imagecodecs.png_encode(DEEP[..., :bands].copy())
        path.write_bytes(png[:33] + chunk(b"eXIf", exif(turn).tobytes()[6:]) + chunks + png[33:])

    return write


WRITERS = {
    **{f"{mode} JPEG": by_pillow(mode, "JPEG") for mode in ("L", "RGB", "CMYK")},
    **{f"{mode} PNG": by_pillow(mode, "PNG") for mode in ("1", "P", "LA", "RGBA")},
    **{f"{mode} TIFF": by_pillow(mode, "TIFF") for mode in ("1", "P", "CMYK", "RGBA")},
    **{f"16-bit PNG of {bands}": png16(bands) for bands in (1, 2, 3, 4)},
    "16-bit PNG with a clear value": png16(1, chunk(b"tRNS", bytes(2))),
    "interleaved TIFF": by_tifffile(DEEP, photometric="minisblack", planarconfig="contig"),
    "planar TIFF": by_tifffile(np.moveaxis(DEEP, 2, 0), photometric="minisblack", planarconfig="separate"),
}


def check_contract(reader):
    whole = np.atleast_3d(reader.read())
    assert whole.shape == (*reader.size, reader.bands)
    assert (reader.metadata.alpha is not None) == (reader.bands in (2, 4))
    assert np.array_equal(np.atleast_3d(reader.read(WINDOW)), whole[SLICES])
    raw = reader.read_raw()[0]
    assert raw.shape[:2] == reader.size
    assert np.array_equal(reader.read_raw(WINDOW)[0], raw[SLICES])


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("kind", WRITERS)
def test_size_bands_and_windows_agree_with_the_pixels(tmp_path, kind, orientation):
    WRITERS[kind](tmp_path / "a", orientation)
    with open_image(tmp_path / "a") as reader:
        assert (reader.orientation, reader.size) == (orientation, (20, 30) if orientation == 1 else (30, 20))
        check_contract(reader)


@pytest.mark.parametrize("image", [SMALL, torch.from_numpy(SMALL).permute(2, 0, 1), Image.fromarray(SMALL)], ids=type)
def test_images_in_memory_keep_the_contract(image):
    with open_image(image) as reader:
        check_contract(reader)


@pytest.mark.parametrize("kind", ["RGB JPEG", "P PNG", "16-bit PNG of 3", "P TIFF", "planar TIFF"])
def test_the_size_is_read_without_decoding(tmp_path, monkeypatch, kind):
    WRITERS[kind](tmp_path / "a", 6)
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    monkeypatch.delattr(Image.Image, "load")
    monkeypatch.delattr(tifffile.TiffFile, "asarray")
    assert read_size(str(tmp_path / "a")) == (30, 20)


def test_a_png_whose_orientation_follows_its_pixels(tmp_path):
    png = imagecodecs.png_encode(SMALL)
    (tmp_path / "a").write_bytes(png[:-12] + chunk(b"eXIf", exif(3).tobytes()[6:]) + png[-12:])
    assert np.array_equal(read(tmp_path / "a"), SMALL[::-1, ::-1])


@pytest.mark.parametrize("window", [Window(-1, 0, 5, 5), Window(0, 26, 5, 5), Window(0, 0, 0, 5)])
def test_a_window_outside_the_image_is_refused(window):
    with pytest.raises(UnreadableImage, match="inside its 30 x 20 pixels"), open_image(SMALL) as reader:
        reader.read(window)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_raw_pixels_are_palette_indices(tmp_path, kind):
    image = Image.fromarray(SMALL).quantize(4)
    image.save(tmp_path / "a", kind)
    with open_image(tmp_path / "a") as reader:
        values, palette = reader.read_raw()
    assert np.array_equal(values[..., 0], image)
    assert np.array_equal(palette[values[..., 0]], image.convert("RGB"))
