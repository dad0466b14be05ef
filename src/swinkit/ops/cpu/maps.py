"""The tokens of a batch, or of those of its images that drop path keeps, as the kernel reads and writes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from swinkit.ops.cpu import structs
from swinkit.ops.cpu.library import Library, checked


class DropPath(NamedTuple):
    kept: Tensor  # the images' numbers
    dropped: list[int]
    factors: Tensor | None  # of the kept images

    @staticmethod
    def of(keep: Tensor | None, batch: int) -> "DropPath | None":
        """From the factor of each image, which is zero for those that are dropped."""
        if (keep := checked(keep, batch)) is None:
            return None
        kept = keep.nonzero().flatten()
        return DropPath(kept, [image for image, factor in enumerate(keep.tolist()) if factor == 0], keep[kept])


class Map(NamedTuple):
    """Only the images that drop path keeps count. Reading them, or adding to them, applies its factors."""

    tensor: Tensor
    drop_path: DropPath | None = None

    @property
    def shape(self) -> torch.Size:
        """Of the images that count."""
        shape = self.tensor.shape
        return shape if self.drop_path is None else torch.Size((len(self.drop_path.kept), *shape[1:]))

    @property
    def tokens(self) -> int:
        return self.shape[:-1].numel()

    def unscaled(self) -> "Map":
        return Map(self.tensor, self.drop_path and self.drop_path._replace(factors=None))

    def successor(self, library: Library) -> "Map":
        """Room for this map plus a branch. The dropped images have no branch, so they are already in it."""
        tensor = library.empty(*self.tensor.shape)
        if self.drop_path and self.drop_path.dropped:
            dropped = torch.tensor(self.drop_path.dropped, device="cpu")
            tensor.index_copy_(0, dropped, self.tensor.index_select(0, dropped))
        return Map(tensor, self.drop_path)

    def total(self) -> Tensor:
        """Each channel's sum over the tokens that count."""
        sums = self.tensor.reshape(len(self.tensor), -1, self.shape[-1]).sum(1, dtype=torch.float32)
        if self.drop_path is None:
            return sums.sum(0)
        kept, _, factors = self.drop_path
        return sums[kept].sum(0) if factors is None else factors @ sums[kept]

    def struct(self, shape: tuple[int, ...] | None = None, dtype: torch.dtype = torch.float32) -> structs.Struct:
        """Once the map is known to be on the CPU, of this shape, and in fp32 or `dtype`."""
        tensor, drop_path = self
        if not tensor.is_cpu or tensor.dtype not in (torch.float32, dtype) or (shape and shape != self.shape):
            found = f"{tensor.dtype} {tuple(self.shape)} on {tensor.device}"
            raise RuntimeError(f"The CPU kernel expected {dtype} {tuple(shape or self.shape)}, not {found}.")
        struct = structs.Map(data=tensor.contiguous(), width=tensor.shape[-1], is_bf16=tensor.dtype is torch.bfloat16)
        if drop_path:
            images = drop_path.kept if drop_path.dropped else None
            struct.fill(images=images, factors=drop_path.factors, image_tokens=tensor.shape[1:-1].numel())
        return struct
