"""The networks and their configs. Nothing here touches files or the network."""

from typing import overload

from torch import nn

from swinkit.models.classifier import Classifier
from swinkit.models.config import Config, SwinConfig, ViTConfig
from swinkit.models.network import DenseConfig, DenseNetwork, Network
from swinkit.models.preprocessing import Preprocessing
from swinkit.models.swin import Swin
from swinkit.models.vit import ViT

__all__ = [
    "Classifier",
    "Config",
    "DenseConfig",
    "DenseNetwork",
    "Network",
    "Preprocessing",
    "Swin",
    "SwinConfig",
    "ViT",
    "ViTConfig",
    "backbone_of",
    "build",
]


@overload
def build(config: Config) -> Classifier: ...
@overload
def build(config: DenseConfig) -> DenseNetwork: ...
def build(config: Config | DenseConfig) -> Network:
    """A model with fresh weights."""
    if not isinstance(config, DenseConfig):
        return Swin(config) if isinstance(config, SwinConfig) else ViT(config)
    # The heads build their backbones through this function, and a detector imports much of torchvision.
    from swinkit.models.detection import DetectorConfig, build_detector
    from swinkit.models.upernet import UperNet, UperNetConfig

    if isinstance(config, UperNetConfig):
        return UperNet(config)
    assert isinstance(config, DetectorConfig)
    return build_detector(config)


def backbone_of(model: nn.Module) -> Classifier:
    """The Swin or ViT that a model is or holds."""
    return next(module for module in model.modules() if isinstance(module, Classifier))
