"""The same networks in swinkit and in its peers, on random weights, each set up as well as it can be."""

from collections.abc import Callable
from typing import NamedTuple

import timm
import torchvision
import transformers
from torch import Tensor, nn

import swinkit

_BASE = {"embed_dim": 128, "depths": [2, 2, 18, 2], "num_heads": [4, 8, 16, 32]}


class Network(NamedTuple):
    title: str
    timm: str
    torchvision: Callable[[], nn.Module]
    transformers: Callable[..., transformers.PretrainedConfig]


NETWORKS = {
    "swin_t": Network("Swin-T", "swin_tiny_patch4_window7_224", torchvision.models.swin_t, transformers.SwinConfig),
    "swinv2_t": Network(
        "SwinV2-T",
        "swinv2_tiny_window8_256",
        torchvision.models.swin_v2_t,
        lambda **fields: transformers.Swinv2Config(window_size=8, **fields),
    ),
    "swin_b_384": Network(
        "Swin-B",
        "swin_base_patch4_window12_384",
        lambda: torchvision.models.SwinTransformer([4, 4], **_BASE, window_size=[12, 12]),
        lambda **fields: transformers.SwinConfig(**_BASE, window_size=12, **fields),
    ),
    "vit_b16": Network("ViT-B/16", "vit_base_patch16_224", torchvision.models.vit_b_16, transformers.ViTConfig),
}


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def ours(preset: str) -> nn.Module:
    """With the peers' default drop path, and without V2's zero norms, which would make its blocks trivial."""
    model = swinkit.create(preset, drop_path=0.1 if preset.startswith("swin") else 0.0)
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
    return model


def timm_model(preset: str, size: int, fused: bool = False) -> nn.Module:
    """`fused` is what TIMM_FUSED_ATTN=2 selects."""
    model = timm.create_model(NETWORKS[preset].timm, img_size=size)
    for module in model.modules():
        if fused and hasattr(module, "fused_attn"):
            module.fused_attn = True
    return model


def eager(preset: str, size: int) -> dict[str, nn.Module]:
    network = NETWORKS[preset]
    config = network.transformers(image_size=size, num_labels=1000)
    return {
        "timm": timm_model(preset, size),
        "timm, fused attention": timm_model(preset, size, fused=True),
        "torchvision": network.torchvision(),
        "transformers": _Logits(transformers.AutoModelForImageClassification.from_config(config)),
    }
