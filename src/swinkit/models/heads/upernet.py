"""UperNet (Xiao et al. 2018), as the Swin paper uses it. Maps are NCHW, with the channels last in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from swinkit import ops
from swinkit._validation import Rate, Width
from swinkit.models import fusion
from swinkit.models.backbones.base import Backbone, BackboneConfig
from swinkit.models.batch_norm import BatchNorm, fold
from swinkit.models.fusion import Part
from swinkit.models.heads.base import CountOrZero, DenseConfig, SegmentationNetwork
from swinkit.models.heads.layers import group_norm, init_small_weights
from swinkit.models.packing import Packable, Packer, is_plain
from swinkit.models.resampling import average_pool, convolve_upsampled, upsample

MAX_POOLS = 32


@dataclass(frozen=True, kw_only=True)
class UperNetConfig(DenseConfig):
    task = "segment"
    kind = "upernet"

    width: Width = 512
    # The coarsest map is averaged into grids with these sides.
    pool_sizes: Annotated[tuple[Annotated[int, Field(ge=1, le=256)], ...], Field(max_length=MAX_POOLS)] = (1, 2, 3, 6)
    auxiliary_width: CountOrZero = 256  # 0: no auxiliary head
    norm: Literal["batch", "group"] = "batch"
    dropout: Rate = 0.1  # of whole channels, before each classifier
    resize_twice: bool = False  # `predict` resizes logits to the model's input, and only then to the image

    @classmethod
    def of_width(cls, backbone: BackboneConfig, num_classes: int, width: int) -> Self:
        """The usual head of this width. A narrow one has no channels to spare for dropout."""
        dropout = 0.1 if width >= 256 else 0.0
        return cls(
            backbone=backbone, num_classes=num_classes, width=width, auxiliary_width=min(width, 256), dropout=dropout
        )

    def build(self, backbone: Backbone | None = None) -> "UperNet":
        return UperNet(self, backbone)


class ConvBlock(Packable):
    """A convolution, a norm and a ReLU, over maps that are upsampled to the first one's size and concatenated.

    The first map has `channels`. Each of the `coarser_maps` after it has `width`.
    """

    def __init__(self, channels: int, width: int, kernel: int, config: UperNetConfig, coarser_maps: int = 0) -> None:
        super().__init__()
        self.coarser_maps = coarser_maps
        self.conv = nn.Conv2d(channels + coarser_maps * width, width, kernel, padding=kernel // 2, bias=False)
        self.norm = BatchNorm(width) if config.norm == "batch" else group_norm(width)

    def forward(self, x: Tensor, *coarser: Tensor) -> Tensor:
        if not coarser:
            x = self.conv(x)
        elif self._may_skip_upsampling(x):
            x = convolve_upsampled([x, *coarser], self.conv.weight)
        else:
            x = self.conv(torch.cat([x, *(upsample(other, x.shape[2:]) for other in coarser)], 1))
        return F.relu(self.norm(x))

    def _may_skip_upsampling(self, x: Tensor) -> bool:
        """It pays on a CPU, in any precision."""
        if not x.is_cpu or x.dtype == torch.float64 or x.numel() == 0 or torch.compiler.is_compiling():
            return False
        return fusion.may_read_weights(self, x, (Part("conv", nn.Conv2d),)) and self._is_padded_3x3()

    def _is_padded_3x3(self) -> bool:
        """Whether `conv`, which anyone may replace, is still as it was built for several maps."""
        conv = self.conv
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
        return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and conv.bias is None

    def packed(self, packer: Packer) -> nn.Module:
        norm, count = self.norm, self.coarser_maps
        kind = type(norm) if type(norm) in (BatchNorm, nn.BatchNorm2d) else nn.GroupNorm
        if not is_plain(self, ConvBlock, (Part("conv", nn.Conv2d), Part("norm", kind))):
            return self
        if self.conv.bias is not None or (count and not self._is_padded_3x3()):
            return self
        weight, bias = fold(self.conv.weight, norm) if isinstance(norm, nn.BatchNorm2d) else (self.conv.weight, None)
        first, *coarser = weight.split([weight.shape[1] - count * len(weight), *[len(weight)] * count], 1)
        is_one_layer = bias is not None and not count
        conv = packer.convolution(self.conv, ops.Linear(first, bias), relu=is_one_layer)
        if conv is None or is_one_layer:
            return conv or self
        return PackedConvBlock(conv, map(packer.upsampled_convolution, coarser), norm if bias is None else None)


class PackedConvBlock(nn.Module):
    """`norm` is None if it is folded into the weights."""

    def __init__(self, conv: nn.Module, upsampled: Iterable[nn.Module], norm: nn.Module | None) -> None:
        super().__init__()
        self.conv, self.upsampled, self.norm = conv, nn.ModuleList(upsampled), norm or nn.Identity()

    def forward(self, x: Tensor, *coarser: Tensor) -> Tensor:
        x = self.conv(x)
        for add, other in zip(self.upsampled, coarser, strict=True):
            add(x, other)
        return self.norm(x).relu_()


class Head(nn.Module):
    """Pyramid pooling on the coarsest map, a feature pyramid down from there, and one convolution over all of it."""

    def __init__(self, channels: Sequence[int], config: UperNetConfig) -> None:
        super().__init__()
        *finer, top = channels
        width, self.pool_sizes = config.width, config.pool_sizes
        self.pools = nn.ModuleList(ConvBlock(top, width, 1, config) for _ in self.pool_sizes)
        self.fuse_pools = ConvBlock(top, width, 3, config, len(self.pool_sizes))
        self.laterals = nn.ModuleList(ConvBlock(count, width, 1, config) for count in finer)
        self.levels = nn.ModuleList(ConvBlock(width, width, 3, config) for _ in finer)
        self.fuse_levels = ConvBlock(width, width, 3, config, len(finer))
        self.dropout = nn.Dropout2d(config.dropout)
        self.classifier = _classifier(width, config.num_classes)

    def forward(self, maps: list[Tensor]) -> Tensor:
        pooled = [block(average_pool(maps[-1], size)) for block, size in zip(self.pools, self.pool_sizes, strict=True)]
        x = self.fuse_pools(maps[-1], *pooled)
        levels = [x]
        for index in reversed(range(len(self.levels))):
            x = self.laterals[index](maps[index]) + upsample(x, maps[index].shape[2:])
            levels.insert(0, self.levels[index](x))
        return self.classifier(self.dropout(self.fuse_levels(*levels)))


class AuxiliaryHead(nn.Module):
    """A second, shallow head on the third map, for training only."""

    def __init__(self, channels: Sequence[int], config: UperNetConfig) -> None:
        super().__init__()
        self.level = min(2, len(channels) - 1)
        self.block = ConvBlock(channels[self.level], config.auxiliary_width, 3, config)
        self.dropout = nn.Dropout2d(config.dropout)
        self.classifier = _classifier(config.auxiliary_width, config.num_classes)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.classifier(self.dropout(self.block(maps[self.level])))


class UperNet(SegmentationNetwork):
    config: UperNetConfig

    def __init__(self, config: UperNetConfig, backbone: Backbone | None = None) -> None:
        super().__init__(config, backbone)
        self.head = Head(self.pyramid.channels, config)
        self.auxiliary_head = AuxiliaryHead(self.pyramid.channels, config) if config.auxiliary_width else None

    def forward(self, x: Tensor, coarse: bool = False) -> Tensor:
        logits = self.head(self.features(x))
        return logits if coarse else upsample(logits, x.shape[2:])

    def training_logits(self, x: Tensor) -> list[Tensor]:
        maps = self.features(x)
        return [head(maps) for head in (self.head, self.auxiliary_head) if head is not None]

    def classifiers(self) -> list[nn.Module]:
        return [head.classifier for head in (self.head, self.auxiliary_head) if head is not None]

    def run_layers(self, maps: list[Tensor]) -> None:
        self.head(maps)


def _classifier(width: int, num_classes: int) -> nn.Conv2d:
    layer = nn.Conv2d(width, num_classes, 1)
    init_small_weights(layer, 0.01)
    return layer
