"""Which maps a detector makes and reads. Costs are counted from this too, so it imports no torchvision."""

import math
from collections.abc import Sequence

from swinkit.models.detection.config import DetectorConfig

BOX_SIDE = 7  # cells a side that a region is pooled to for its box
MASK_SIDE = 28  # cells a side of a mask, which is pooled at half of that


def level_of(stride: float, strides: Sequence[float]) -> int:
    """The index of the stride that is nearest by ratio: a ViT with patches of 14 has 7 where others have 8."""
    return min(range(len(strides)), key=lambda level: abs(math.log(strides[level] / stride)))


def neck_levels(config: DetectorConfig, strides: tuple[float, ...]) -> tuple[int, tuple[float, ...]]:
    """Of maps with these strides, how many of the finest go unread; and the strides of the neck's own."""
    skipped = level_of(min(config.min_stride, config.mask_stride) if config.masks else config.min_stride, strides)
    while strides[-1] * math.sqrt(2) < config.max_stride:
        strides += (2 * strides[-1],)
    return skipped, strides[skipped:]
