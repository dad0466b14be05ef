"""A few large scenes, with mask rasters or GeoJSON labels, as blocks."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image
from scene_files import UTM, BlobFinder, ground_with, trained_on, write_map
from training_helpers import training_splits

import swinkit
from swinkit.data.blocks import Candidate, cut_scenes, grid_of
from swinkit.data.layouts.choosing import RELEASED, read_data
from swinkit.data.options import DataOptions

rasterio = pytest.importorskip("rasterio")
features, warp = (pytest.importorskip(f"rasterio.{name}") for name in ("features", "warp"))
SIZE = 300, 400  # 2 x 3 blocks
ROOFS = [(10, 20, 50, 60), (120, 100, 170, 140), (300, 200, 330, 290), (200, 10, 230, 30), (20, 200, 60, 260)]


def noise(size=SIZE, seed=0):
    return np.random.default_rng(seed).integers(1, 60, (*size, 3), dtype=np.uint8)


def write_geojson(path, shapes, properties=None, crs="EPSG:4326", says_crs=True):
    """Shapes in the pixels of `write_map`'s default place."""
    entries = []
    for index, shape in enumerate(shapes):
        geometry = shapely.geometry.mapping(shapely.affinity.affine_transform(shape, (0.5, 0, 0, -0.5, 5e5, 5e6)))
        own = properties[index] if properties else None
        entries.append({"type": "Feature", "properties": own, "geometry": warp.transform_geom(UTM, crs, geometry)})
    content = {"type": "FeatureCollection", "features": entries}
    if crs != "EPSG:4326" and says_crs:
        content["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:{crs.replace(':', '::')}"}}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def roofs():
    return [shapely.box(*box) for box in ROOFS]


def assembled(data, size=SIZE):
    """The blocks' masks, put back together."""
    whole, samples = np.full(size, -9), data.splits["all"]
    for (top, left, height, width), row in zip(samples.windows, samples.rows, strict=True):
        whole[top : top + height, left : left + width] = data.mask(row)
    return whole


def scene_boxes(data):
    samples = data.splits["all"]
    corners = np.zeros((len(samples), 2)) if samples.windows is None else samples.windows[:, 1::-1]
    found = [
        data.annotations.objects(row).boxes + np.tile(at, 2) for row, at in zip(samples.rows, corners, strict=True)
    ]
    return sorted(map(tuple, np.concatenate(found).round(2).tolist()))


@pytest.mark.parametrize("size", [(1, 999), (256, 256), (1000, 1700), (30_000, 30_011)])
def test_blocks_cover_a_scene_once(size):
    blocks = [shapely.box(left, top, left + width, top + height) for top, left, height, width in grid_of(size)]
    assert shapely.area(blocks).sum() == shapely.union_all(blocks).area == size[0] * size[1]
    assert len(blocks) >= 4 and max(shapely.area(blocks)) < 1100**2


@pytest.mark.parametrize(("shift", "groups"), [(0, 16), (256, 32), (128, 24)])
def test_blocks_on_the_same_ground_share_a_group(tmp_path, shift, groups):
    paths = [
        write_map(tmp_path / f"{i}.tif", np.ones((512, 512), np.uint8), corner=(5e5 + i * shift, 5e6)) for i in (0, 1)
    ]
    blocks = cut_scenes([Candidate(str(path), (512, 512), "all") for path in paths])
    assert (len(blocks), len({block.group for block in blocks})) == (32, groups)


def test_with_enough_scenes_whole_ones_are_held_out_and_chips_are_not_cut(tmp_path, monkeypatch):
    paths = [write_map(tmp_path / f"{i}.tif", np.ones((512, 512), np.uint8), corner=(i * 1e3, 5e6)) for i in range(5)]
    images = [Candidate(str(path), (512, 512), "all") for path in paths]
    assert cut_scenes(images) is None
    monkeypatch.setattr("swinkit.data.blocks._LARGE_PIXELS", 500**2)
    assert len({(block.image, block.group) for block in cut_scenes(images)}) == 5


@pytest.mark.parametrize("form", [{}, {"crs": UTM}, {"crs": "EPSG:3857"}, {"crs": UTM, "says_crs": False}], ids=str)
def test_polygons_are_painted_where_gdal_burns_them(tmp_path, form):
    shapes = [shapely.box(100, 100, 290, 200) - shapely.box(120, 120, 250, 170), shapely.Point(340, 150).buffer(40)]
    write_map(tmp_path / "scene.tif", noise())
    write_geojson(tmp_path / "drawn.geojson", shapes, [{"Class Name": "yard"}, {"Class Name": "pond"}], **form)
    data = read_data(tmp_path, "segment")
    expected = features.rasterize([(shapes[0], 2), (shapes[1], 1)], SIZE)
    assert data.classes == ("background", "pond", "yard")
    assert np.array_equal(assembled(data)[:, :295], expected[:, :295])
    assert (assembled(data) != expected).sum() < 40  # along the circle


def test_boxes_are_cut_at_the_blocks_edges_and_slivers_do_not_count(tmp_path):
    write_map(tmp_path / "scene.tif", noise())
    write_geojson(tmp_path / "roofs.geojson", [shapely.box(10, 20, 50, 60), shapely.box(128, 100, 170, 140)])
    data = read_data(tmp_path)
    assert data.classes == ("roofs",) and not data.annotations.has_mask.any()
    assert scene_boxes(data) == [(10, 20, 50, 60), (128, 100, 133, 140), (133, 100, 170, 140)]
    assert data.annotations.difficult.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("properties", "column", "classes"),
    [
        (lambda i: {"fid": i, "species": "ab"[i % 2]}, None, ("a", "b")),
        (lambda i: {"classification": {"name": "ab"[i % 2]}}, None, ("a", "b")),
        (lambda i: {"class_id": float(i % 2)}, None, ("0", "1")),
        (lambda i: {"name": f"house {i}", "area": i / 3}, None, ("object",)),
        (lambda i: {"roof": "ab"[i % 2], "use": "cd"[i % 2]}, None, "--label-column"),
        (lambda i: {"roof": "ab"[i % 2], "use": "cd"[i % 2]}, "Use", ("c", "d")),
        (lambda i: {"roof": "ab"[i % 2], "use": "cd"[i % 2]}, "none", ("object",)),
        (lambda i: {"roof": "a"}, "rof", "roof"),
    ],
)
def test_the_property_that_holds_the_class(tmp_path, properties, column, classes):
    write_map(tmp_path / "scene.tif", noise())
    write_geojson(tmp_path / "scene.geojson", roofs(), [properties(index) for index in range(len(ROOFS))])
    options = DataOptions.parse({"label_column": column})
    if isinstance(classes, str):
        with pytest.raises(swinkit.SwinkitError, match=classes):
            read_data(tmp_path, options=options)
    else:
        assert read_data(tmp_path, options=options).classes == classes


def test_odd_features_unlabelled_images_and_blocks_with_no_data_are_left_out(tmp_path, caplog):
    pixels = noise()
    pixels[150:, 266:] = 0
    write_map(tmp_path / "images/here.tif", pixels, nodata=0)
    write_map(tmp_path / "images/elsewhere.tif", noise(), corner=(6e5, 5e6))
    bow_tie = shapely.Polygon([(70, 70), (90, 90), (90, 70), (70, 90)])
    write_geojson(file := tmp_path / "labels.geojson", [*roofs()[:1], bow_tie, shapely.Point(5, 5)])
    content = json.loads(file.read_text())
    content["features"] += [{"geometry": None}, {"geometry": {"type": "Polygon", "coordinates": [[1]]}}]
    file.write_text(json.dumps(content), encoding="utf-8-sig")
    data = read_data(tmp_path)
    assert scene_boxes(data) == [ROOFS[0], (70, 70, 90, 90)] and len(data.splits["all"]) == 5
    assert all(text in caplog.text for text in ("elsewhere.tif", "feature 3", "feature 5"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ('{"features": 1}', "features"), ('{"features": []}', "No polygon")],
)
def test_a_faulty_file_is_named(tmp_path, text, message):
    write_map(tmp_path / "scene.tif", noise())
    (tmp_path / "scene.geojson").write_text(text)
    with pytest.raises(swinkit.SwinkitError, match=message) as raised:
        read_data(tmp_path)
    assert "scene.geojson" in str(raised.value)


def test_an_image_with_no_map_takes_its_namesakes_coordinates_as_pixels(tmp_path):
    for index in range(2):
        Image.fromarray(noise(seed=index)).save(tmp_path / f"{index}.png")
        feature = {"type": "Feature", "geometry": shapely.geometry.mapping(roofs()[index])}
        (tmp_path / f"{index}.geojson").write_text(json.dumps([feature]))
    assert scene_boxes(read_data(tmp_path)) == ROOFS[:2]


def test_predictions_read_back_as_the_labels_that_they_are(tmp_path):
    boxes = ROOFS[:1] + ROOFS[2:]
    path, model = write_map(tmp_path / "maps/a.tif", ground_with(boxes, SIZE)), BlobFinder(trained_on("maps"))
    swinkit.predict(model, path, annotations=tmp_path / "out/found.geojson")
    data = read_data(tmp_path / "out/found.geojson")
    assert data.classes == ("roof",) and scene_boxes(data) == sorted(boxes)
    report = swinkit.evaluate(model, tmp_path / "out/found.geojson")
    assert (report["images"], report["box_ap"]) == (1, pytest.approx(1))  # it has seen no block, so none is cut


@pytest.mark.parametrize("masks", [False, True])
def test_a_scene_that_was_annotated_in_pixels_is_cut_too(tmp_path, masks):
    write_map(tmp_path / "a.tif", noise())
    entries = [
        {"id": id, "image_id": 4, "category_id": 9, "bbox": [left, top, right - left, bottom - top]}
        | ({"segmentation": [[left, top, right, top, right, bottom, left, bottom]]} if masks else {})
        for id, (left, top, right, bottom) in enumerate(ROOFS, 1)
    ]
    classes = [{"id": 3, "name": "yard"}, {"id": 9, "name": "roof"}]
    content = {"images": [{"id": 4, "file_name": "a.tif"}], "annotations": entries, "categories": classes}
    (tmp_path / "labels.json").write_text(json.dumps(content))
    data = read_data(tmp_path)
    assert data.classes == ("yard", "roof") and set(data.annotations.labels) == {1}
    assert scene_boxes(data) == sorted([ROOFS[0], (120, 100, 133, 140), (133, 100, 170, 140), *ROOFS[2:]])
    assert scene_boxes(read_data(tmp_path, whole_scenes=True)) == sorted(ROOFS)
    if masks:
        assert np.array_equal(assembled(read_data(tmp_path, "segment")) == 2, ground_with(ROOFS, SIZE)[..., 0] > 99)


@pytest.fixture
def masked(tmp_path):
    mask = (ground_with(ROOFS, SIZE)[..., 0] > 99).astype(np.uint8)
    write_map(tmp_path / "data/images/a.tif", noise() + 150 * mask[..., None])
    write_map(tmp_path / "data/masks/a.tif", mask)
    return tmp_path / "data", mask


def test_one_scene_with_a_mask_raster_is_split_into_whole_blocks(masked):
    data = read_data(masked[0])
    assert np.array_equal(assembled(data), masked[1])
    uses = np.zeros(SIZE, int)
    for samples in training_splits(data).splits.values():
        for top, left, height, width in samples.windows:
            uses[top : top + height, left : left + width] += 1
    assert (uses == 1).all()
    assert read_data(masked[0], "segment", record=RELEASED).splits["all"].windows is None


def test_a_png_serves_as_a_scenes_mask_and_a_raster_of_other_ground_does_not(masked):
    folder, mask = masked
    write_map(folder / "masks/a.tif", mask, corner=(5e5 + 20, 5e6))
    with pytest.raises(swinkit.SwinkitError, match="40 pixels off"):
        read_data(folder)
    (folder / "masks/a.tif").unlink()
    Image.fromarray(mask).save(folder / "masks/a.png")
    assert np.array_equal(assembled(read_data(folder)), mask)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "labels"), [("segment", "mask"), ("segment", "geojson"), ("detect", "geojson")])
def test_training_on_one_scene_scores_the_blocks_that_it_held_out(masked, tmp_path, task, labels):
    data, _ = masked
    if labels == "geojson":
        (data / "masks/a.tif").unlink()
        write_geojson(data / "roofs.geojson", roofs())
    model = swinkit.create("swin_t", width=8, depths=(1, 1), heads=(1, 1))
    options = {"task": task, "model": model, "epochs": 1, "size": 64, "head_width": 8, "workers": 0}
    run = swinkit.train(data, tmp_path / "run", **options)
    report = swinkit.evaluate(tmp_path / "run", data)
    metric = "miou" if task == "segment" else "box_ap"
    assert report["split"] == "val" and 1 <= report["images"] <= 2
    assert report[metric] == pytest.approx(run.history[-1][f"val_{metric}"], abs=1e-4)
    assert swinkit.load(tmp_path / "run").preprocessing.scale.ground_resolution
