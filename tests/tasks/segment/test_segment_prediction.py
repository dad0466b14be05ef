import csv
import json
import pickle
import sys

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scene_files import Brightest, bright_bands

import swinkit
from swinkit._errors import UsageError
from swinkit.tasks.drawing import colour_of
from swinkit.tasks.segment.drawing import overlay, with_legend


def predicted(model, source, **options):
    (result,) = swinkit.predict(model, source, **options)
    return result


def test_masks_overlays_and_the_table(tmp_path):
    image, truth = bright_bands()
    paths = [tmp_path / "a" / "x.png", tmp_path / "b" / "x.png", tmp_path / "cut.png"]
    exif = Image.Exif()
    exif[274] = 6
    for path, options in zip(paths, [{}, {"exif": exif}, {}], strict=True):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(path, **options)
    paths[2].write_bytes(paths[2].read_bytes()[:60])
    model = Brightest(labels=("=red", "green", "blue"))
    plain, turned, cut = swinkit.predict(model, paths, out=tmp_path / "out", csv=tmp_path / "t.csv")

    for result, expected in ((plain, truth), (turned, np.rot90(truth, -1))):
        with Image.open(result.mask) as mask:
            assert np.array_equal(mask, expected)
            assert np.array_equal(result.array, expected)
            assert mask.getpalette()[3:6] == list(colour_of(1))
    written = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert written == ["x.png-2.mask.png", "x.png-2.overlay.jpg", "x.png.mask.png", "x.png.overlay.jpg"]
    areas = {label: (truth == index).mean() for index, label in enumerate(model.labels)}
    assert json.loads(json.dumps(plain.to_dict())) == {"path": str(paths[0]), "mask": plain.mask, "areas": areas}
    assert list(plain.areas.values()) == sorted(areas.values(), reverse=True)
    assert cut.to_dict().keys() == {"path", "error"}
    with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["label"]: int(row["pixels"]) for row in rows[:3]}["'=red"] == (truth == 0).sum()
    assert len(rows) == 7
    assert rows[-1]["error"] == cut.error


def test_without_out_the_mask_is_returned_as_a_compact_array():
    image, truth = bright_bands(size=(400, 400))
    result = predicted(Brightest(), image)
    assert result.to_dict()["mask"] is None
    assert result.areas.keys() == {"0", "1", "2"}
    assert len(pickled := pickle.dumps(result)) < truth.size / 10
    assert np.array_equal(pickle.loads(pickled).array, truth)


@pytest.mark.parametrize(
    ("attributes", "mode", "values"),
    [
        ({"label_ids": ("1", "2", "7")}, "P", (1, 2, 7)),
        ({"label_ids": ("0", "1000", "7")}, "I;16", (0, 1000, 7)),
        ({"label_ids": ("n01", "2", "7")}, "P", (0, 1, 2)),
        ({"label_ids": ("2", "02", "7")}, "P", (0, 1, 2)),
        ({"classes": 300, "first": 255}, "I;16", (255, 256, 257)),
        ({"bands": 2, "label_ids": ("0", "255")}, "L", (0, 255)),
    ],
)
def test_a_mask_holds_the_values_that_the_model_was_trained_on(tmp_path, attributes, mode, values):
    image, truth = bright_bands(len(values))
    with Image.open(predicted(Brightest(**attributes), image, out=tmp_path).mask) as mask:
        assert mask.mode == mode
        assert np.array_equal(mask, np.array(values)[truth])


def test_a_mask_has_the_colours_that_the_model_was_trained_on(tmp_path):
    image, truth = bright_bands()
    with Image.open(
        predicted(Brightest(label_ids=("#ff0000", "#00FF00", "#0000ff")), image, out=tmp_path).mask
    ) as mask:
        assert np.array_equal(mask.convert("RGB"), 255 * np.eye(3)[truth])


def test_classes_with_the_same_name_get_separate_areas():
    assert predicted(Brightest(labels=("a", "b", "a")), bright_bands()[0]).areas.keys() == {"a (0)", "b", "a (2)"}


@pytest.mark.parametrize(("bands", "dtype"), [(3, np.uint16), (6, np.uint16), (5, np.uint8), (2, np.float32)])
def test_deep_and_many_band_files(tmp_path, bands, dtype):
    image, truth = bright_bands(bands, dtype)
    tifffile.imwrite(tmp_path / "a.tif", image, photometric="minisblack", planarconfig="contig")
    with Image.open(predicted(Brightest(bands), tmp_path / "a.tif", out=tmp_path / "out").mask) as mask:
        assert np.array_equal(mask, truth)


def test_a_resized_photo_gets_a_mask_of_its_original_size():
    image, truth = (each.repeat(8, 0).repeat(8, 1) for each in bright_bands())
    assert (predicted(Brightest(), image, resize=140).array == truth).mean() > 0.99


def test_nan_weights_give_an_error_and_a_one_class_model_is_refused():
    model = Brightest()
    model.conv.weight.data[0] = torch.nan
    assert "not finite" in predicted(model, bright_bands()[0]).error
    with pytest.raises(UsageError, match="background"):
        swinkit.predict(Brightest(1), [])


def test_the_overlay_tints_each_class_and_leaves_the_rest():
    picture = overlay(Image.new("RGB", (8, 2)), np.array([[1, -1, 0, 255]]), [(200, 0, 0), (0, 0, 100)], 0.5)
    assert np.asarray(picture)[1, ::2].tolist() == [[0, 0, 50], [0, 0, 0], [100, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(("count", "shown"), [(0, 0), (24, 24), (25, 23)])
@pytest.mark.parametrize("size", [(1, 480), (2048, 900)])
def test_the_legend_has_a_swatch_for_each_leading_class(count, shown, size):
    page = with_legend(Image.new("RGB", size), [("a\nb" * 99, (index, 200, 9), 0.01) for index in range(count)])
    assert {colour[0] for _, colour in page.getcolors(10**6) if colour[1:] == (200, 9)} == set(range(shown))


class TestMaps:
    @pytest.fixture(autouse=True)
    def _rasterio(self, tmp_path):
        self.rasterio, self.path, self.out = pytest.importorskip("rasterio"), tmp_path / "a.tif", tmp_path / "out"
        self.where = {"crs": "EPSG:32633", "transform": self.rasterio.Affine(0.5, 0.1, 4e5, 0.1, -0.5, 5e6)}

    def write(self, image, valid=None, **profile):
        layout = dict(zip(("height", "width", "count"), image.shape, strict=True))
        with self.rasterio.open(self.path, "w", dtype=image.dtype, **layout, **profile) as dataset:
            dataset.write(np.moveaxis(image, 2, 0))
            if valid is not None:
                dataset.write_mask(valid)

    @pytest.mark.parametrize(
        ("bands", "dtype", "gap", "nodata"),
        [
            (3, np.uint8, 0, 0),
            (4, np.uint8, 0, 0),
            (4, np.uint16, 65535, 65535),
            (3, np.int16, -9999, -9999),
            (5, np.float32, np.nan, np.nan),
            (5, np.float32, np.nan, None),
            (3, np.uint8, "mask", None),
            (3, np.uint8, "alpha", None),
        ],
    )
    def test_a_mask_keeps_the_coordinates_and_the_gaps(self, bands, dtype, gap, nodata):
        image, truth = bright_bands(bands, dtype, (530, 40))
        missing = np.zeros(truth.shape, bool)
        missing[500:520, 5:] = True
        if nodata == 0:
            image[truth == 0, -1] = 0  # one dark band is no gap
        if gap == "alpha":
            image = np.dstack([image, ~missing * np.uint8(255)])
        elif gap != "mask":
            image[missing] = gap
        self.write(image, ~missing if gap == "mask" else None, nodata=nodata, **self.where)
        result = predicted(Brightest(bands), self.path, out=self.out, range=(0, 32767) if dtype is np.int16 else None)
        with self.rasterio.open(result.mask) as mask:
            assert {"crs": mask.crs, "transform": mask.transform} == self.where
            assert np.array_equal(mask.read(1), np.where(missing, 255, truth))
            assert np.array_equal(mask.read_masks(1) == 0, missing)
            assert mask.colormap(1)[2][:3] == colour_of(2)
        assert np.array_equal(result.array, np.where(missing, -1, truth))
        assert result.areas["1"] == (truth[~missing] == 1).mean()

    def test_a_fourth_band_that_the_model_reads_is_not_transparency(self):
        image, truth = bright_bands(4)
        image[truth == 0, 3] = 0
        self.write(image, **self.where)
        assert np.array_equal(predicted(Brightest(4), self.path).array, truth)

    @pytest.mark.parametrize(
        ("attributes", "nodata"), [({"label_ids": ("0", "254", "255")}, 253), ({"classes": 256}, 65535)]
    )
    def test_no_class_has_the_no_data_value(self, attributes, nodata):
        self.write(bright_bands()[0], **self.where)
        with self.rasterio.open(predicted(Brightest(**attributes), self.path, out=self.out).mask) as mask:
            assert mask.nodata == nodata

    def test_a_tile_with_no_data_at_all(self, tmp_path):
        self.write(bright_bands()[0] * 0, nodata=0, **self.where)
        assert predicted(Brightest(), self.path, out=self.out, csv=tmp_path / "t.csv").areas == {}
        assert len((tmp_path / "t.csv").read_text().splitlines()) == 2

    def test_control_points_are_kept(self):
        points = [
            self.rasterio.control.GroundControlPoint(*each) for each in ((0, 0, 7, 50), (9, 0, 7, 49), (0, 9, 8, 50))
        ]
        self.write(bright_bands()[0], gcps=points, crs="EPSG:4326")
        with self.rasterio.open(predicted(Brightest(), self.path, out=self.out).mask) as mask:
            assert [(point.row, point.y) for point in mask.gcps[0]] == [(0, 50), (9, 49), (0, 50)]
            assert mask.gcps[1] == "EPSG:4326"

    @pytest.mark.parametrize(("name", "beside"), [("a.tif", "a.tfw"), ("a.png", "a.PGW"), ("a.jpeg", "a.jgw")])
    def test_a_world_file_gives_the_mask_its_coordinates(self, tmp_path, name, beside):
        Image.fromarray(bright_bands()[0]).save(tmp_path / name)
        (tmp_path / beside).write_text("2\n0\n0\n-2\n101\n499\n")
        with self.rasterio.open(predicted(Brightest(), tmp_path / name, out=self.out).mask) as mask:
            assert mask.transform[:6] == (2, 0, 100, 0, -2, 500)

    @pytest.mark.parametrize("name", ["a.tif", "a.jpg"])
    def test_a_georeferenced_image_with_exif_rotation_is_refused(self, tmp_path, name):
        exif = Image.Exif()
        exif[274] = 3
        Image.fromarray(bright_bands()[0]).save(tmp_path / name, exif=exif)
        (tmp_path / "a.wld").write_text("2\n0\n0\n-2\n101\n499\n")
        assert "turned" in predicted(Brightest(), tmp_path / name).error

    def test_a_geotiff_is_refused_when_rasterio_is_missing(self, monkeypatch):
        self.write(bright_bands()[0], **self.where)
        monkeypatch.setitem(sys.modules, "rasterio", None)
        assert "swinkit[geo]" in predicted(Brightest(), self.path, out=self.out).error
        assert not list(self.out.glob("*"))
