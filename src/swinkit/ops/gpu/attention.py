"""The attention kernels as a torch operator, which autograd and `torch.compile` both know."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.ops import reference
from swinkit.ops.autograd import gradients_by_reference
from swinkit.ops.contract import Window
from swinkit.ops.gpu import attention_kernels as kernels
from swinkit.ops.gpu.common import ceil_div, contiguous, multiprocessors, needs_gradient, power_of_two

_ONE_TILE = 64  # slots


def window_attention(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
) -> Tensor:
    if pad is not None and qkv.shape[1] % window.size == 0 and qkv.shape[2] % window.size == 0:
        pad = None
    run: Any = _forward_op
    if not torch.compiler.is_compiling():
        run = _Attention.apply if needs_gradient(qkv, pad, table, scale) else _forward
    return run(qkv, pad, table, scale, heads, window.size, window.down, window.keep_shift)[0]


class _Plan(NamedTuple):
    """The shape of a launch."""

    tile_q: int
    tile_k: int
    warps: int
    stages: int
    waves: int  # programs a multiprocessor


def _plan(job: str, slots: int, row_bytes: int) -> _Plan:
    """Within the 99 KB of shared memory that every GPU since Ampere has."""
    stages = 3 if row_bytes <= 64 else 1
    if slots <= _ONE_TILE:
        tile = max(16, power_of_two(slots))
        return _Plan(tile, tile, tile // 16, stages, 6 if job == "forward" else 4)
    return _Plan(64, 32, 4, stages, 16) if row_bytes <= 128 else _Plan(32, 32, 4, stages, 16)


class _Launch:
    """One launch of a kernel: its grid and the arguments that describe the map."""

    def __init__(self, job: str, qkv: Tensor, heads: int, window: Window) -> None:
        batch, height, width, channels = qkv.shape
        size, slots, dim = window.size, window.size**2, channels // (3 * heads)
        tile_d = max(16, power_of_two(dim))
        plan = _plan(job, slots, tile_d * qkv.element_size())
        windows = batch * ceil_div(height, size) * ceil_div(width, size)
        tiles_q = 1 if job == "keys" else ceil_div(slots, plan.tile_q)
        tiles_k = 1 if job in ("forward", "queries") else ceil_div(slots, plan.tile_k)
        per_group = heads * tiles_q * tiles_k
        self.groups = max(1, min(windows, plan.waves * multiprocessors(qkv.device) // per_group))
        self.programs = self.groups * per_group
        # Three TF32 products are about as exact as one in float32, and use the tensor cores.
        exact = qkv.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
        self._plan = plan
        self._arguments = (
            *(height, width, *window.shifts(height, width), heads, windows, self.groups),
            *(size, dim, "tf32x3" if exact else "tf32", plan.tile_q, plan.tile_k, tile_d),
        )

    def __call__(self, kernel: Any, *tensors: Tensor | None, **flags: bool) -> None:
        with torch.cuda.device_of(tensors[0]):
            kernel[(self.programs,)](
                *tensors, *self._arguments, **flags, num_warps=self._plan.warps, num_stages=self._plan.stages
            )


def _outputs(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None,
    heads: int, size: int, shift: int, keep_shift: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, height, width, channels = qkv.shape
    windows = batch * ((height + size - 1) // size) * ((width + size - 1) // size)
    log_sums = qkv.new_empty((windows, heads, size * size if size * size > _ONE_TILE else 0), dtype=torch.float32)
    return qkv.new_empty((batch, height, width, channels // 3)), log_sums


def _operands(qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None) -> list[Tensor | None]:
    return [contiguous(x) for x in (qkv, None if pad is None else pad.to(qkv.dtype), table, scale)]


def _forward(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None,
    heads: int, size: int, shift: int, keep_shift: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, log_sums = _outputs(qkv, pad, table, scale, heads, size, shift, keep_shift)
    launch = _Launch("forward", qkv, heads, Window.square(size, shift, keep_shift))
    launch(kernels.forward, *_operands(qkv, pad, table, scale), out, log_sums if log_sums.numel() else None)
    return out, log_sums


def _backward(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None,
    out: Tensor, log_sums: Tensor, d_out: Tensor,
    heads: int, size: int, shift: int, keep_shift: bool, learns_table: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of qkv, of pad and scale if they are given, and of the table if it learns, in their order."""
    window, slots = Window.square(size, shift, keep_shift), size * size
    d_qkv, d_out = qkv.new_empty(qkv.shape), d_out.contiguous()
    d_pad = d_bias = d_scale = None
    saved: tuple[Tensor | None, ...]
    if slots <= _ONE_TILE:
        jobs, saved = ["all"], (None, None, d_out, None)
    else:
        jobs = ["queries", "keys", "bias"] if learns_table else ["queries", "keys"]
        saved = (out.contiguous(), log_sums.contiguous(), d_out, log_sums.new_empty(log_sums.shape))
    operands = _operands(qkv, pad, table, scale)
    for job in jobs:
        launch = _Launch(job, qkv, heads, window)
        queries, keys, bias = job in ("all", "queries"), job in ("all", "keys"), job in ("all", "bias") and learns_table
        if queries and scale is not None:
            d_scale = log_sums.new_empty((launch.programs // heads, heads))
        if keys and pad is not None:
            d_pad = log_sums.new_empty((launch.programs // heads, qkv.shape[-1]))
        if bias:
            d_bias = log_sums.new_empty((launch.groups, heads, slots, slots))
        gradients = (d_qkv, d_pad, d_bias, d_scale)
        launch(kernels.backward, *operands, *saved, *gradients, QUERIES=queries, KEYS=keys, BIAS=bias)

    results = [d_qkv]
    if pad is not None and d_pad is not None:
        results.append(d_pad.sum(0).to(pad.dtype))
    if table is not None and d_bias is not None:  # each key's M x M queries are a patch of the table
        results.append(F.fold(d_bias.sum(0), 2 * size - 1, size).flatten(1).T.contiguous().to(table.dtype))
    if scale is not None and d_scale is not None:
        results.append(d_scale.sum(0).to(scale.dtype))
    return results


def _fake_backward(qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, *rest: Any) -> Any:
    return [x.new_empty(x.shape) for x in (qkv, pad, table if rest[-1] else None, scale) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.heads, ctx.window = inputs[4], inputs[5:]


def _differentiate(backward: Any, ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 8
    qkv, pad, table, scale, out, log_sums = ctx.saved_tensors
    if torch.is_grad_enabled():
        plain = functools.partial(reference.window_attention, heads=ctx.heads, window=Window.square(*ctx.window))
        gradients = gradients_by_reference(plain, (qkv, pad, table, scale), ctx.needs_input_grad[:4], d_out)
    else:
        learns_table = ctx.needs_input_grad[2]
        found = iter(backward(qkv, pad, table, scale, out, log_sums, d_out, ctx.heads, *ctx.window, learns_table))
        gradients = [None if x is None else next(found) for x in (qkv, pad, table if learns_table else None, scale)]
    return (*gradients, None, None, None, None)


class _Attention(torch.autograd.Function):
    """For eager calls, which would take longer to reach a kernel through the operator than the kernel runs."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _differentiate(_backward, ctx, *grads)


_backward_op = torch.library.custom_op("swinkit::gpu_window_attention_backward", _backward, mutates_args=())
_backward_op.register_fake(_fake_backward)
_forward_op = torch.library.custom_op("swinkit::gpu_window_attention", _forward, mutates_args=())
_forward_op.register_fake(_outputs)
_forward_op.register_autograd(functools.partial(_differentiate, _backward_op), setup_context=_save)
