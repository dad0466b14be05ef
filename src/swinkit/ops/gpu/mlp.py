# mypy: allow-untyped-defs, allow-incomplete-defs
"""The MLP in half precision, with GELU and its gradient applied to each tile of a product before it is stored."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from swinkit.ops.autograd import gradients_by_reference
from swinkit.ops.contract import Linear
from swinkit.ops.gpu.common import ceil_div, needs_gradient


@triton.jit
def _normal_cdf(x):
    """Within 1e-6, with one exponential and no branch: a minimax polynomial for the tail's logarithm."""
    t = tl.abs(x)
    slope = -1.1510701 + t * (-0.45936866 + t * (-0.052387323 + t * (7.3002534e-3 - t * 5.0279076e-4)))
    tail = tl.exp2(t * slope - 1)
    return tl.where(x > 0, 1 - tail, tail)


@triton.jit(do_not_specialize=["count"])
def _kernel(
    x, weight, bias, hidden, out, sums, count,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Forward, hidden = x weightᵀ + bias and out = gelu(hidden). BACKWARD, out = (x weight) gelu'(hidden).

    `sums` takes the column sums of each tile of `out`.
    """
    TILES: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    strip = (tl.program_id(0) // TILES).to(tl.int64)
    rows, columns = tl.arange(0, ROWS), tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    has_row, has_column = (rows < count - strip * ROWS)[:, None], columns < HIDDEN
    at, inside = strip * ROWS * HIDDEN + (rows[:, None] * HIDDEN + columns), has_row & has_column
    x += strip * ROWS * WIDTH
    if BACKWARD:
        before = tl.load(hidden + at, inside, 0.0)
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(x + rows[:, None] * WIDTH + inner, has_row & (inner < WIDTH), 0.0)
        entries = inner[:, None] * HIDDEN + columns if BACKWARD else inner[:, None] + columns * WIDTH
        product = tl.dot(left, tl.load(weight + entries, (inner < WIDTH)[:, None] & has_column, 0.0), product)
    if BACKWARD:
        h = before.to(tl.float32)
        product *= _normal_cdf(h) + h * 0.3989422804 * tl.exp2(h * h * -0.7213475204)
        tl.store(out + at, product, inside)
        tl.store(sums + strip * HIDDEN + columns, tl.sum(product, 0), has_column)
    else:
        if bias is not None:
            product += tl.load(bias + columns, has_column, 0.0).to(tl.float32)
        if hidden is not None:
            tl.store(hidden + at, product, inside)
        tl.store(out + at, product * _normal_cdf(product), inside)


def mlp(x: Tensor, fc1: Linear, fc2_weight: Tensor) -> Tensor:
    """fc2(gelu(fc1(x))) without fc2's bias, in the type of `x`."""
    if x.dtype == torch.float32 or any(
        size % 16 for size in fc2_weight.shape
    ):  # the kernel needs 16-bit types and aligned rows
        return _plain(x, *fc1, fc2_weight)
    first, second = fc1.weight.to(x.dtype), fc2_weight.to(x.dtype)
    training = needs_gradient(x, first, fc1.bias, second)
    run = _forward_op if training or torch.compiler.is_compiling() else _forward
    return run(x, first, fc1.bias, second, training)[0]


def _plain(x: Tensor, first: Tensor, bias: Tensor | None, second: Tensor) -> Tensor:
    return F.linear(F.gelu(F.linear(x, first, None if bias is None else bias.to(x.dtype))), second)


def _tiling(width: int) -> dict[str, int]:
    """128 registers let two programs share a multiprocessor, so that one multiplies while the other does GELU."""
    depth = 64 if width % 64 == 0 else 32
    return {"ROWS": 128, "COLUMNS": 128, "DEPTH": depth, "num_warps": 8, "num_stages": 3, "maxnreg": 128}


def _product(x, weight, bias, hidden, backward=False):
    width, columns = weight.shape if backward else weight.shape[::-1]
    count, tiling = x.numel() // width, _tiling(width)
    strips = ceil_div(count, tiling["ROWS"])
    out = x.new_empty((*x.shape[:-1], columns))
    sums = x.new_empty((strips, columns), dtype=torch.float32) if backward else None
    with torch.cuda.device_of(x):
        _kernel[(strips * ceil_div(columns, tiling["COLUMNS"]),)](
            x.contiguous(), weight.contiguous(), bias if bias is None else bias.contiguous(), hidden, out, sums,
            count, width, columns, backward, **tiling,
        )  # fmt: skip
    return out, sums


def _forward(
    x: Tensor, first: Tensor, bias: Tensor | None, second: Tensor, training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The result and, in training, the hidden layer before and after GELU."""
    hidden = x.new_empty((*x.shape[:-1], first.shape[0] if training else 0))
    activated = _product(x, first, bias, hidden if training else None)[0]
    return F.linear(activated, second), hidden, activated if training else torch.empty_like(hidden)


def _fake_forward(x, first, bias, second, training):
    hidden = x.new_empty((*x.shape[:-1], first.shape[0] if training else 0))
    return x.new_empty((*x.shape[:-1], second.shape[0])), hidden, torch.empty_like(hidden)


def _backward(grad: Tensor, second: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient before GELU, and that of the bias."""
    d_hidden, sums = _product(grad, second, None, hidden.contiguous(), backward=True)
    return d_hidden, sums.sum(0)


def _fake_backward(grad, second, hidden):
    return hidden.new_empty(hidden.shape), hidden.new_empty(hidden.shape[-1:], dtype=torch.float32)


def _save(ctx: Any, inputs, output):
    _, hidden, activated = output
    ctx.save_for_backward(*inputs[:4], hidden, activated if inputs[3].requires_grad else None)
    ctx.mark_non_differentiable(hidden, activated)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad, *_):
    if grad is None:
        return (None,) * 5
    x, first, bias, second, hidden, activated = ctx.saved_tensors
    grad, needs = grad.contiguous(), ctx.needs_input_grad
    if torch.is_grad_enabled():
        return *gradients_by_reference(_plain, (x, first, bias, second), needs[:4], grad), None
    d_hidden, d_bias = _backward_op(grad, second, hidden)
    return (
        d_hidden @ first if needs[0] else None,
        d_hidden.flatten(0, -2).T @ x.flatten(0, -2) if needs[1] else None,
        d_bias if needs[2] else None,
        grad.flatten(0, -2).T @ activated.flatten(0, -2) if needs[3] else None,
        None,
    )


_forward_op = torch.library.custom_op("swinkit::gpu_mlp", _forward, mutates_args=())
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(_differentiate, setup_context=_save)
_backward_op = torch.library.custom_op("swinkit::gpu_mlp_backward", _backward, mutates_args=())
_backward_op.register_fake(_fake_backward)
