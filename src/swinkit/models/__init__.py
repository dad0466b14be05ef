"""The networks and their configs. Nothing here touches files or the network."""

from swinkit.models.classifier import Classifier
from swinkit.models.config import Config, SwinConfig, ViTConfig
from swinkit.models.preprocessing import Preprocessing
from swinkit.models.swin import Swin
from swinkit.models.vit import ViT

__all__ = ["Classifier", "Config", "Preprocessing", "Swin", "SwinConfig", "ViT", "ViTConfig", "build"]


def build(config: Config) -> Classifier:
    """A model with fresh weights."""
    return Swin(config) if isinstance(config, SwinConfig) else ViT(config)
