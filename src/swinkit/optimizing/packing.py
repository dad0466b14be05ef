"""Replaces a model's layers by packed ones. A layer with a hook, an adapter or a changed class stays as it is."""

from itertools import chain, groupby
from typing import Any

import torch
from torch import nn

from swinkit import ops
from swinkit._log import log
from swinkit.models import Network, backbone_of, batch_norm, fusion
from swinkit.models.backbones import resnet
from swinkit.models.backbones.dinov2 import ScaledBlock
from swinkit.models.backbones.layers import Block, PatchEmbed
from swinkit.models.backbones.swin import PatchMerging
from swinkit.models.batch_norm import BatchNorm
from swinkit.models.fusion import Part, Parts
from swinkit.models.heads.upernet import ConvBlock
from swinkit.ops.cpu.library import Library
from swinkit.ops.cpu.packed import PackedBlocks, Patch, kind_of
from swinkit.optimizing import layers
from swinkit.optimizing.outliers import Channels, PrecisionChooser, with_plain_mlp_norm

_FEWEST_CHANNELS = 32  # a head's layer with fewer inputs or outputs is not worth rounding
_BOTTLENECK = (
    *(Part(f"conv{n}", nn.Conv2d) for n in (1, 2, 3)),
    *(Part(f"bn{n}", BatchNorm) for n in (1, 2, 3)),
    Part("relu", nn.ReLU),
)
_PROJECTION = (Part("downsample", nn.Sequential, (Part("0", nn.Conv2d), Part("1", BatchNorm))),)


def pack_layers(model: Network, kernel: Library, precision: str) -> None:
    backbone = backbone_of(model)
    blocks = set(chain.from_iterable(backbone.stage_blocks()))
    _BackbonePacker(kernel, precision).pack(backbone)
    # fp32 convolutions are no faster here than in torch.
    if backbone is not model and precision != "fp32":
        _pack_head(model, backbone, kernel, precision)
    if (left := len(blocks.intersection(backbone.modules()))) and precision != "fp32":
        log.warning(f"Blocks with a hook, an adapter or a replaced layer stay in fp32. This model has {left}.")


class _BackbonePacker:
    """Goes through the layers in the order that they run."""

    def __init__(self, kernel: Library, precision: str) -> None:
        self.kernel, self.chooser = kernel, PrecisionChooser(precision)

    def pack(self, owner: nn.Module) -> None:
        for name, child in list(owner.named_children()):
            if packed := self._packed(owner, name, child):
                setattr(owner, name, packed)
            else:
                self.pack(child)

    def _packed(self, owner: nn.Module, name: str, layer: Any) -> nn.Module | None:
        if type(layer) is nn.ModuleList and any(isinstance(item, Block) for item in layer):
            return self._blocks(layer)
        if isinstance(owner, resnet.Stem) and isinstance(layer, nn.BatchNorm2d):
            self.chooser.stream = Channels.after_batch_norm(layer).through_relu()
        if isinstance(owner, resnet.Stage):
            return nn.ModuleList(self._bottleneck(layer, key) or block for key, block in layer.named_children())
        if _is_stem(owner, name):
            self.chooser.stream = layer.norm and Channels.after(fusion.norm(layer.norm))
            return layers.Stem(layer, self.kernel)
        if _is_plain(owner, name, PatchMerging, (Part("norm", nn.LayerNorm), Part("reduction", nn.Linear))):
            norm, reduction = fusion.norm(layer.norm), fusion.linear(layer.reduction)
            precision = self.chooser.of_merging(norm, reduction, layer.post_norm)
            return layers.Merging(norm, reduction, layer.post_norm, self.kernel, precision)
        if isinstance(owner, Network) and _is_plain(owner, name, nn.Linear):  # a classifier's head
            return layers.Linear(fusion.linear(layer), self.kernel, "fp32")
        return None

    def _blocks(self, blocks: nn.ModuleList) -> nn.ModuleList:
        """Each run of plain blocks of one kind becomes one module."""
        operands: dict[nn.Module, ops.Block] = {}
        for name, block in blocks.named_children():
            if type(block) is Block and _is_plain(blocks, name, Block, block.parts):
                operands[block] = block.operands()
            elif type(block) is ScaledBlock and _is_plain(blocks, name, ScaledBlock, block.parts):
                operands[block] = with_plain_mlp_norm(block.operands())
        packed = nn.ModuleList()
        for kind, run in groupby(blocks, lambda block: kind_of(operands[block]) if block in operands else None):
            if kind is None:
                packed.extend(run)
            else:
                alike = [operands[block] for block in run]
                precisions = [self.chooser.of_block(block) for block in alike]
                packed.append(layers.Blocks(PackedBlocks(self.kernel, alike, precisions)))
        return packed

    def _bottleneck(self, blocks: nn.Module, name: str) -> nn.Module | None:
        from torchvision.models.resnet import Bottleneck

        block: Any = blocks.get_submodule(name)
        has_projection = getattr(block, "downsample", None) is not None
        if not _is_plain(blocks, name, Bottleneck, _BOTTLENECK + _PROJECTION * has_projection):
            return None
        pairs = resnet.convolutions_of(block)
        patches = [patch for conv, _ in pairs if conv.bias is None and (patch := _patch_of(conv))]
        if len(patches) < len(pairs):
            return None
        precisions = self.chooser.of_bottleneck(pairs)
        convolutions = [
            layers.Conv(ops.Linear(*batch_norm.fold(conv.weight, norm)), patches[n], self.kernel, precisions[n], n < 2)
            for n, (conv, norm) in enumerate(pairs)
        ]
        return layers.Bottleneck(convolutions[:3], convolutions[3] if has_projection else None)


def _pack_head(owner: nn.Module, backbone: nn.Module, kernel: Library, precision: str) -> None:
    layer: Any
    for name, layer in list(owner.named_children()):
        if layer is backbone:
            continue
        if _is_plain(owner, name, nn.Linear) and min(layer.weight.shape) >= _FEWEST_CHANNELS:
            setattr(owner, name, layers.Linear(fusion.linear(layer), kernel, precision))
        elif _is_plain(owner, name, nn.Conv2d) and min(layer.weight.shape[:2]) >= _FEWEST_CHANNELS:
            if patch := _patch_of(layer):
                setattr(owner, name, layers.Conv(fusion.linear(layer), patch, kernel, precision))
        elif not isinstance(layer, ConvBlock):
            _pack_head(layer, backbone, kernel, precision)
        elif _is_plain_conv_block(owner, name, layer):
            setattr(owner, name, layers.UperNetBlock(layer, kernel, precision))


def _is_plain_conv_block(owner: nn.Module, name: str, block: ConvBlock) -> bool:
    norm = type(block.norm) if type(block.norm) in (BatchNorm, nn.BatchNorm2d) else nn.GroupNorm
    if not _is_plain(owner, name, ConvBlock, (Part("conv", nn.Conv2d), Part("norm", norm))):
        return False
    as_built = Patch(3, 1, 1) if block.coarser_maps else Patch(side := block.conv.kernel_size[0], 1, side // 2)
    return _patch_of(block.conv) == as_built and block.conv.bias is None


def _is_plain(owner: nn.Module, name: str, kind: type[nn.Module], parts: Parts = ()) -> bool:
    return fusion.are_plain(owner, (Part(name, kind, parts),), torch.device("cpu"), torch.float32)


def _is_stem(owner: nn.Module, name: str) -> bool:
    stem: Any = owner.get_submodule(name)
    parts = (Part("proj", nn.Conv2d), *([Part("norm", nn.LayerNorm)] if getattr(stem, "norm", None) else []))
    return _is_plain(owner, name, PatchEmbed, parts) and _patch_of(stem.proj) == Patch(stem.patch_size, stem.patch_size)


def _patch_of(conv: nn.Conv2d) -> Patch | None:
    """None unless the convolution is dense, square and padded with zeros."""
    if conv.groups > 1 or conv.dilation != (1, 1) or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return None
    is_square = all(down == across for down, across in (conv.kernel_size, conv.stride, conv.padding))
    return Patch(conv.kernel_size[0], conv.stride[0], conv.padding[0]) if is_square else None
