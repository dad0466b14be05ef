"""Whole blocks on the CPU kernel, forward and backward.

A branch runs only on the images that drop path keeps. It keeps only its input and its first linear layer's result for
the backward pass (and, in V2, its second's). Norms, GELU and attention are recomputed there.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from swinkit.ops import reference
from swinkit.ops.autograd import Step, needs_gradient
from swinkit.ops.contract import Block, LayerScales, Linear, Norm
from swinkit.ops.cpu.gemm import Gemm
from swinkit.ops.cpu.kernel import Kernel
from swinkit.ops.cpu.maps import DropPath, Map

Kept = Sequence[Tensor | None]


class CpuSteps:
    """The steps take and give fp32. `dtype` is that of their matrix products."""

    def __init__(self, kernel: Kernel, attention: Callable[..., Tensor], dtype: torch.dtype = torch.float32) -> None:
        self.kernel, self.attention, self.gemm = kernel, attention, Gemm(kernel, dtype)
        self._block = Step(reference.block, self._block_forward, self._block_backward)
        self._norm_linear = Step(reference.norm_linear, self._norm_linear_forward, self._norm_linear_backward)

    def block(self, x: Tensor, block: Block, scales: LayerScales | None = None) -> Tensor:
        # On one small image, folding the scales into the weights would take a quarter as long as the block itself.
        if scales and self._is_plain_inference(needs_gradient(x, block, scales), block):
            return self._infer_block(x, block, *scales)
        return self._block(x, block.scaled(scales))

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, post_norm: bool) -> Tensor:
        return self._norm_linear(x, norm, linear, post_norm)

    def _is_fp32_inference(self, keep: bool) -> bool:
        """Then `Kernel.linear` serves. It lays out no weights and keeps the MLP in cache, so it is a tenth faster."""
        return not keep and self.gemm.dtype is torch.float32

    def _is_plain_inference(self, keep: bool, b: Block) -> bool:
        return self._is_fp32_inference(keep) and b.keep1 is None and b.keep2 is None

    def _infer_block(self, x: Tensor, b: Block, scale1: Tensor | None = None, scale2: Tensor | None = None) -> Tensor:
        kernel = self.kernel
        if not b.post_norm:
            x = kernel.linear(self._attend(kernel.linear(x, b.qkv, b.norm1), b), b.proj, base=x, scale=scale1)
            return kernel.mlp(x, b.fc1, b.fc2, b.norm2, x, scale2)
        branch = kernel.linear(self._attend(kernel.linear(x, b.qkv), b), b.proj, scale=scale1)
        x = kernel.norm(branch, b.norm1, Map(x), in_place=True)
        return kernel.norm(kernel.mlp(x, b.fc1, b.fc2, None, None, scale2), b.norm2, Map(x), in_place=True)

    def _attend(self, qkv: Tensor, b: Block) -> Tensor:
        if b.window is None:
            return (self.kernel if qkv.dtype is torch.float32 else reference).global_attention(qkv, b.heads)
        return self.attention(qkv, b.qkv.bias, b.table, b.scale, b.heads, b.window)

    def _block_forward(self, keep: bool, x: Tensor, b: Block) -> tuple[Tensor, Kept]:
        if self._is_plain_inference(keep, b):
            return self._infer_block(x, b), ()
        gemm, post, x = self.gemm, b.post_norm, x.contiguous()
        base = Map(x, DropPath.of(b.keep1, len(x)))
        # Window attention is fp32. Global attention in bf16 is torch's.
        qkv = gemm.linear(base.unscaled(), b.qkv, None if post else b.norm1, rounded=b.window is None)
        middle, y = self._branch_end(self._attend(qkv, b), b.proj, b.norm1 if post else None, base)

        base = Map(middle, DropPath.of(b.keep2, len(x)))
        hidden = gemm.linear(base.unscaled(), b.fc1, None if post else b.norm2, rounded=True)
        out, z = self._branch_end(hidden, b.fc2, b.norm2 if post else None, base, gelu=True)
        return out, (qkv, middle, hidden, y, z)

    def _branch_end(
        self, x: Tensor, layer: Linear, post_norm: Norm | None, base: Map | None, gelu: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The residual sum with a branch's last layer, and the input of V2's norm."""
        if post_norm is None:
            return self.gemm.linear(Map(x), layer, gelu=gelu, base=base), None
        y = self.gemm.linear(Map(x), layer, gelu=gelu)
        return self.kernel.norm(y, post_norm, base), y

    def _block_backward(self, grad: Tensor, kept: Sequence[Tensor], x: Tensor, b: Block) -> tuple[Tensor, Block]:
        qkv, middle, hidden, y, z = kept
        grad, drop_path = grad.contiguous(), DropPath.of(b.keep2, len(x))
        branch, norm2 = self._branch_end_backward(Map(grad, drop_path), z, b.norm2)
        fc2 = self._layer_gradients(b.fc2, Map(hidden), branch, gelu=True)
        grad, norm2, fc1 = self._branch_start_backward(
            Map(self.gemm.input_gradient(branch, b.fc2, gelu_input=hidden, rounded=True)),
            grad,
            Map(middle, drop_path).unscaled(),
            b.fc1,
            norm2,
            b.post_norm,
        )

        drop_path = DropPath.of(b.keep1, len(x))
        branch, norm1 = self._branch_end_backward(Map(grad, drop_path), y, b.norm1)
        # This is the gradient of the attention's output, until the next call recomputes that output.
        attended = self.gemm.input_gradient(branch, b.proj, rounded=b.window is None)
        if b.window is None:
            grad_qkv, attended = _global_attention_backward(attended, qkv, b.heads)
            pad = table = scale = None
        else:
            grad_qkv, pad, table, scale = self.kernel.attention_backward(
                attended, qkv, b.qkv.bias, b.table, b.scale, b.heads, b.window
            )
        proj = self._layer_gradients(b.proj, Map(attended), branch)
        grad, norm1, layer = self._branch_start_backward(
            Map(grad_qkv), grad, Map(x, drop_path).unscaled(), b.qkv, norm1, b.post_norm
        )
        if pad is not None and layer.bias is not None:  # the padding token is that layer's bias
            layer = Linear(layer.weight, layer.bias + pad)
        return grad, b._replace(
            norm1=norm1, qkv=layer, proj=proj, norm2=norm2, fc1=fc1, fc2=fc2, table=table, scale=scale
        )

    def _norm_linear_forward(self, keep: bool, x: Tensor, norm: Norm, layer: Linear, post: bool) -> tuple[Tensor, Kept]:
        before = None if post else norm
        if self._is_fp32_inference(keep):
            y = self.kernel.linear(x, layer, before)
        else:
            y = self.gemm.linear(Map(x), layer, before)
        return (self.kernel.norm(y, norm, in_place=not keep), (y,)) if post else (y, (None,))

    def _norm_linear_backward(
        self, grad: Tensor, kept: Kept, x: Tensor, norm: Norm, layer: Linear, post: bool
    ) -> tuple[Tensor, Norm, Linear, bool]:
        branch, norm = self._branch_end_backward(Map(grad.contiguous()), kept[0], norm)
        return *self._branch_start_backward(branch, None, Map(x), layer, norm, post), post

    def _branch_end_backward(self, grad: Map, y: Tensor | None, norm: Norm) -> tuple[Map, Norm]:
        """Backward through V2's norm, if its input `y` is given. Then `norm` holds gradients."""
        if y is None:
            return grad, norm
        grad_y, norm = self.kernel.norm_backward(Map(y), norm, grad)
        return Map(grad_y), norm

    def _branch_start_backward(
        self, grad: Map, bypass: Tensor | None, x: Map, layer: Linear, norm: Norm, post_norm: bool
    ) -> tuple[Tensor, Norm, Linear]:
        """Backward through a branch's first layer and any norm before it: gradients of x, the norm and the layer."""
        if post_norm:
            base = None if bypass is None else Map(bypass, x.drop_path)
            needed = base is not None or x.tensor.requires_grad  # images seldom need one
            grad_x = self.gemm.input_gradient(grad, layer, base=base) if needed else x.tensor
            return grad_x, norm, self._layer_gradients(layer, x, grad)
        normed = Map(self.gemm.input_gradient(grad, layer))  # its gradient, until the next call recomputes it
        grad_x, norm = self.kernel.norm_backward(x, norm, normed, bypass, recompute=True)
        return grad_x, norm, self._layer_gradients(layer, normed, grad)

    def _layer_gradients(self, layer: Linear, x: Map, grad: Map, gelu: bool = False) -> Linear:
        """A frozen tensor stands in for its own gradient, which is never read."""
        if layer.weight.requires_grad:
            return self.gemm.layer_gradients(x, grad, gelu)
        return Linear(layer.weight, grad.total()) if layer.bias is not None and layer.bias.requires_grad else layer


class AutocastSteps:
    """Under autocast, tensors of any precision meet. The steps get them in fp32, and do their own rounding."""

    def __init__(self, steps: CpuSteps) -> None:
        self.steps = steps

    def block(self, x: Tensor, block: Block, scales: LayerScales | None = None) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.steps.block(*tree_map_only(Tensor, Tensor.float, (x, block, scales))).to(x.dtype)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, post_norm: bool) -> Tensor:
        operands = tree_map_only(Tensor, Tensor.float, (x, norm, linear, post_norm))
        return self.steps.norm_linear(*operands).to(norm.weight.dtype)  # which the model's other norms can take


def _global_attention_backward(grad: Tensor, qkv: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """The gradient of qkv, and the attention's output."""
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        qkv = qkv.detach().requires_grad_()
        out = reference.global_attention(qkv, heads)
    return torch.autograd.grad(out, qkv, grad)[0], out.detach()
