"""The steps as the papers state them. Every other implementation is tested against this file."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.ops.contract import Block, Linear, Norm, Window


def window_attention(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
) -> Tensor:
    """Shifted-window attention, from (B, H, W, 3C) to (B, H, W, C).

    `pad` (3C,) is the token that fills the map up to whole windows; None is zeros. `table` (table_rows, heads) is the
    relative position bias. With `scale` (heads,), the logits are scaled cosines, as in V2.
    """
    batch, height, width, _ = qkv.shape
    (down, right), (rows, columns) = window.shifts(height, width), window.padded(height, width)

    x = qkv.roll((-down, -right), (1, 2)) if window.shift_first else qkv
    x = F.pad(x, (0, 0, 0, columns - width, 0, rows - height))
    row, column = torch.arange(rows, device=x.device), torch.arange(columns, device=x.device)
    if pad is not None:
        x = torch.where(((row >= height)[:, None] | (column >= width))[..., None], pad.to(x.dtype), x)
    x = _partition(x if window.shift_first else x.roll((-down, -right), (1, 2)), window)  # (B, windows, M², 3C)
    q, k, v = x.unflatten(-1, (3, heads, -1)).permute(3, 0, 1, 4, 2, 5)  # each (B, windows, heads, M², D)

    exact = torch.promote_types(x.dtype, torch.float32)
    if scale is None:
        logits = (q * q.shape[-1] ** -0.5) @ k.mT
    else:
        logits = l2_normalize(q.to(exact)) @ l2_normalize(k.to(exact)).mT * scale[:, None, None]
    logits = logits.to(exact)
    if table is not None:
        logits = logits + relative_bias(table, window)
    if down or right:
        logits = logits + shift_mask(height, width, window, x.device)[:, None]

    x = (logits.softmax(-1).to(v.dtype) @ v).transpose(2, 3).flatten(3)  # (B, windows, M², C)
    x = x.unflatten(2, (window.height, window.width)).unflatten(1, (rows // window.height, columns // window.width))
    x = x.transpose(2, 3).reshape(batch, rows, columns, qkv.shape[-1] // 3)
    if window.shift_first:
        return x[:, :height, :width].roll((down, right), (1, 2))
    return x.roll((down, right), (1, 2))[:, :height, :width]


def l2_normalize(x: Tensor) -> Tensor:
    """A zero vector, such as V2's padded key, stays zero and gets no gradient. An epsilon would give it a huge one."""
    square = (x * x).sum(-1, keepdim=True)
    return x * torch.where(square > 0, square, torch.inf).rsqrt()


def relative_bias(table: Tensor, window: Window) -> Tensor:
    """The bias of every query and key of a window: (heads, M², M²)."""
    y, x = torch.arange(window.height, device=table.device), torch.arange(window.width, device=table.device)
    position = (y[:, None] * (2 * window.width - 1) + x).flatten()
    return table[position[:, None] - position + window.table_rows // 2].permute(2, 0, 1)


def shift_mask(height: int, width: int, window: Window, device: torch.device) -> Tensor:
    """The mask between tokens that the roll brought together from opposite edges: (windows, M², M²)."""
    (down, right), (rows, columns) = window.shifts(height, width), window.padded(height, width)
    wrapped_row = torch.arange(rows, device=device) >= rows - down
    wrapped_column = torch.arange(columns, device=device) >= columns - right
    region = _partition((2 * wrapped_row[:, None] + wrapped_column)[None, ..., None], window)[0]
    return (region != region.mT) * window.mask


def _partition(x: Tensor, window: Window) -> Tensor:
    """(B, H, W, C) to (B, windows, M², C)."""
    x = x.unflatten(2, (-1, window.width)).unflatten(1, (-1, window.height))
    return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def global_attention(qkv: Tensor, heads: int) -> Tensor:
    """ViT's attention, from (B, N, 3C) to (B, N, C)."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def add_branch(x: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    """The residual sum, with drop path's factor for each image."""
    return x + branch if keep is None else torch.addcmul(x, branch, keep.view(-1, *[1] * (x.ndim - 1)))


def layer_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], *norm)


def norm_linear(x: Tensor, norm: Norm, linear: Linear, post_norm: bool) -> Tensor:
    return layer_norm(F.linear(x, *linear), norm) if post_norm else F.linear(layer_norm(x, norm), *linear)


def attention_branch(x: Tensor, block: Block, attend: Callable[..., Tensor] = window_attention) -> Tensor:
    qkv = F.linear(x if block.post_norm else layer_norm(x, block.norm1), *block.qkv)
    if block.window is None:
        y = global_attention(qkv, block.heads)
    else:
        y = attend(qkv, block.qkv.bias, block.table, block.scale, block.heads, block.window)
    y = F.linear(y, *block.proj)
    return add_branch(x, layer_norm(y, block.norm1) if block.post_norm else y, block.keep1)


def mlp_branch(x: Tensor, block: Block) -> Tensor:
    y = F.linear(x if block.post_norm else layer_norm(x, block.norm2), *block.fc1)
    y = F.linear(F.gelu(y), *block.fc2)
    return add_branch(x, layer_norm(y, block.norm2) if block.post_norm else y, block.keep2)


def block(x: Tensor, block: Block, attend: Callable[..., Tensor] = window_attention) -> Tensor:
    return mlp_branch(attention_branch(x, block, attend), block)
