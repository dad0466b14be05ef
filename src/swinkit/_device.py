"""Choosing where a model runs, and in what arithmetic."""

import os

import torch

from swinkit._errors import UsageError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, once it is known to exist; by default, or for "auto", the best one at hand."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name is None or name == "auto":
        return best
    available = ["cpu"] + [f"{best.type}:{index}" for index in range(torch.accelerator.device_count())]
    text = str(name).lower()
    if text not in available and f"{text}:0" not in available:
        raise UsageError(f"There is no device {str(name)!r} here. Choose from: {', '.join(available)}.")
    return torch.device(text)


def pick_dtype(precision: str | None) -> torch.dtype:
    if (precision or "fp32").lower() not in PRECISIONS:
        raise UsageError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    return PRECISIONS[(precision or "fp32").lower()]


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an exception of its own; the others say so in a RuntimeError."""
    text = str(error)
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in text or "out of memory" in text
    )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_memory() -> float:
    """In bytes. Infinite on Windows, where an allocation that does not fit simply fails."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
