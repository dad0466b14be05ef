"""The fp32 kernels that read a model's own weights, as functions of tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from swinkit.ops.contract import Linear, Norm, Window
from swinkit.ops.cpu import structs
from swinkit.ops.cpu.library import Library, checked, norm_struct
from swinkit.ops.cpu.maps import Map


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
        base: Tensor | None = None,
        gelu: bool = False,
        scale: Tensor | None = None,
    ) -> Tensor:
        """base + scale * layer(norm(x)), or GELU of that layer's result."""
        out, width = self.empty(*x.shape[:-1], layer.weight.shape[0]), x.shape[-1]
        job = structs.LinearJob(
            x=x.contiguous(),
            tokens=_tokens(x),
            norm=norm_struct(norm, width),
            layer=_layer(layer, width),
            gelu=gelu,
            output=_output(out, scale, base),
        )
        self.run(job)
        return out

    def mlp(
        self, x: Tensor, fc1: Linear, fc2: Linear, norm: Norm | None, base: Tensor | None, scale: Tensor | None = None
    ) -> Tensor:
        """base + scale * fc2(gelu(fc1(norm(x))))"""
        if not self.ask("mlp_suits", _tokens(x), torch.get_num_threads()):
            return self.linear(self.linear(x, fc1, norm, gelu=True), fc2, base=base, scale=scale)
        out = self.empty(*x.shape[:-1], fc2.weight.shape[0])
        job = structs.MlpJob(
            x=x.contiguous(),
            tokens=_tokens(x),
            norm=norm_struct(norm, x.shape[-1]),
            fc1=_layer(fc1, x.shape[-1]),
            fc2=_layer(fc2, fc1.weight.shape[0]),
            output=_output(out, scale, base),
        )
        self.run(job)
        return out

    def norm(self, x: Tensor, norm: Norm, base: Map | None = None, in_place: bool = False) -> Tensor:
        """norm(x), added to the images of `base` that count. `in_place` is for a base without drop path."""
        out = base.successor(self) if base and not in_place else Map(x if in_place else self.empty(*x.shape))
        job = structs.NormJob(
            x=checked(x, *out.shape),
            tokens=_tokens(x),
            norm=norm_struct(norm, x.shape[-1]),
            base=base and checked(base.tensor, *out.tensor.shape),
            out=out.struct(),
        )
        self.run(job)
        return out.tensor

    def norm_backward(
        self, x: Map, norm: Norm, grad: Map, bypass: Tensor | None = None, recompute: bool = False
    ) -> tuple[Tensor, Norm]:
        """The gradients of x, plus `bypass`, and of the norm. With `recompute`, `grad` is overwritten by norm(x)."""
        tokens, width = x.tokens, x.shape[-1]
        parts = min(-(-tokens // 16), 64)
        grad_x = self.empty(*x.shape) if bypass is None else x._replace(tensor=bypass).successor(self).tensor
        sums = self.empty(parts, 2, width).zero_()
        job = structs.NormBackwardJob(
            x=x.struct(),
            grad=grad.struct(x.shape),
            tokens=tokens,
            norm=norm_struct(norm, width),
            bypass=checked(bypass, *x.tensor.shape),
            parts=parts,
            grad_x=checked(grad_x, *x.tensor.shape),
            grad_parameters=sums,
            recompute=recompute,
        )
        self.run(job)
        weight, bias = sums.sum(0)
        return grad_x, Norm(weight, bias, norm.eps)

    def attention(
        self, qkv: Tensor, pad: Tensor | None, table: Tensor | None, scale: Tensor | None, heads: int, window: Window
    ) -> Tensor:
        out = self.empty(*qkv.shape[:3], qkv.shape[3] // 3)
        self.run(_attention_job(qkv, pad, table, scale, heads, window, out))
        return out

    def global_attention(self, qkv: Tensor, heads: int) -> Tensor:
        batch, tokens, channels = qkv.shape
        check_attention(channels, heads, None)
        out = self.empty(batch, tokens, channels // 3)
        sizes = {"batch": batch, "tokens": tokens, "heads": heads, "head_size": channels // 3 // heads}
        if out.numel():
            self.run(structs.GlobalAttentionJob(qkv=checked(qkv, *qkv.shape), out=out, **sizes))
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


def _output(out: Tensor, scale: Tensor | None, base: Tensor | None) -> structs.Struct:
    return structs.Output(out=out, scale=checked(scale, out.shape[-1]), base=checked(base, *out.shape))


def _layer(layer: Linear, inputs: int) -> structs.Struct:
    outputs = layer.weight.shape[0]
    weight, bias = checked(layer.weight, outputs, inputs), checked(layer.bias, outputs)
    return structs.Layer(weight=weight, bias=bias, outputs=outputs, inputs=inputs)
