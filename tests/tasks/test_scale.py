"""Which scale an image gets, from what training saved and from its own tags."""

import logging
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image
from scene_files import BlobFinder, ground_with, trained_on, write_map

import swinkit
from swinkit.data.samples import Samples
from swinkit.models import Preprocessing
from swinkit.tasks.detect import inference as detect
from swinkit.tasks.scale import InferenceError, ScaleChooser
from swinkit.tasks.segment import inference as segment
from swinkit.tasks.training_scale import with_training_scale

CAMERA, MAP, JPEG = {"from_camera": True, "lossy": True}, {"georeferenced": True}, {"lossy": True}


def chosen(task, record, size, tags, *, model_size=(256, 256), model_resize=None, **options):
    preprocessing = Preprocessing(size=model_size, resize=model_resize, scale=record)
    usual = partial(task.usual_factor, preprocessing)
    chooser = ScaleChooser(BlobFinder(), preprocessing, usual, can_try_both=task is detect, **options)
    plain = {"from_camera": False, "lossy": False, "is_block": False, "georeferenced": False, "ground_resolution": None}
    choice = chooser.choose(size, SimpleNamespace(size=size, **plain | tags))
    return (choice.factor, "both") if choice.is_unsure else choice.factor


def save_photo(path, pixels, make="Acme"):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = make, "Mark 3"
    Image.fromarray(pixels).save(path, exif=exif, quality=95)
    return path


@pytest.mark.parametrize(
    ("kind", "side", "tags", "options", "expected"),
    [
        ("chips", 512, {}, {}, 0.5),
        ("chips", 128, {}, {}, 2),
        ("chips", 4096, {}, {}, (0.5, "both")),
        ("chips", 4096, CAMERA, {}, 1 / 16),
        ("chips", 4096, MAP, {}, 0.5),
        ("chips", 20_000, {}, {}, 0.5),
        ("photos", 4096, CAMERA, {}, 1 / 16),
        ("frames", 4096, CAMERA, {}, 1 / 16),
        ("photos", 4096, JPEG, {}, (0.5, "both")),
        ("maps", 4096, CAMERA, {}, 0.5),
        ("photos", 4096, CAMERA, {"tile": 300}, 0.5),
        ("chips", 4096, {}, {"tile": 0}, 1 / 16),
        ("chips", 4096, MAP, {"resize": 1024}, 0.25),
        ("chips", 4096, {}, {"resize": 0}, 1),
        ("chips", 2048, {}, {"model_size": (1024, 1024)}, 0.5),
        ("chips", 200, {"is_block": True}, {}, 0.5),
        (None, 640, {}, {}, 0.4),
        (None, 640, {}, {"tile": 256}, 1),
        (None, 4096, {}, {}, (1, "both")),
        (None, 4096, MAP, {}, (1, "both")),
        (None, 20_000, MAP, {}, 1),
        (None, 4096, CAMERA, {}, 1 / 16),
    ],
)
def test_a_detector_trained_on_512_pixels_shrunk_to_half(kind, side, tags, options, expected):
    assert chosen(detect, kind and trained_on(kind, (512, 512), 0.5), (side, side), tags, **options) == expected


@pytest.mark.parametrize(
    ("kind", "tags", "if_training_kept", "if_training_halved"),
    [
        ("chips", {}, 1, 0.5),
        ("chips", JPEG, 1, 0.5),
        ("chips", CAMERA, 1 / 8, 1 / 16),
        ("frames", {}, 1, 0.5),
        ("frames", JPEG, 1, 1 / 16),
        ("frames", CAMERA, 1 / 8, 1 / 16),
        ("photos", {}, 1, 1 / 16),
        ("photos", JPEG, 1 / 8, 1 / 16),
        ("photos", MAP, 1, 0.5),
        ("maps", CAMERA, 1, 0.5),
        (None, {}, 1, 1 / 16),
        (None, MAP, 1, 1),
        (None, CAMERA, 384 / 4096, 1 / 16),
    ],
)
def test_a_segmenter_given_eight_times_its_training_images(kind, tags, if_training_kept, if_training_halved):
    for factor, resize, expected in (1, None, if_training_kept), (0.5, 256, if_training_halved):
        record = kind and trained_on(kind, (512, 512), factor)
        assert chosen(segment, record, (4096, 4096), tags, model_resize=resize) == expected


@pytest.mark.parametrize(
    ("side", "metres", "expected"),
    [(512, 1, 0.5), (128, 1, 0.5), (512, 0.25, 0.125), (9000, 3, 1.5), (9000, 1.05, 0.5), (256, 2, 1)],
)
def test_ground_resolution_decides_at_any_size(side, metres, expected):
    record, tags = trained_on("maps", (512, 512), 0.5, metres=1), MAP | {"ground_resolution": metres}
    assert chosen(detect, record, (side, side), tags) == expected
    assert chosen(segment, record, (side, side), tags, model_resize=256) == expected


def test_a_model_with_no_record_keeps_its_scale_on_video_frames_and_on_chips():
    assert chosen(detect, None, (1152, 2048), JPEG) == 1 / 8
    assert chosen(segment, None, (1024, 1024), MAP, model_resize=256) == 1 / 4


@pytest.mark.parametrize(("make", "count"), [("Acme", 0), ("DJI", 1)])
def test_a_drones_photo_may_be_a_scene(tmp_path, make, count):
    photo = save_photo(tmp_path / "a.jpg", ground_with([(96, 96, 104, 104)], (240, 320)), make)
    assert len(next(swinkit.predict(BlobFinder(trained_on("chips")), photo)).boxes) == count


def test_a_far_coarser_map_is_refused_unless_a_scale_is_given():
    record, tags = trained_on("maps", metres=0.3), MAP | {"ground_resolution": 10}
    with pytest.raises(InferenceError, match=r"10 m.*0\.3 m.*--resize 0"):
        chosen(segment, record, (999, 999), tags)
    assert chosen(segment, record, (999, 999), tags, resize=0) == 1


def test_a_photo_is_shrunk_a_scene_is_tiled_and_each_choice_is_printed_once(tmp_path, caplog):
    pixels, model = ground_with([(160, 80, 400, 320)], (480, 640)), BlobFinder(trained_on("frames", (48, 64)), (48, 64))
    photo, scene = save_photo(tmp_path / "a.jpg", pixels), write_map(tmp_path / "b.tif", pixels)
    with caplog.at_level(logging.INFO, "swinkit"):
        results = list(swinkit.predict(model, [photo, photo, scene, scene], batch_size=1))
    assert [[box.xyxy for box in result.boxes] for result in results] == [[(160, 80, 400, 320)]] * 4
    assert len(model.inputs) == 2 + 2 * 13 * 13
    first, second = caplog.messages
    assert "a.jpg (640 x 480) is a photo" in first and "scaled by 0.1." in first
    assert "b.tif (640 x 480) has map coordinates" in second and "tiles of 64 x 48" in second


@pytest.mark.parametrize(
    ("kind", "suffix", "sizes"),
    [
        ("chips", "png", [(64, 64)] * 3),
        ("frames", "png", [(48, 64), (64, 48), (48, 64)]),
        ("photos", "png", [(48, 64), (40, 70), (50, 50)]),
        ("photos", "jpg", [(64, 64)] * 3),
        ("maps", "tif", [(64, 64)] * 3),
    ],
)
def test_training_records_its_images_and_the_record_is_saved(tmp_path, kind, suffix, sizes):
    write = {"jpg": save_photo, "tif": write_map}.get(suffix, lambda path, pixels: Image.fromarray(pixels).save(path))
    for index, size in enumerate(sizes):
        write(tmp_path / f"{index}.{suffix}", ground_with([], size))
    samples = Samples.of(str(tmp_path), [f"{index}.{suffix}" for index in range(3)])
    model = swinkit.create("upernet_swin_t", num_classes=2, width=4, depths=(1, 1), heads=(1, 1), head_width=4, size=32)
    halving = replace(model.preprocessing, resize=sizes[0][0] // 2)
    model.preprocessing = with_training_scale(halving, samples, np.array(sizes), segment.usual_factor, False)
    swinkit.save(model, tmp_path / "model")
    scale = swinkit.load(tmp_path / "model").preprocessing.scale
    assert (scale.kind, scale.typical_size, scale.factor) == (kind, sizes[0], 0.5)
    assert scale.ground_resolution == ((1, 1) if kind == "maps" else None)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "metric"), [("segment", "miou"), ("detect", "box_ap50")])
def test_validation_sees_a_scene_as_eval_does(tmp_path, task, metric):
    for split, count, side in ("train", 6, 64), ("val", 1, 192):
        for kind in "images", "labels":
            (tmp_path / kind / split).mkdir(parents=True)
        for index in range(count):
            boxes = [(at + 5 * index, at + 9, at + 5 * index + 24, at + 33) for at in range(0, side, 64)]
            Image.fromarray(ground_with(boxes, (side, side))).save(tmp_path / f"images/{split}/{index}.png")
            corners = np.array(boxes)[:, [0, 1, 2, 1, 2, 3, 0, 3]] / side
            np.savetxt(tmp_path / f"labels/{split}/{index}.txt", np.c_[np.zeros(len(boxes)), corners], "%g")
    model = swinkit.create("swin_t", width=8, depths=(1, 1), heads=(1, 1))
    options = {"lr": 2e-3, "head_lr": 5e-3, "batch_size": 2} | ({"resize": 32} if task == "segment" else {})
    run = swinkit.train(
        tmp_path, tmp_path / ".run", task=task, model=model, epochs=8, size=32, head_width=16, **options
    )
    tiled, shrunk = (swinkit.evaluate(tmp_path / ".run/last", tmp_path, **each) for each in ({}, {"resize": 32}))
    assert run.history[-1][f"val_{metric}"] == pytest.approx(tiled[metric], abs=0.01)
    assert tiled[metric] > shrunk[metric] + 0.05
