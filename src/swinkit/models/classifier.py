"""What Swin and ViT have in common."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swinkit.models.config import Config
from swinkit.models.preprocessing import Preprocessing


class Classifier(nn.Module):
    """A backbone with a linear head. Its input is normalised float NCHW of any height and width."""

    config: Config
    head: nn.Module
    feature_channels: tuple[int, ...]  # of each map from `features`
    feature_strides: tuple[int, ...]

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.labels: tuple[str, ...] | None = None  # one name a class
        self.label_ids: tuple[str, ...] | None = None  # a second name a class, such as its ImageNet synset
        self.multi_label = False  # scores are sigmoids instead of a softmax
        self.preprocessing = Preprocessing(size=config.image_size, resize=round(min(config.image_size) / 0.875))
        if config.in_channels != 3:
            half = (0.5,) * config.in_channels
            self.preprocessing = Preprocessing(size=config.image_size, resize=None, mean=half, std=half)
        self.source: Path | None = None  # the file or folder it was loaded from
        self.checkpointing = False  # recompute each block in the backward pass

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


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
