"""Reading by window through rasterio, against the arrays that were written and against whole reads."""

import io
import socket
import tracemalloc

import numpy as np
import pytest
import tifffile
import torch
from image_files import picture
from PIL import Image

from swinkit.data.decoding import decode
from swinkit.data.fitting import fit_input
from swinkit.data.images import SceneWindow, UnreadableImage, open_image, read_size
from swinkit.data.preprocess import ImageLoader
from swinkit.data.readers.base import Window
from swinkit.data.windows import WindowedImage
from swinkit.models import Preprocessing

rasterio = pytest.importorskip("rasterio")
shutil = pytest.importorskip("rasterio.shutil")

RGB = picture(96, 128)
DEEP = np.dstack([RGB, RGB[..., :2]]) * np.uint16(15)
UTM = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
WINDOW, SLICES = Window(13, 21, 40, 50), np.s_[..., 13:53, 21:71]
HOLE = np.zeros((96, 128), bool)
HOLE[:30, :40] = True


def write(path, values, driver="GTiff", mask=None, overviews=(), colours=None, **options):
    height, width, count = values.shape
    with rasterio.open(path, "w", driver, width, height, count, dtype=values.dtype, **UTM | options) as dataset:
        dataset.write(np.moveaxis(values, 2, 0))
        if colours:
            dataset.write_colormap(1, colours)
        if mask is not None:
            dataset.write_mask(~mask)
        if overviews:
            dataset.build_overviews(overviews)
    return str(path)


def loader(channels=3, **fields):
    return ImageLoader(Preprocessing(**fields).for_new_channels(channels))


def vrt(source, band="", dataset="", size=(128, 96), element="SourceFilename"):
    return (
        f'<VRTDataset rasterXSize="{size[0]}" rasterYSize="{size[1]}" {dataset}><VRTRasterBand dataType="Byte" {band}>'
        f'<SimpleSource><{element} relativeToVRT="1">{source}</{element}></SimpleSource></VRTRasterBand></VRTDataset>'
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "zstd", "interleave": "band"},
        {"overviews": (2, 4)},
        {"driver": "COG", "blocksize": 64},
        {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100},
        {"driver": "VRT"},
    ],
    ids=str,
)
@pytest.mark.parametrize("values", [RGB, DEEP], ids=["8-bit", "deep"])
def test_windows_hold_the_values_that_were_written(tmp_path, values, options):
    path = tmp_path / "a?#! é"
    if options.get("driver") == "VRT":
        shutil.copy(write(tmp_path / "source.tif", values), path, driver="VRT")
    else:
        write(path, values, **options)
    reads = loader(values.shape[2], ranges=((0, 4000),) * 5 if values is DEEP else None)
    expected = reads.load(values)
    assert torch.equal(reads.load(path), expected)
    assert torch.equal(reads.load(SceneWindow(str(path), WINDOW)), expected[SLICES])
    with WindowedImage(path, reads) as image:
        assert image.windowed and image.size == (96, 128)
        assert torch.equal(image.load(WINDOW).pixels, expected[SLICES])
        small = image.load(size=(12, 16)).pixels.float()
        assert (small - reads.load(values, 12)).abs().mean() < 0.03 * expected.max()
        with pytest.raises(UnreadableImage, match="does not lie inside"):
            image.load(Window(90, 0, 10, 10))


@pytest.mark.parametrize("options", [{"photometric": "ycbcr"}, {"interleave": "band"}, {"interleave": "pixel"}])
@pytest.mark.parametrize("tiled", [False, True])
def test_jpeg_in_a_tiff(tmp_path, options, tiled):
    path = write(tmp_path / "a.tif", RGB, compress="jpeg", tiled=tiled, **options)
    with rasterio.open(path) as dataset:
        expected = dataset.read().astype(int)
    assert np.abs(loader().load(path).numpy() - expected).mean() < 1
    assert np.array_equal(loader().load(SceneWindow(path, WINDOW)), expected[SLICES])


@pytest.mark.parametrize(
    "compression", [None, "lzw", "packbits", "zlib", "zstd", "lzma", "lerc", "webp", "png", "jpeg2000", "jpegxl"]
)
@pytest.mark.parametrize("name", ["a.tif", "caf\udce9.tif"], ids=ascii)
def test_every_tiff_that_reads_whole_reads_by_window(tmp_path, compression, name):
    tifffile.imwrite(file := io.BytesIO(), RGB, compression=compression)
    try:
        (tmp_path / name).write_bytes(file.getvalue())
    except OSError:
        pytest.skip("this file system takes only Unicode names")
    with WindowedImage(tmp_path / name, loader()) as image:
        assert torch.equal(image.load(WINDOW).pixels, loader().load(tmp_path / name)[SLICES])


def test_jpeg_2000_has_its_declared_depth_and_may_be_bytes(tmp_path):
    write(tmp_path / "a.jp2", RGB * np.uint16(4), "JP2OpenJPEG", reversible=True, quality=100, nbits=12)
    pixels = loader().load((tmp_path / "a.jp2").read_bytes())
    np.testing.assert_allclose(pixels.permute(1, 2, 0), RGB / 4095 * 4, atol=1e-6)


@pytest.mark.parametrize("kind", ["value", "deep value", "NaN", "mask", "mask file", "alpha", "palette", "notes"])
def test_no_data_is_found_whole_and_by_window(tmp_path, kind):
    path, hole, colours = tmp_path / "a.tif", HOLE[..., None], RGB.clip(1, 254)
    if kind == "value":
        colours[50:60, 30:40, 0] = 0  # in one band only, which is a real colour
        write(path, np.where(hole, 0, colours), nodata=0, overviews=(2,))
    elif kind == "deep value":
        write(path, np.where(hole, 65535, colours * np.uint16(256)), nodata=65535)
    elif kind == "NaN":
        write(path, np.where(hole, np.nan, colours / 255))
    elif kind == "alpha":
        write(path, np.dstack([colours, ~HOLE * np.uint8(255)]), photometric="rgb", alpha="yes")
    elif kind == "palette":
        write(path, np.where(hole, 0, colours[..., :1]), nodata=0, colours={i: (i, 9, 255 - i) for i in range(256)})
    elif kind == "notes":
        write(path, np.where(hole, 255, colours))
        band = '<PAMRasterBand band="{}"><NoDataValue>255</NoDataValue></PAMRasterBand>'.format
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band(1)}{band(2)}{band(3)}</PAMDataset>")
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "mask"):
            write(path, colours, mask=HOLE, overviews=(2, 4))
    whole = loader().read(path)
    assert np.array_equal(whole.missing, HOLE)
    with WindowedImage(path, loader()) as image:
        part = image.load(WINDOW)
        assert np.array_equal(part.missing, HOLE[SLICES]) and torch.equal(part.pixels, whole.pixels[SLICES])
        assert image.load(Window(0, 0, 8, 8)).missing.all() and image.load(Window(60, 60, 8, 8)).missing is None
        assert image.load(size=(12, 16)).missing.float().mean() == pytest.approx(HOLE.mean(), abs=0.03)


@pytest.mark.parametrize("kind", ["tif", "png"])
def test_every_window_is_scaled_by_its_file_and_not_by_what_it_holds(tmp_path, kind):
    values = RGB[..., :1] * np.uint16(15)
    values[HOLE] //= 20
    path = write(tmp_path / f"a.{kind}", values, "GTiff" if kind == "tif" else "PNG")
    corner, expected = Window(0, 0, 30, 40), values[:30, :40, 0] / 4095
    np.testing.assert_allclose(loader().load(SceneWindow(path, corner))[0], expected, atol=1e-6)
    with WindowedImage(path, loader()) as image:
        np.testing.assert_allclose(image.load(corner).pixels[0], expected, atol=1e-6)


def test_a_window_of_a_scene_is_an_image_of_its_own(tmp_path):
    with WindowedImage(SceneWindow(write(tmp_path / "a.tif", RGB), WINDOW), loader()) as image:
        assert image.size == (40, 50)
        assert np.array_equal(image.load(Window(2, 3, 5, 5)).pixels.permute(1, 2, 0), RGB[15:20, 24:29])


def test_a_scene_beyond_the_pixel_limit_is_read_in_bounded_memory(tmp_path):
    path, layout = str(tmp_path / "a.tif"), {"tiled": True, "sparse_ok": True, "nodata": 0, "dtype": "uint16"}
    with rasterio.open(path, "w", "GTiff", 20_000, 20_000, 1, **UTM, **layout) as dataset:
        dataset.write(DEEP[..., 0], 1, window=((1650, 1746), (1650, 1778)))
    tracemalloc.start()
    rule = fit_input([path])
    with WindowedImage(path, loader(ranges=rule.ranges)) as image:
        found = image.load(Window(1600, 1600, 512, 512))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and read_size(path) == (20_000, 20_000)
    assert (~found.missing).sum() == 96 * 128 and 400 < rule.ranges[0][0] < rule.ranges[0][1] < 4000
    with pytest.raises(UnreadableImage, match="20,000 x 20,000 pixels"):
        decode(path)


def test_a_classifier_reads_a_scene_beyond_the_limit_reduced(tmp_path, monkeypatch):
    large = np.asarray(Image.fromarray(RGB).resize((1600, 1200)))
    expected = loader().prepare(large)
    monkeypatch.setattr("swinkit.data.readers.base.MAX_PIXELS", 1_500_000)
    found = loader().prepare_with_box(write(tmp_path / "a.tif", large))
    assert found.size == (1200, 1600) and (found.input - expected).abs().mean() < 0.02


def test_a_mask_is_read_by_window_with_its_no_data_value(tmp_path):
    with open_image(write(tmp_path / "a.tif", DEEP[..., :1], nodata=450)) as reader:
        assert np.array_equal(reader.read_raw(WINDOW)[0][..., 0], DEEP[..., 0][SLICES])
        assert reader.metadata.nodata == 450


@pytest.mark.parametrize(
    ("crs", "side", "east", "north"),
    [("EPSG:32633", 10, 5e5, 5e6), ("EPSG:4326", 1e-4, 15, 60), ("EPSG:3857", 2, 1e6, 8e6), ("EPSG:2263", 3, 1e6, 2e5)],
)
def test_ground_resolution_is_the_distance_through_space(tmp_path, crs, side, east, north):
    path = write(tmp_path / "a.tif", RGB, crs=crs, transform=rasterio.Affine(side, 0, east, 0, -side, north))
    corners = [east, east + side, east], [north, north, north - side], [0, 0, 0]
    origin, right, down = np.transpose(pytest.importorskip("rasterio.warp").transform(crs, "EPSG:4978", *corners))
    with WindowedImage(path, loader()) as image:
        assert image.georeferenced and not image.from_camera
        assert image.ground_resolution == pytest.approx(
            np.linalg.norm(np.cross(right - origin, down - origin)) ** 0.5, 0.01
        )


def test_a_world_file_marks_a_map_of_unknown_resolution(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with WindowedImage(tmp_path / "a.png", loader()) as image:
        assert not image.georeferenced and not image.windowed
    (tmp_path / "a.pgw").write_text("1\n0\n0\n-1\n100\n100\n")
    with WindowedImage(tmp_path / "a.png", loader()) as image:
        assert image.georeferenced and image.ground_resolution is None


@pytest.fixture
def address():
    """A server of this test's own, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"http://127.0.0.1:{server.getsockname()[1]}/a.tif"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_vrt_reaches_no_network_and_runs_no_code(tmp_path, address, monkeypatch):
    monkeypatch.setenv("GDAL_VRT_ENABLE_PYTHON", "YES")
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    write(tmp_path / "local.tif", RGB)
    (tmp_path / "inner.vrt").write_text(vrt(f"/vsicurl/{address}"))
    (tmp_path / "service.xml").write_text(f"<GDAL_WMTS><GetCapabilitiesUrl>{address}</GetCapabilitiesUrl></GDAL_WMTS>")
    refused = {
        vrt(address): "only use local files",
        vrt(f"/vsicurl/{address}", element="sourcefilename"): "only use local files",
        vrt("local.tif<!-- -->.x"): "only use local files",
        vrt("inner.vrt"): "only use local files",
        vrt(f"<![CDATA[{address}]]>"): "CDATA",
        vrt("service.xml"): "not a TIFF",
        vrt("gone.tif"): "no such file",
        vrt("local.tif", band='subClass="VRTDerivedRasterBand"'): "VRTDerivedRasterBand",
        vrt("local.tif", band='subClass="VRTRawRasterBand"'): "VRTRawRasterBand",
        vrt("local.tif", dataset='subClass="VRTWarpedDataset"'): "VRTWarpedDataset",
        vrt("local.tif", band=f'SourceFilename="{address}"'): "sourcefilename",
        vrt("local.tif", size=(2**30, 2**30)): "the limit is",
    }
    for index, (text, reason) in enumerate(refused.items()):
        (tmp_path / f"{index}.vrt").write_text(text)
        with pytest.raises(UnreadableImage, match=reason):
            decode(tmp_path / f"{index}.vrt")
    with pytest.raises(UnreadableImage, match="by its path"):
        decode(vrt("local.tif").encode())
    (tmp_path / "good.vrt").write_text(vrt("local.tif"))
    assert np.array_equal(decode(tmp_path / "good.vrt").pixels, RGB[..., 0])


@pytest.mark.parametrize("route", [".ovr", ".msk", "metadata"])
def test_nor_do_the_files_beside_an_image(tmp_path, address, monkeypatch, route):
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    path = write(tmp_path / "a.tif", RGB)
    if route == "metadata":
        with rasterio.open(path, "r+") as dataset:
            dataset.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=address)
    else:
        (tmp_path / f"a.tif{route}").write_text(vrt(address))
    with pytest.raises(UnreadableImage, match=r"local files|another file"), WindowedImage(path, loader()) as image:
        image.load(size=(12, 16))


def test_a_vrt_that_names_itself_is_an_error(tmp_path):
    (tmp_path / "a.vrt").write_text(vrt("a.vrt"))
    with pytest.raises(UnreadableImage):
        decode(tmp_path / "a.vrt")
