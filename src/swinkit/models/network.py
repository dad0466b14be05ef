"""What every model carries, and what segmenters and detectors share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import nn

from swinkit.models.preprocessing import Preprocessing
from swinkit.models.validation import Validated, require

if TYPE_CHECKING:
    from swinkit.models.backbones.base import Backbone

Task = Literal["classify", "segment", "detect"]


Count = Annotated[int, Field(ge=1, le=10**5)]


@dataclass(frozen=True, kw_only=True)
class DenseConfig(Validated):
    """A backbone under a head that reads its feature maps."""

    error_prefix = "The head's "
    task: ClassVar[Task]
    kind: ClassVar[str]  # its `type` in config.json

    backbone: Any
    num_classes: Annotated[int, Field(ge=1, le=10**7)]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.backbone.num_classes == 0, "a backbone has no classes of its own, so its num_classes must be 0")

    def build(self, backbone: "Backbone | None" = None) -> "DenseNetwork":
        """The model, with fresh weights. It builds its own backbone unless it is given one."""
        raise NotImplementedError

    @property
    def in_channels(self) -> int:
        return self.backbone.in_channels

    @property
    def image_size(self) -> tuple[int, int]:
        return self.backbone.image_size


def as_backbone(config: Any) -> Any:
    return config.headless()


class Network(nn.Module):
    """Its input is normalised float NCHW of any height and width."""

    task: ClassVar[Task]
    config: Any

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.labels: tuple[str, ...] | None = None  # one name a class
        self.label_ids: tuple[str, ...] | None = None  # a second name a class: a synset, a category id, a mask's value
        self.multi_label = False  # a classifier's scores are sigmoids instead of a softmax
        self.preprocessing = Preprocessing(size=config.image_size, resize=None).for_new_channels(config.in_channels)
        self.source: Path | None = None  # the file or folder it was loaded from


class DenseNetwork(Network):
    """A segmenter or a detector."""

    config: DenseConfig
    backbone: "Backbone"
