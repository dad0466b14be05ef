import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from swinkit.data import augment, rand_augment
from swinkit.data.tensors import to_float

KINDS = ["photo", "aerial", "medical", "none"]


def make(kind, size=(16, 16), crop_scale=None, magnitude=0):
    frame = augment.Framing(kind=kind, size=size, interpolation="bicubic", crop_scale=crop_scale)

    def change(image):
        images = to_float(frame(image))[None]
        return (rand_augment.rand_augment(images, magnitude, kind) if magnitude else images)[0]

    return change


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
    for change in rand_augment._PHOTO + rand_augment._AERIAL:
        for strength in (-0.9, 0.9):
            out = change(image[None], torch.tensor([strength]))[0]
            assert out.shape == image.shape
            assert (out - image).abs().amax((1, 2)).min() > 0.01


def test_each_image_of_a_batch_is_changed_as_torchvision_would_change_it():
    def affine(image, angle=0.0, shift=(0, 0), slopes=(0, 0)):
        shear = [math.degrees(math.atan(slope)) for slope in slopes]
        return TF.affine(image - 0.5, angle, list(shift), 1, shear, InterpolationMode.BILINEAR) + 0.5

    peers = (
        lambda image, s: affine(image, angle=30 * s),
        lambda image, s: affine(image, slopes=(0.3 * s, 0)),
        lambda image, s: affine(image, slopes=(0, 0.3 * s)),
        lambda image, s: affine(image, shift=(0.45 * s * 30, 0)),
        lambda image, s: affine(image, shift=(0, 0.45 * s * 20)),
        lambda image, s: TF.adjust_brightness(image, 1 + 0.9 * s),
        lambda image, s: TF.adjust_contrast(image, 1 + 0.9 * s),
        lambda image, s: TF.adjust_saturation(image, 1 + 0.9 * s),
        lambda image, s: TF.adjust_sharpness(image, 1 + 0.9 * s),
        lambda image, s: TF.autocontrast(image),
        lambda image, s: TF.equalize(image),
        lambda image, s: TF.posterize(image, round(8 - 6 * abs(s))),
        lambda image, s: TF.solarize(image, 1 - abs(s)),
    )
    images, strengths = torch.rand(3, 1, 20, 30) ** 2, torch.tensor([-0.8, 0.3, 1.0])
    for change, peer in zip(rand_augment._PHOTO, peers, strict=True):
        wanted = torch.stack([peer(image, s) for image, s in zip(images, strengths.tolist(), strict=True)])
        torch.testing.assert_close(change(images, strengths), wanted, atol=1e-4, rtol=0)


def test_a_batch_keeps_its_order_and_a_quarter_of_it_is_unchanged():
    images = (torch.arange(400) % 2 * 0.6 + 0.1).view(-1, 1, 1, 1) + 0.1 * torch.rand(400, 1, 4, 4)
    out = rand_augment.rand_augment(images, 3, "tone")
    assert torch.equal(out.mean((1, 2, 3)) > 0.4, images.mean((1, 2, 3)) > 0.4)
    assert (out == images).all((1, 2, 3)).float().mean() == pytest.approx(0.25, abs=0.06)


def test_no_change_leaves_the_range():
    image = torch.tensor([0.0, 1.0])[:, None, None].expand(2, 37, 53)
    for change in rand_augment._PHOTO + rand_augment._AERIAL:
        for strength in (-0.83, 0.31):
            out = change(image[None], torch.tensor([strength]))[0]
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
    erased = augment.erase(torch.zeros(300, 5, 20, 26), 0.3) != 0
    assert erased.flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.08)
    assert torch.equal(erased.any(1), erased.all(1))
    assert erased.float().mean((1, 2, 3)).max() < 0.4
    assert torch.equal(erased, erased.any(2, keepdim=True) & erased.any(3, keepdim=True))  # rectangles
    assert erased.any((0, 3)).all() and erased.any((0, 2)).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_same_images_and_is_never_waited_for():
    def change(images):
        torch.manual_seed(1)
        images = rand_augment.rand_augment(images, 9, "photo")
        return images, augment.erase(images, 0.5)

    images = torch.randint(256, (200, 3, 20, 30)) / 255
    on_gpu = images.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours = change(on_gpu)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (ours.cpu() - change(images)[0]).abs().mean() < 1e-3  # rounding can move a pixel across a threshold
