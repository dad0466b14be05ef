"""Runs another library's block on swinkit's kernels, or on its own code if the results could differ."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swinkit import ops
from swinkit.integrations.libraries.base import Adapter, Call
from swinkit.models import fusion
from swinkit.ops import reference

Compute = Callable[[Tensor, ops.Block], Tensor]


class Patch:
    """Its `forward` is set as the block's. It holds no tensor, and is copied and pickled with the block."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.parts = fusion.parts_of(adapter.block)
        self.dropouts = [layer for layer in adapter.block.modules() if isinstance(layer, nn.Dropout)]

    @staticmethod
    def of(module: nn.Module) -> "Patch | None":
        owner = getattr(vars(module).get("forward"), "__self__", None)
        return owner if isinstance(owner, Patch) else None

    def install(self) -> None:
        vars(self.adapter.block).update(forward=self.forward, _replicate_for_data_parallel=self.replicate)

    def remove(self) -> None:
        del self.adapter.block.forward, self.adapter.block._replicate_for_data_parallel

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a block's attributes, so its replicas would run the first device's weights."""
        replica = nn.Module._replicate_for_data_parallel(self.adapter.block)
        del replica.forward, replica._replicate_for_data_parallel
        return replica

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        adapter, block = self.adapter, self.adapter.block
        call = None if torch.compiler.is_compiling() else self._call(*args, **kwargs)
        if call is None:
            return type(block).forward(block, *args, **kwargs)
        if adapter.uses_checkpointing() and torch.is_grad_enabled():
            return checkpoint(run, adapter, call, _fastest, use_reentrant=False)
        return run(adapter, call, _fastest)

    def _call(self, *args: Any, **kwargs: Any) -> Call | None:
        if not (
            args and isinstance(args[0], Tensor) and fusion.may_read_weights(self.adapter.block, args[0], self.parts)
        ):
            return None
        return None if has_dropout(self.adapter, self.dropouts) else understand(self.adapter, *args, **kwargs)


def has_dropout(adapter: Adapter, layers: list[nn.Dropout]) -> bool:
    return any(layer.training and layer.p for layer in layers) or (
        adapter.block.training and any(adapter.dropout_rates())
    )


def understand(adapter: Adapter, x: Tensor, *args: Any, **kwargs: Any) -> Call | None:
    """The arguments as a Call, or None to run the block's own code, which then raises its own error on bad shapes."""
    call = adapter.call(x, *args, **kwargs) if x.ndim in (3, 4) and x.numel() else None
    if call is None or call.window[:2] != adapter.window_size:
        return None
    return call if x.shape[1:-1] in (call.size, (call.size[0] * call.size[1],)) else None


def run(adapter: Adapter, call: Call, compute: Compute) -> Any:
    x = call.tokens
    # The block's own modules draw drop path's factors, so a seed gives the same ones as without the patch.
    keep1, keep2 = (
        layer(x.new_ones(len(x), 1, 1)).flatten()
        if layer and layer.training and type(layer) is not nn.Identity
        else None
        for layer in adapter.drop_paths()
    )
    operands = adapter.operands(call.window)._replace(keep1=keep1, keep2=keep2)
    return adapter.result(compute(x.reshape(len(x), *call.size, -1), operands).view(x.shape))


def _fastest(x: Tensor, block: ops.Block) -> Tensor:
    steps = ops.steps_for(x)
    return (steps.block(x, block) if steps else reference.block(x, block, ops.window_attention)).contiguous()
