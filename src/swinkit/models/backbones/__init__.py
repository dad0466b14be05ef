"""The backbones. Each file has a config and a module that follow `base.py`."""

from torch import nn

from swinkit.models.backbones.base import Backbone, BackboneConfig
from swinkit.models.backbones.dinov2 import Dinov2Config
from swinkit.models.backbones.resnet import ResNetConfig
from swinkit.models.backbones.swin import SwinConfig
from swinkit.models.backbones.vit import ViTConfig

BACKBONES: dict[str, type[BackboneConfig]] = {
    config.kind: config for config in (SwinConfig, ViTConfig, Dinov2Config, ResNetConfig)
}


def backbone_of(model: nn.Module) -> Backbone:
    """The backbone that a model is or holds, through any wrapper."""
    return next(module for module in model.modules() if isinstance(module, Backbone))
