"""`swinkit.patch` and `swinkit.unpatch`."""

from dataclasses import replace

from torch import nn

from swinkit import ops
from swinkit.integrations.blocks import Patch
from swinkit.integrations.finding import Report, find_blocks
from swinkit.optimizing import refuse_frozen


def patch(model: nn.Module) -> Report:
    """Run the Swin blocks inside another library's model on swinkit's kernels, in place.

    The model keeps its classes, parameters and results, and still trains. The report lists the blocks that were taken
    over, and says why any others were left.
    """
    refuse_frozen(model, "patch it")
    adapters, report = find_blocks(model)
    for adapter in adapters:
        if not Patch.of(adapter.block):
            Patch(adapter).install()
    return replace(report, kernel=ops.kernel_name(next(model.parameters()).device))


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    for module in model.modules():
        if found := Patch.of(module):
            found.remove()
