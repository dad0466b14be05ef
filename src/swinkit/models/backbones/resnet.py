"""ResNet (He et al. 2016), built from torchvision's bottleneck blocks. Maps have their channels last in memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from swinkit import ops
from swinkit._validation import Positive, require
from swinkit.models.backbones.base import MAX_BLOCKS, Backbone, BackboneConfig, StageSummary, linear_head, map_sizes
from swinkit.models.backbones.layers import check_images, run_blocks
from swinkit.models.batch_norm import BatchNorm, fold
from swinkit.models.channels import Channels
from swinkit.models.fusion import Part
from swinkit.models.packing import Packable, Packer, is_plain

EXPANSION = 4  # a block's output is this many times as wide as its 3 x 3 convolution
SMALLEST_LIVE_BATCH = 16  # with fewer images, a batch's statistics are too noisy to replace the pretrained ones

_BRANCH = (
    *(Part(f"conv{n}", nn.Conv2d) for n in (1, 2, 3)),
    *(Part(f"bn{n}", BatchNorm) for n in (1, 2, 3)),
    Part("relu", nn.ReLU),
)
_PROJECTION = (Part("downsample", nn.Sequential, (Part("0", nn.Conv2d), Part("1", BatchNorm))),)


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(BackboneConfig):
    """The defaults are ResNet-50's."""

    kind = "resnet"
    input_layer = "stem.conv"

    width: Annotated[int, Field(ge=1, le=1024)] = 64  # of the stem, and inside the first stage's blocks
    depths: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=4)] = (3, 4, 6, 3)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(sum(self.depths) <= MAX_BLOCKS, f"A model has at most {MAX_BLOCKS} blocks, not {sum(self.depths)}")

    def build(self) -> "ResNet":
        return ResNet(self)

    @property
    def feature_channels(self) -> tuple[int, ...]:
        return tuple(EXPANSION * self.width * 2**stage for stage in range(len(self.depths)))

    @property
    def feature_strides(self) -> tuple[int, ...]:
        return tuple(4 * 2**stage for stage in range(len(self.depths)))

    def stages(self, size: tuple[int, int]) -> list[StageSummary]:
        stem_cost = math.prod(map_sizes(size, [2])[0]) * 7 * 7 * self.in_channels * self.width
        summaries, maps = [], self.map_sizes(size)
        for stage, (depth, outer) in enumerate(zip(self.depths, self.feature_channels, strict=True)):
            inner, inputs = outer // EXPANSION, outer // 2 if stage else self.width
            cells, input_cells = math.prod(maps[stage]), math.prod(maps[max(stage - 1, 0)])
            # Only the first block has a projection as its shortcut, and its first convolution comes before the stride.
            cost = input_cells * inputs * inner + cells * (inputs * outer + (depth - 1) * outer * inner)
            cost += depth * cells * inner * (9 * inner + outer) + (0 if stage else stem_cost)
            summaries.append(StageSummary((outer, *maps[stage]), self.feature_strides[stage], depth, None, None, cost))
        return summaries


class Stem(Packable):
    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.conv = nn.Conv2d(config.in_channels, config.width, 7, 2, 3, bias=False)
        self.norm = BatchNorm(config.width)

    def forward(self, x: Tensor) -> Tensor:
        check_images(x)
        return F.max_pool2d(F.relu(self.norm(self.conv(x.contiguous(memory_format=torch.channels_last)))), 3, 2, 1)

    def packed(self, packer: Packer) -> None:
        """It stays as it is, and tells the first block what to expect."""
        if isinstance(self.norm, nn.BatchNorm2d):
            packer.stream = Channels.after_batch_norm(self.norm).through_relu()


class Bottlenecks(nn.ModuleList, Packable):
    def packed(self, packer: Packer) -> nn.Module:
        return nn.ModuleList(PackedBottleneck.of(block, packer) or block for block in self)


class PackedBottleneck(nn.Module):
    """A block whose convolutions have their batch norms folded in."""

    def __init__(
        self, first: nn.Module, second: nn.Module, third: nn.Module, shortcut: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(first, second, third), shortcut

    @classmethod
    def of(cls, block: nn.Module, packer: Packer) -> Self | None:
        from torchvision.models.resnet import Bottleneck

        has_projection = getattr(block, "downsample", None) is not None
        if not is_plain(block, Bottleneck, _BRANCH + _PROJECTION * has_projection):
            return None
        pairs = _convolutions_of(block)
        stream = Channels.or_alike(packer.stream, pairs[0][0].in_channels)
        first, second, third, *projected = (Channels.after_batch_norm(norm) for _, norm in pairs)
        packer.stream = third.plus(projected[0] if projected else stream).through_relu()
        inputs = stream, first.through_relu(), second.through_relu(), stream
        layers = [
            layer
            for n, (conv, norm) in enumerate(pairs)
            if conv.bias is None
            and (layer := packer.convolution(conv, ops.Linear(*fold(conv.weight, norm)), inputs[n], relu=n < 2))
        ]
        return cls(*layers) if len(layers) == len(pairs) else None

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x) if self.shortcut else x).relu_()


class Stage(nn.Module):
    def __init__(self, config: ResNetConfig, index: int) -> None:
        from torchvision.models.resnet import Bottleneck  # importing torchvision takes seconds

        super().__init__()
        outer = config.feature_channels[index]
        inner, inputs, stride = outer // EXPANSION, outer // 2 if index else config.width, 2 if index else 1
        shortcut = nn.Sequential(nn.Conv2d(inputs, outer, 1, stride, bias=False), BatchNorm(outer))
        self.blocks = Bottlenecks([Bottleneck(inputs, inner, stride, shortcut, norm_layer=BatchNorm)])
        self.blocks.extend(Bottleneck(outer, inner, norm_layer=BatchNorm) for _ in range(config.depths[index] - 1))

    def forward(self, x: Tensor, checkpointing: bool = False) -> Tensor:
        return run_blocks(self.blocks, x, checkpointing)


class ResNet(Backbone):
    config: ResNetConfig

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__(config)
        self.stem = Stem(config)
        self.stages: Any = nn.ModuleList(Stage(config, stage) for stage in range(len(config.depths)))
        self.head = linear_head(config.embedding_width, config.num_classes)
        self._frozen_norms: list[nn.BatchNorm2d] = []  # those that keep their statistics in training
        for conv, _ in self._convolutions():
            if not conv.weight.is_meta:
                nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")

    def features(self, x: Tensor) -> list[Tensor]:
        x, maps = self.stem(x), []
        for stage in self.stages:
            x = stage(x, self.checkpointing)
            maps.append(x)
        return maps

    def embed(self, x: Tensor) -> Tensor:
        return self.features(x)[-1].mean((2, 3))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def prepare_fine_tuning(self, batch_size: int) -> None:
        pairs = list(self._convolutions())
        is_small = batch_size < SMALLEST_LIVE_BATCH
        self._frozen_norms = [norm for conv, norm in pairs if is_small or not conv.weight.requires_grad]
        for conv, norm in pairs:
            if conv.weight.requires_grad:
                _rescale_to_unit_variance(conv, norm)
        self.train(self.training)

    def _convolutions(self) -> Iterator[tuple[nn.Conv2d, nn.BatchNorm2d]]:
        yield self.stem.conv, self.stem.norm
        for stage in self.stages:
            for block in stage.blocks:
                yield from _convolutions_of(block)

    def stage_blocks(self) -> list[Sequence[nn.Module]]:
        return [list(stage.blocks) for stage in self.stages]

    def grad_cam_layer(self) -> nn.Module:
        return self.stages[-1]

    def grad_cam_patches(self, output: Tensor) -> Tensor:
        return output.flatten(2).mT


def _convolutions_of(block: Any) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Each with the norm that follows it: the branch's three, and then any in the shortcut."""
    branch = [(block.conv1, block.bn1), (block.conv2, block.bn2), (block.conv3, block.bn3)]
    return [*branch, tuple(block.downsample)] if block.downsample else branch


@torch.no_grad()
def _rescale_to_unit_variance(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    """The pair computes the same afterwards, but a step of Adam now changes every channel about equally.

    A norm hides its filters' scale, so published weights have any. In timm's ResNet-50 most are ten times the usual
    size, and would barely learn. Others have decayed to zero, and a frozen norm would multiply their first step by 500.
    """
    assert norm.running_mean is not None and norm.running_var is not None
    factor = torch.rsqrt(norm.running_var + norm.eps)
    conv.weight *= factor[:, None, None, None]
    norm.running_mean *= factor
    norm.running_var.fill_(1 - norm.eps)
