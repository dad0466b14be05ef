"""The compiled kernels as functions of tensors. C++ trusts the sizes it is given, so every shape is checked here."""

from typing import NamedTuple

import torch
from torch import Tensor

from swinkit.ops.contract import Linear, Norm, Window
from swinkit.ops.cpu.library import Library

Field = Tensor | float | None


class Residual(NamedTuple):
    """What a result is added to: base + keep[image] * result."""

    base: Tensor
    keep: Tensor | None = None


class AttentionGradients(NamedTuple):
    qkv: Tensor
    pad: Tensor
    table: Tensor
    scale: Tensor


class Kernel(Library):
    def linear(
        self,
        x: Tensor,
        layer: Linear,
        norm: Norm | None = None,
        residual: Residual | None = None,
        gelu: bool = False,
        gelu_input: Tensor | None = None,
    ) -> Tensor:
        """layer(norm(x)), then one of: a residual sum, GELU, or the product with GELU's slope at `gelu_input`."""
        out = self.empty(*x.shape[:-1], layer.weight.shape[0])
        source = (x.contiguous(), _tokens(x), *_norm(norm, x), *_layer(layer, x.shape[-1]))
        self.run("linear", *source, gelu, out, *_residual(residual, out), _shaped(gelu_input, *out.shape))
        return out

    def mlp(
        self, x: Tensor, fc1: Linear, fc2: Linear, norm: Norm | None, residual: Residual | None, keep_hidden: bool
    ) -> tuple[Tensor, Tensor | None]:
        """residual + fc2(gelu(fc1(norm(x)))), and fc1's result if it is asked for."""
        if not (keep_hidden or self.plan("mlp_suits", _tokens(x))):
            return self.linear(self.linear(x, fc1, norm, gelu=True), fc2, residual=residual), None
        out = self.empty(*x.shape[:-1], fc2.weight.shape[0])
        hidden = self.empty(*x.shape[:-1], fc1.weight.shape[0]) if keep_hidden else None
        layers = (*_norm(norm, x), *_layer(fc1, x.shape[-1]), *_layer(fc2, fc1.weight.shape[0]))
        self.run("mlp", x.contiguous(), _tokens(x), *layers, out, *_residual(residual, out), None, hidden)
        return out, hidden

    def norm(self, x: Tensor, norm: Norm, residual: Residual | None, in_place: bool) -> Tensor:
        out = x if in_place else self.empty(*x.shape)
        self.run("norm", x, _tokens(x), x.shape[-1], *_norm(norm, x), *_residual(residual, x), out)
        return out

    def norm_backward(
        self, x: Tensor, norm: Norm, grad: Tensor, bypass: Tensor | None = None, recompute: bool = False
    ) -> tuple[Tensor, Norm]:
        """The gradients of x, plus `bypass`, and of the norm. With `recompute`, `grad` is overwritten by norm(x)."""
        tokens, width = _tokens(x), x.shape[-1]
        parts = min(-(-tokens // 64), 64)
        grad_x, sums = self.empty(*x.shape), self.empty(parts, 2, width).zero_()
        source = (x.contiguous(), _shaped(grad, *x.shape), tokens, width, *_norm(norm, x), _shaped(bypass, *x.shape))
        self.run("norm_backward", *source, parts, grad_x, sums, grad if recompute else None)
        weight, bias = sums.sum(0)
        return grad_x, Norm(weight, bias, norm.eps)

    def transposed(self, layer: Linear) -> Linear:
        """The layer that carries gradients back through this one."""
        outputs, inputs = layer.weight.shape
        weight = self.empty(inputs, outputs)
        self.run("transpose", layer.weight.contiguous(), outputs, inputs, weight)
        return Linear(weight, None)

    def layer_gradients(self, x: Tensor, grad: Tensor, gelu: bool = False) -> Linear:
        """The gradients of a linear layer whose input was x, or gelu(x)."""
        sizes = tokens, outputs, inputs = _tokens(x), grad.shape[-1], x.shape[-1]
        parts = self.plan("weight_grad_parts", *sizes)
        weight, bias = self.empty(parts, outputs, inputs), self.empty(parts, outputs)
        flat = _shaped(grad.reshape(-1, outputs), tokens, outputs)
        self.run("weight_grad", flat, x.contiguous(), *sizes, gelu, parts, weight, bias)
        return Linear(weight.sum(0), bias.sum(0)) if parts > 1 else Linear(weight[0], bias[0])

    def attention(
        self, qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
    ) -> Tensor:
        job, _ = _attention(qkv, pad, table, scale, heads, window)
        out = self.empty(*qkv.shape[:3], qkv.shape[3] // 3)
        self.run("attention", *job, out)
        return out

    def attention_backward(
        self,
        grad: Tensor,
        qkv: Tensor,
        pad: Tensor | None,
        table: Tensor | None,
        scale: Tensor | None,
        heads: int,
        window: Window,
    ) -> AttentionGradients:
        """`grad` is overwritten by the attention's output, which the pass recomputes."""
        job, runs = _attention(qkv, pad, table, scale, heads, window)
        _shaped(grad, *qkv.shape[:3], qkv.shape[3] // 3)
        shapes = (qkv.shape[3],), ((2 * window.size - 1) ** 2, heads), (heads,)
        grad_qkv, sums = self.empty(*qkv.shape), [self.empty(runs, *shape).zero_() for shape in shapes]
        self.run("attention_backward", *job, grad, grad, grad_qkv, *sums)
        return AttentionGradients(grad_qkv, *(part.sum(0) for part in sums))


def _attention(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
) -> tuple[tuple[Field, ...], int]:
    """An AttentionJob up to its output, and the number of runs that its windows are shared among."""
    batch, height, width, channels = qkv.shape
    if heads < 1 or channels == 0 or channels % (3 * heads) or not 0 <= window.shift < window.size:
        raise RuntimeError(f"Cannot attend over {channels} channels with {heads} heads in {window}.")
    windows = batch * -(-height // window.size) * -(-width // window.size)
    # Short runs share out well and keep a window's tokens in cache for all its heads; long ones spread the cost of
    # laying out the bias. The thread count plays no part, so it cannot change the order of any sum.
    runs = max(-(-windows // 16), min(windows, -(-48 // heads)))
    operands = (_shaped(pad, channels), _shaped(table, (2 * window.size - 1) ** 2, heads), _shaped(scale, heads))
    geometry = (batch, height, width, heads, channels // (3 * heads), window.size, *window.shifts(height, width))
    return (_shaped(qkv, *qkv.shape), *operands, *geometry, runs), runs


def _tokens(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _shaped(tensor: Tensor | None, *shape: int) -> Tensor | None:
    if tensor is None:
        return None
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_cpu:
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise RuntimeError(f"The CPU kernel expected torch.float32 {shape}, not {found}.")
    return tensor.contiguous()


def _layer(layer: Linear, inputs: int) -> tuple[Field, ...]:
    outputs = layer.weight.shape[0]
    return _shaped(layer.weight, outputs, inputs), _shaped(layer.bias, outputs), outputs, inputs


def _norm(norm: Norm | None, x: Tensor) -> tuple[Field, ...]:
    if norm is None:
        return None, None, 0.0
    return _shaped(norm.weight, x.shape[-1]), _shaped(norm.bias, x.shape[-1]), float(norm.eps)


def _residual(residual: Residual | None, out: Tensor) -> tuple[Field, ...]:
    if residual is None:
        return None, None, 1
    return _shaped(residual.base, *out.shape), _shaped(residual.keep, out.shape[0]), out.shape[1:-1].numel()
