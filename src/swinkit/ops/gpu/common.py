"""What the GPU steps share on the host."""

import functools

import torch
from torch import Tensor


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter, on the CPU, counts as one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def product_type(x: Tensor) -> torch.dtype:
    """The type that a linear layer would give for this input."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd would record a step with these inputs."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
