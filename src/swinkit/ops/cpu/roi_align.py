"""RoIAlign on the CPU kernel, forward and backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swinkit.ops.cpu import structs
from swinkit.ops.cpu.library import Library, checked


def roi_align(library: Library, x: Tensor, regions: Tensor, side: int, scale: float, samples: int = 2) -> Tensor:
    """From a map (B, H, W, C) and regions (N, 5), as torchvision takes them, to (N, side, side, C)."""
    if x.shape[1:3].numel() == 0 or not ((regions[:, 0] >= 0) & (regions[:, 0] < len(x))).all():
        raise RuntimeError(f"The CPU kernel expected regions inside a batch of shape {tuple(x.shape)}.")
    return _RoiAlign.apply(x, regions.detach(), library, {"side": side, "scale": scale, "samples": max(samples, 0)})


class _RoiAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, regions: Tensor, library: Library, settings: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(regions)
        ctx.library, ctx.settings, ctx.shape = library, settings, x.shape
        pooled = library.empty(len(regions), settings["side"], settings["side"], x.shape[3])
        library.run(_job(x, regions, pooled, **settings))
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (regions,), grad_x = ctx.saved_tensors, ctx.library.empty(*ctx.shape).zero_()
        ctx.library.run(_job(grad_x, regions, grad, **ctx.settings, backward=True))
        return grad_x, None, None, None


def _job(x: Tensor, regions: Tensor, pooled: Tensor, **settings: Any) -> structs.Struct:
    return structs.RoiAlignJob(
        map=checked(x, *x.shape),
        **dict(zip(("batch", "height", "width", "channels"), x.shape, strict=True)),
        regions=checked(regions, len(regions), 5),
        count=len(regions),
        pooled=checked(pooled, *pooled.shape),
        **settings,
    )
