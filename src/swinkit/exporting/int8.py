"""INT8 by ONNX Runtime's quantiser, as symmetric QuantizeLinear and DequantizeLinear pairs, which TensorRT reads too.

Only the layers' weights and inputs are quantised. Attention, norms, residual sums and the patch embedding are not.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime import quantization

from swinkit.exporting.graph import INPUT
from swinkit.exporting.nodes import PRODUCTS, Nodes, constant_of, replace
from swinkit.inference import runtimes

Inputs = Callable[[], Iterable[np.ndarray]]  # read afresh for each pass, so that no image is held

_OUTLIER_QUANTILE = 0.9  # a layer's input channels that peak above this are its outliers
_NEGLIGIBLE = 1e-30


def quantise(model: ir.Model, inputs: Inputs, scratch: Path) -> ir.Model:
    """This changes `model`. `scratch` is a folder for the quantiser's files."""
    for index, node in enumerate(_layers(model)):
        if node.op_type in ("MatMul", "Gemm"):
            _as_matmul(node, Nodes(node, f"linear{index}"))
    products = [node for node in _layers(model) if node.op_type == "MatMul"]
    for index, (node, peaks) in enumerate(zip(products, _peaks(model, products, inputs, scratch), strict=True)):
        _shrink_outliers(node, Nodes(node, f"outliers{index}"), peaks)
    passes.RemoveUnusedNodesPass()(model)
    ir.save(model, scratch / "smooth.onnx")

    silence = logging.NullHandler()  # or the quantiser's advice would make the root logger print
    logging.root.addHandler(silence)
    try:
        quantization.quantize_static(
            scratch / "smooth.onnx",
            scratch / "quantised.onnx",
            _Reader(inputs()),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=list(PRODUCTS),
            nodes_to_quantize=[node.name for node in _layers(model)],
            per_channel=True,
            reduce_range=True,  # a processor without VNNI saturates otherwise, and a file may run anywhere
            extra_options={
                "ActivationSymmetric": True,
                "QuantizeBias": False,
                "OpTypesToExcludeOutputQuantization": list(PRODUCTS),
            },
        )
    finally:
        logging.root.removeHandler(silence)
    return passes.RemoveUnusedOpsetsPass()(ir.load(scratch / "quantised.onnx")).model


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: Iterable[np.ndarray]) -> None:
        self.feeds: Iterator[dict[str, np.ndarray]] = ({INPUT: x} for x in inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def _layers(model: ir.Model) -> list[ir.Node]:
    """The products of the image's features with a weight, but for the first, which embeds the patches."""
    features, layers = set(model.graph.inputs), []
    for node in model.graph:
        if node.op_type != "Shape" and features.intersection(node.inputs):
            features.update(node.outputs)
            if node.op_type in PRODUCTS and constant_of(node.inputs[1]) is not None:
                layers.append(node)
    return layers[1:]


def _as_matmul(node: ir.Node, op: Nodes) -> None:
    """A MatMul whose bias is added by Sum. ONNX Runtime would fuse Add into a Gemm, and compute that in floats."""
    x, weight, bias = node.inputs[0], constant_of(node.inputs[1]), node.inputs[2:]
    assert weight is not None
    if node.op_type == "Gemm":
        product = op.MatMul(x, weight.T if node.attributes.get_int("transB") else weight)
        replace(node, op.Sum(product, *bias) if bias else product)
        return
    for user in node.outputs[0].consumers():
        if user.op_type == "Add":
            user.op_type = "Sum"
        elif user.op_type == "Reshape":
            # Without a bias between them, OpenVINO moves the channels' scales past the reshape, and fails.
            # It would drop a bias of zeros.
            tiny_bias = np.linspace(0, _NEGLIGIBLE, weight.shape[1])
            user.replace_input_with(0, Nodes(user, f"{user.name}/bias").Sum(node.outputs[0], tiny_bias))


def _peaks(model: ir.Model, products: list[ir.Node], inputs: Inputs, scratch: Path) -> list[np.ndarray]:
    """For each product, the largest magnitude that each of its input channels reaches."""
    outputs = list(model.graph.outputs)
    for index, node in enumerate(products):
        op, weight = Nodes(node, f"peak{index}"), node.inputs[1]
        assert weight is not None and weight.shape is not None
        peak = op.ReduceMax(op.Abs(op.Reshape(node.inputs[0], [-1, weight.shape[0]])), [0], keepdims=0)
        peak.dtype = ir.DataType.FLOAT
        model.graph.outputs.append(peak)
    ir.save(model, scratch / "peaks.onnx")
    while len(model.graph.outputs) > len(outputs):
        model.graph.outputs.pop()
    session, peaks = runtimes.onnxruntime(scratch / "peaks.onnx", "cpu"), [np.zeros((), np.float32)] * len(products)
    for x in inputs():
        peaks = list(map(np.maximum, peaks, session(x)[len(outputs) :]))
    return peaks


def _shrink_outliers(node: ir.Node, op: Nodes, peaks: np.ndarray) -> None:
    """SmoothQuant (Xiao et al. 2023): scale outlier input channels down, and their weights up.

    This also gives each product an input of its own, without which ONNX Runtime would compute it in floats.
    """
    weight = constant_of(node.inputs[1])
    assert weight is not None
    threshold = max(float(np.quantile(peaks, _OUTLIER_QUANTILE)), float(peaks.max()) / 100, 1e-6)
    factor = np.sqrt(np.maximum(peaks / threshold, 1))
    node.replace_input_with(0, op.Mul(node.inputs[0], 1 / factor))
    node.replace_input_with(1, op.constant(weight * factor[:, None]))
