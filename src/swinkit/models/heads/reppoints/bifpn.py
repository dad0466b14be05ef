"""BiFPN (Tan et al. 2020): a feature pyramid that mixes its levels downward and then upward, by learned weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinkit.models.heads.detection.neck import Neck
from swinkit.models.heads.layers import group_norm
from swinkit.models.heads.pyramid import Pyramid


class BiFPN(Neck):
    def __init__(self, pyramid: Pyramid, width: int, stride_range: tuple[int, int], passes: int) -> None:
        super().__init__(pyramid, width, stride_range)
        extra = self.in_channels[-1:] * (len(self.strides) - len(self.in_channels))
        self.laterals = nn.ModuleList(conv_norm(channels, width, 1) for channels in self.in_channels + extra)
        self.passes = nn.Sequential(*(_Pass(width, len(self.strides)) for _ in range(passes)))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = maps[self.skipped :]
        while len(maps) < len(self.strides):
            maps.append(_halve(maps[-1]))
        return self.passes([lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)])


class _Pass(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.top_down = nn.ModuleList(_Fusion(width, 2) for _ in range(count - 1))
        self.bottom_up = nn.ModuleList(_Fusion(width, 2 if level == count - 1 else 3) for level in range(1, count))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        levels, top = list(inputs), len(inputs) - 1
        for level in reversed(range(top)):
            coarser = F.interpolate(levels[level + 1], levels[level].shape[2:])
            levels[level] = self.top_down[level](inputs[level], coarser)
        for level in range(1, top + 1):
            shortcut = [inputs[level]] if level < top else []  # the way down left the top level as it was
            levels[level] = self.bottom_up[level - 1](_halve(levels[level - 1]), levels[level], *shortcut)
        return levels


class _Fusion(nn.Module):
    """A weighted mean of maps, then swish and a convolution."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.ones(count))
        self.conv = conv_norm(width, width, 3)

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        shares = self.shares.relu()
        shares = shares / (shares.sum() + 1e-4)
        x = shares[0] * first
        for index, other in enumerate(others, 1):
            x = x + shares[index] * other
        return self.conv(F.silu(x))


def conv_norm(inputs: int, outputs: int, side: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False)
    nn.init.xavier_uniform_(conv.weight)
    return nn.Sequential(conv, group_norm(outputs))


def _halve(x: Tensor) -> Tensor:
    return F.max_pool2d(x, 3, 2, 1)
