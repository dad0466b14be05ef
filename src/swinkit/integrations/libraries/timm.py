"""timm's V1 and V2 blocks since 0.9. Older ones are the authors' class."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from swinkit import ops
from swinkit.integrations.libraries.base import Adapter, Call, Size, pair


class Timm(Adapter):
    library = "timm"
    attributes = ("drop_path1", "drop_path2", "shift_size", "input_resolution")

    def call(self, x: Tensor) -> Call | None:
        block, size = self.block, (x.shape[1], x.shape[2])
        window = ops.Window(*pair(block.window_size), *pair(block.shift_size), keep_shift=True, shift_first=True)
        mask_fits = self._takes_any_size or window.padded(*size) == window.padded(*pair(block.input_resolution))
        return Call(x, size, window) if mask_fits or not any(block.shift_size) else None

    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        return (tokens(size if self._takes_any_size else pair(self.block.input_resolution)),)

    def drop_paths(self) -> tuple[nn.Module, nn.Module]:
        return self.block.drop_path1, self.block.drop_path2

    @property
    def _takes_any_size(self) -> bool:
        return getattr(self.block, "dynamic_mask", False)
