"""The convolutions and norms that necks and heads are made of."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn


class GroupNorm(nn.GroupNorm):
    """Also takes groups of one channel on a map of one cell, which torch's refuses."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def usual_groups(width: int) -> int:
    """Up to 32 groups of at least four channels."""
    return max((n for n in range(1, min(32, width // 4) + 1) if width % n == 0), default=1)


def group_norm(width: int) -> nn.GroupNorm:
    """Unlike a batch norm, it learns as well from two images as from 16."""
    return nn.GroupNorm(usual_groups(width), width)


def convolutions(
    width: int, count: int, norm: bool, norm_layer: Callable[[int], nn.Module] = group_norm
) -> nn.Sequential:
    blocks = nn.Sequential()
    for _ in range(count):
        conv = nn.Conv2d(width, width, 3, padding=1, bias=not norm)
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        blocks.append(nn.Sequential(conv, norm_layer(width) if norm else nn.Identity(), nn.ReLU()))
    return blocks


def init_small_weights(layer: nn.Linear | nn.Conv2d, std: float, prior: float = 0.5) -> None:
    """Initialise an output layer so that its sigmoid starts near `prior`. The default gives a bias of 0."""
    assert layer.bias is not None
    nn.init.normal_(layer.weight, std=std)
    nn.init.constant_(layer.bias, math.log(prior / (1 - prior)))
