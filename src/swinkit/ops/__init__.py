"""Window attention and the fused steps: one contract, with the reference, CPU and GPU versions behind it."""

import torch
from torch import Tensor

from swinkit.ops import cpu, gpu, reference
from swinkit.ops.contract import Block, LayerScales, Linear, Norm, Steps, Window
from swinkit.ops.cpu.roi_align import roi_align as cpu_roi_align
from swinkit.ops.selection import REQUESTED, needs_standard_ops

__all__ = [
    "Block",
    "LayerScales",
    "Linear",
    "Norm",
    "Steps",
    "Window",
    "kernel_name",
    "roi_align",
    "steps_for",
    "window_attention",
]


def window_attention(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
) -> Tensor:
    """`reference.window_attention`, by the fastest implementation that takes these tensors."""
    if REQUESTED != "reference" and not needs_standard_ops():
        if qkv.is_cuda:
            return gpu.window_attention(qkv, pad, table, scale, heads, window)
        if cpu.takes_attention(qkv):
            return cpu.window_attention(qkv, pad, table, scale, heads, window)
    return reference.window_attention(qkv, pad, table, scale, heads, window)


def roi_align(x: Tensor, regions: Tensor, side: int, scale: float, samples: int = 2) -> Tensor:
    """RoIAlign, from an NCHW map and regions (N, 5) to fp32 (N, side, side, C).

    `samples` is the number along each side of a bin. With 0, there is one for each cell that the side spans.
    """
    traced = torch.compiler.is_compiling() or needs_standard_ops()
    if x.is_cpu and not traced and (kernel := cpu.active_kernel()):
        return cpu_roi_align(kernel, x.float().permute(0, 2, 3, 1), regions.float(), side, scale, samples)
    import torchvision  # slow to import, and only detectors need it

    return torchvision.ops.roi_align(x.float(), regions, side, scale, samples, aligned=True).permute(0, 2, 3, 1)


def steps_for(x: Tensor) -> Steps | None:
    """The fused steps for this tensor's device and type, if there are any."""
    if REQUESTED == "reference" or x.numel() == 0:
        return None
    return gpu.steps_for(x) if x.is_cuda else cpu.steps_for(x)


def kernel_name(device: torch.device) -> str:
    """What computes window attention on this device."""
    if REQUESTED == "reference" or device.type not in ("cpu", "cuda"):
        return "reference"
    return gpu.kernel_name() if device.type == "cuda" else cpu.kernel_name()
