"""The authors' blocks, which many projects have copied. They differ in how a block learns its map's size."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from swinkit import ops
from swinkit.integrations.libraries.base import Adapter, Call, Size, pair
from swinkit.ops.reference import shift_mask

_LOWEST_MASK = -1e30  # stands in for minus infinity


class _Official(Adapter):
    library = "the authors' class"
    attributes: ClassVar[tuple[str, ...]] = ("window_size", "shift_size")

    def drop_paths(self) -> tuple[nn.Module, nn.Module]:
        block = self.block
        return (
            (block.drop_path, block.drop_path) if hasattr(block, "drop_path") else (block.drop_path1, block.drop_path2)
        )

    def _window(self) -> ops.Window:
        return ops.Window(*pair(self.block.window_size), *pair(self.block.shift_size), keep_shift=True)

    def _unpadded(self, x: Tensor, size: Size) -> Call | None:
        window = self._window()
        return Call(x, size, window) if window.padded(*size) == size else None


class Classification(_Official):
    """V1 and V2 for one fixed size, also in timm before 0.9."""

    attributes = (*_Official.attributes, "input_resolution")

    def call(self, x: Tensor) -> Call | None:
        return self._unpadded(x, pair(self.block.input_resolution))

    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        return (tokens(pair(self.block.input_resolution)).flatten(1, 2),)


class Restoration(_Official):
    """As SwinIR has it: any size that is whole windows."""

    parameters = ("x_size",)

    def call(self, x: Tensor, x_size: Size) -> Call | None:
        return self._unpadded(x, pair(tuple(x_size)))

    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        size = self._window().padded(*size)
        return tokens(size).flatten(1, 2), size


class Detection(_Official):
    """The stage sets `H` and `W`, and passes the mask. The probe cannot see the stage, so each call checks it."""

    attributes = (*_Official.attributes, "H", "W")
    parameters = ("mask_matrix",)

    def call(self, x: Tensor, mask_matrix: Tensor | None) -> Call | None:
        size, window = (int(self.block.H), int(self.block.W)), self._window()
        if not (window.down or window.right):
            return Call(x, size, window)
        if mask_matrix is None or mask_matrix.requires_grad:
            return None
        masked, value = _masked_pairs(size, window, x.device), float(mask_matrix[-1].min())
        if not torch.equal(mask_matrix, torch.zeros_like(masked, dtype=mask_matrix.dtype).masked_fill_(masked, value)):
            return None
        return Call(x, size, window._replace(mask=max(value, _LOWEST_MASK)))

    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        self.block.H, self.block.W = size
        x = tokens(size).flatten(1, 2)
        return x, shift_mask(*size, self._window(), x.device).to(x.dtype)


@lru_cache(maxsize=4)  # one for each stage
def _masked_pairs(size: Size, window: ops.Window, device: torch.device) -> Tensor:
    return shift_mask(*size, window, device) != 0
