"""The feature pyramid (Lin et al. 2017) between a backbone and a head."""

from collections import OrderedDict

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from swinkit.models.backbones.base import Backbone
from swinkit.models.detection.config import DetectorConfig
from swinkit.models.detection.layers import group_norm
from swinkit.models.detection.levels import neck_levels
from swinkit.models.pyramid import Pyramid


class Neck(nn.Module):
    """Takes a pyramid's maps and gives one of `config.width` channels for each of `strides`."""

    def __init__(self, pyramid: Pyramid, config: DetectorConfig) -> None:
        super().__init__()
        self.skipped, self.strides = neck_levels(config, pyramid.strides)
        self.out_channels = width = config.width
        self.fpn = FeaturePyramidNetwork(
            list(pyramid.channels[self.skipped :]), width, norm_layer=group_norm if config.norm else None
        )
        self.extra_levels = nn.ModuleList(
            nn.Conv2d(width, width, 3, 2, 1) if config.head == "atss" else nn.MaxPool2d(1, 2)
            for stride in self.strides
            if stride > pyramid.strides[-1]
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
