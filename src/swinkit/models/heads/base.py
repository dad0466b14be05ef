"""What every segmenter and detector has: a backbone, maps at several scales, and a head that reads them."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from swinkit._validation import Validated, require
from swinkit.models.backbones.base import Backbone, BackboneConfig
from swinkit.models.heads.pyramid import Pyramid
from swinkit.models.network import Network
from swinkit.models.preprocessing import Preprocessing

Count = Annotated[int, Field(ge=1, le=100_000)]
CountOrZero = Annotated[int, Field(ge=0, le=100_000)]
Layers = Annotated[int, Field(ge=0, le=64)]


@dataclass(frozen=True, kw_only=True)
class DenseConfig(Validated):
    """A head's config. Its fields default to the Swin paper's values."""

    error_prefix = "The head's "
    task: ClassVar[str]
    kind: ClassVar[str]  # its `type` in config.json
    row_outputs: ClassVar[tuple[str, ...]] = ()  # if the model gives a row for each object, what every row has
    # If its proposals stretch to fit any input, it cannot train on small crops, and must see large images in tiles.
    scales_with_input: ClassVar[bool] = False

    backbone: BackboneConfig
    num_classes: Annotated[int, Field(ge=1, le=10**7)]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.backbone.num_classes == 0, "a backbone has no classes of its own, so its num_classes must be 0")

    @classmethod
    def defaults(cls, head: str, light: bool) -> dict[str, Any]:
        """The fields that differ from the class's defaults, for this name in `HEADS`.

        Light heads cost less than a Swin-T, and learn in a few hundred small batches.
        """
        return {}

    def build(self, backbone: Backbone | None = None) -> "DenseNetwork":
        """The model, with fresh weights. It builds its own backbone unless it is given one."""
        raise NotImplementedError

    @property
    def in_channels(self) -> int:
        return self.backbone.in_channels

    @property
    def image_size(self) -> tuple[int, int]:
        return self.backbone.image_size


class DenseNetwork(Network):
    config: DenseConfig

    def __init__(self, config: DenseConfig, backbone: Backbone | None = None) -> None:
        super().__init__(config)
        self.backbone = config.backbone.build() if backbone is None else backbone
        self.pyramid = Pyramid(config.backbone)
        self.feature_channels, self.feature_strides = self.pyramid.channels, self.pyramid.strides

    def features(self, x: Tensor) -> list[Tensor]:
        """The NCHW maps that the head is given, finest first."""
        return self.pyramid(self.backbone.features(x), x.shape[2:])

    def embed(self, x: Tensor) -> Tensor:
        """The backbone's vector for each image, (B, C)."""
        return self.backbone.embed(x)

    def backbone_preprocessing(self) -> Preprocessing:
        """For `embed` or a linear head: images are read as for this model, and resized as for a classifier."""
        own = self.backbone.preprocessing
        resizing = {name: getattr(own, name) for name in ("size", "resize", "max_side", "interpolation", "scale")}
        return replace(self.preprocessing, **resizing)

    def run_layers(self, maps: list[Tensor]) -> None:
        """Call each layer of the head as inference on one image does, so that `info` can count multiply-adds.

        The maps are on the meta device, so nothing here may depend on their values.
        """
        raise NotImplementedError


class SegmentationNetwork(DenseNetwork):
    """Gives logits for each pixel. Its config has a `width`."""

    task = "segment"
    config: Any

    def forward(self, x: Tensor, coarse: bool = False) -> Tensor:
        """Logits (B, classes, H, W). `coarse` leaves them at the finest map's size, before their bilinear resizing."""
        raise NotImplementedError

    def training_logits(self, x: Tensor) -> list[Tensor]:
        """The head's logits, then those of any auxiliary head, each at the size of the map it reads."""
        raise NotImplementedError

    def classifiers(self) -> list[Any]:
        """The convolutions that give those logits, in the same order."""
        raise NotImplementedError
