"""Models to and from files: presets, our own format, and other libraries' layouts."""

from swinkit.weights.creating import create
from swinkit.weights.loading import load, provenance
from swinkit.weights.presets import PRESETS, is_preset, is_untrained, pretrained_backbone
from swinkit.weights.saved import save

__all__ = ["PRESETS", "create", "is_preset", "is_untrained", "load", "pretrained_backbone", "provenance", "save"]
