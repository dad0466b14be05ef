import pytest
import torch
import torch.nn.functional as F
from mask_files import blocks

from swinkit.data.masks.augment import RandomMaskCrop, resize_mask


def random_crop(**fields):
    defaults = {"kind": "none", "size": (32, 48), "scales": (1, 1), "magnitude": 0}
    return RandomMaskCrop(**defaults | {"class_weights": torch.ones(5), "fill": (0.0,) * 5} | fields)


def scene(side):
    """Each class lights a band of its own."""
    mask = resize_mask(torch.from_numpy(blocks(range(5), shape=(32, 32))).short(), (side, side + 9))
    return F.one_hot(mask.long()).permute(2, 0, 1).to(torch.uint8) * 255, mask


@pytest.mark.parametrize("kind", ["photo", "aerial", "medical", "none"])
@pytest.mark.parametrize("side", [30, 70])
def test_image_and_mask_move_together(kind, side):
    agreements = []
    for _ in range(20):
        image, mask = random_crop(kind=kind, scales=(0.8, 2), magnitude=5)(*scene(side))
        assert image.shape == (5, 32, 48) and mask.shape == (32, 48)
        shifts = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]
        aligned, *shifted = ((image.argmax(0).roll(by, (0, 1)) == mask)[mask >= 0].float().mean() for by in shifts)
        assert aligned > max(shifted)
        assert image[:, mask < 0].sum() <= 0.02 * mask.numel()
        agreements.append(aligned)
    assert min(agreements) > 0.85 and sum(agreements) / 20 > 0.94  # a shrunk and tilted image blurs at every border


@pytest.mark.parametrize(("kind", "views"), [("none", 1), ("photo", 2), ("aerial", 8)])
def test_each_kinds_flips_and_turns(kind, views):
    image, mask = (part[..., :32] for part in scene(32))
    crop = random_crop(kind=kind, size=(32, 32))
    assert len({crop(image, mask)[1].numpy().tobytes() for _ in range(60)}) == views


def test_medical_images_tilt_and_are_never_mirrored():
    mask = (torch.arange(48) >= 24).short().expand(32, -1)
    masks = torch.stack([random_crop(kind="medical")(torch.zeros(5, 32, 48), mask)[1] for _ in range(20)])
    assert (masks[:, 0, 0] == -1).any() and (masks[:, 16, 8] == 0).all() and (masks[:, 16, 40] == 1).all()


@pytest.mark.parametrize(("scales", "zoom", "rows"), [((1, 1), 1, 16), ((0.5, 0.5), 1, 8), ((0.5, 0.5), 3, 24)])
def test_a_small_image_is_scaled_and_the_rest_ignored(scales, zoom, rows):
    image, mask = random_crop(scales=scales)(torch.ones(5, 16, 16), torch.zeros(16, 16).short(), zoom)
    assert (mask == 0).sum() == rows**2 and torch.allclose(image[0], mask + 1.0)


def test_tone_changes_only_with_a_magnitude():
    image, mask = torch.rand(5, 32, 48), torch.zeros(32, 48).short()
    assert all(torch.allclose(random_crop()(image, mask)[0], image) for _ in range(10))
    assert not all(torch.allclose(random_crop(magnitude=5)(image, mask)[0], image) for _ in range(10))


def test_crops_seek_rare_classes():
    image, mask = torch.zeros(5, 600, 600), torch.zeros(600, 600).short()
    mask[590:594, 300:304] = 3
    crop = random_crop(class_weights=1 / mask.flatten().bincount(minlength=5).clamp(min=1))
    assert 35 < sum(3 in crop(image, mask)[1] for _ in range(100)) < 65
    assert all((crop(image, mask * 0 - 1)[1] == -1).all() for _ in range(5))


@pytest.mark.parametrize("size", [(7, 50), (64, 13)])
def test_masks_are_sampled_where_images_are(size):
    mask = torch.randint(100, (21, 32))
    assert torch.equal(
        resize_mask(mask, size), F.interpolate(mask[None, None].double(), size, mode="nearest-exact")[0, 0]
    )
