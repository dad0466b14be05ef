"""The feature pyramid (Lin et al. 2017) between a backbone and a head."""

import math
from collections import OrderedDict

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from swinkit.models.backbones.base import Backbone
from swinkit.models.heads.detection.boxes import level_of
from swinkit.models.heads.layers import group_norm
from swinkit.models.heads.pyramid import Pyramid


class Neck(nn.Module):
    """Takes a pyramid's maps and gives one of `width` channels for each of `strides`, which cover `stride_range`."""

    def __init__(self, pyramid: Pyramid, width: int, stride_range: tuple[int, int]) -> None:
        super().__init__()
        finest, coarsest = stride_range
        self.skipped = level_of(finest, pyramid.strides)  # how many of the pyramid's finest maps go unused
        self.out_channels, self.strides = width, pyramid.strides[self.skipped :]
        self.in_channels = pyramid.channels[self.skipped :]
        while self.strides[-1] * math.sqrt(2) < coarsest:  # until one is the nearest by ratio
            self.strides += (2 * self.strides[-1],)


class FPN(Neck):
    def __init__(
        self, pyramid: Pyramid, width: int, norm: bool, stride_range: tuple[int, int], learn_extra: bool
    ) -> None:
        super().__init__(pyramid, width, stride_range)
        self.fpn = FeaturePyramidNetwork(list(self.in_channels), width, norm_layer=group_norm if norm else None)
        self.extra_levels = nn.ModuleList(
            nn.Conv2d(width, width, 3, 2, 1) if learn_extra else nn.MaxPool2d(1, 2)
            for _ in self.strides[len(self.in_channels) :]
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        levels = list(self.fpn({str(index): x for index, x in enumerate(maps[self.skipped :])}).values())
        for halve in self.extra_levels:
            levels.append(halve(levels[-1]))
        return levels


class FPNBackbone(nn.Module):
    """What torchvision's detectors take as a backbone: it gives maps named "0", "1" and so on, finest first."""

    def __init__(self, backbone: Backbone, pyramid: Pyramid, neck: Neck) -> None:
        super().__init__()
        self.backbone, self.pyramid, self.neck = backbone, pyramid, neck
        self.out_channels, self.strides = neck.out_channels, neck.strides

    def forward(self, x: Tensor) -> OrderedDict[str, Tensor]:
        levels = self.neck(self.pyramid(self.backbone.features(x), x.shape[2:]))
        return OrderedDict((str(index), level) for index, level in enumerate(levels))
