"""A model as one ONNX graph. torch traces all but the transformer blocks, which `blocks.py` writes."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import onnx
import onnx_ir as ir
import torch
import torch._dynamo
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from swinkit.exporting.blocks import Blocks
from swinkit.exporting.nodes import Nodes, constant_of, replace
from swinkit.models import Network, backbone_of
from swinkit.ops.contract import Block
from swinkit.tasks import TASKS
from swinkit.tasks.exportable import ExportRules

OPSET = 18
INPUT = "image"
_DOMAIN = "swinkit"  # of the nodes that stand for blocks until they are written
_LARGEST_FOLDED = 2**15  # values. Larger constants are left for the runtime to compute, to keep the file small
_TRACED_AT = (2, 2053, 3079)  # so large that no map has a side of 1, which torch would make a constant


def trace(
    model: Network, size: tuple[int, int] | None = None, batch: int | None = None, convolve: bool = False
) -> ir.Model:
    """A size or batch of None stays dynamic. This removes the model's blocks, so pass a copy."""
    stages = _take_blocks(model)
    fixed_axes = {0: batch, 2: size, 3: size}
    shape = (batch or _TRACED_AT[0], model.config.in_channels, *(size or _TRACED_AT[1:]))
    rules = TASKS[model.task].export
    constants = rules.constants(model)
    inputs = torch.empty(shape), [torch.empty(()) for _ in constants]
    dynamic_axes = {axis: torch.export.Dim.DYNAMIC for axis, fixed in fixed_axes.items() if fixed is None}
    dynamic = dynamic_axes, [None] * len(constants)
    # ONNX has no assertions, and the bounds that torch asserts on a detector's counts overflow int64.
    with torch.no_grad(), _quietly(), torch._dynamo.config.patch(do_not_emit_runtime_asserts=True):
        program = torch.export.export(_TensorOutputs(model, rules), inputs, dynamic_shapes=dynamic, strict=False)
        exported = torch.onnx.export(
            program,
            input_names=[INPUT, *constants],
            output_names=rules.output_names(model),
            opset_version=OPSET,
            verbose=False,
            optimize=False,
        )
        assert exported is not None
        graph = exported.model
        _name_axes(graph)
        optimizer.optimize(graph, output_size_limit=_LARGEST_FOLDED)
        for node in list(graph.graph):
            if node.domain == _DOMAIN:
                _write_blocks(node, stages, convolve)
            elif node.op_type == "Pad" and (pads := constant_of(node.inputs[1])) is not None and not pads.any():
                assert node.inputs[0] is not None
                ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[0])
        graph.opset_imports.pop(_DOMAIN, None)
        optimizer.fold_constants(graph, onnx_shape_inference=True, output_size_limit=_LARGEST_FOLDED)
    _tidy(graph)
    for name, value in reversed([*constants.items()]):  # only now, so that no equal constant is merged with them
        constant = graph.graph.inputs.pop()
        constant.const_value = ir.tensor(value, ir.DataType.FLOAT, name)
        graph.graph.register_initializer(constant)
    return graph


def save(graph: ir.Model, path: Path, metadata: Mapping[str, str], optional_inputs: Iterable[str] = ()) -> None:
    """`optional_inputs` name constants. In ONNX, a constant that is listed as an input is that input's default."""
    graph.producer_name, graph.producer_version = "swinkit", None
    graph.metadata_props.clear()
    graph.metadata_props.update(metadata)
    file = ir.to_proto(graph)
    for name in optional_inputs:
        file.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ()))
    path.write_bytes(file.SerializeToString())


def _tidy(graph: ir.Model) -> None:
    """Remove unused nodes, repeated constants, and the paths and source lines that torch notes on each node."""
    for step in (
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(size_limit=16),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),
    ):
        step(graph)


class _TensorOutputs(nn.Module):
    """A model whose inputs and outputs are all tensors, as tracing needs."""

    def __init__(self, model: Any, rules: ExportRules) -> None:
        super().__init__()
        self.model, self.rules = model, rules
        self.eval()

    def forward(self, x: Tensor, constants: list[Tensor]) -> Any:
        return self.rules.forward(self.model, x, *constants)


class _Placeholder(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        attributes: dict[str, Any] = {"index": self.index}
        return torch.onnx.ops.symbolic(f"{_DOMAIN}::Blocks", (x,), attributes, dtype=x.dtype, shape=x.shape, version=1)


@torch.no_grad()
def _take_blocks(model: Network) -> list[list[Block]]:
    """Replace each run of transformer blocks with a placeholder, and return the blocks' weights."""
    stages = []
    for index, blocks in enumerate(backbone_of(model).transformer_blocks()):
        stages.append([cast(Any, block).operands() for block in blocks])
        del blocks[:]
        blocks.append(_Placeholder(index))
    return stages


def _write_blocks(node: ir.Node, stages: list[list[Block]], convolve: bool) -> None:
    index, (x,), (old,) = node.attributes["index"].as_int(), node.inputs, node.outputs
    assert x is not None and old.shape is not None
    sides = [side if isinstance(side, int) else None for side in old.shape[1:-1]]
    replace(node, Blocks(Nodes(node, f"stage{index}"), stages[index], sides, convolve).write(x))


def _name_axes(graph: ir.Model) -> None:
    """Name the dynamic axes, which torch calls s77 and the like."""
    shape = graph.graph.inputs[0].shape
    assert shape is not None
    names = dict(zip(map(str, shape), ("batch", "channels", "height", "width"), strict=True))
    for value in (*graph.graph.inputs, *(value for node in graph.graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([d if isinstance(d, int) else names.get(str(d), d) for d in value.shape])


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's warnings, which are about its internals. The finished file is verified anyway."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings(action="ignore"):
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
