"""Tiled detection, with a stand-in that finds bright regions exactly."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scene_files import BlobFinder, ground_with, trained_on, write_map
from scipy import ndimage
from tiny_detectors import tiny_detector

import swinkit
from swinkit.data.objects import rle
from swinkit.tasks.detect.inference import Detections
from swinkit.tasks.detect.merging import Pieces, demote_parts, merge, reconcile

FAR = np.inf


def predicted(model, image, **options):
    (result,) = swinkit.predict(model, image, **options)
    assert result.error is None
    return result


def boxes_of(model, image, **options):
    return sorted(box.xyxy for box in predicted(model, image, **options).boxes)


def scattered(seed, size, sides):
    """Rectangles that do not touch."""
    draw, boxes = np.random.default_rng(seed), []
    for side in sides:
        extent = draw.integers(max(side // 2, 9), side + 1, 2)
        start = draw.integers(np.subtract(size[::-1], extent) + 1)
        if not any((start < np.add(box[2:], 8)).all() and (start + extent + 8 > box[:2]).all() for box in boxes):
            boxes.append((*start.tolist(), *(start + extent).tolist()))
    return sorted(boxes)


def grid(count, step=16, side=8):
    return sorted((x * step, y * step, x * step + side, y * step + side) for x in range(count) for y in range(count))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("options", [{}, {"tile": 40, "batch_size": 3}])
def test_objects_of_any_size_come_out_once_and_whole(seed, options):
    size = 200 + 13 * seed, 330 - 11 * seed
    boxes = scattered(seed, size, [150, 90, 60, 60] + [30] * 20 + [12] * 40)
    found = boxes_of(BlobFinder(trained_on("chips")), ground_with(boxes, size), **options)
    assert np.allclose(found, boxes, atol=3)  # the stand-in misses a strip under 4 pixels wide


def test_masks_are_joined_across_seams():
    y, x = np.ogrid[:210, :260]
    disc, bar = np.hypot(y - 70, x - 75) < 55, (abs(y - x + 50) < 9) & (y > 100) & (y < 200)
    image = (20 + 230 * np.dstack([disc | bar | (np.hypot(y - 30, x - 200) < 8)] * 3)).astype(np.uint8)
    regions, count = ndimage.label(image[..., 0] > 99)
    found = predicted(BlobFinder(trained_on("chips"), masks=True), image, tile=64).boxes
    assert len(found) == count == 3
    for box in found:
        mask = box.mask_array()
        truth = regions == np.bincount(regions[mask]).argmax()
        assert (mask & truth).sum() / (mask | truth).sum() > 0.98


def pieces(*rows):
    boxes, scores, views = (np.array(column, float) for column in zip(*rows, strict=True))
    return Pieces(boxes, scores, np.zeros(len(rows), int), views, np.empty((len(rows), 0, 0)))


def test_neighbours_that_overlap_stay_apart():
    left, right = (-FAR, -FAR, 200, FAR), (100, -FAR, FAR, FAR)
    pair = [(120, 0, 160, 40), (135, 0, 175, 40)]  # each covers over half of the other
    objects, _ = merge(pieces(*((box, 0.9, view) for box in pair for view in (left, right))), 0.5)
    assert sorted(tuple(each.box) for each in objects) == pair


def test_a_weak_part_completes_an_object_and_a_weak_object_is_left_out():
    left, right = (-FAR, -FAR, 200, FAR), (150, -FAR, FAR, FAR)
    rows = [((60, 0, 200, 40), 0.8, left), ((150, 0, 260, 40), 0.3, right), ((0, 70, 20, 90), 0.3, left)]
    assert [(*each.box, each.score) for each in merge(pieces(*rows), 0.5)[0]] == [(60, 0, 260, 40, 0.8)]


@pytest.mark.parametrize(("masks", "kept"), [(False, [0, 2]), (True, [0, 2, 3])])
def test_a_part_of_a_surer_object_loses_half_its_score(masks, kept):
    boxes = np.array([(0, 0, 40, 40), (2, 2, 9, 9), (2, 2, 9, 9), (30, 2, 38, 9)])
    shapes = [np.eye(40, dtype=bool).cumsum(0) > 0, *(ground_with([box], (40, 40))[..., 0] > 99 for box in boxes[1:])]
    shapes[0][:12, :12] = True
    found = Detections(
        (40, 40), boxes, np.arange(4, 0, -1), np.array([0, 0, 1, 0]), [*map(rle.encode, shapes)] if masks else None
    )
    expected = [score if index in kept else score / 2 for index, score in enumerate(found.scores)]
    assert demote_parts(found).scores.tolist() == sorted(expected, reverse=True)


@pytest.mark.parametrize(
    ("coarse_score", "elsewhere", "expected"),
    [
        (0.6, 1, [0.8, 0.7, 0.75]),  # a scene
        (0.95, 1, [0.95]),  # a photo, in which the tiles' other find is false too
        (0.95, 9, [0.95] + [0.75] * 9),  # a scene with one large object
    ],
)
def test_the_surer_pass_tells_a_scene_from_a_photo(coarse_score, elsewhere, expected):
    def objects(*rows):
        return merge(pieces(*((box, score, (-FAR, -FAR, FAR, FAR)) for box, score in rows)), 0.5)[0]

    others = [((50 * step, 0, 50 * step + 9, 9), 0.75) for step in range(1, elsewhere + 1)]
    fine = objects(((0, 0, 9, 9), 0.8), ((20, 20, 29, 29), 0.7), *others)
    assert [each.score for each in reconcile(fine, objects(((0, 0, 30, 30), coarse_score)))] == expected


@pytest.mark.parametrize("options", [{"tile": 0, "resize": 0}, {"tile": 128}, {}])
def test_a_count_never_stops_at_the_models_limit(options):
    model, image = BlobFinder(trained_on("chips"), limit=10), ground_with(grid(14), (224, 224))
    assert boxes_of(model, image, **options) == grid(14)
    assert len(boxes_of(model, image, max_detections=50, **options)) == 50


@pytest.mark.parametrize("head", ["rcnn", "atss", "reppoints-v2"])
def test_a_real_head_gives_everything_above_the_threshold(head):
    model, image = tiny_detector(head).eval(), torch.rand(3, 64, 64)
    model.preprocessing = BlobFinder().preprocessing
    with torch.no_grad():
        if head == "reppoints-v2":  # its fresh scores are all under the threshold
            model.head.classes[-1].bias += 3
        (everything,) = model(image[None], max_detections=50_000)
    assert len(boxes_of(model, image, min_score=0.05)) == len(everything["scores"]) > model.config.max_detections
    best = predicted(model, image, min_score=0.05, max_detections=3).boxes
    assert [box.score for box in best] == pytest.approx(model(image[None])[0]["scores"][:3].tolist())


@pytest.mark.parametrize("options", [{"max_detections": 0}, {"max_detections": 2.5}, {"tile": 5}, {"resize": -1}])
def test_an_invalid_option_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        swinkit.predict(BlobFinder(), [], **options)


def test_a_map_is_brought_to_the_ground_resolution_of_training_and_its_gaps_are_skipped(tmp_path):
    pixels = ground_with(boxes := grid(5, 80, 40), (400, 1600))
    pixels[:, 400:] = 0
    model = BlobFinder(trained_on("maps", metres=2.0))
    assert boxes_of(model, write_map(tmp_path / "a.tif", pixels, nodata=0)) == boxes
    assert model.inputs == [(64, 64)] * 2 * 3  # of the 2 x 8 tiles


def test_eval_runs_tiles_and_counts_every_object(tmp_path):
    boxes = grid(12)
    Image.fromarray(ground_with(boxes, (192, 192))).save(tmp_path / "a.png")
    objects = [{"id": i, "image_id": 1, "category_id": 1, "bbox": [*box[:2], 8, 8]} for i, box in enumerate(boxes, 1)]
    image = {"id": 1, "file_name": "a.png", "height": 192, "width": 192}
    content = {"images": [image], "annotations": objects, "categories": [{"id": 1, "name": "roof"}]}
    (tmp_path / "val.json").write_text(json.dumps(content))
    model = BlobFinder(trained_on("chips"), limit=10)
    scores = [
        swinkit.evaluate(model, tmp_path / "val.json", **each)["box_ap"] for each in ({}, {"tile": 96}, {"tile": 0})
    ]
    assert scores == pytest.approx([1, 1, 0])


def test_a_picture_of_a_scene_shows_its_masks(tmp_path):
    image = ground_with([(1500, 300, 1560, 360)], (400, 2560))
    predicted(BlobFinder(trained_on("maps"), (200, 200), masks=True), image, tile=200, out=tmp_path)
    picture = np.asarray(Image.open(tmp_path / "image-1.png"))
    red, _, blue = picture[165, 765].tolist()
    assert picture.shape[1] == 1280 and blue > red + 30
