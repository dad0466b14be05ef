# mypy: allow-untyped-defs, allow-incomplete-defs
"""The MLP and its residual sum, in half precision.

The hidden layer is half of all that a block would keep for the backward pass. Computing it again there takes no longer
than writing it and reading it back, so it is not kept.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.ops.autograd import gradients_by_reference
from swinkit.ops.contract import Linear
from swinkit.ops.gpu import mlp_kernels as kernels
from swinkit.ops.gpu.common import ceil_div, contiguous, needs_gradient, power_of_two
from swinkit.ops.gpu.residual import branch_gradient
from swinkit.ops.reference import add_branch

NARROW = 192  # the widest MLP whose two layers are one kernel


def mlp(x: Tensor, fc1: Linear, fc2: Linear, stream: Tensor | None = None, keep: Tensor | None = None) -> Tensor:
    """stream + keep * fc2(gelu(fc1(x))), with the products in the type of `x`."""
    tensors: list[Any] = [contiguous(tensor) for tensor in (x, *fc1, *fc2, stream, keep)]
    if x.dtype == torch.float32 or any(size % 16 for size in fc1.weight.shape):  # the kernels need aligned rows
        return _plain(*tensors)
    if needs_gradient(*tensors):
        return _Mlp.apply(*tensors)
    x, first, first_bias, second, *rest = tensors
    return _forward(x, first.to(x.dtype), first_bias, second.to(x.dtype), *rest)


def _plain(x, first, first_bias, second, bias, stream, keep):
    first, first_bias, second, bias = (w if w is None else w.to(x.dtype) for w in (first, first_bias, second, bias))
    branch = F.linear(F.gelu(F.linear(x, first, first_bias)), second, bias)
    return branch if stream is None else add_branch(stream, branch, keep)


def _tiling(job: str, width: int, count: int) -> dict[str, int]:
    depth = 64 if width % 64 == 0 else 32
    if job == "both":
        return {"ROWS": 128, "COLUMNS": 32, "num_warps": 8, "num_stages": 2}
    if job == "gradient":
        return {"ROWS": 128, "COLUMNS": 64, "DEPTH": 32, "num_warps": 8, "num_stages": 3}
    return {"ROWS": 128, "COLUMNS": 128, "DEPTH": depth, "num_warps": 8, "num_stages": 3, "maxnreg": 128}


def _forward(x, first, first_bias, second, bias, stream, keep):
    (hidden, width), count = first.shape, x.numel() // x.shape[-1]
    out = torch.empty_like(x, dtype=x.dtype if stream is None else torch.promote_types(stream.dtype, x.dtype))
    with torch.cuda.device_of(x):
        if width <= NARROW:
            tiling, low = _tiling("both", width, count), max(16, power_of_two(width) // 2)
            kernels.both_layers[(ceil_div(count, tiling["ROWS"]),)](
                x, first, first_bias, second, bias, stream, keep, out, count, count // len(x),
                width, hidden, low, power_of_two(max(16, width - low)), **tiling,
            )  # fmt: skip
        else:
            activated = x.new_empty((*x.shape[:-1], hidden))
            _linear(x, first, first_bias, None, None, activated, "first")
            _linear(activated, second, bias, stream, keep, out, "second")
    return out


def _linear(x, weight, bias, stream, keep, out, job):
    (outputs, inputs), count = weight.shape, x.numel() // x.shape[-1]
    tiling = _tiling(job, inputs, count)
    programs = ceil_div(count, tiling["ROWS"]) * ceil_div(outputs, tiling["COLUMNS"])
    kernels.linear[(programs,)](
        x, weight, bias, stream, keep, out, count, count // len(x), inputs, outputs, job == "first", **tiling
    )


def _hidden_gradient(x, first, first_bias, second, grad):
    (hidden, width), count = first.shape, len(x)
    tiling = _tiling("gradient", width, count)
    strips = ceil_div(count, tiling["ROWS"])
    activated, d_hidden = x.new_empty((count, hidden)), x.new_empty((count, hidden))
    sums = x.new_empty((strips, hidden), dtype=torch.float32)
    with torch.cuda.device_of(x):
        kernels.hidden_gradient[(strips * ceil_div(hidden, tiling["COLUMNS"]),)](
            x, first, first_bias, second, grad, activated, d_hidden, sums, count, width, hidden, **tiling
        )
    return activated, d_hidden, sums


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x, first, first_bias, second, bias, stream, keep):
        rounded = first.to(x.dtype), second.to(x.dtype)
        ctx.save_for_backward(x, first, first_bias, second, bias, keep, *rounded)
        return _forward(x, rounded[0], first_bias, rounded[1], bias, stream, keep)

    @staticmethod
    def backward(ctx: Any, grad):
        *inputs, keep, first, second = ctx.saved_tensors
        x, needs = inputs[0], ctx.needs_input_grad
        d_stream = grad if needs[5] else None
        if torch.is_grad_enabled():
            d_branch = grad if keep is None else grad * keep.view(-1, *[1] * (x.ndim - 1))
            gradients = gradients_by_reference(_plain, (*inputs, None, None), (*needs[:5], False, False), d_branch)
            return *gradients[:5], d_stream, None
        d_branch, d_bias = branch_gradient(grad.contiguous(), keep, x.dtype)
        rows, d_branch = x.flatten(0, -2), d_branch.flatten(0, -2)
        activated, d_hidden, sums = _hidden_gradient(rows, first, inputs[2], second, d_branch)
        return (
            (d_hidden @ first).view(x.shape) if needs[0] else None,
            d_hidden.T @ rows if needs[1] else None,
            sums.sum(0) if needs[2] else None,
            d_branch.T @ activated if needs[3] else None,
            d_bias if needs[4] else None,
            d_stream,
            None,
        )
