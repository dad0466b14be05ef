"""CUDA: `scaled_dot_product_attention`, or the Triton kernels if SWINKIT_KERNEL asks for them.

`attention` and `steps` bring in Triton, so they are imported on first use.
"""

import functools

import torch
from torch import Tensor

from swinkit._errors import UsageError
from swinkit.ops.contract import Steps, Window
from swinkit.ops.gpu import sdpa
from swinkit.ops.selection import REQUESTED

MAX_WINDOW = 32
MAX_HEAD_BYTES = 256  # 128 channels in half precision, 64 in float32

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def window_attention(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
) -> Tensor:
    is_square = window == Window.square(window.height, window.down, window.keep_shift)
    fits = window.height <= MAX_WINDOW and qkv.shape[-1] * qkv.element_size() <= 3 * heads * MAX_HEAD_BYTES
    if not (is_square and fits and qkv.numel() > 0 and qkv.dtype in _TYPES and _uses_triton(qkv.device)):
        return sdpa.window_attention(qkv, pad, table, scale, heads, window)
    from swinkit.ops.gpu import attention

    return attention.window_attention(qkv, pad, table, scale, heads, window)


def steps_for(x: Tensor) -> Steps | None:
    if x.dtype not in _TYPES or not _uses_triton(x.device):
        return None
    from swinkit.ops.gpu.steps import TritonSteps

    return TritonSteps(window_attention)


def kernel_name() -> str:
    return "triton" if torch.cuda.is_available() and _uses_triton(torch.device("cuda")) else "sdpa"


def _uses_triton(device: torch.device) -> bool:
    if REQUESTED != "triton":  # opt-in until its tests have passed on a GPU
        return False
    if not torch.compiler.is_compiling() and (obstacle := _obstacle(device)):
        raise UsageError(f"SWINKIT_KERNEL is 'triton', but {obstacle}.")
    return True


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_properties(device).major < 8:
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a C module, and slim images have no compiler
    except Exception as error:
        return f"Triton cannot start ({error})"
    return None
