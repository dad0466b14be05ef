import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from swinkit._errors import UsageError
from swinkit.models import SwinConfig, ViTConfig
from swinkit.models.heads import upernet
from swinkit.models.heads.pyramid import Pyramid
from swinkit.models.heads.upernet import UperNet, UperNetConfig
from swinkit.models.resampling import average_pool, convolve_upsampled

BACKBONES = {
    "swin": SwinConfig(width=8, depths=(1, 2, 1, 1), heads=(1, 1, 2, 2)),
    "swinv2": SwinConfig(version=2, width=8, depths=(2, 1), heads=(1, 2), window=(4, 4), in_channels=5),
    "one stage": SwinConfig(width=8, depths=(1,), heads=(1,), window=(4,)),
    "five stages": SwinConfig(width=4, depths=(1,) * 5, heads=(1,) * 5, window=(4,) * 5, patch_size=2),
    "vit": ViTConfig(width=16, depth=1, heads=2),
    "vit, patch 14": ViTConfig(width=10, depth=1, heads=2, patch_size=14),
}


def tiny(backbone="swin", **fields):
    torch.manual_seed(0)
    fields = {"num_classes": 4, "width": 12, "auxiliary_width": 8, "dropout": 0.0, **fields}
    return UperNet(UperNetConfig(backbone=BACKBONES[backbone].headless(), **fields))


def upsample_then_convolve(maps, weight):
    joined = torch.cat([F.interpolate(x, maps[0].shape[2:], mode="bilinear") for x in maps], 1)
    return F.conv2d(joined, weight, padding=1)


@pytest.mark.parametrize("seed", range(30))
def test_convolving_before_upsampling_gives_the_same_output_and_gradients(seed):
    draw, batch = random.Random(seed), seed % 3 + 1
    torch.manual_seed(seed)
    shapes = [(batch, draw.randint(1, 5), draw.randint(1, most), draw.randint(1, most)) for most in (40, 20, 7, 2)]
    maps = [torch.randn(shape, requires_grad=True) for shape in shapes]
    weight = torch.randn(3, sum(shape[1] for shape in shapes), 3, 3, requires_grad=True)
    outcomes = []
    for function in (convolve_upsampled, upsample_then_convolve):
        out = function(maps, weight)
        first = torch.autograd.grad(out.square().sum(), [*maps, weight], create_graph=True)
        outcomes.append([out, *first, *torch.autograd.grad(first[1].square().sum(), [maps[2], weight])])
    for ours, expected in zip(*outcomes, strict=True):
        assert (ours - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("bins", [1, 2, 3, 6])
def test_pooling_matches_torch(bins):
    for height in range(1, 20):
        x = torch.randn(2, 3, height, 21 - height)
        torch.testing.assert_close(average_pool(x, bins), F.adaptive_avg_pool2d(x, bins))


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("size", [(1, 1), (33, 70), (64, 64)])
@torch.no_grad()
def test_any_backbone_at_any_size(backbone, size):
    model = tiny(backbone).eval()
    x = torch.randn(2, model.config.in_channels, *size)
    logits, exact = model(x), copy.deepcopy(model).double()(x.double())  # float64 calls every module
    assert logits.shape == (2, 4, *size)
    assert (logits - exact).abs().max() <= 1e-4 * exact.abs().max()
    pairs = zip(model.pyramid.channels, model.pyramid.strides, strict=True)
    expected = [(2, count, -(-size[0] // stride), -(-size[1] // stride)) for count, stride in pairs]
    assert [level.shape for level in model.features(x)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize("backbone", ["swin", "one stage", "vit"])
def test_it_learns_at_batch_size_one(backbone, norm):
    model, x = tiny(backbone, norm=norm), torch.randn(1, 3, 64, 64) * 0.1
    x[..., 32:] += 1
    target = (torch.arange(64) >= 32).long().expand(1, 64, 64)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        heads = [F.interpolate(logits, (64, 64), mode="bilinear") for logits in model.training_logits(x)]
        sum(F.cross_entropy(logits, target) for logits in heads).backward()
        optimizer.step()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    assert (model.eval()(x).argmax(1) == target).float().mean() > 0.95


def test_the_auxiliary_head_is_optional_and_used_only_in_training():
    model, x = tiny().eval(), torch.randn(1, 3, 64, 48)
    main, auxiliary = model.training_logits(x)
    assert auxiliary.shape == (1, 4, 4, 3)
    torch.testing.assert_close(main, model(x, coarse=True))
    assert len(tiny(auxiliary_width=0).training_logits(x)) == 1


def test_a_hooked_or_replaced_convolution_is_called(monkeypatch):
    model, x, calls = tiny().eval(), torch.randn(1, 3, 40, 40), []
    monkeypatch.setattr(
        upernet, "convolve_upsampled", lambda *given: calls.append("read") or upsample_then_convolve(*given)
    )
    model(x)
    assert calls == ["read"] * 2
    calls.clear()
    model.head.fuse_levels.conv.register_forward_hook(lambda *_: calls.append("hook"))
    model.head.fuse_pools.conv = nn.Conv2d(64 + 4 * 12, 12, 3, padding=2, dilation=2, bias=False)
    model(x)
    assert calls == ["hook"]


def test_autocast_keeps_convolving_before_upsampling(monkeypatch):
    model, x, calls = tiny().eval(), torch.randn(2, 3, 45, 70), []
    exact = model(x)
    monkeypatch.setattr(upernet, "convolve_upsampled", lambda *given: calls.append(1) or convolve_upsampled(*given))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(x)
    assert len(calls) == 2
    assert (rounded - exact).norm() < 0.03 * exact.norm()


def test_it_trains_under_autocast():
    model, x = tiny(norm="group"), torch.randn(2, 3, 40, 52)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x)
    logits.float().square().sum().backward()
    assert (logits - model(x)).abs().max() < 0.2 * logits.abs().max()
    assert model.head.fuse_levels.conv.weight.grad.abs().sum() > 0


def test_the_coarsest_vit_level_is_the_max_pooled_backbone_map():
    x = torch.randn(1, 16, 5, 4) - 3
    maps = Pyramid(BACKBONES["vit"])([x], (80, 64))
    assert maps[2].equal(x)
    assert maps[3].equal(F.max_pool2d(x, 2, ceil_mode=True))


@pytest.mark.parametrize(
    "fields", [{"width": 0}, {"pool_sizes": (0,)}, {"auxiliary_width": -1}, {"norm": "layer"}, {"dropout": 1}]
)
def test_an_invalid_config_is_refused(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        tiny(**fields)
