"""Faster, Mask and Cascade R-CNN, and ATSS. Only building one imports torchvision."""

from typing import TYPE_CHECKING

from swinkit.models.detection.config import DetectorConfig, light_config, paper_config

if TYPE_CHECKING:
    from swinkit.models.detection.detector import Detector

__all__ = ["DetectorConfig", "build_detector", "light_config", "paper_config"]


def build_detector(config: DetectorConfig) -> "Detector":
    """A detector with fresh weights."""
    from swinkit.models.detection.detector import Detector

    return Detector(config)
