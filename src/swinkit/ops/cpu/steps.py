"""Whole blocks on the CPU kernel, forward and backward.

A branch keeps only its input and its first linear layer's result for the backward pass (and, in V2, its second's).
Norms, GELU and attention are recomputed there, while their operands are in cache anyway.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from swinkit.ops import reference
from swinkit.ops.autograd import Step
from swinkit.ops.contract import Block, Linear, Norm
from swinkit.ops.cpu.kernel import Kernel, Residual

Kept = Sequence[Tensor | None]


class CpuSteps:
    def __init__(self, kernel: Kernel, attention: Callable[..., Tensor]) -> None:
        self.kernel, self.attention = kernel, attention
        self._block = Step(reference.block, self._block_forward, self._block_backward)
        self._norm_linear = Step(reference.norm_linear, self._norm_linear_forward, self._norm_linear_backward)

    def block(self, x: Tensor, block: Block) -> Tensor:
        return self._block(x, block)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, post_norm: bool) -> Tensor:
        return self._norm_linear(x, norm, linear, post_norm)

    def _block_forward(self, keep: bool, x: Tensor, b: Block) -> tuple[Tensor, Kept]:
        kernel, post = self.kernel, b.post_norm
        qkv = kernel.linear(x, b.qkv, None if post else b.norm1)
        if b.window is None:
            y = reference.global_attention(qkv, b.heads)
        else:
            y = self.attention(qkv, b.qkv.bias, b.table, b.scale, b.heads, b.window)
        kept_qkv = qkv if keep else None
        del qkv
        residual = Residual(x, b.keep1)
        middle = y = kernel.linear(y, b.proj, residual=None if post else residual)
        if post:
            middle = kernel.norm(y, b.norm1, residual, in_place=not keep)

        residual = Residual(middle, b.keep2)
        if not post:
            out, hidden = kernel.mlp(middle, b.fc1, b.fc2, b.norm2, residual, keep)
            return out, (kept_qkv, middle, hidden, None, None)
        z, hidden = kernel.mlp(middle, b.fc1, b.fc2, None, None, keep)
        return kernel.norm(z, b.norm2, residual, in_place=not keep), (kept_qkv, middle, hidden, y, z)

    def _block_backward(self, grad: Tensor, kept: Sequence[Tensor], x: Tensor, b: Block) -> tuple[Tensor, Block]:
        kernel = self.kernel
        qkv, middle, hidden, y, z = kept

        branch, norm2 = self._branch_end_backward(grad, b.keep2, z, b.norm2)
        fc2 = self._layer_gradients(b.fc2, hidden, branch, gelu=True)
        branch = kernel.linear(branch, kernel.transposed(b.fc2), gelu_input=hidden)
        grad, norm2, fc1 = self._branch_start_backward(branch, grad, middle, b.fc1, norm2, b.post_norm)

        branch, norm1 = self._branch_end_backward(grad, b.keep1, y, b.norm1)
        attended = kernel.linear(branch, kernel.transposed(b.proj))  # its gradient, until the next call recomputes it
        if b.window is None:
            grad_qkv, attended = _global_attention_backward(attended, qkv, b.heads)
            pad = table = scale = None
        else:
            grad_qkv, pad, table, scale = kernel.attention_backward(
                attended, qkv, b.qkv.bias, b.table, b.scale, b.heads, b.window
            )
        proj = self._layer_gradients(b.proj, attended, branch)
        grad, norm1, layer = self._branch_start_backward(grad_qkv, grad, x, b.qkv, norm1, b.post_norm)
        if pad is not None and layer.bias is not None:  # the padding token is that layer's bias
            layer = Linear(layer.weight, layer.bias + pad)
        return grad, b._replace(
            norm1=norm1, qkv=layer, proj=proj, norm2=norm2, fc1=fc1, fc2=fc2, table=table, scale=scale
        )

    def _norm_linear_forward(self, keep: bool, x: Tensor, norm: Norm, layer: Linear, post: bool) -> tuple[Tensor, Kept]:
        if not post:
            return self.kernel.linear(x, layer, norm), (None,)
        y = self.kernel.linear(x, layer)
        return self.kernel.norm(y, norm, None, in_place=not keep), (y,)

    def _norm_linear_backward(
        self, grad: Tensor, kept: Kept, x: Tensor, norm: Norm, layer: Linear, post: bool
    ) -> tuple[Tensor, Norm, Linear, bool]:
        grad, norm = self._branch_end_backward(grad, None, kept[0], norm)
        return *self._branch_start_backward(grad, None, x, layer, norm, post), post

    def _branch_end_backward(
        self, grad: Tensor, keep: Tensor | None, y: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Norm]:
        """Backward through drop path, and through V2's norm if its input `y` is given. Then `norm` holds gradients."""
        if keep is not None:
            grad = grad * keep.view(-1, *[1] * (grad.ndim - 1))
        return (grad.contiguous(), norm) if y is None else self.kernel.norm_backward(y, norm, grad)

    def _branch_start_backward(
        self, grad: Tensor, bypass: Tensor | None, x: Tensor, layer: Linear, norm: Norm, post_norm: bool
    ) -> tuple[Tensor, Norm, Linear]:
        """Backward through a branch's first layer and any norm before it: gradients of x, the norm and the layer."""
        kernel = self.kernel
        if post_norm:
            residual = None if bypass is None else Residual(bypass)
            needed = residual is not None or x.requires_grad  # images seldom need one
            grad_x = kernel.linear(grad, kernel.transposed(layer), residual=residual) if needed else x
            return grad_x, norm, self._layer_gradients(layer, x, grad)
        normed = kernel.linear(grad, kernel.transposed(layer))  # its gradient, until the next call recomputes it
        grad_x, norm = kernel.norm_backward(x, norm, normed, bypass, recompute=True)
        return grad_x, norm, self._layer_gradients(layer, normed, grad)

    def _layer_gradients(self, layer: Linear, x: Tensor, grad: Tensor, gelu: bool = False) -> Linear:
        if layer.weight.requires_grad:
            return self.kernel.layer_gradients(x, grad, gelu)
        return Linear(layer.weight, grad.flatten(0, -2).sum(0))  # a frozen weight's gradient is never read


def _global_attention_backward(grad: Tensor, qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """The gradient of qkv, and the attention's output."""
    with torch.enable_grad():
        qkv = qkv.detach().requires_grad_()
        out = reference.global_attention(qkv, heads)
    return torch.autograd.grad(out, qkv, grad)[0], out.detach()
