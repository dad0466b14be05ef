"""`optimize` for another library's model. The copy keeps its class, so `generate` and pipelines take it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit.integrations.blocks import Patch, understand
from swinkit.integrations.finding import find_blocks
from swinkit.integrations.libraries.base import Adapter
from swinkit.integrations.merging import MergingAdapter
from swinkit.ops import Window
from swinkit.ops.cpu.library import Library
from swinkit.ops.cpu.packed import PackedBlocks
from swinkit.optimizing import Plan, layers
from swinkit.optimizing.frozen import Unchangeable, refuse
from swinkit.optimizing.outliers import PrecisionChooser


class _Frozen(Unchangeable):
    """A child of each frozen module. Whatever saves, trains or moves the whole model reaches it, and is refused."""

    def __init__(self, run: Callable[..., Any], plan: Plan) -> None:
        super().__init__(plan)
        self.run = run

    def __deepcopy__(self, _: Any) -> NoReturn:
        refuse("make another copy")

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.check_inference(x)
        with self.autocast():
            return self.run(x, *args, **kwargs)


def freeze_foreign(model: nn.Module, plan: Plan) -> nn.Module:
    """`model` is changed, and must not be used afterwards."""
    if merge_adapters := getattr(model, "merge_and_unload", None):  # PEFT
        model = merge_adapters()
    model.to(plan.device, torch.float32).requires_grad_(False).eval()
    adapters, report = find_blocks(model)
    if not adapters:
        raise UsageError(" ".join([f"No block of this {type(model).__name__} can be frozen.", *report.reasons()]))
    for line in filter(None, (plan.notice, *report.reasons())):
        log.warning(line)

    blocks, chooser = {adapter.block: adapter for adapter in adapters}, PrecisionChooser(plan.precision)
    for module in list(model.modules()):
        run: Callable[..., Any]
        if module in blocks:
            run = _pack_block(blocks[module], plan.kernel, chooser) if plan.kernel else Patch(blocks[module]).forward
        elif plan.kernel and (merging := MergingAdapter.of(module)):
            operands = (*merging.operands(), merging.post_norm)
            run = partial(merging.run, layers.Merging(*operands, plan.kernel, chooser.of_merging(*operands)))
        else:
            continue
        for layer in module.modules() if plan.kernel else ():
            layer._parameters.update(dict.fromkeys(layer._parameters))
        module.swinkit = _Frozen(run, plan)
        vars(module).update(forward=module.swinkit.forward)
        vars(module).pop("_replicate_for_data_parallel", None)
    return model


def _pack_block(adapter: Adapter, kernel: Library, chooser: PrecisionChooser) -> Callable[..., Any]:
    operands = adapter.operands(Window(*adapter.window_size))
    packed = PackedBlocks(kernel, [operands], [chooser.of_block(operands)])

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        call = understand(adapter, x, *args, **kwargs)
        if call is None:
            refuse("get attention maps, or run on a map that its blocks were not built for")
        return adapter.result(packed(x.float().reshape(len(x), *call.size, -1), call.window).view(x.shape))

    return run
