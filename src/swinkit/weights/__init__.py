"""Models to and from files: presets, our own format, and other libraries' layouts."""

from swinkit.weights.loading import create, load
from swinkit.weights.presets import PRESETS, is_preset
from swinkit.weights.saved import save

__all__ = ["PRESETS", "create", "is_preset", "load", "save"]
