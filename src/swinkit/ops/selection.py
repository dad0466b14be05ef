"""When a kernel may stand in for the reference."""

import os

import torch
from torch.autograd import forward_ad

from swinkit._errors import UsageError

_CPU_BUILDS = ("portable", "neon_dot", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")
_NAMES = ("auto", "reference", *_CPU_BUILDS, "sdpa", "triton")

REQUESTED = os.environ.get("SWINKIT_KERNEL", "").strip().lower() or "auto"
if REQUESTED not in _NAMES:
    raise UsageError(f"SWINKIT_KERNEL is {REQUESTED!r}; it must be one of {', '.join(_NAMES)}.")


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # torch 2.11 takes `is_exporting()` for true under plain torch.compile too


def needs_standard_ops() -> bool:
    """Whether something that knows only torch's own operators is recording or transforming this call."""
    if torch.compiler.is_compiling():
        return is_exporting()
    return (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()  # vmap, torch.func.grad
        or torch._C._len_torch_dispatch_stack() > 0  # operation counters, fake tensors
        or forward_ad._current_level >= 0
    )
