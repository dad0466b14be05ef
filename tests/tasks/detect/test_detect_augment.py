"""Whatever is done to an image, its boxes and masks must still lie on the objects in it."""

import numpy as np
import pytest
import torch
from object_files import read_objects
from shapes import CATEGORIES, box_of, draw_shapes, objects_of, write_coco

from swinkit.data.objects.augment import Augmentation, View
from swinkit.data.preprocess import ImageLoader
from swinkit.models import Preprocessing
from swinkit.tasks.detect.examples import AnnotatedImages, TrainingImages

STEPS = Preprocessing(size=(96, 160), resize=None, interpolation="bilinear")


def augmentation(kind="photo", **changes):
    options = {"preprocessing": STEPS, "scales": (1, 1), "crop_scale": None, "magnitude": 0, "masks": True}
    return Augmentation(kind=kind, **options | changes)


def example(seed, size=(90, 120)):
    """A red shape and a green one."""
    pixels, shapes = draw_shapes(np.random.default_rng(seed), size, ["blue"])
    masks = [mask for _, mask in shapes]
    pixels[..., :2] = np.stack(masks, 2) * 255
    return torch.from_numpy(pixels).permute(2, 0, 1), objects_of(size, list(map(box_of, masks)), [0, 1], masks=masks)


@pytest.mark.parametrize("kind", ["photo", "aerial", "medical", "none"])
@pytest.mark.parametrize("crop_scale", [None, 0.3])
def test_boxes_and_masks_stay_on_their_objects(kind, crop_scale):
    change, checked = augmentation(kind, scales=(0.6, 1.7), crop_scale=crop_scale), 0
    for seed in range(20):
        for image, target in change([example(seed), example(seed, (130, 70))]):
            for box, label, mask in zip(target["boxes"], target["labels"], target["masks"], strict=True):
                painted = image[label] > 0.5
                assert (painted != mask.bool()).sum() <= 0.02 * mask.sum()
                if crop_scale:  # a cut box may be looser than what is left of its shape
                    inner = torch.tensor(box_of(painted)) if painted.any() else box
                    assert (box[:2] <= inner[:2] + 1).all() and (box[2:] >= inner[2:] - 1).all()
                else:
                    assert box.tolist() == pytest.approx(box_of(painted), abs=0.75)
                checked += 1
    assert checked >= 50


def test_a_view_crops_scales_transposes_and_flips_boxes():
    view = View(slice(10, 50), slice(20, 100), (20, 40), transposed=True, flips=(-1,))
    boxes, visible = view.boxes(torch.tensor([[30.0, 20, 50, 30], [0, 0, 40, 20], [0, 0, 10, 5]]))
    # Cropped: (10, 10, 30, 20). Halved: (5, 5, 15, 10). Transposed: (5, 5, 10, 15), in a width of 20.
    assert boxes[:2].tolist() == [[10, 5, 15, 15], [15, 0, 20, 10]]
    assert visible.tolist() == [1, 0.25, 0]


@pytest.mark.parametrize(("kind", "count"), [("photo", 2), ("aerial", 8), ("medical", 1), ("none", 1)])
def test_each_kind_has_its_number_of_orientations(kind, count):
    one = example(0)
    assert len({str(augmentation(kind)([one])[0][1]["boxes"].round()) for _ in range(80)}) == count


def test_scales_and_crops_span_their_ranges():
    one = example(0)
    heights = [augmentation(scales=(0.5, 2))([one])[0][0].shape[1] for _ in range(100)]
    assert 48 <= min(heights) < 55 and 170 < max(heights) <= 192
    shares = [augmentation(crop_scale=0.2)([one])[0][0][0].numel() / (96 * 128) for _ in range(100)]
    assert 0.19 < min(shares) < 0.22 and 0.38 < max(shares) < 0.41


def test_slivers_are_dropped_and_the_rest_are_kept():
    for seed in range(60):
        image, objects = example(seed)
        [(crop, target)] = augmentation(crop_scale=0.1)([(image, objects)])
        shown = (crop[:2] > 0.5).sum((1, 2)) / (image[:2] > 0).sum((1, 2)) / (96 / 90) ** 2
        for label in 0, 1:
            assert shown[label] > 0.05 if label in target["labels"] else shown[label] < 0.35


def test_most_crops_of_a_large_image_hold_its_one_small_object():
    one = torch.zeros(3, 400, 600, dtype=torch.uint8), objects_of((400, 600), [[500, 30, 506, 36]])
    hits = sum(len(augmentation(crop_scale=0.01)([one])[0][1]["boxes"]) for _ in range(100))
    assert 60 < hits < 90


def test_colour_augmentation_changes_a_five_band_image_and_not_its_targets():
    one = torch.rand(5, 48, 80), objects_of((48, 80), [[1, 2, 30, 40]])
    [(plain, _)] = augmentation("none")([one])
    changed = [augmentation("none", magnitude=9)([one])[0] for _ in range(10)]
    assert any(not torch.equal(image, plain) for image, _ in changed)
    for _, target in changed:
        assert target["boxes"].tolist() == [[2, 4, 60, 80]] and not target["masks"].any()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    sizes = [(40, 80), (80, 40), (60, 60), (41, 84), (90, 44), (30, 31)]
    data = read_objects(write_coco(tmp_path_factory.mktemp("mixed"), sizes=sizes, train=24))
    return next(iter(data.splits.values())), data.annotations, ImageLoader(STEPS)


@pytest.mark.parametrize("kind", ["photo", "aerial"])
def test_batches_are_grouped_by_shape(mixed, kind):
    images = TrainingImages(*mixed, augmentation(kind, scales=(0.5, 1.5), crop_scale=0.5))
    epochs = [[step.tolist() for step in images.steps(12)] for _ in range(2)]
    assert {frozenset(step) for step in epochs[0]} != {frozenset(step) for step in epochs[1]}
    assert sorted(index for step in epochs[0] for index in step) == list(range(24))
    for step in epochs[0]:
        batch, sizes, targets = images.collate([images[index] for index in step])
        assert sum(rows * columns for rows, columns in sizes) > 0.9 * batch[:, 0].numel()
        assert [target["masks"].shape[1:] for target in targets] == sizes
        assert all(0 <= label < len(CATEGORIES) for target in targets for label in target["labels"])


def test_with_no_augmentation_training_sees_what_predict_sees(mixed):
    images = TrainingImages(*mixed, augmentation("none"))
    assert torch.equal(images.collate([images[3]])[0][0], AnnotatedImages(*mixed).prepare(3).image)
