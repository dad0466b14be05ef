"""Replaces a model's layers by packed ones. A layer with a hook, an adapter or a changed class stays as it is."""

from collections.abc import Callable
from itertools import chain, groupby
from typing import Any

from torch import Tensor, nn

from swinkit import ops
from swinkit._log import log
from swinkit.models import Network, backbone_of, fusion
from swinkit.models.backbones.layers import Block
from swinkit.models.channels import Channels
from swinkit.models.packing import Packable, is_plain
from swinkit.ops.cpu.library import Library
from swinkit.ops.cpu.packed import PackedBlocks, Patch, kind_of
from swinkit.optimizing import layers
from swinkit.optimizing.outliers import PrecisionChooser

_FEWEST_CHANNELS = 32  # a head's layer with fewer inputs or outputs is not worth rounding


def pack_layers(model: Network, kernel: Library, precision: str) -> None:
    backbone, packer = backbone_of(model), CpuPacker(kernel, precision)
    blocks = set(chain.from_iterable(backbone.stage_blocks()))
    _replace_layers(backbone, packer.in_backbone)
    # fp32 convolutions are no faster here than in torch.
    if backbone is not model and precision != "fp32":
        _replace_layers(model, lambda _, layer: layer if layer is backbone else packer.in_head(layer))
    if (left := len(blocks.intersection(backbone.modules()))) and precision != "fp32":
        log.warning(f"Blocks with a hook, an adapter or a replaced layer stay in fp32. This model has {left}.")


def _replace_layers(owner: nn.Module, replacement: Callable[[nn.Module, Any], nn.Module | None]) -> None:
    """In the order that they run. A layer that has no replacement has its own layers replaced."""
    for name, child in list(owner.named_children()):
        if (new := replacement(owner, child)) is None:
            _replace_layers(child, replacement)
        else:
            setattr(owner, name, new)


class CpuPacker(PrecisionChooser):
    """The `Packer` of `models/packing.py`."""

    def __init__(self, kernel: Library, precision: str) -> None:
        super().__init__(precision)
        self.kernel = kernel

    def in_backbone(self, owner: nn.Module, layer: Any) -> nn.Module | None:
        if isinstance(layer, Packable):
            return layer.packed(self)
        if type(layer) is nn.ModuleList and any(isinstance(item, Block) for item in layer):
            return self._blocks(layer)
        if isinstance(owner, Network) and is_plain(layer, nn.Linear):  # a classifier's head
            return layers.Linear(fusion.linear(layer), self.kernel, "fp32")
        return None

    def in_head(self, layer: Any) -> nn.Module | None:
        if isinstance(layer, Packable):
            return layer.packed(self)
        if is_plain(layer, nn.Linear) and min(layer.weight.shape) >= _FEWEST_CHANNELS:
            return layers.Linear(fusion.linear(layer), self.kernel, self.precision)
        if is_plain(layer, nn.Conv2d) and min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS:
            return self.convolution(layer, fusion.linear(layer))
        return None

    def patch_embedding(self, conv: nn.Conv2d, side: int, norm: ops.Norm | None) -> nn.Module | None:
        if _patch_of(conv) != Patch(side, side):
            return None
        self.stream = norm and Channels.after(norm)
        return layers.Stem(conv, side, norm, self.kernel)

    def patch_merging(self, norm: ops.Norm, reduction: ops.Linear, post_norm: bool) -> nn.Module:
        return layers.Merging(norm, reduction, post_norm, self.kernel, self.of_merging(norm, reduction, post_norm))

    def convolution(
        self, conv: nn.Conv2d, weights: ops.Linear, inputs: Channels | None = None, relu: bool = False
    ) -> nn.Module | None:
        patch = _patch_of(conv)
        return patch and layers.Conv(weights, patch, self.kernel, self.of_convolution(weights.weight, inputs), relu)

    def upsampled_convolution(self, weight: Tensor) -> nn.Module:
        return layers.UpsampledConv(weight, self.kernel, self.precision)

    def _blocks(self, blocks: nn.ModuleList) -> nn.ModuleList:
        """Each run of plain blocks of one kind becomes one module."""
        operands: dict[nn.Module, ops.Block] = {
            block: own for block in blocks if isinstance(block, Block) and (own := block.operands_to_pack())
        }
        packed = nn.ModuleList()
        for kind, run in groupby(blocks, lambda block: kind_of(operands[block]) if block in operands else None):
            if kind is None:
                packed.extend(run)
            else:
                alike = [operands[block] for block in run]
                packed.append(layers.Blocks(PackedBlocks(self.kernel, alike, list(map(self.of_block, alike)))))
        return packed


def _patch_of(conv: nn.Conv2d) -> Patch | None:
    """None unless the convolution is dense, square and padded with zeros."""
    if conv.groups > 1 or conv.dilation != (1, 1) or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return None
    is_square = all(down == across for down, across in (conv.kernel_size, conv.stride, conv.padding))
    return Patch(conv.kernel_size[0], conv.stride[0], conv.padding[0]) if is_square else None
