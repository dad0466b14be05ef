import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swinkit.data import augment

KINDS = ["photo", "aerial", "medical", "none"]


def make(kind, size=(16, 16), crop_scale=None, magnitude=0):
    return augment.Augmentation(
        kind=kind, size=size, interpolation="bicubic", crop_scale=crop_scale, magnitude=magnitude
    )


@settings(max_examples=60)
@given(st.sampled_from(KINDS), st.integers(1, 7), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_any_bands_and_shape(kind, bands, height, width, deep):
    image = torch.rand(bands, height, width) if deep else torch.randint(256, (bands, height, width), dtype=torch.uint8)
    before = image.clone()
    out = make(kind, (12, 20), crop_scale=0.08, magnitude=10)(image)
    assert (out.shape, out.dtype) == ((bands, 12, 20), torch.float32)
    assert 0 <= out.min() <= out.max() <= 1
    assert torch.equal(image, before)


@pytest.mark.parametrize("bands", [2, 3, 6])
def test_each_change_reaches_every_band(bands):
    image = 0.1 + 0.8 * torch.rand(bands, 24, 24) ** 2
    for change in augment._PHOTO + augment._AERIAL:
        for strength in (-0.9, 0.9):
            out = change(image, strength)
            assert out.shape == image.shape
            assert (out - image).abs().amax((1, 2)).min() > 0.01


def test_no_change_leaves_the_range():
    image = torch.tensor([0.0, 1.0])[:, None, None].expand(2, 37, 53)
    for change in augment._PHOTO + augment._AERIAL:
        for strength in (-0.83, 0.31):
            out = change(image, strength)
            assert 0 <= out.min() <= out.max() <= 1


@pytest.mark.parametrize(("kind", "count"), [("photo", 2), ("aerial", 8), ("none", 1)])
def test_flips_and_turns(kind, count):
    image = torch.rand(5, 16, 16)
    views = [view for turns in range(4) for view in (image.rot90(turns, (1, 2)), image.rot90(turns, (1, 2)).flip(2))]
    outs = [make(kind)(image) for _ in range(80)]
    assert {[torch.equal(out, view) for view in views].index(True) for out in outs} == set(range(count))


@pytest.mark.parametrize("size", [(48, 48), (32, 64)])
def test_medical_keeps_every_corner_on_its_side(size):
    image = torch.zeros(4, *size)
    image[0, :3, :3] = image[1, :3, -3:] = image[2, -3:, :3] = image[3, -3:, -3:] = 1
    outs = torch.stack([make("medical", size, magnitude=10)(image) for _ in range(60)])
    assert len(outs.unique(dim=0)) > 20
    for band, quarter in enumerate(part for half in outs.chunk(2, 2) for part in half.chunk(2, 3)):
        assert quarter[:, band].amax((1, 2)).min() > 0.4  # darkening twice leaves 0.49


def test_a_crop_keeps_its_share_of_the_area():
    shares = torch.tensor([augment._random_crop(torch.zeros(1, 100, 100), 0.4, 1).numel() / 1e4 for _ in range(300)])
    assert 0.29 < shares.min() < 0.4 and 0.9 < shares.max() <= 1  # a box of 3:4 holds three quarters of a square


@pytest.mark.parametrize(("mixup", "cutmix", "kinds"), [(2, 0, {False}), (0, 2, {True}), (2, 2, {False, True})])
def test_targets_mix_as_the_pixels_do(mixup, cutmix, kinds):
    targets, seen = torch.eye(4), set()
    images = targets[:, :, None, None].repeat(1, 1, 9, 14)  # each band is one class's share
    for _ in range(20):
        mixed, shares = augment.mix(images, targets, mixup, cutmix)
        torch.testing.assert_close(mixed.mean((2, 3)), shares)
        assert not torch.equal(shares, targets)
        seen.add(len(mixed[0, 0].unique()) == 2)
    assert seen == kinds


def test_erasing():
    erased = torch.stack([augment.erase(torch.zeros(5, 20, 20), 0.3) for _ in range(300)]) != 0
    assert erased.flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.08)
    assert torch.equal(erased.any(1), erased.all(1))
    assert erased.float().mean((1, 2, 3)).max() < 0.4
