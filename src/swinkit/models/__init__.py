"""The networks and their configs. Nothing here touches files or the network."""

from typing import Any

from swinkit.models.backbones import backbone_of
from swinkit.models.backbones.base import Backbone, BackboneConfig
from swinkit.models.backbones.dinov2 import Dinov2Config
from swinkit.models.backbones.resnet import ResNetConfig
from swinkit.models.backbones.swin import SwinConfig
from swinkit.models.backbones.vit import ViTConfig
from swinkit.models.heads.base import DenseConfig, DenseNetwork
from swinkit.models.network import Network
from swinkit.models.preprocessing import Preprocessing

__all__ = [
    "Backbone",
    "BackboneConfig",
    "Config",
    "DenseConfig",
    "DenseNetwork",
    "Dinov2Config",
    "Network",
    "Preprocessing",
    "ResNetConfig",
    "SwinConfig",
    "ViTConfig",
    "backbone_of",
    "build",
]

Config = BackboneConfig | DenseConfig  # of any model


def build(config: Config) -> Any:
    """A model with fresh weights."""
    return config.build()
