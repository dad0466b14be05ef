"""Maps at several scales from any backbone: its own, or its one map resampled (ViTDet, Li et al. 2022)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinkit.models.backbones.base import BackboneConfig


class Pyramid(nn.Module):
    """Takes a backbone's `features` and the image's size. Each map it gives has ceil(side / stride) cells a side."""

    channels: tuple[int, ...]
    strides: tuple[float, ...]  # not whole for a ViT whose patch is no multiple of 4

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.resamples, self.patch_size = not config.is_hierarchical, config.feature_strides[0]
        self.channels, self.strides = config.feature_channels, config.feature_strides
        if not self.resamples:
            return
        (width,) = config.feature_channels
        half, quarter = -(-width // 2), -(-width // 4)
        self.channels = (quarter, half, width, width)
        self.strides = tuple(self.patch_size * factor for factor in (0.25, 0.5, 1, 2))
        self.up2 = nn.ConvTranspose2d(width, half, 2, 2)
        self.up4 = nn.Sequential(
            nn.ConvTranspose2d(width, half, 2, 2), ChannelNorm(half), nn.GELU(), nn.ConvTranspose2d(half, quarter, 2, 2)
        )

    def forward(self, maps: list[Tensor], size: Sequence[int]) -> list[Tensor]:
        if not self.resamples:
            return maps
        x = maps[0].contiguous(memory_format=torch.channels_last)
        halved = F.max_pool2d(F.pad(x, (0, 1, 0, 1), mode="replicate"), 2)  # an odd side rounds up
        return [self._crop_padding(self.up4(x), 4, size), self._crop_padding(self.up2(x), 2, size), x, halved]

    def upsamplers(self) -> list[nn.Module]:
        """The layers that make the finest maps, finest first."""
        return [self.up4, self.up2] if self.resamples else []

    def _crop_padding(self, x: Tensor, factor: int, size: Sequence[int]) -> Tensor:
        """Drop the cells that lie wholly in the padding to whole patches."""
        rows, columns = ((side * factor + self.patch_size - 1) // self.patch_size for side in size)
        return F.pad(x, (0, columns - x.shape[3], 0, rows - x.shape[2]))


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of an NCHW map."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
