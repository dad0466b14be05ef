# mypy: allow-untyped-defs, allow-incomplete-defs
"""All that lies between two matrix products, in one pass: bias, drop path, residual sum, LayerNorm and cast.

    total = x + keep * (branch + bias)          feed = norm(total)     with the norm before the next branch
    total = x + keep * norm(branch + bias)      feed = total           with the norm after this one (`post`)

`total` is the residual stream, and `feed` is the next product's input, in that product's type. Any part may be absent.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swinkit.ops.contract import Norm
from swinkit.ops.gpu.common import ceil_div, contiguous, multiprocessors, needs_gradient, power_of_two, product_type

MAX_WIDTH = 8192  # a row stays in registers
_WAVES = 6  # backward programs a multiprocessor; each leaves partial sums


@triton.jit
def _vector(source, columns, WIDTH: tl.constexpr):
    return tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _standardise(x, columns, eps, WIDTH: tl.constexpr):
    centred = tl.where(columns < WIDTH, x - tl.sum(x, 1)[:, None] * (1 / WIDTH), 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1) * (1 / WIDTH) + eps)[:, None]
    return centred * inverse, inverse


@triton.jit(do_not_specialize=["count", "per_image"])
def _forward_kernel(
    x, branch, bias, keep, gain, offset, total, feed, eps, count, per_image,
    POST: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    at, inside = rows.to(tl.int64)[:, None] * WIDTH + columns, (rows < count)[:, None] & (columns < WIDTH)
    value = tl.zeros((ROWS, COLUMNS), tl.float32) if x is None else tl.load(x + at, inside, 0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + at, inside, 0.0).to(tl.float32)
        if bias is not None:
            added += _vector(bias, columns, WIDTH)
        if POST:
            added = _standardise(added, columns, eps, WIDTH)[0]
            added = added * _vector(gain, columns, WIDTH) + _vector(offset, columns, WIDTH)
        if keep is not None:
            added *= tl.load(keep + rows // per_image, rows < count, 0.0).to(tl.float32)[:, None]
        value = (value + added).to(total.dtype.element_ty)
        tl.store(total + at, value, inside)
    if feed is not None:
        if not POST:
            value = _standardise(value.to(tl.float32), columns, eps, WIDTH)[0]
            value = value * _vector(gain, columns, WIDTH) + _vector(offset, columns, WIDTH)
        tl.store(feed + at, value, inside)


@triton.jit
def _norm_gradient(x, grad, gain, columns, eps, WIDTH: tl.constexpr):
    """The gradient of the norm's input, and each row's share of the gain's."""
    unit, inverse = _standardise(x, columns, eps, WIDTH)
    d_unit = grad * _vector(gain, columns, WIDTH)
    explained = tl.sum(d_unit, 1)[:, None] + unit * tl.sum(d_unit * unit, 1)[:, None]
    return (d_unit - explained * (1 / WIDTH)) * inverse, grad * unit


@triton.jit(do_not_specialize=["count", "per_image"])
def _backward_kernel(
    normed, bias, keep, gain, d_total, d_feed, d_x, d_branch, sums, eps, count, per_image,
    POST: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`normed` is what the norm saw, if it ran. `sums` (programs, 3, WIDTH) takes the bias's, gain's and offset's."""
    columns = tl.arange(0, COLUMNS)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    gain_sum, offset_sum = tl.zeros_like(bias_sum), tl.zeros_like(bias_sum)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        at, inside = rows.to(tl.int64)[:, None] * WIDTH + columns, (rows < count)[:, None] & (columns < WIDTH)
        grad = tl.zeros_like(bias_sum) if d_total is None else tl.load(d_total + at, inside, 0.0).to(tl.float32)
        if normed is not None:
            value = tl.load(normed + at, inside, 0.0).to(tl.float32)
        if d_feed is not None:
            fed = tl.load(d_feed + at, inside, 0.0).to(tl.float32)
            if not POST:
                offset_sum += fed
                fed, d_gain = _norm_gradient(value, fed, gain, columns, eps, WIDTH)
                gain_sum += d_gain
            grad += fed
        if d_x is not None:
            tl.store(d_x + at, grad, inside)
        if keep is not None:
            grad *= tl.load(keep + rows // per_image, rows < count, 0.0).to(tl.float32)[:, None]
        if POST:
            if bias is not None:
                value += _vector(bias, columns, WIDTH)
            offset_sum += grad
            grad, d_gain = _norm_gradient(value, grad, gain, columns, eps, WIDTH)
            gain_sum += d_gain
        if d_branch is not None:
            tl.store(d_branch + at, grad, inside)
        bias_sum += grad
    target = sums + tl.program_id(0) * 3 * WIDTH + columns
    tl.store(target, tl.sum(bias_sum, 0), columns < WIDTH)
    tl.store(target + WIDTH, tl.sum(gain_sum, 0), columns < WIDTH)
    tl.store(target + 2 * WIDTH, tl.sum(offset_sum, 0), columns < WIDTH)


def residual(
    x: Tensor | None = None,
    branch: Tensor | None = None,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    norm: Norm | None = None,
    *,
    post: bool = False,
    feeds: bool = False,
) -> tuple[Tensor, Tensor]:
    """`total` and `feed`. After a `post` norm, `feed` is cast only if it `feeds`; with no norm it is `total`."""
    like = x if branch is None else branch
    assert like is not None
    total_type = like.dtype if x is None else torch.promote_types(x.dtype, like.dtype)
    if post and torch.is_autocast_enabled(like.device.type):  # which runs LayerNorm in float32
        total_type = torch.float32
    feed_type = product_type(like)
    has_feed = feeds and feed_type != total_type if post else norm is not None
    gain, offset, eps = norm or (None, None, 0.0)
    tensors = [contiguous(tensor) for tensor in (x, branch, bias, keep, gain, offset)]
    run: Any = _Residual.apply if needs_gradient(*tensors) else _forward
    total, feed = run(*tensors, eps, post, total_type, feed_type if has_feed else None)
    return total, total if feed is None else feed


def _tiling(width: int) -> dict[str, int]:
    columns = power_of_two(width)
    rows = max(1, 2048 // columns)
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": rows * columns // 512}


def _forward(x, branch, bias, keep, gain, offset, eps, post, total_type, feed_type):
    like = x if branch is None else branch
    total = x if branch is None else torch.empty_like(like, dtype=total_type)
    feed = None if feed_type is None else torch.empty_like(like, dtype=feed_type)
    count, tiling = like.numel() // like.shape[-1], _tiling(like.shape[-1])
    with torch.cuda.device_of(like):
        _forward_kernel[(ceil_div(count, tiling["ROWS"]),)](
            x, branch, bias, keep, gain, offset, total, feed, eps, count, count // like.shape[0], post, **tiling
        )
    return total, feed


class _Residual(torch.autograd.Function):
    """`total` is an output even where it is just `x`, so that both of its gradients arrive here and are summed."""

    @staticmethod
    def forward(ctx: Any, x, branch, bias, keep, gain, offset, eps, post, total_type, feed_type):
        total, feed = _forward(x, branch, bias, keep, gain, offset, eps, post, total_type, feed_type)
        ctx.save_for_backward(None if gain is None else branch if post else total, bias, keep, gain)
        ctx.set_materialize_grads(False)
        ctx.eps, ctx.post = eps, post
        ctx.types = [None if tensor is None else tensor.dtype for tensor in (x, branch)]
        return total, feed

    @staticmethod
    def backward(ctx: Any, d_total, d_feed):
        if d_total is None and d_feed is None:
            return (None,) * 10
        run = _differentiable_backward if torch.is_grad_enabled() else _backward
        d_x, d_branch, d_bias, d_gain, d_offset = run(ctx, contiguous(d_total), contiguous(d_feed))
        gradients = (d_x, d_branch, d_bias, None, d_gain, d_offset, None, None, None, None)
        return tuple(grad if needed else None for grad, needed in zip(gradients, ctx.needs_input_grad, strict=True))


def _backward(ctx: Any, d_total, d_feed):
    normed, bias, keep, gain = ctx.saved_tensors
    like, (x_type, branch_type) = d_feed if d_total is None else d_total, ctx.types
    new_x = None if x_type is None or d_feed is None else torch.empty_like(like, dtype=x_type)
    d_x = d_total if new_x is None else new_x
    same = not ctx.post and keep is None and branch_type == d_x.dtype
    new_branch = None if branch_type is None or same else torch.empty_like(like, dtype=branch_type)
    sums = _launch_backward(like, (normed, bias, keep, gain, d_total, d_feed, new_x, new_branch), ctx.eps, ctx.post)
    return d_x, d_x if same else new_branch, *sums


def branch_gradient(d_total: Tensor, keep: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The gradients of `branch` and `bias` in a residual sum with no norm."""
    d_branch = None if keep is None and dtype == d_total.dtype else torch.empty_like(d_total, dtype=dtype)
    sums = _launch_backward(d_total, (None, None, keep, None, d_total, None, None, d_branch), 0.0, False)
    return d_total if d_branch is None else d_branch, sums[0]


def _launch_backward(like, tensors, eps, post):
    count, tiling = like.numel() // like.shape[-1], _tiling(like.shape[-1])
    programs = min(ceil_div(count, tiling["ROWS"]), _WAVES * multiprocessors(like.device))
    sums = like.new_empty((programs, 3, like.shape[-1]), dtype=torch.float32)
    with torch.cuda.device_of(like):
        _backward_kernel[(programs,)](*tensors, sums, eps, count, count // like.shape[0], post, **tiling)
    return sums.sum(0)


def _differentiable_backward(ctx: Any, d_total, d_feed):
    """`_backward` in torch's own operators, for `create_graph=True`."""
    normed, bias, keep, gain = ctx.saved_tensors

    def column_sums(x):
        return x.reshape(-1, x.shape[-1]).sum(0)

    def through_norm(x, grad):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        inverse = (variance + ctx.eps).rsqrt()
        unit, d_unit = (x - mean) * inverse, grad * gain
        explained = d_unit.mean(-1, keepdim=True) + unit * (d_unit * unit).mean(-1, keepdim=True)
        return (d_unit - explained) * inverse, column_sums(grad * unit), column_sums(grad)

    d_gain = d_offset = None
    if d_feed is not None and not ctx.post:
        d_feed, d_gain, d_offset = through_norm(normed.float(), d_feed.float())
    d_x = torch.stack([grad.float() for grad in (d_total, d_feed) if grad is not None]).sum(0)
    d_branch = d_x if keep is None else d_x * keep.view(-1, *[1] * (d_x.ndim - 1))
    if ctx.post:
        d_branch, d_gain, d_offset = through_norm(normed.float() + (0 if bias is None else bias), d_branch)
    return d_x, d_branch, column_sums(d_branch), d_gain, d_offset
