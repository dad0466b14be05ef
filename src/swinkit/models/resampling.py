"""Pooling and upsampling of NCHW maps, and a convolution that skips the upsampling before it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(size), mode="bilinear")


def average_pool(x: Tensor, bins: int) -> Tensor:
    """`adaptive_avg_pool2d`, as two products, which export for any size."""
    down, across = (_bin_means(side, bins, x) for side in x.shape[2:])
    rows = down @ x.permute(0, 2, 3, 1).flatten(2)  # (B, bins, W * C)
    return (across @ rows.unflatten(2, (x.shape[3], x.shape[1]))).permute(0, 3, 1, 2)


def _bin_means(side: int, bins: int, like: Tensor) -> Tensor:
    """(bins, side): each bin averages every cell that it touches."""
    cell, index = torch.arange(side, device=like.device), torch.arange(bins, device=like.device)[:, None]
    inside = (((cell + 1) * bins > index * side) & (cell * bins < (index + 1) * side)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)


def convolve_upsampled(maps: Sequence[Tensor], weight: Tensor) -> Tensor:
    """A padded 3 x 3 convolution over the maps, upsampled to the first one's size and joined."""
    first, *others = maps
    batch, _, height, width = first.shape
    weights = weight.split([x.shape[1] for x in maps], 1)
    out = F.conv2d(first, weights[0], padding=1)
    for x, part in zip(others, weights[1:], strict=True):
        rows, columns = x.shape[2:]
        taps = x.permute(0, 2, 3, 1).flatten(0, 2) @ part.permute(2, 3, 0, 1).flatten(0, 2).T
        taps = taps.view(batch, rows, columns, 3, 3, -1).transpose(2, 3).reshape(batch * rows * 3, columns * 3, -1)
        wide = _shifted(columns, width, x) @ taps
        full = _shifted(rows, height, x) @ wide.view(batch, rows * 3, -1)
        out = out + full.view(batch, height, width, -1).permute(0, 3, 1, 2)
    return out


def _shifted(old: int, new: int, like: Tensor) -> Tensor:
    matrix = F.interpolate(torch.eye(old, device=like.device)[None], new, mode="linear")[0].T
    return F.pad(matrix, (0, 0, 1, 1)).unfold(0, 3, 1).flatten(1).to(like.dtype)
