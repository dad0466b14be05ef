"""Writing ONNX nodes as calls: `op.Add(x, 1)`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


class Nodes:
    """Adds nodes to a graph just before `anchor`. An input that is not a graph's value becomes a constant."""

    def __init__(self, anchor: ir.Node, prefix: str) -> None:
        assert anchor.graph is not None
        self._anchor, self._graph, self._prefix, self._count = anchor, anchor.graph, prefix, 0

    def __getattr__(self, kind: str) -> Callable[..., ir.Value]:
        def add(*inputs: Any, **attributes: Any) -> ir.Value:
            values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
            node = ir.node(kind, values, attributes, name=self._name(kind))
            node.outputs[0].name = self._name(kind.lower())
            self._graph.insert_before(self._anchor, node)
            return node.outputs[0]

        return add

    def constant(self, data: Any) -> ir.Value:
        """Python's whole numbers become int64, and its floats float32."""
        array = data.detach().contiguous().numpy() if isinstance(data, Tensor) else np.asarray(data)
        tensor = ir.tensor(array.astype(np.float32) if array.dtype == np.float64 else array)
        value = ir.val(self._name("constant"), tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def sizes(self, *sizes: int | ir.Value) -> ir.Value:
        """A shape, from whole numbers and from values that hold one each."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)

    def view(self, x: ir.Value, *sizes: int | ir.Value) -> ir.Value:
        return self.Reshape(x, self.sizes(*sizes))

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._prefix}/{kind}_{self._count}"


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def replace(node: ir.Node, value: ir.Value) -> None:
    """Remove a node. `value` takes the place of its one output, and that output's name, type and shape."""
    (old,) = node.outputs
    assert node.graph is not None
    value.name, value.type, value.shape = old.name, old.type, old.shape
    ir.convenience.replace_all_uses_with(old, value, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
