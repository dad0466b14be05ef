"""Small Swins from every library that `patch` knows, with random weights. Each gives a list of tensors for an image."""

import copy
import math
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.models import swin_transformer as torchvision_swin

SHAPE = {"embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2]}


def from_timm(name, **options):
    defaults = {"img_size": 64, "window_size": 4, "drop_path_rate": 0.4, "strict_img_size": False, "num_classes": 3}
    return timm.create_model(name, **SHAPE, **defaults | options)


def from_torchvision(window, v2=False, **options):
    if v2:
        options |= {
            "block": torchvision_swin.SwinTransformerBlockV2,
            "downsample_layer": torchvision_swin.PatchMergingV2,
        }
    return torchvision_swin.SwinTransformer([4, 4], **SHAPE, window_size=window, stochastic_depth_prob=0.4, **options)


def from_transformers(kind, **options):
    return kind(kind.config_class(**SHAPE, image_size=64, window_size=4, drop_path_rate=0.4, **options))


def from_old_timm(module, name):
    if not timm.__version__.startswith("0.6"):
        pytest.skip("the authors' class is in timm 0.6, which .ci/run puts on the path for this test")
    return getattr(import_module(f"timm.models.{module}"), name)(
        **SHAPE, img_size=64, window_size=4, drop_path_rate=0.4
    )


def from_openmmlab(package):
    """The `__init__` files around the backbone are skipped: they import compiled operators that mmcv-lite lacks."""
    root = Path(pytest.importorskip(package).__file__).parent
    for name in ("models", "models.backbones", "models.utils", "models.layers", "models.layers.transformer"):
        module = sys.modules.setdefault(f"{package}.{name}", ModuleType(f"{package}.{name}"))
        module.__path__ = [str(root.joinpath(*name.split(".")))]
    if package == "mmdet":
        sys.modules.setdefault("mmdet.structures", SimpleNamespace(SampleList=list))
        sys.modules.setdefault("mmdet.utils", SimpleNamespace(OptConfigType=dict, OptMultiConfig=dict))
        layers = import_module("mmdet.models.layers.transformer.utils")
        vars(sys.modules["mmdet.models.layers"]).update(PatchEmbed=layers.PatchEmbed, PatchMerging=layers.PatchMerging)
    shape = {"embed_dims": 16, "depths": (2, 2), "num_heads": (1, 2), "strides": (4, 2), "out_indices": (0, 1)}
    return import_module(f"{package}.models.backbones.swin").SwinTransformer(**shape, window_size=4, drop_path_rate=0.4)


class CopiedAttention(nn.Module):
    """With the attribute names of the authors' class, which are what `patch` goes by."""

    def __init__(self, width, side):
        super().__init__()
        self.window_size, self.scale = (side, side), (width // 2) ** -0.5
        self.relative_position_bias_table = nn.Parameter(torch.empty((2 * side - 1) ** 2, 2))
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        offsets = places[:, None] - places + side - 1
        self.register_buffer("relative_position_index", offsets[..., 0] * (2 * side - 1) + offsets[..., 1])

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(3, 0, 1, 4, 2, 5)
        logits = q @ k.mT * self.scale + self.relative_position_bias_table[self.relative_position_index].movedim(2, 0)
        return self.proj(((logits + mask[:, None]).softmax(-1) @ v).transpose(2, 3).flatten(3))


def cut(x, side):
    return x.unfold(1, side, side).unfold(2, side, side).flatten(4).flatten(1, 2).mT


def mask_of(height, width, side, shift, value=-100.0):
    rows, columns = (torch.arange(math.ceil(length / side) * side).flip(0) < shift for length in (height, width))
    region = cut((2 * rows[:, None] + columns)[None, ..., None], side)[0]
    return torch.where(region == region.mT, 0.0, value)


class DetectionBlock(nn.Module):
    """Called as in the authors' detection backbone."""

    def __init__(self, width, shift):
        super().__init__()
        self.window_size, self.shift_size, self.H, self.W = 4, shift, None, None
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), CopiedAttention(width, 4), nn.LayerNorm(width)
        self.drop_path, self.mlp = timm.layers.DropPath(0.3), timm.layers.Mlp(width, 2 * width)

    def forward(self, x, mask_matrix):
        side, shift = self.window_size, self.shift_size
        y = F.pad(self.norm1(x).unflatten(1, (self.H, self.W)), (0, 0, 0, -self.W % side, 0, -self.H % side))
        windows = self.attn(cut(y.roll((-shift, -shift), (1, 2)), side), mask_matrix if shift else torch.zeros(1, 1, 1))
        y = windows.unflatten(2, (side, side)).unflatten(1, (y.shape[1] // side, -1)).transpose(2, 3).reshape(y.shape)
        x = x + self.drop_path(y.roll((shift, shift), (1, 2))[:, : self.H, : self.W].flatten(1, 2))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class RestorationBlock(DetectionBlock):
    """Called as in SwinIR."""

    def forward(self, x, x_size):
        self.H, self.W = x_size
        return super().forward(x, mask_of(*x_size, self.window_size, self.shift_size))


class CopiedSwin(nn.Module):
    def __init__(self, block=DetectionBlock, mask=mask_of):
        super().__init__()
        self.stem, self.blocks, self.mask = nn.Conv2d(3, 16, 4, 4), nn.ModuleList([block(16, 0), block(16, 2)]), mask

    def forward(self, x):
        x = self.stem(x)
        size, x = x.shape[2:], x.flatten(2).mT
        for block in self.blocks:
            block.H, block.W = size
            x = block(x, size if isinstance(block, RestorationBlock) else self.mask(*size, 4, 2))
        return x


MODELS = {
    "timm": lambda: from_timm("swin_tiny_patch4_window7_224"),
    "timm, oblong windows": lambda: from_timm("swin_tiny_patch4_window7_224", img_size=(24, 64)),
    "timm v2": lambda: from_timm("swinv2_tiny_window8_256"),
    "torchvision": lambda: from_torchvision([4, 3]),
    "torchvision v2": lambda: from_torchvision([4, 4], v2=True),
    "swin": lambda: from_transformers(transformers.SwinModel),
    "swin backbone": lambda: from_transformers(transformers.SwinBackbone, out_indices=[1, 2]),
    "swinv2": lambda: from_transformers(transformers.Swinv2Model),
    "donut_swin": lambda: from_transformers(transformers.DonutSwinModel),
    "maskformer_swin": lambda: from_transformers(transformers.MaskFormerSwinModel),
    "swin2sr": lambda: nn.Sequential(nn.AvgPool2d(4), from_transformers(transformers.Swin2SRModel, upsampler="")),
    "mmdet": lambda: from_openmmlab("mmdet"),
    "mmseg": lambda: from_openmmlab("mmseg"),
    "authors": lambda: from_old_timm("swin_transformer", "SwinTransformer"),
    "authors v2": lambda: from_old_timm("swin_transformer_v2", "SwinTransformerV2"),
    "copied for detection": CopiedSwin,
    "copied for restoration": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((32, 48)), CopiedSwin(RestorationBlock)),
}


def randomised(model):
    """Far from the initial weights, which make the blocks nearly the identity."""
    for name, tensor in model.named_parameters():
        nn.init.normal_(tensor, std=tensor[0].numel() ** -0.5 if tensor.ndim > 1 and "weight" in name else 0.5)
        if name.endswith("logit_scale") or (tensor.ndim == 1 and "weight" in name):
            tensor.data += 1
    model.eval()
    return model


def twins(family):
    model = randomised(MODELS[family]())
    return model, copy.deepcopy(model)


def outputs(model, x, **options):
    result = model(x, **options)
    leaves = tree_leaves(result.to_tuple() if hasattr(result, "to_tuple") else result)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def assert_same(found, expected, tolerance=1e-4):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * float(theirs.detach().abs().max()))
