"""A model as one ONNX graph. torch traces all but the transformer blocks, which `blocks.py` writes."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from swinkit.exporting.blocks import Blocks
from swinkit.exporting.nodes import Nodes, constant_of
from swinkit.models import Network, Swin, backbone_of
from swinkit.ops.contract import Block

OPSET = 18
INPUT = "image"
_DOMAIN = "swinkit"  # of the nodes that stand for blocks until they are written
_LARGEST_FOLDED = 2**15  # values. A runtime computes larger constants as it loads the file, which so stays small
_TRACED_AT = (2, 2053, 3079)  # so large that no map has a side of 1, which torch would take to hold always


def trace(
    model: Network, size: tuple[int, int] | None = None, batch: int | None = None, convolve: bool = False
) -> ir.Model:
    """What is None stays free. The model loses its blocks, so pass a copy."""
    stages = _take_blocks(model)
    free = {0: batch, 2: size, 3: size}
    shape = (batch or _TRACED_AT[0], model.config.in_channels, *(size or _TRACED_AT[1:]))
    dynamic = {axis: torch.export.Dim.DYNAMIC for axis, fixed in free.items() if fixed is None}
    with torch.no_grad(), _quietly():
        program = torch.export.export(_Tensors(model), (torch.empty(shape),), dynamic_shapes=(dynamic,), strict=False)
        names = list(getattr(model, "flat_outputs", ["logits" if model.config.num_classes else "embedding"]))
        exported = torch.onnx.export(
            program, input_names=[INPUT], output_names=names, opset_version=OPSET, verbose=False, optimize=False
        )
        assert exported is not None
        graph = exported.model
        _name_axes(graph)
        optimizer.optimize(graph, output_size_limit=_LARGEST_FOLDED)
        for node in list(graph.graph):
            if node.domain == _DOMAIN:
                _write_blocks(node, stages, convolve)
            elif node.op_type == "Pad" and (pads := constant_of(node.inputs[1])) is not None and not pads.any():
                ir.convenience.replace_all_uses_with(node.outputs, node.inputs[:1])
        del graph.opset_imports[_DOMAIN]
        optimizer.fold_constants(graph, onnx_shape_inference=True, output_size_limit=_LARGEST_FOLDED)
    return tidy(graph)


def tidy(graph: ir.Model) -> ir.Model:
    """Without unused nodes, repeated constants, or the paths and source lines that torch notes on each node."""
    for step in (
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(size_limit=16),
        passes.RemoveUnusedOpsetsPass(),
        passes.ClearMetadataAndDocStringPass(),
    ):
        step(graph)
    return graph


class _Tensors(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x: Tensor) -> Any:
        return self.model.flat(x) if self.model.task == "detect" else self.model(x)


class _Placeholder(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        attributes = {"index": self.index}
        return torch.onnx.ops.symbolic(f"{_DOMAIN}::Blocks", (x,), attributes, dtype=x.dtype, shape=x.shape, version=1)


@torch.no_grad()
def _take_blocks(model: Network) -> list[list[Block]]:
    backbone: Any = backbone_of(model)
    stages = []
    for index, owner in enumerate(backbone.stages if isinstance(backbone, Swin) else [backbone]):
        stages.append([block.operands() for block in owner.blocks])
        owner.blocks = nn.ModuleList([_Placeholder(index)])
    return stages


def _write_blocks(node: ir.Node, stages: list[list[Block]], convolve: bool) -> None:
    index, (x,), (old,) = node.attributes["index"].as_int(), node.inputs, node.outputs
    assert x is not None and old.shape is not None and node.graph is not None
    sides = [side if isinstance(side, int) else None for side in old.shape[1:-1]]
    new = Blocks(Nodes(node, f"stage{index}"), stages[index], sides, convolve).write(x)
    new.type, new.shape = old.type, old.shape
    ir.convenience.replace_all_uses_with(old, new)
    node.graph.remove(node, safe=True)


def _name_axes(graph: ir.Model) -> None:
    """torch calls them s77 and the like."""
    shape = graph.graph.inputs[0].shape
    assert shape is not None
    names = dict(zip(map(str, shape), ("batch", "channels", "height", "width"), strict=True))
    for value in (*graph.graph.inputs, *(value for node in graph.graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([d if isinstance(d, int) else names.get(str(d), d) for d in value.shape])


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's notices are about its own insides. The check of the finished file says whether it is right."""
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
