"""The fp32 kernels that read a model's own weights, as functions of tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from swinkit.ops.contract import Linear, Norm, Window
from swinkit.ops.cpu import structs
from swinkit.ops.cpu.library import Library, checked, norm_struct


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
        out, width = self.empty(*x.shape[:-1], layer.weight.shape[0]), x.shape[-1]
        job = structs.LinearJob(
            x=x.contiguous(),
            tokens=_tokens(x),
            norm=norm_struct(norm, width),
            layer=_layer(layer, width),
            gelu=gelu,
            output=structs.Output(
                out=out, residual=_residual(residual, out), gelu_input=checked(gelu_input, *out.shape)
            ),
        )
        self.run(job)
        return out

    def mlp(
        self, x: Tensor, fc1: Linear, fc2: Linear, norm: Norm | None, residual: Residual | None, keep_hidden: bool
    ) -> tuple[Tensor, Tensor | None]:
        """residual + fc2(gelu(fc1(norm(x)))), and fc1's result if it is asked for."""
        if not (keep_hidden or self.ask("mlp_suits", _tokens(x), torch.get_num_threads())):
            return self.linear(self.linear(x, fc1, norm, gelu=True), fc2, residual=residual), None
        out = self.empty(*x.shape[:-1], fc2.weight.shape[0])
        hidden = self.empty(*x.shape[:-1], fc1.weight.shape[0]) if keep_hidden else None
        job = structs.MlpJob(
            x=x.contiguous(),
            tokens=_tokens(x),
            norm=norm_struct(norm, x.shape[-1]),
            fc1=_layer(fc1, x.shape[-1]),
            fc2=_layer(fc2, fc1.weight.shape[0]),
            output=structs.Output(out=out, residual=_residual(residual, out)),
            hidden=hidden,
        )
        self.run(job)
        return out, hidden

    def norm(self, x: Tensor, norm: Norm, residual: Residual | None, in_place: bool) -> Tensor:
        out, width = x if in_place else self.empty(*x.shape), x.shape[-1]
        job = structs.NormJob(
            x=x, tokens=_tokens(x), width=width, norm=norm_struct(norm, width), residual=_residual(residual, x), out=out
        )
        self.run(job)
        return out

    def norm_backward(
        self, x: Tensor, norm: Norm, grad: Tensor, bypass: Tensor | None = None, recompute: bool = False
    ) -> tuple[Tensor, Norm]:
        """The gradients of x, plus `bypass`, and of the norm. With `recompute`, `grad` is overwritten by norm(x)."""
        tokens, width = _tokens(x), x.shape[-1]
        parts = min(-(-tokens // 64), 64)
        grad_x, sums = self.empty(*x.shape), self.empty(parts, 2, width).zero_()
        job = structs.NormBackwardJob(
            x=x.contiguous(),
            grad=checked(grad, *x.shape),
            tokens=tokens,
            width=width,
            norm=norm_struct(norm, width),
            bypass=checked(bypass, *x.shape),
            parts=parts,
            grad_x=grad_x,
            grad_parameters=sums,
            y=grad if recompute else None,
        )
        self.run(job)
        weight, bias = sums.sum(0)
        return grad_x, Norm(weight, bias, norm.eps)

    def transposed(self, layer: Linear) -> Linear:
        """The layer that carries gradients back through this one."""
        outputs, inputs = layer.weight.shape
        weight = self.empty(inputs, outputs)
        self.run(structs.TransposeJob(x=layer.weight.contiguous(), rows=outputs, columns=inputs, out=weight))
        return Linear(weight, None)

    def layer_gradients(self, x: Tensor, grad: Tensor, gelu: bool = False) -> Linear:
        """The gradients of a linear layer whose input was x, or gelu(x)."""
        tokens, outputs, inputs = _tokens(x), grad.shape[-1], x.shape[-1]
        parts = self.ask("weight_grad_parts", tokens, outputs, inputs, torch.get_num_threads())
        weight, bias = self.empty(parts, outputs, inputs), self.empty(parts, outputs)
        job = structs.WeightGradJob(
            grad=checked(grad.reshape(-1, outputs), tokens, outputs),
            x=x.contiguous(),
            tokens=tokens,
            outputs=outputs,
            inputs=inputs,
            gelu=gelu,
            parts=parts,
            grad_weight=weight,
            grad_bias=bias,
        )
        self.run(job)
        return Linear(weight.sum(0), bias.sum(0)) if parts > 1 else Linear(weight[0], bias[0])

    def attention(
        self, qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
    ) -> Tensor:
        out = self.empty(*qkv.shape[:3], qkv.shape[3] // 3)
        self.run(_attention_job(qkv, pad, table, scale, heads, window, out))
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
        forward = _attention_job(qkv, pad, table, scale, heads, window, grad)
        checked(grad, *qkv.shape[:3], qkv.shape[3] // 3)
        shapes = (qkv.shape[3],), (window.table_rows, heads), (heads,)
        grad_qkv, sums = self.empty(*qkv.shape), [self.empty(forward.runs, *shape).zero_() for shape in shapes]
        job = structs.AttentionBackwardJob(
            forward=forward, grad=grad, grad_qkv=grad_qkv, grad_pad=sums[0], grad_table=sums[1], grad_scale=sums[2]
        )
        self.run(job)
        return AttentionGradients(grad_qkv, *(part.sum(0) for part in sums))

    def roi_align(self, x: Tensor, regions: Tensor, side: int, scale: float) -> Tensor:
        """From a map (B, H, W, C) and regions (N, 5), as torchvision takes them, to (N, side, side, C)."""
        (batch, height, width, channels), count = x.shape, len(regions)
        if height * width == 0 or not ((regions[:, 0] >= 0) & (regions[:, 0] < batch)).all():
            raise RuntimeError(f"The CPU kernel expected regions inside a batch of shape {tuple(x.shape)}.")
        out = self.empty(count, side, side, channels)
        job = structs.RoiAlignJob(
            x=checked(x, *x.shape),
            height=height,
            width=width,
            channels=channels,
            regions=checked(regions, count, 5),
            count=count,
            side=side,
            scale=scale,
            out=out,
        )
        self.run(job)
        return out


def check_attention(channels: int, heads: int, window: Window | None) -> None:
    """`channels` are those of q, k and v together."""
    shifts_fit = window is None or (0 <= window.down < window.height and 0 <= window.right < window.width)
    if heads < 1 or channels == 0 or channels % (3 * heads) or not shifts_fit:
        raise RuntimeError(f"Cannot attend over {channels} channels with {heads} heads in {window}.")


def _attention_job(
    qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window, out: Tensor
) -> structs.Struct:
    batch, height, width, channels = qkv.shape
    check_attention(channels, heads, window)
    windows = batch * -(-height // window.height) * -(-width // window.width)
    return structs.AttentionJob(
        qkv=checked(qkv, *qkv.shape),
        pad=checked(pad, channels),
        table=checked(table, window.table_rows, heads),
        scale=checked(scale, heads),
        batch=batch,
        height=height,
        width=width,
        heads=heads,
        size=channels // (3 * heads),
        window=structs.Window(**window._asdict()),
        # Short runs share out well and keep a window's tokens in cache for all its heads; long ones spread the cost of
        # laying out the bias. The thread count plays no part, so it cannot change the order of any sum.
        runs=max(-(-windows // 16), min(windows, -(-48 // heads))),
        out=out,
    )


def _tokens(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _layer(layer: Linear, inputs: int) -> structs.Struct:
    outputs = layer.weight.shape[0]
    weight, bias = checked(layer.weight, outputs, inputs), checked(layer.bias, outputs)
    return structs.Layer(weight=weight, bias=bias, outputs=outputs, inputs=inputs)


def _residual(residual: Residual | None, out: Tensor) -> structs.Struct | None:
    if residual is None:
        return None
    base, keep = checked(residual.base, *out.shape), checked(residual.keep, out.shape[0])
    return structs.Residual(base=base, keep=keep, image_tokens=out.shape[1:-1].numel())
