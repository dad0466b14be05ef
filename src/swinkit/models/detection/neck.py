"""The feature pyramid (Lin et al. 2017) between a backbone and a head."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from swinkit.models.classifier import Classifier
from swinkit.models.detection.config import DetectorConfig
from swinkit.models.detection.layers import group_norm
from swinkit.models.pyramid import Pyramid


def level_of(stride: float, strides: Sequence[float]) -> int:
    """The index of the stride that is nearest by ratio: a ViT with patches of 14 has 7 where others have 8."""
    return min(range(len(strides)), key=lambda level: abs(math.log(strides[level] / stride)))


class Neck(nn.Module):
    """Takes a pyramid's maps and gives one of `config.width` channels for each of `strides`."""

    def __init__(self, pyramid: Pyramid, config: DetectorConfig) -> None:
        super().__init__()
        finest = min(config.min_stride, config.mask_stride) if config.masks else config.min_stride
        self.skipped = level_of(finest, pyramid.strides)  # how many of the finest maps go unread
        self.out_channels = width = config.width
        self.fpn = FeaturePyramidNetwork(
            list(pyramid.channels[self.skipped :]), width, norm_layer=group_norm if config.norm else None
        )
        self.extra_levels = nn.ModuleList()
        self.strides = pyramid.strides[self.skipped :]
        while self.strides[-1] * math.sqrt(2) < config.max_stride:
            self.strides += (2 * self.strides[-1],)
            self.extra_levels.append(nn.Conv2d(width, width, 3, 2, 1) if config.head == "atss" else nn.MaxPool2d(1, 2))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = list(self.fpn({str(index): x for index, x in enumerate(maps[self.skipped :])}).values())
        for halve in self.extra_levels:
            levels.append(halve(levels[-1]))
        return levels


class FPNBackbone(nn.Module):
    """What torchvision's detectors take as a backbone: it gives maps named "0", "1" and so on, finest first."""

    def __init__(self, backbone: Classifier, pyramid: Pyramid, neck: Neck) -> None:
        super().__init__()
        self.backbone, self.pyramid, self.neck = backbone, pyramid, neck
        self.out_channels, self.strides = neck.out_channels, neck.strides

    def forward(self, x: Tensor) -> OrderedDict[str, Tensor]:
        levels = self.neck(self.pyramid(self.backbone.features(x), x.shape[2:]))
        return OrderedDict((str(index), level) for index, level in enumerate(levels))
