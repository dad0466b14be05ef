"""Half precision, as autocast has it: the products and the weights in fp16, and all else in fp32.

Norms, softmax, residual sums and box arithmetic so keep their range, and so do the graph's input and outputs.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from swinkit._errors import SwinkitError
from swinkit.exporting.nodes import PRODUCTS, Nodes, constant_of, replace

_FOLLOWERS = ("Reshape", "Transpose", "Gather", "Relu")  # exact in either type, so they take what comes


def to_half(model: ir.Model) -> None:
    graph = model.graph
    halves: dict[ir.Value, ir.Value] = {}  # each fp32 value's fp16 twin
    computed: set[ir.Value] = set()  # the fp32 values that are only casts of their twins

    def half(value: ir.Value, op: Nodes) -> ir.Value:
        if value not in halves:
            array = constant_of(value)
            if array is not None and np.abs(array).max(initial=0) > np.finfo(np.float16).max:
                raise SwinkitError("Some of the model's weights are too large for fp16. Export it without --fp16.")
            halves[value] = op.Cast(value, to=ir.DataType.FLOAT16) if array is None else op.constant(array.astype("f2"))
        return halves[value]

    for index, node in enumerate(list(graph)):
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type in PRODUCTS and any(value in computed or constant_of(value) is not None for value in inputs):
            count = len(inputs)
        elif node.op_type in _FOLLOWERS and inputs[0] in computed:
            count = 1
        else:
            continue
        op = Nodes(node, f"half{index}")
        operands = [half(value, op) for value in inputs[:count]] + inputs[count:]
        twin = getattr(op, node.op_type)(*operands, **node.attributes)
        cast = op.Cast(twin, to=ir.DataType.FLOAT)
        replace(node, cast)
        halves[cast] = twin
        computed.add(cast)
    RemoveUnusedNodesPass()(model)
