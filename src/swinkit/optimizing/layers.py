"""Modules that stand in for a model's layers, and hold only packed weights."""

from torch import Tensor, nn

from swinkit import ops
from swinkit.models.backbones.layers import check_images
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

    def __init__(self, conv: nn.Conv2d, side: int, norm: ops.Norm | None, kernel: Library) -> None:
        super().__init__()
        patch, proj = Patch(side, side, partial=True), ops.Linear(conv.weight.flatten(1), conv.bias)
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


class UpsampledConv(nn.Module):
    """As in `convolve_upsampled`, each of the nine taps mixes the coarse map before it is upsampled."""

    def __init__(self, weight: Tensor, kernel: Library, precision: str) -> None:
        super().__init__()
        self.taps = Linear(ops.Linear(weight.permute(2, 3, 0, 1).flatten(0, 2), None), kernel, precision)

    def forward(self, out: Tensor, x: Tensor) -> None:
        add_upsampled_taps(self.taps.packed.library, out.permute(0, 2, 3, 1), self.taps(x.permute(0, 2, 3, 1)))
