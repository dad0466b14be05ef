"""The three matrix products that train a linear layer, in fp32 or bf16. Weights and sums are always fp32."""

from typing import Any

import torch
from torch import Tensor

from swinkit.ops.contract import Linear, Norm
from swinkit.ops.cpu import structs
from swinkit.ops.cpu.library import Library, checked, norm_struct
from swinkit.ops.cpu.maps import Map

_BLOCK = 384  # the side of a task's block of results, as in csrc/training/gemm.h


class Gemm:
    """`dtype` is what both operands are rounded to. A result is stored in it too if `rounded`, and else in fp32."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self.library, self.dtype = library, dtype
        self._job = {torch.float32: structs.GemmJob, torch.bfloat16: structs.Bf16GemmJob}[dtype]

    def linear(
        self,
        x: Map,
        layer: Linear,
        norm: Norm | None = None,
        gelu: bool = False,
        base: Map | None = None,
        rounded: bool = False,
    ) -> Tensor:
        """base + layer(norm(x)), or base + layer(gelu(x))."""
        outputs, inputs = len(layer.weight), x.shape[-1]
        tokens = x.struct(dtype=torch.float32 if norm else self.dtype)
        left = structs.Operand(map=tokens, norm=norm_struct(norm, inputs), gelu=gelu)
        right = structs.Operand(map=Map(layer.weight).struct((outputs, inputs)))
        return self._each_token(x, outputs, base, rounded, left=left, right=right, bias=checked(layer.bias, outputs))

    def input_gradient(
        self, grad: Map, layer: Linear, gelu_input: Tensor | None = None, base: Map | None = None, rounded: bool = False
    ) -> Tensor:
        """base + the gradient of the layer's input, or of `gelu_input` if GELU of that was its input."""
        outputs, inputs = grad.shape[-1], layer.weight.shape[-1]
        return self._each_token(
            grad,
            inputs,
            base,
            rounded,
            left=structs.Operand(map=grad.struct(dtype=self.dtype)),
            right=structs.Operand(map=Map(layer.weight).struct((outputs, inputs)), sums_tokens=True),
            gelu_input=None if gelu_input is None else Map(gelu_input).struct((*grad.shape[:-1], inputs), self.dtype),
        )

    def layer_gradients(self, x: Map, grad: Map, gelu: bool = False) -> Linear:
        """The gradients of a linear layer whose input was x, or gelu(x)."""
        tokens, outputs, inputs = x.tokens, grad.shape[-1], x.shape[-1]
        # A small layer has too few blocks to share among the threads, so its tokens are shared too.
        parts = max(1, min(tokens // (4 * _BLOCK), 2 * torch.get_num_threads() * _BLOCK**2 // (outputs * inputs)))
        weight, bias = self.library.empty(parts, outputs, inputs), self.library.empty(parts, outputs)
        job = self._job(
            left=structs.Operand(map=grad.struct((*x.shape[:-1], outputs), self.dtype), sums_tokens=True),
            right=structs.Operand(map=x.struct(dtype=self.dtype), gelu=gelu, sums_tokens=True),
            rows=outputs,
            columns=inputs,
            depth=tokens,
            parts=parts,
            out=Map(weight).struct(),
            left_totals=bias,
        )
        self.library.run(job)
        return Linear(weight.sum(0), bias.sum(0)) if parts > 1 else Linear(weight[0], bias[0])

    def _each_token(self, x: Map, columns: int, base: Map | None, rounded: bool, **operands: Any) -> Tensor:
        shape = (*x.shape[:-1], columns)
        if base is None:
            out = Map(self.library.empty(*shape, dtype=self.dtype if rounded else torch.float32))
        else:
            out = base.successor(self.library)
            operands["base"] = checked(base.tensor, *base.tensor.shape)
        sizes = {"rows": x.tokens, "columns": columns, "depth": x.shape[-1], "parts": 1}
        self.library.run(self._job(**operands, **sizes, out=out.struct(shape, self.dtype)))
        return out.tensor
