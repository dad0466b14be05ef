"""Predictions as GeoJSON, checked by GDAL's own reprojection and rasterising."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image
from scene_files import UTM, BlobFinder, Brightest, bright_bands, ground_with, write_map

import swinkit

rasterio = pytest.importorskip("rasterio")
features, warp = (pytest.importorskip(f"rasterio.{name}") for name in ("features", "warp"))


def written(model, images, folder, **options):
    swinkit.predict(model, images, annotations=folder / "found.geojson", **options)
    document = json.loads((folder / "found.geojson").read_text())
    assert document.keys() == {"type", "features"}
    return document["features"]


def burnt(found, path, value=lambda properties: 1):
    with rasterio.open(path) as source:
        shapes = [(warp.transform_geom("EPSG:4326", source.crs, f["geometry"]), value(f["properties"])) for f in found]
        return features.rasterize(shapes, source.shape, fill=255, transform=source.transform)


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("shear", [0, 0.3])
def test_objects_lie_on_their_pixels(tmp_path, masks, shear):
    pixels = ground_with([(4, 6, 30, 40), (40, 50, 60, 58)], (64, 64))
    pixels[15:25, 10:20] = 20 if masks else 250
    transform = rasterio.Affine(0.5, shear, 5e5, shear, -0.5, 5e6)
    path = write_map(tmp_path / "maps" / "a.tif", pixels, transform=transform)
    found = written(BlobFinder(masks=masks), path, tmp_path)
    assert np.array_equal(burnt(found, path) == 1, pixels[..., 0] > 99)
    assert found[0]["properties"] == {"label": "roof", "image": "maps/a.tif", "score": 0.9, "xyxy": [4, 6, 30, 40]}
    outline = shapely.geometry.shape(found[0]["geometry"])
    assert outline.centroid.coords[0] == pytest.approx((15, 45.15), abs=0.01)
    assert outline.exterior.is_ccw and [hole.is_ccw for hole in outline.interiors] == [False] * masks


def test_a_segmenters_regions_are_whole_across_its_windows(tmp_path):
    image, truth = bright_bands(size=(280, 300))
    path = write_map(tmp_path / "a.tif", image)
    found = written(Brightest(labels=("background", "1", "2")), path, tmp_path, tile=0)
    assert np.array_equal(burnt(found, path, lambda each: int(each["label"])), np.where(truth, truth, 255))
    assert len(found) == len(list(features.shapes(truth.astype(np.uint8), mask=truth > 0)))


def test_control_points_place_an_image(tmp_path):
    points = [rasterio.control.GroundControlPoint(*each) for each in ((0, 0, 7, 50), (64, 0, 7, 49), (0, 64, 8, 50))]
    path = write_map(
        tmp_path / "a.tif", ground_with([(0, 32, 16, 64)], (64, 64)), gcps=points, crs="EPSG:4326", transform=None
    )
    (found,) = written(BlobFinder(), path, tmp_path)
    assert shapely.geometry.shape(found["geometry"]).bounds == pytest.approx((7, 49, 7.25, 49.5))


def test_an_object_on_the_antimeridian_is_cut_there(tmp_path):
    (x,), (y,) = warp.transform("EPSG:4326", "EPSG:32760", [180], [-17])
    path = write_map(tmp_path / "a.tif", ground_with([(9, 9, 55, 55)], (64, 64)), 1, (x - 32, y), crs="EPSG:32760")
    (found,) = written(BlobFinder(), path, tmp_path)
    east, west = shapely.geometry.shape(found["geometry"]).geoms
    assert (east.bounds[2], west.bounds[0]) == (180, -180) and east.area + west.area < 1e-6


def test_an_image_with_no_coordinates_gets_no_made_up_place(tmp_path, caplog):
    pixels = ground_with([(4, 6, 30, 40)], (64, 64))
    Image.fromarray(pixels).save(tmp_path / "plain.png")
    with pytest.raises(swinkit.SwinkitError, match=r"plain\.png has none"):
        written(BlobFinder(), tmp_path / "plain.png", tmp_path / "a")
    found = written(BlobFinder(), [tmp_path / "plain.png", write_map(tmp_path / "a.tif", pixels, crs=UTM)], tmp_path)
    assert [each["geometry"] is None for each in found] == [True, False] and "plain.png" in caplog.text
