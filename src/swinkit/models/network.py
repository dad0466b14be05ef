"""What every model carries, and what segmenters and detectors share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from torch import nn

from swinkit.models.config import Config, SwinConfig, counts, require
from swinkit.models.preprocessing import Preprocessing

if TYPE_CHECKING:
    from swinkit.models.classifier import Classifier

Task = Literal["classify", "segment", "detect"]


@dataclass(frozen=True, kw_only=True)
class DenseConfig:
    """A backbone under a head that reads its feature maps."""

    backbone: Config
    num_classes: int

    def __post_init__(self) -> None:
        counts(self, "num_classes")
        require(self.backbone.num_classes == 0, "a backbone has no classes of its own, so its num_classes must be 0")

    @property
    def in_channels(self) -> int:
        return self.backbone.in_channels

    @property
    def image_size(self) -> tuple[int, int]:
        return self.backbone.image_size


def as_backbone(config: Config) -> Config:
    """A classifier's config with no head, and with a norm on each of a Swin's maps."""
    if isinstance(config, SwinConfig):
        return replace(config, num_classes=0, output_norms=tuple(range(len(config.depths))))
    return replace(config, num_classes=0)


class Network(nn.Module):
    """Its input is normalised float NCHW of any height and width."""

    task: ClassVar[Task]
    config: Config | DenseConfig

    def __init__(self, config: Config | DenseConfig) -> None:
        super().__init__()
        self.config = config
        self.labels: tuple[str, ...] | None = None  # one name a class
        self.label_ids: tuple[str, ...] | None = None  # a second name a class: a synset, a category id, a mask's value
        self.multi_label = False  # a classifier's scores are sigmoids instead of a softmax
        half = (0.5,) * config.in_channels
        self.preprocessing = Preprocessing(size=config.image_size, resize=None)
        if config.in_channels != 3:
            self.preprocessing = replace(self.preprocessing, mean=half, std=half)
        self.source: Path | None = None  # the file or folder it was loaded from


class DenseNetwork(Network):
    """A segmenter or a detector."""

    config: DenseConfig
    backbone: "Classifier"
