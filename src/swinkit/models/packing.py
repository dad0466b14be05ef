"""How a module tells `optimize` which of the kernel's packed layers do its work."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import nn

from swinkit import ops
from swinkit.models import fusion
from swinkit.models.channels import Channels


class Packer(Protocol):
    """Makes the packed layers. It is asked in the order that they run, and chooses the precision of each."""

    stream: Channels | None  # what to expect of the residual stream's channels at this point, if that is known

    def patch_embedding(self, conv: nn.Conv2d, side: int, norm: ops.Norm | None) -> nn.Module | None:
        """From an NCHW image to tokens (B, H, W, C). None unless `conv` maps each patch of this side on its own."""

    def patch_merging(self, norm: ops.Norm, reduction: ops.Linear, post_norm: bool) -> nn.Module: ...

    def convolution(
        self, conv: nn.Conv2d, weights: ops.Linear, inputs: Channels | None = None, relu: bool = False
    ) -> nn.Module | None:
        """`conv`, with these weights. None unless it is dense, square and padded with zeros.

        If `inputs` foretells a channel that int8 would not bear, the layer stays in fp32.
        """

    def upsampled_convolution(self, weight: torch.Tensor) -> nn.Module:
        """Called as `layer(out, x)`, it adds to `out` a padded 3 x 3 convolution of `x`, upsampled to `out`'s size."""


class Packable(nn.Module, ABC):
    @abstractmethod
    def packed(self, packer: Packer) -> nn.Module | None:
        """The module to use in place of this one. If None, its children are asked instead."""


def is_plain(module: nn.Module, kind: type[nn.Module], parts: fusion.Parts = ()) -> bool:
    """Whether it is exactly a `kind`, with these parts, and has no hook or adapter that packing would drop."""
    return fusion.are_plain(nn.Sequential(module), (fusion.Part("0", kind, parts),), torch.device("cpu"), torch.float32)
