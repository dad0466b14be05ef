"""Which layers can bear int8, judged from the weights alone.

A token's channels share one scale, and so do an output's weights. One channel that is far larger than the rest leaves
the others few steps. Norms and linear layers say how large each channel will be, so no image is needed to see this.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from swinkit import ops
from swinkit.models import batch_norm
from swinkit.ops.cpu.packed import BlockPrecisions

MAX_IMBALANCE = 12  # the layers of the published Swin-T, Swin-B and ViT-B stay under 7


class Channels(NamedTuple):
    """The mean and the standard deviation to expect of each channel, were the channels independent."""

    mean: Tensor
    std: Tensor

    @staticmethod
    def after(norm: ops.Norm) -> "Channels":
        return Channels(norm.bias, norm.weight.abs())

    @staticmethod
    def after_batch_norm(norm: nn.BatchNorm2d) -> "Channels":
        """An unused channel has no variance to normalise."""
        assert norm.running_var is not None
        return Channels(norm.bias, norm.weight.abs() * (norm.running_var / (norm.running_var + norm.eps)).sqrt())

    def plus(self, other: "Channels") -> "Channels":
        return Channels(self.mean + other.mean, self.std.hypot(other.std))

    def repeat(self, times: int) -> "Channels":
        return Channels(self.mean.repeat(times), self.std.repeat(times))

    def through(self, layer: ops.Linear) -> "Channels":
        return Channels(torch.nn.functional.linear(self.mean, *layer), (layer.weight * self.std).norm(dim=1))

    def through_gelu(self) -> "Channels":
        """Trained layers' channels are correlated, so GELU opens far more often than a negative mean suggests."""
        return Channels(self.mean.relu(), self.std)

    def through_relu(self) -> "Channels":
        """The moments of the positive part of a normal distribution."""
        z = self.mean / self.std.clamp(min=1e-20)
        share, density = torch.special.ndtr(z), torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        mean = self.mean * share + self.std * density
        square = (self.mean**2 + self.std**2) * share + self.mean * self.std * density
        return Channels(mean, (square - mean**2).relu().sqrt())


def imbalance(x: Channels, layer: ops.Linear) -> float:
    """How many times larger the rounding error is than if all channels, and all columns of weights, were alike."""
    size, column = x.mean.hypot(x.std), torch.linalg.vector_norm(layer.weight, dim=0)
    error = torch.maximum(size.max() * column.norm(), column.max() * size.norm())
    return float(error / (x.std * column).norm().clamp(min=1e-30))


def block_inputs(block: ops.Block, stream: Channels) -> tuple[list[Channels], Channels]:
    """What qkv, proj, fc1 and fc2 are given; and the residual stream afterwards, which only post-norm blocks read."""
    first, second = Channels.after(block.norm1), Channels.after(block.norm2)
    into_qkv, into_fc1 = (stream, stream.plus(first)) if block.post_norm else (first, second)
    width = len(block.proj.weight)
    values = ops.Linear(block.qkv.weight[-width:], None if block.qkv.bias is None else block.qkv.bias[-width:])
    inputs = [into_qkv, into_qkv.through(values), into_fc1, into_fc1.through(block.fc1).through_gelu()]
    return inputs, into_fc1.plus(second)


def with_plain_mlp_norm(block: ops.Block) -> ops.Block:
    """The same pre-norm block, with the weight and bias of the MLP's norm folded into fc1.

    In DINOv2's first block one channel enters that norm far out, which no weight shows, and also gets its largest gain.
    """
    norm, fc1 = block.norm2, block.fc1
    folded = ops.Linear(fc1.weight * norm.weight, torch.nn.functional.linear(norm.bias, *fc1))
    return block._replace(
        norm2=ops.Norm(torch.ones_like(norm.weight), torch.zeros_like(norm.bias), norm.eps), fc1=folded
    )


class PrecisionChooser:
    """Asked about a model's layers in the order that they run, it keeps an estimate of the residual stream."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self.stream: Channels | None = None

    def of_block(self, block: ops.Block) -> BlockPrecisions:
        if self.precision != "int8":
            return BlockPrecisions(*[self.precision] * 4)
        inputs, self.stream = block_inputs(block, self._stream(len(block.proj.weight)))
        return BlockPrecisions(*map(self._of_layer, (block.qkv, block.proj, block.fc1, block.fc2), inputs))

    def of_merging(self, norm: ops.Norm, reduction: ops.Linear, post_norm: bool) -> str:
        normed = Channels.after(norm)
        inputs = self._stream(reduction.weight.shape[1] // 4).repeat(4) if post_norm else normed
        self.stream = normed if post_norm else None
        return self._of_layer(reduction, inputs)

    def of_bottleneck(self, pairs: Sequence[tuple[nn.Conv2d, nn.BatchNorm2d]]) -> list[str]:
        """For a ResNet block's three convolutions, and any in its shortcut."""
        stream = self._stream(pairs[0][0].in_channels)
        first, second, third, *projected = (Channels.after_batch_norm(norm) for _, norm in pairs)
        self.stream = third.plus(projected[0] if projected else stream).through_relu()
        weights = (batch_norm.fold(conv.weight, norm)[0].permute(0, 2, 3, 1).flatten(0, 2) for conv, norm in pairs)
        inputs = stream, first.through_relu(), second.through_relu(), stream
        return [self._of_layer(ops.Linear(weight, None), x) for weight, x in zip(weights, inputs, strict=False)]

    def _of_layer(self, layer: ops.Linear, inputs: Channels) -> str:
        return "fp32" if self.precision == "int8" and imbalance(inputs, layer) > MAX_IMBALANCE else self.precision

    def _stream(self, width: int) -> Channels:
        """Where no norm tells its channels' sizes, they are taken to be alike."""
        known = self.stream is not None and len(self.stream.mean) == width
        return self.stream if self.stream and known else Channels(torch.zeros(width), torch.ones(width))
