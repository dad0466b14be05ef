"""Transformer blocks as ONNX nodes: what `ops/reference.py` computes, arranged so that a runtime copies little.

They are written here and not traced, because tracing a Swin's blocks with symbolic sizes takes minutes.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from onnx_ir import Value

from swinkit.exporting.nodes import Nodes
from swinkit.exporting.windows import layout, relative_bias
from swinkit.ops.contract import MASK, Block, Linear, Norm, Window

_TINY = float(np.finfo(np.float32).tiny)
# exp(MASK) is a subnormal number, and products with those cost ONNX Runtime a fifth of its time on Intel processors.
# V2 keeps MASK: its logits reach ±100, so its masked pairs do affect the result.
_HARD_MASK = -1e4


class Blocks:
    """One stage of a Swin, on (B, H, W, C), or the whole of a ViT, on (B, N, C). Inside, tokens are a matrix's rows.

    `sides` holds H and W, or N, with None for what is known only when the graph runs. `convolve` writes a Swin's MLPs
    as 1 x 1 convolutions, which ONNX Runtime computes faster than matrix products on a CPU.
    """

    def __init__(self, op: Nodes, blocks: Sequence[Block], sides: Sequence[int | None], convolve: bool) -> None:
        self.op, self.blocks, self.static_sides = op, blocks, sides
        self.heads, self.width, window = blocks[0].heads, len(blocks[0].proj.weight), blocks[0].window
        self.convolve = convolve and window is not None
        self.padded = window is not None and any(side is None or side % window.size for side in sides)

    def write(self, x: Value) -> Value:
        op = self.op
        self.sides = [
            op.Shape(x, start=axis, end=axis + 1) if side is None else op.constant([side])
            for axis, side in enumerate(self.static_sides, 1)
        ]
        self.count = op.Mul(*self.sides) if len(self.sides) == 2 else self.sides[0]
        windows = dict.fromkeys(block.window for block in self.blocks if block.window)
        masked = _HARD_MASK if self.blocks[0].scale is None else MASK
        self.layouts = {
            window: layout(op, self.sides[0], self.sides[1], self.heads, window, masked) for window in windows
        }
        x = op.view(x, -1, self.width)
        for block in self.blocks:
            for branch, norm in ((self._attention, block.norm1), (self._mlp, block.norm2)):
                y = self._norm(branch(x, block), norm) if block.post_norm else branch(self._norm(x, norm), block)
                x = op.Add(x, y)
        return op.view(x, -1, *self.sides, self.width)

    def _attention(self, x: Value, block: Block) -> Value:
        op, head_width = self.op, self.width // self.heads
        if self.padded:  # add one zero token to each image, which every padded position then reads
            x = op.view(op.Pad(op.view(x, -1, self.count, self.width), [0, 0, 0, 0, 1, 0]), -1, self.width)
        # The softmax cancels the key's bias. Its weights sum to one, so the value's bias can join the projection's.
        weights = block.qkv.weight.chunk(3)
        q_bias, _, v_bias = (torch.zeros(3 * self.width) if block.qkv.bias is None else block.qkv.bias).chunk(3)
        factor = head_width**-0.5 if block.scale is None else 1.0
        q = self._linear(x, Linear(weights[0] * factor, q_bias * factor))
        k, v = (self._linear(x, Linear(weight, None)) for weight in weights[1:])
        if block.scale is not None:
            q, k = op.Mul(self._l2_normalize(q), block.scale[:, None]), self._l2_normalize(k)
        x = (
            self._global_attention(q, k, v)
            if block.window is None
            else self._window_attention(q, k, v, block, block.window)
        )
        proj = Linear(block.proj.weight, torch.nn.functional.linear(v_bias, *block.proj))
        return self._linear(op.view(x, -1, self.width), proj)

    def _global_attention(self, *qkv: Value) -> Value:
        op, head_width = self.op, self.width // self.heads
        q, k, v = (op.Transpose(op.view(x, -1, self.count, self.heads, head_width), perm=[0, 2, 1, 3]) for x in qkv)
        return op.Transpose(self._attend(q, k, v, None), perm=[0, 2, 1, 3])

    def _window_attention(self, q: Value, k: Value, v: Value, block: Block, window: Window) -> Value:
        op, heads, head_width, area = self.op, self.heads, self.width // self.heads, window.size**2
        to_windows, to_map, mask, windows = self.layouts[window]
        bias = None if block.table is None else relative_bias(op, op.constant(block.table.T), window.size)
        groups: int | Value = heads
        if mask is not None:  # OpenVINO fuses attention only over four axes, so the windows share one with the heads
            groups = op.Mul(windows, heads)
            bias = op.Add(mask, np.zeros((heads, 1, 1)) if bias is None else bias)
        if bias is not None:
            bias = op.view(bias, 1, -1, area, area)
        by_head = op.sizes(-1, op.Mul(op.Add(self.count, int(self.padded)), heads), head_width)
        by_window = op.sizes(-1, groups, area, head_width)
        q, k, v = (op.Reshape(op.Gather(op.Reshape(x, by_head), to_windows, axis=1), by_window) for x in (q, k, v))
        return op.Gather(
            op.view(self._attend(q, k, v, bias), -1, op.Mul(windows, heads * area), head_width), to_map, axis=1
        )

    def _attend(self, q: Value, k: Value, v: Value, bias: Value | None) -> Value:
        op = self.op
        logits = op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2]))
        return op.MatMul(op.Softmax(logits if bias is None else op.Add(logits, bias), axis=-1), v)

    def _l2_normalize(self, x: Value) -> Value:
        """Over each head's channels. A padded key is zero, and stays so."""
        op = self.op
        x = op.view(x, -1, self.heads, self.width // self.heads)
        return op.Div(x, op.Sqrt(op.Max(op.ReduceSumSquare(x, [2]), _TINY)))

    def _mlp(self, x: Value, block: Block) -> Value:
        op = self.op
        if not self.convolve:
            return self._linear(self._gelu(self._linear(x, block.fc1)), block.fc2)
        x = op.Transpose(op.view(x, -1, *self.sides, self.width), perm=[0, 3, 1, 2])
        x = self._gelu(op.Conv(x, block.fc1.weight[..., None, None], block.fc1.bias, kernel_shape=[1, 1]))
        x = op.Conv(x, block.fc2.weight[..., None, None], block.fc2.bias, kernel_shape=[1, 1])
        return op.view(op.Transpose(x, perm=[0, 2, 3, 1]), -1, self.width)

    def _gelu(self, x: Value) -> Value:
        """In the form that the runtimes recognise. ONNX's own Gelu needs a newer operator set."""
        op = self.op
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)

    def _linear(self, x: Value, linear: Linear) -> Value:
        x = self.op.MatMul(x, linear.weight.T)
        return x if linear.bias is None else self.op.Add(x, linear.bias)

    def _norm(self, x: Value, norm: Norm) -> Value:
        return self.op.LayerNormalization(x, norm.weight, norm.bias, axis=-1, epsilon=float(norm.eps))
