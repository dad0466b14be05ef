"""The fused steps: cuBLAS for the plain matrix products, and Triton kernels for all between them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.ops import reference
from swinkit.ops.contract import Block, LayerScales, Linear, Norm
from swinkit.ops.gpu.mlp import mlp
from swinkit.ops.gpu.residual import MAX_WIDTH, residual


class TritonSteps:
    """Under `torch.compile` only attention is ours, and Inductor fuses the rest."""

    def __init__(self, window_attention: Callable[..., Tensor]) -> None:
        self._window_attention = window_attention

    def block(self, x: Tensor, block: Block, scales: LayerScales | None = None) -> Tensor:
        block = block.scaled(scales)
        if x.shape[-1] > MAX_WIDTH or torch.compiler.is_compiling():
            return reference.block(x, block, self._window_attention)
        post = block.post_norm
        x, feed = (x, x) if post else residual(x, norm=block.norm1)
        branch = F.linear(self._attend(F.linear(feed, *block.qkv), block), block.proj.weight)
        norm = block.norm1 if post else block.norm2
        x, feed = residual(x, branch, block.proj.bias, block.keep1, norm, post=post, feeds=True)
        if post:
            return residual(x, mlp(feed, block.fc1, block.fc2), None, block.keep2, block.norm2, post=True)[0]
        return mlp(feed, block.fc1, block.fc2, x, block.keep2)

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, post_norm: bool) -> Tensor:
        if norm.weight.shape[0] > MAX_WIDTH or torch.compiler.is_compiling():
            return reference.norm_linear(x, norm, linear, post_norm)
        if post_norm:
            return residual(branch=F.linear(x, linear.weight), bias=linear.bias, norm=norm, post=True)[0]
        return F.linear(residual(x, norm=norm)[1], *linear)

    def _attend(self, qkv: Tensor, block: Block) -> Tensor:
        if block.window is None:
            return reference.global_attention(qkv, block.heads)
        return self._window_attention(qkv, block.qkv.bias, block.table, block.scale, block.heads, block.window)
