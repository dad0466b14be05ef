"""Images with a mask each: what a mask's values mean, and augmentation that moves both."""

from swinkit.data.layouts.masks import holds_masks

__all__ = ["holds_masks"]
