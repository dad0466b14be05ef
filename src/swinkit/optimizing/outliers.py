"""Which layers can bear int8, judged from the weights alone.

A token's channels share one scale, and so do an output's weights. One channel that is far larger than the rest leaves
the others few steps. Norms and linear layers say how large each channel will be, so no image is needed to see this.
"""

import torch

from swinkit import ops
from swinkit.models.channels import Channels
from swinkit.ops.cpu.packed import BlockPrecisions

MAX_IMBALANCE = 12  # the layers of the published Swin-T, Swin-B and ViT-B stay under 7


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


class PrecisionChooser:
    """Asked about a model's layers in the order that they run, it keeps an estimate of the residual stream."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self.stream: Channels | None = None

    def of_block(self, block: ops.Block) -> BlockPrecisions:
        if self.precision != "int8":
            return BlockPrecisions(*[self.precision] * 4)
        inputs, self.stream = block_inputs(block, Channels.or_alike(self.stream, len(block.proj.weight)))
        return BlockPrecisions(*map(self._of_layer, (block.qkv, block.proj, block.fc1, block.fc2), inputs))

    def of_merging(self, norm: ops.Norm, reduction: ops.Linear, post_norm: bool) -> str:
        normed = Channels.after(norm)
        inputs = Channels.or_alike(self.stream, reduction.weight.shape[1] // 4).repeat(4) if post_norm else normed
        self.stream = normed if post_norm else None
        return self._of_layer(reduction, inputs)

    def of_convolution(self, weight: torch.Tensor, inputs: Channels | None) -> str:
        """With nothing known of its inputs, it gets the precision that was asked for."""
        if inputs is None:
            return self.precision
        return self._of_layer(ops.Linear(weight.permute(0, 2, 3, 1).flatten(0, 2), None), inputs)

    def _of_layer(self, layer: ops.Linear, inputs: Channels) -> str:
        return "fp32" if self.precision == "int8" and imbalance(inputs, layer) > MAX_IMBALANCE else self.precision
