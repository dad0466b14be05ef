"""How large each channel of a map will be, estimated from the weights that make it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from swinkit import ops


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

    @staticmethod
    def or_alike(known: "Channels | None", width: int) -> "Channels":
        """Where no norm tells the channels' sizes, they are taken to be alike."""
        return known if known and len(known.mean) == width else Channels(torch.zeros(width), torch.ones(width))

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
