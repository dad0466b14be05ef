"""Modules that stand in for a model's layers, and hold only packed weights."""

from collections.abc import Sequence

from torch import Tensor, nn

from swinkit import ops
from swinkit.models import batch_norm, fusion
from swinkit.models.backbones.layers import PatchEmbed, check_images
from swinkit.models.heads.upernet import ConvBlock
from swinkit.ops.cpu.library import Library
from swinkit.ops.cpu.packed import PackedBlocks, PackedPatches, Patch, add_upsampled_taps


class Blocks(nn.Module):
    def __init__(self, packed: PackedBlocks) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x)

    def extra_repr(self) -> str:
        return ", ".join("/".join(dict.fromkeys(block)) for block in self.packed.precisions)


class Stem(nn.Module):
    """Always fp32: it is a small share of the work, and rounding here would discard the low bits of deep images."""

    def __init__(self, module: PatchEmbed, kernel: Library) -> None:
        super().__init__()
        patch = Patch(module.patch_size, module.patch_size, partial=True)
        proj = ops.Linear(module.proj.weight.flatten(1), module.proj.bias)
        norm = fusion.norm(module.norm) if module.norm else None
        self.packed = PackedPatches(kernel, proj, "fp32", patch, norm_after=norm)

    def forward(self, x: Tensor) -> Tensor:
        check_images(x)
        return self.packed(x.float()[..., None])


class Merging(nn.Module):
    def __init__(self, norm: ops.Norm, layer: ops.Linear, post_norm: bool, kernel: Library, precision: str) -> None:
        super().__init__()

        def rows_first(tensor: Tensor) -> Tensor:  # the model lists a patch's tokens column by column
            return tensor.unflatten(-1, (2, 2, -1)).transpose(-3, -2).flatten(-3)

        patch, layer = Patch(2, 2, partial=True), ops.Linear(rows_first(layer.weight), layer.bias)
        if post_norm:
            self.packed = PackedPatches(kernel, layer, precision, patch, norm_after=norm)
        else:
            norm = ops.Norm(rows_first(norm.weight), rows_first(norm.bias), norm.eps)
            self.packed = PackedPatches(kernel, layer, precision, patch, norm_before=norm)

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x[:, None])


class Linear(nn.Module):
    def __init__(self, layer: ops.Linear, kernel: Library, precision: str) -> None:
        super().__init__()
        self.out_features = len(layer.weight)
        self.packed = PackedPatches(kernel, layer, precision, Patch())

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x.reshape(1, 1, 1, x.shape[:-1].numel(), x.shape[-1])).view(*x.shape[:-1], self.out_features)


class Conv(nn.Module):
    """Its output is NCHW with the channels last in memory. An input that is laid out like that is not copied."""

    def __init__(self, layer: ops.Linear, patch: Patch, kernel: Library, precision: str, relu: bool = False) -> None:
        super().__init__()
        self.out_channels = len(layer.weight)
        flat = ops.Linear(layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias)
        self.packed = PackedPatches(kernel, flat, precision, patch, relu=relu)

    def forward(self, x: Tensor) -> Tensor:
        return self.packed(x.permute(0, 2, 3, 1)[:, None]).permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return self.packed.precision


class Bottleneck(nn.Module):
    """A ResNet's block, from convolutions that have their batch norms folded in."""

    def __init__(self, branch: Sequence[Conv], shortcut: Conv | None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x) if self.shortcut else x).relu_()


class UperNetBlock(nn.Module):
    """A `ConvBlock` with a batch norm folded into its weights. As there, coarse maps are mixed before upsampling."""

    def __init__(self, block: ConvBlock, kernel: Library, precision: str) -> None:
        super().__init__()
        weight, bias, norm = block.conv.weight, None, block.norm
        if isinstance(norm, nn.BatchNorm2d):
            weight, bias = batch_norm.fold(weight, norm)
        self.norm = None if bias is not None else norm
        width, count = len(weight), block.coarser_maps  # each coarser map is as wide as the block's output
        first, *coarser = weight.split([weight.shape[1] - count * width, *[width] * count], 1)
        side, self.is_complete = weight.shape[-1], self.norm is None and not coarser
        self.conv = Conv(ops.Linear(first, bias), Patch(side, 1, side // 2), kernel, precision, self.is_complete)
        self.taps = nn.ModuleList(
            Linear(ops.Linear(part.permute(2, 3, 0, 1).flatten(0, 2), None), kernel, precision) for part in coarser
        )

    def forward(self, x: Tensor, *coarser: Tensor) -> Tensor:
        x = self.conv(x)
        for taps, other in zip(self.taps, coarser, strict=True):
            add_upsampled_taps(self.conv.packed.library, x.permute(0, 2, 3, 1), taps(other.permute(0, 2, 3, 1)))
        return x if self.is_complete else (self.norm(x) if self.norm else x).relu_()
