"""Resizing and pooling of maps, and a convolution that skips the upsampling before it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.ops.selection import is_exporting


def upsample(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(size), mode="bilinear")


def upsample_by_products(x: Tensor, size: Sequence[int]) -> Tensor:
    """`upsample` in fp32, with contiguous channels. A CPU takes its gradient several times faster in this form."""
    down, across = (_linear_weights(old, new, x.device) for old, new in zip(x.shape[2:], size, strict=True))
    with torch.autocast(x.device.type, enabled=False):
        return down.T @ x.float().contiguous() @ across


def _linear_weights(old: int, new: int, device: torch.device) -> Tensor:
    """(old, new): the weight of each old cell in each new one."""
    return F.interpolate(torch.eye(old, dtype=torch.float32, device=device)[None], new, mode="linear")[0]


def resize_grid(grid: Tensor, size: tuple[int, int], antialias: bool = False) -> Tensor:
    """Positions or biases (H, W, C), resized bicubically."""
    if not is_exporting() and grid.shape[:2] == size:
        return grid
    # As two products, because interpolate's own backward pass neither compiles with antialiasing nor repeats on CUDA.
    exact = torch.promote_types(grid.dtype, torch.float32)
    weights = _cubic_weights if is_exporting() else _interpolated_weights
    down, across = (
        weights(torch.eye(old, dtype=exact, device=grid.device), new, antialias)
        for old, new in zip(grid.shape[:2], size, strict=True)
    )
    return (across @ (down @ grid.flatten(1).to(exact)).unflatten(1, grid.shape[1:])).to(grid.dtype)


def _interpolated_weights(eye: Tensor, new: int, antialias: bool) -> Tensor:
    """(new, old): the weight of each old cell in each new one."""
    return F.interpolate(eye[None, None], (new, len(eye)), mode="bicubic", antialias=antialias)[0, 0]


def _cubic_weights(eye: Tensor, new: int, antialias: bool) -> Tensor:
    """The same from Keys' cubic formula, since ONNX runtimes differ in bicubic resizing and antialiasing."""
    old, a, beyond = len(eye), -0.5 if antialias else -0.75, 0 if antialias else 2
    cells, step = torch.arange(-beyond, old + beyond, device=eye.device), old / eye.new_full((), new)
    x = ((torch.arange(new, device=eye.device)[:, None] + 0.5) * step - 0.5 - cells).abs()
    x = (x / step.clamp(min=1) if antialias else x).clamp(max=2)
    weights = torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)
    return weights / weights.sum(1, keepdim=True) @ eye[cells.clamp(0, old - 1)]  # cells past the edge repeat it


def average_pool(x: Tensor, bins: int) -> Tensor:
    """`adaptive_avg_pool2d`, as two products, which export for any size."""
    if x.is_meta:  # where multiply-adds are counted, and pooling has none
        return x.new_empty(*x.shape[:2], bins, bins)
    down, across = (_bin_means(side, bins, x) for side in x.shape[2:])
    rows = down @ x.permute(0, 2, 3, 1).flatten(2)  # (B, bins, W * C)
    return (across @ rows.unflatten(2, (x.shape[3], x.shape[1]))).permute(0, 3, 1, 2)


def _bin_means(side: int, bins: int, like: Tensor) -> Tensor:
    """(bins, side): each bin averages every cell that it touches."""
    cell, index = torch.arange(side, device=like.device), torch.arange(bins, device=like.device)[:, None]
    inside = (((cell + 1) * bins > index * side) & (cell * bins < (index + 1) * side)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)


def convolve_upsampled(maps: Sequence[Tensor], weight: Tensor) -> Tensor:
    """A padded 3 x 3 convolution over the maps, upsampled to the first one's size and joined.

    Upsampling treats each channel alike, so it commutes with mixing channels. Each of the kernel's nine taps therefore
    mixes a coarse map at its own size. The nine results are then upsampled, shifted and summed, one axis at a time.
    """
    first, *others = maps
    batch, _, height, width = first.shape
    kernels = weight.split([x.shape[1] for x in maps], 1)
    out = F.conv2d(first, kernels[0], padding=1)
    for x, kernel in zip(others, kernels[1:], strict=True):
        rows, columns = x.shape[2:]
        cells = x.permute(2, 0, 3, 1).flatten(0, 2)  # (rows * B * columns, C)
        taps = cells.expand(3, -1, -1) @ kernel.permute(2, 3, 0, 1).flatten(1, 2).mT  # (dy, cells, dx * C)
        wide = _upsample_taps(taps.view(3 * rows * batch, 3 * columns, 1, -1), width, taps_first=False)
        full = _upsample_taps(wide.view(1, 3 * rows, batch * width, -1), height, taps_first=True)
        out += full.view(height, batch, width, -1).permute(1, 3, 0, 2)
    return out


def _upsample_taps(x: Tensor, new: int, taps_first: bool) -> Tensor:
    """Axis 1 holds three taps of each old cell. Upsample each tap, shift it by -1, 0 or 1, and add them up."""
    old = x.shape[1] // 3
    shifted = F.pad(_linear_weights(old, new, x.device), (1, 1)).unfold(1, new, 1)  # (old, 3, new)
    matrix = (shifted.transpose(0, 1) if taps_first else shifted).flatten(0, 1).T
    return _SparseProduct.apply(x, matrix.to(x.dtype), min(6, 3 * old), min(2 * new // old + 2, new))


class _SparseProduct(torch.autograd.Function):
    """`matrix` times axis 1 of a 4-D `x`. It has at most `in_row` positive entries a row, and `in_column` a column."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, in_row: int, in_column: int) -> Tensor:
        ctx.transposed = matrix.T, in_column, in_row
        weights, columns = matrix.topk(in_row)
        vectors = x.flatten(0, 2)
        index = torch.arange(len(vectors), device=x.device).view(x.shape[:3])[:, columns].transpose(2, 3)
        weights = weights[:, None].expand_as(index).flatten(0, 2)
        sums = F.embedding_bag(index.flatten(0, 2), vectors.contiguous(), mode="sum", per_sample_weights=weights)
        return sums.view(*index.shape[:3], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _SparseProduct.apply(grad, *ctx.transposed), None, None, None
