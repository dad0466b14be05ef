"""What Swin and ViT have in common."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swinkit.models.config import Config
from swinkit.models.network import Network
from swinkit.models.preprocessing import Preprocessing


class Classifier(Network):
    """A backbone with a linear head."""

    task = "classify"
    config: Config
    head: nn.Module
    feature_channels: tuple[int, ...]  # of each map from `features`
    feature_strides: tuple[int, ...]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.in_channels == 3:
            self.preprocessing = Preprocessing(size=config.image_size, resize=round(min(config.image_size) / 0.875))
        self.checkpointing = False  # recompute each block in the backward pass

    def _initialise(self) -> None:
        """The papers' 0.02 suits widths of about a thousand. It leaves a narrow model's branches almost silent."""
        for name, module in self.named_modules():
            initialise(module, self.config.init == "fan_in" and not name.startswith("head"))

    def features(self, x: Tensor) -> list[Tensor]:
        """NCHW feature maps, finest first."""
        raise NotImplementedError

    def embed(self, x: Tensor) -> Tensor:
        """One vector an image, (B, C): what the head sees."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x))


def make_head(width: int, num_classes: int) -> nn.Module:
    return nn.Linear(width, num_classes) if num_classes else nn.Identity()


def run_blocks(blocks: Iterable[nn.Module], x: Tensor, checkpointing: bool) -> Tensor:
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=False) if checkpointing and torch.is_grad_enabled() else block(x)
    return x


def drop_path_rates(last: float, blocks: int) -> list[float]:
    return [last * index / max(blocks - 1, 1) for index in range(blocks)]


def initialise(module: nn.Module, by_fan_in: bool = False) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.7 * module.in_features**-0.5 if by_fan_in else 0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
