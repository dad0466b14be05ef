"""The defaults, over data sets of every shape."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from object_files import read_objects
from shapes import edit_coco, write_coco

from swinkit.data.tensors import fit_within
from swinkit.models import SwinConfig
from swinkit.models.heads import dense_config
from swinkit.models.heads.detection.detector import TrainingNeeds
from swinkit.tasks.detect.defaults import DatasetStats, detector_defaults, image_size, new_head, use_light_heads
from swinkit.tasks.options import FlatOptions
from swinkit.training.defaults import before_data

SWIN, OPTIONS = SwinConfig(), before_data(FlatOptions())
with torch.device("meta"):
    MODEL = dense_config("rcnn", SWIN, 1, light=True).build()


def stats(size=(480, 640), small=0.2, large=0.5, images=200, most_objects=5, masks=False):
    return DatasetStats(images, size, size[1] / size[0], small, large, most_objects, masks)


def recipe(data, on_cpu=True, **given):
    options = FlatOptions.parse(given).with_defaults(**OPTIONS.given())
    return detector_defaults(options.with_defaults(size=image_size(data, options, on_cpu)), MODEL, data, on_cpu)


def test_a_rare_class_of_small_objects_sets_the_size(tmp_path):
    def change(content):
        kinds = [(7, 50, 0)] * 500 + [(3, 8, 0)] * 20 + [(0, 2, 0)] + [(3, 1, 1)] * 100
        content["annotations"] = [
            {"image_id": 900, "category_id": category, "bbox": [n % 50, n // 50, side, side], "iscrowd": crowd}
            for n, (category, side, crowd) in enumerate(kinds)
        ]

    edit_coco(write_coco(tmp_path, sizes=[(100, 200), (200, 100)], train=2, val=1), "train", change)
    data = read_objects(tmp_path)
    assert DatasetStats.of(data.annotations, data.splits["train"]) == DatasetStats(
        2, (100, 200), 2, 0.08, 0.5, 521, masks=False
    )


@pytest.mark.parametrize(
    ("data", "on_cpu", "on_gpu"),
    [
        (stats(), (256, 352), (512, 704)),
        (stats(masks=True), (320, 448), (512, 704)),
        (stats((3000, 4000)), (256, 352), (800, 1088)),
        (stats((1080, 1920), small=0.03), (672, 1216), (1056, 1888)),
        (stats((400, 400), small=0.01), (800, 800), (800, 800)),
    ],
)
def test_the_size_follows_the_data(data, on_cpu, on_gpu, caplog):
    assert (image_size(data, OPTIONS, True), image_size(data, OPTIONS, False)) == (on_cpu, on_gpu)
    assert not caplog.text


def test_tiny_objects_in_huge_images_train_on_crops(caplog):
    data = stats((4000, 6000), small=0.004, large=0.02)
    options = recipe(data, augment="aerial")
    pixels = math.prod(fit_within(data.size, options.size))
    assert 1.8e6 < pixels < 2.2e6 and 2 * options.crop_scale * pixels < 400_000
    assert "only 5 pixels across" in caplog.text
    assert new_head(SWIN, data, "rcnn", options.size, True).min_stride == 4
    assert recipe(stats((4000, 6000), small=0.004, large=0.6)).crop_scale == 0.36


def test_heads_suit_the_data_and_the_device():
    light = [use_light_heads(stats(images=count), on_cpu) for count in (99, 10**5) for on_cpu in (True, False)]
    assert [new_head(SWIN, stats(), "rcnn", (512, 704), each).width for each in light] == [96, 96, 96, 256]
    assert MODEL.config.with_room_for(stats().most_objects) == MODEL.config
    crowded = MODEL.config.with_room_for(400)
    assert crowded.proposals > crowded.max_detections > 400 and crowded.box_samples == 512


@given(
    short=st.integers(8, 20_000),
    elongation=st.floats(1, 30),
    small=st.floats(1e-4, 1),
    images=st.integers(1, 10**6),
    on_cpu=st.booleans(),
    augment=st.sampled_from(["photo", "aerial", "medical", "none"]),
)
def test_the_defaults_are_valid_options_for_any_data(short, elongation, small, images, on_cpu, augment):
    data = stats((short, round(short * elongation)), small, small, images)
    options = recipe(data, on_cpu, augment=augment)
    assert FlatOptions.parse(options.given()) == options
    assert math.prod(fit_within(data.size, options.size)) < (2.3e6 if on_cpu else 8.6e6)
    assert options.warmup_epochs < options.epochs


def test_explicit_options_override_the_defaults():
    given = {"scales": (0.5, 2.0), "crop_scale": 0.9, "epochs": 2, "freeze": 1, "drop_path": 0.3, "head_lr": 0.01}
    assert given.items() <= recipe(stats(), **given).given().items()
    assert recipe(stats(), lr=3e-5).head_lr > 3e-5


def test_a_head_states_its_own_training_defaults(monkeypatch):
    data = stats((4000, 6000), small=0.004, large=0.02)
    usual = recipe(data)
    needs = TrainingNeeds(length=2, head_lr=0.5, options={"clip": 1.0, "warmup_epochs": 3.0})
    monkeypatch.setattr(type(MODEL.config), "training_needs", needs)
    own = recipe(data)
    assert (own.epochs, own.head_lr, own.clip, own.warmup_epochs) == (2 * usual.epochs, usual.head_lr / 2, 1, 3)
    assert recipe(data, clip=9).clip == 9
    monkeypatch.setattr(MODEL, "source", "runs/earlier")
    assert recipe(data).epochs == usual.epochs


def test_a_head_whose_proposals_stretch_trains_on_nearly_whole_images(monkeypatch):
    monkeypatch.setattr(type(MODEL.config), "scales_with_input", True)
    data = stats((4000, 6000), small=0.004, large=0.02)
    options = recipe(data)
    assert options.crop_scale == 0.7 and math.prod(fit_within(data.size, options.size)) < 550_000


@pytest.mark.parametrize(("head", "rates"), [("rcnn", (1e-4, 2e-4)), ("sparse-rcnn", (2.5e-5, 2.5e-5))])
def test_the_papers_heads_have_their_own_rates(head, rates):
    with torch.device("meta"):
        model = dense_config(head, SwinConfig(depths=(1,), heads=(1,), window=(4,)), 1).build()
    options = detector_defaults(OPTIONS.with_defaults(size=(256, 352)), model, stats(), True)
    assert (options.lr, options.head_lr) == rates
