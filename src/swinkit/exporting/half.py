"""Half precision, as autocast has it: the layers and their activations in fp16, and all else in fp32.

Norms, softmax, residual sums, box arithmetic and the graph's input and outputs keep fp32's range.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from swinkit._errors import SwinkitError
from swinkit.exporting.nodes import PRODUCTS, Nodes, constant_of, replace


def to_half(model: ir.Model) -> None:
    halves: dict[ir.Value, ir.Value] = {}  # the fp16 copy of each fp32 value
    computed: set[ir.Value] = set()  # the fp32 values that are only casts of an fp16 result

    def half(value: ir.Value, op: Nodes) -> ir.Value:
        if value not in halves:
            array = constant_of(value)
            if array is not None and np.abs(array).max(initial=0) > np.finfo(np.float16).max:
                raise SwinkitError("Some of the model's weights are too large for fp16. Export it without --fp16.")
            halves[value] = op.Cast(value, to=ir.DataType.FLOAT16) if array is None else op.constant(array.astype("f2"))
        return halves[value]

    for index, node in enumerate(list(model.graph)):
        inputs = [value for value in node.inputs if value is not None]
        kinds = ["half" if each in computed else "full" if constant_of(each) is None else "fixed" for each in inputs]
        if count := _half_inputs(node.op_type, kinds):
            op = Nodes(node, f"half{index}")
            operands = [half(value, op) for value in inputs[:count]] + inputs[count:]
            result = getattr(op, node.op_type)(*operands, **node.attributes)
            replace(node, cast := op.Cast(result, to=ir.DataType.FLOAT))
            halves[cast] = result
            computed.add(cast)
    RemoveUnusedNodesPass()(model)


def _half_inputs(op_type: str, kinds: list[str]) -> int:
    """How many of a node's inputs become fp16, given what each is now. 0 leaves the node in fp32."""
    if op_type in PRODUCTS:
        return len(kinds) if set(kinds) != {"full"} else 0
    if op_type in ("Reshape", "Transpose", "Gather", "Relu", "Erf"):
        return int(kinds[0] == "half")
    is_bias_or_gelu = op_type in ("Add", "Div", "Mul") and sorted(kinds) == ["fixed", "half"]
    return 2 if is_bias_or_gelu or (op_type == "Mul" and kinds == ["half", "half"]) else 0
