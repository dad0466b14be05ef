"""The CPU kernel: which build runs, and window attention as a torch operator."""

from typing import Any

import torch
from torch import Tensor

from swinkit._errors import UsageError
from swinkit.ops import reference
from swinkit.ops.autograd import gradients_by_reference
from swinkit.ops.contract import Steps, Window
from swinkit.ops.cpu.builds import BUILDS, lacks_bf16, runnable
from swinkit.ops.cpu.kernel import Kernel
from swinkit.ops.cpu.steps import AutocastSteps, CpuSteps
from swinkit.ops.selection import REQUESTED


def _open() -> Kernel | None:
    builds = runnable()
    if REQUESTED not in BUILDS:
        return Kernel(*next(iter(builds.items()))) if builds else None
    if REQUESTED not in builds:
        raise UsageError(f"SWINKIT_KERNEL is {REQUESTED!r}, but this machine has {', '.join([*builds, 'reference'])}.")
    return Kernel(REQUESTED, builds[REQUESTED])


def active_kernel() -> Kernel | None:
    return None if REQUESTED == "reference" else _KERNEL


def kernel_name() -> str:
    return _KERNEL.name if _KERNEL else "reference"


def takes_attention(qkv: Tensor) -> bool:
    return _KERNEL is not None and qkv.is_cpu and qkv.dtype in (torch.float32, torch.bfloat16, torch.float16)


def steps_for(x: Tensor) -> Steps | None:
    if torch.compiler.is_compiling() or not x.is_cpu:
        return None
    if not torch.is_autocast_enabled("cpu"):
        return _STEPS if x.dtype == torch.float32 else None
    is_bf16 = torch.get_autocast_dtype("cpu") == torch.bfloat16 and x.dtype in (torch.float32, torch.bfloat16)
    return _AUTOCAST_STEPS if is_bf16 else None


def window_attention(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
) -> Tensor:
    operands = (None if tensor is None else tensor.float() for tensor in (qkv, pad, table, scale))
    return torch.ops.swinkit.window_attention(*operands, heads, *window).to(qkv.dtype)


def _attention_in_step(*arguments: Any) -> Tensor:
    """The operator without its autograd layer, which a fused step has no use for."""
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.swinkit.window_attention.default(*arguments[:-1], *arguments[-1])


def _fused_steps(kernel: Kernel | None) -> tuple[Steps | None, Steps | None]:
    """For fp32, and for autocast to bf16. Where torch's own matrix products are faster, only attention is replaced."""
    if kernel is None or "fp32" not in (precisions := BUILDS[kernel.name].instructions):
        return None, None
    dtype = torch.bfloat16 if "bf16" in precisions else torch.float32  # fp32 is faster than emulated bf16
    autocast = None if lacks_bf16(kernel.name) else AutocastSteps(CpuSteps(kernel, _attention_in_step, dtype))
    return CpuSteps(kernel, _attention_in_step), autocast


_KERNEL = _open()
_STEPS, _AUTOCAST_STEPS = _fused_steps(_KERNEL)

_WINDOW = "int height, int width, int down, int right, bool keep_shift, bool shift_first, float mask"
_OPERANDS = f"Tensor qkv, Tensor? pad, Tensor? table, Tensor? scale, int heads, {_WINDOW}"
_LIBRARY = torch.library.Library("swinkit", "FRAGMENT")
_LIBRARY.define(f"window_attention({_OPERANDS}) -> Tensor")
_LIBRARY.define(f"window_attention_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor, Tensor, Tensor)")


def _unpack(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return *arguments[:5], Window(*arguments[5:])


def _forward(*arguments: Any) -> Tensor:
    assert _KERNEL is not None
    return _KERNEL.attention(*_unpack(arguments))


def _backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    assert _KERNEL is not None
    return tuple(_KERNEL.attention_backward(grad.clone(memory_format=torch.contiguous_format), *_unpack(arguments)))


@torch.library.register_fake("swinkit::window_attention", lib=_LIBRARY)
def _forward_shape(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)


@torch.library.register_fake("swinkit::window_attention_backward", lib=_LIBRARY)
def _backward_shapes(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    qkv, _, _, _, heads, window = _unpack(arguments)
    return tuple(map(qkv.new_empty, (qkv.shape, qkv.shape[3:], (window.table_rows, heads), (heads,))))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments, needed = (*ctx.saved_tensors, *ctx.settings), ctx.needs_input_grad
    if torch.is_grad_enabled():
        return tuple(
            gradients_by_reference(lambda *a: reference.window_attention(*_unpack(a)), arguments, needed, grad)
        )
    grads = (*torch.ops.swinkit.window_attention_backward(grad, *arguments), *[None] * len(ctx.settings))
    return tuple(grad if need else None for grad, need in zip(grads, needed, strict=True))


_LIBRARY.impl("window_attention", _forward, "CPU")
_LIBRARY.impl("window_attention_backward", _backward, "CPU")
torch.library.register_autograd("swinkit::window_attention", _differentiate, setup_context=_remember, lib=_LIBRARY)
