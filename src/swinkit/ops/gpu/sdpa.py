"""Window attention by `scaled_dot_product_attention`, with one copy on the way in and one on the way out."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.ops import reference
from swinkit.ops.autograd import gradients_by_reference
from swinkit.ops.contract import Window
from swinkit.ops.gpu.common import needs_gradient

_MAX_GRID = 65535  # SDPA's kernels put images and heads on axes of the launch grid that end here


class _Layout(NamedTuple):
    """Indices that depend only on the map's size. `gather` and `scatter` are (order, inverse) pairs."""

    gather: tuple[Tensor, Tensor]  # (rows, columns, 3) to (3, M², windows), rolled
    scatter: tuple[Tensor, Tensor]  # (M², windows) to (rows, columns)
    offsets: Tensor  # (M², M²): rows of the bias table
    regions: Tensor  # (windows, 1, M², 1): tokens of different regions are masked


def window_attention(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
) -> Tensor:
    batch, height, width, _ = qkv.shape
    (rows, columns), area, channels = window.padded(height, width), window.height * window.width, qkv.shape[-1] // 3
    windows = rows * columns // area
    too_large = max(batch, windows * heads) > _MAX_GRID or rows * columns * max(heads * area, channels) >= 2**31
    only_bias_learns = needs_gradient(table) and not needs_gradient(
        qkv
    )  # SDPA then keeps nothing for the backward pass
    if too_large or only_bias_learns or qkv.numel() == 0:
        return reference.window_attention(qkv, pad, table, scale, heads, window)

    x = qkv
    if (rows, columns) != (height, width):
        x = (qkv.new_zeros(()) if pad is None else pad.to(qkv.dtype)).expand(batch, rows, columns, 3 * channels).clone()
        x[:, :height, :width] = qkv
    recording = torch.compiler.is_compiling() or (qkv.is_cuda and torch.cuda.is_current_stream_capturing())
    layout = (_layout if recording else _cached_layout)(height, width, window, qkv.device)

    # Windows count as heads, so that all images share one copy of the bias and mask.
    x = _permute(x.reshape(batch, -1, channels), *layout.gather)
    q, k, v = (part.transpose(1, 2) for part in x.view(batch, 3, area, windows * heads, -1).unbind(1))
    if scale is not None:
        q, k = (reference.l2_normalize(part.to(torch.promote_types(x.dtype, torch.float32))) for part in (q, k))
        q, k = (q * scale.repeat(windows)[:, None, None]).to(x.dtype), k.to(x.dtype)
    bias = None if table is None else table.to(x.dtype).T[:, layout.offsets]
    if any(window.shifts(height, width)):
        mask = (layout.regions != layout.regions.mT).to(x.dtype) * window.mask
        bias = mask if bias is None else mask + bias
    if bias is not None:
        bias = bias.expand(windows, heads, -1, -1).contiguous().flatten(0, 1)[None]

    factor = q.shape[-1] ** -0.5 if scale is None else 1.0
    x = F.scaled_dot_product_attention(q, k, v, bias, scale=factor)
    if x.requires_grad and not torch.compiler.is_compiling():
        x = _SecondOrder.apply(x, q, k, v, bias, factor)
    x = _permute(x.transpose(1, 2).reshape(batch, -1, channels), *layout.scatter)
    return x.view(batch, rows, columns, channels)[:, :height, :width]


def _layout(height: int, width: int, window: Window, device: torch.device) -> _Layout:
    (down, right), (rows, columns) = window.shifts(height, width), window.padded(height, width)
    slot = torch.arange(window.height * window.width, device=device)[:, None, None]
    y = slot // window.width + torch.arange(0, rows, window.height, device=device)[:, None]
    x = slot % window.width + torch.arange(0, columns, window.width, device=device)

    def rolled(place: Tensor, shift: int, length: int) -> Tensor:
        """Only the first `length` places roll."""
        return torch.where(place < length, (place + shift) % length, place)

    rolled_rows, rolled_columns = (height, width) if window.shift_first else (rows, columns)
    tokens = (rolled(y, down, rolled_rows) * columns + rolled(x, right, rolled_columns)).flatten()
    parts = (3 * tokens + torch.arange(3, device=device)[:, None]).flatten()
    position = (slot // window.width * (2 * window.width - 1) + slot % window.width).flatten()
    return _Layout(
        gather=(parts, _invert(parts)),
        scatter=(_invert(tokens), tokens),
        offsets=position[:, None] - position + window.table_rows // 2,
        regions=(2 * (y + down >= rows) + (x + right >= columns)).flatten(1).T.contiguous()[:, None, :, None],
    )


@functools.lru_cache(maxsize=16)
def _cached_layout(height: int, width: int, window: Window, device: torch.device) -> _Layout:
    with torch.inference_mode(False):  # a later call may be a training step
        layout = _layout(height, width, window, device)
    if device.type == "cuda":  # or run on another stream
        torch.cuda.current_stream(device).synchronize()
    return layout


def _invert(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def _permute(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    return _Permute.apply(x, order, inverse) if x.requires_grad else _take(x, order)


def _take(x: Tensor, order: Tensor) -> Tensor:
    """`x[:, order]` for (B, N, C), as a selection of whole rows."""
    starts = torch.arange(0, x.shape[0] * x.shape[1], x.shape[1], device=x.device)
    return x.flatten(0, 1).index_select(0, (starts[:, None] + order).flatten()).view(x.shape)


class _Permute(torch.autograd.Function):
    """The gradient of a permutation is the inverse permutation, where autograd would use atomic sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _take(x, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _take(grad, *ctx.saved_tensors), None, None


class _SecondOrder(torch.autograd.Function):
    """Passes SDPA's result through. Its kernels have no second derivative, so `create_graph=True` goes around them."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, factor: float) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.factor = factor
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad, None, None, None, None, None

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            return (q * ctx.factor @ k.mT + (0 if bias is None else bias)).softmax(-1).to(v.dtype) @ v

        return None, *gradients_by_reference(attend, ctx.saved_tensors, ctx.needs_input_grad[1:5], grad), None
