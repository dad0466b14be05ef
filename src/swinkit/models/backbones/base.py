"""What a backbone tells the rest of swinkit. Nothing else asks which backbone it has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field
from torch import Tensor, nn

from swinkit._validation import Validated, from_fields, require
from swinkit.models.network import Network
from swinkit.models.preprocessing import MAX_SIDE, Preprocessing

MAX_BLOCKS = 256

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class StageSummary(NamedTuple):
    """One row of `swinkit info`."""

    shape: tuple[int, int, int]  # channels, rows, columns
    stride: int
    blocks: int
    heads: int | None
    window: int | None
    multiply_adds: int


@dataclass(frozen=True, kw_only=True)
class BackboneConfig(Validated, ABC):
    """A backbone, and the linear head that makes it a classifier."""

    task: ClassVar[str] = "classify"
    kind: ClassVar[str]  # its `type` in config.json
    input_layer: ClassVar[str]  # the name of the convolution that reads the image
    is_hierarchical: ClassVar[bool] = True  # if not, its one map is resampled to a pyramid for dense heads
    prefers_training_size: ClassVar[bool] = False  # if so, a segmenter always tiles larger images
    fine_tuning_rate: ClassVar[float] = 1.0  # multiplies the default learning rate of pretrained weights
    google_22k_sizes: ClassVar[tuple[int, ...]] = (21_843,)  # unlabelled ImageNet-22K heads in Google's class order

    in_channels: Annotated[int, Field(ge=1, le=4096)] = 3
    num_classes: Annotated[int, Field(ge=0, le=10**7)] = 1000  # 0: no head, and the model returns its embedding
    image_size: tuple[Side, Side] = (224, 224)  # what absolute positions are stored for; any size runs

    @abstractmethod
    def build(self) -> "Backbone":
        """The model, with fresh weights."""

    @property
    @abstractmethod
    def feature_channels(self) -> tuple[int, ...]:
        """Of each map from `features`."""

    @property
    @abstractmethod
    def feature_strides(self) -> tuple[int, ...]: ...

    @abstractmethod
    def stages(self, size: tuple[int, int]) -> list[StageSummary]:
        """Each stage's output and cost, for one image of this size."""

    @property
    def backbone(self) -> Self:
        """Itself, so that `config.backbone` works on the config of any model."""
        return self

    @property
    def embedding_width(self) -> int:
        return self.feature_channels[-1]

    @property
    def class_tokens(self) -> int:
        """With none, the head reads the mean of the last map."""
        return 0

    @property
    def prefix(self) -> int:
        """The tokens before the patches: the class tokens, and then any others."""
        return self.class_tokens

    @property
    def head_layers(self) -> tuple[str, ...]:
        """The names of the linear layers that score classes."""
        return ("head",)

    @property
    def windows(self) -> tuple[int, ...] | None:
        """The side of each stage's attention windows, if it has any."""
        return None

    @property
    def crop_multiple(self) -> int:
        """Images whose sides are multiples of this need no padding."""
        return self.feature_strides[-1]

    def map_sizes(self, size: tuple[int, int]) -> list[tuple[int, int]]:
        return map_sizes(size, self.feature_strides)

    def headless(self) -> Self:
        """As a segmenter or a detector holds it."""
        return replace(self, num_classes=0)

    def for_dense_preset(self) -> Self:
        """Headless, and with any other setting that published segmenters and detectors change."""
        return self.headless()

    def with_fields(self, fields: Mapping[str, Any]) -> Self:
        """With the fields that a user gave to `swinkit.create`."""
        return from_fields(type(self), vars(self) | dict(fields))

    def adapt(self, state: dict[str, Tensor], overrides: Mapping[str, Any]) -> Self:
        """The config after overrides of `swinkit.load`. Tensors that depend on them are replaced in `state`.

        This sets the fields of the same names, so a subclass handles only those that change a tensor.
        """
        for name in overrides:
            require(name in vars(self), f"This model has no `{name}` to change")
        return replace(self, **overrides)


class Backbone(Network, ABC):
    """A classifier or, with no head, a feature extractor. It registers its modules in the order that they run."""

    task = "classify"
    config: BackboneConfig
    head: nn.Module
    no_weight_decay: ClassVar[tuple[str, ...]] = ()  # parts of parameter names; 1-D parameters never decay

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config)
        if config.in_channels == 3:
            self.preprocessing = Preprocessing(size=config.image_size, resize=round(min(config.image_size) / 0.875))
        self.feature_channels, self.feature_strides = config.feature_channels, config.feature_strides
        self.checkpointing = False  # recompute each block in the backward pass

    @abstractmethod
    def features(self, x: Tensor) -> list[Tensor]:
        """NCHW feature maps, finest first."""

    @abstractmethod
    def embed(self, x: Tensor) -> Tensor:
        """The head's input: one vector for each image, (B, C)."""

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x))

    # For training.

    @abstractmethod
    def stage_blocks(self) -> list[Sequence[nn.Module]]:
        """The residual blocks of each stage that `--freeze` counts."""

    def set_drop_path(self, rate: float) -> None:
        """Set the stochastic depth of the last block. A backbone without it ignores this."""

    def prepare_fine_tuning(self, batch_size: int) -> None:
        """Called on pretrained weights, after those that will not learn are frozen. It changes no output."""

    def logits_by_head(self, x: Tensor) -> Tensor:
        """(heads, B, classes). In distillation the first head learns from the labels, and the last from the teacher."""
        return self(x)[None]

    def feature_only_layers(self) -> list[str]:
        """The names of layers that only `features` calls, at most one for each map, finest first."""
        return []

    def bias_tables(self) -> list[nn.Parameter]:
        """The relative position tables, which may have their own learning rate."""
        return []

    # For export.

    def transformer_blocks(self) -> list[nn.ModuleList]:
        """Each unbroken run of `Block`s. Export writes those as ONNX nodes, and traces all other layers."""
        return []

    # For `explain`.

    @abstractmethod
    def grad_cam_layer(self) -> nn.Module:
        """The last layer in whose output each patch still affects the logits."""

    @abstractmethod
    def grad_cam_patches(self, output: Tensor) -> Tensor:
        """That layer's output, or a tensor of its shape, as (B, patches, C)."""


def linear_head(width: int, num_classes: int) -> nn.Module:
    return nn.Linear(width, num_classes) if num_classes else nn.Identity()


def init_linear(layer: nn.Linear, std: float = 0.02) -> nn.Linear:
    if not layer.weight.is_meta:  # there it would only take time
        nn.init.trunc_normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def map_sizes(size: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The rows and columns of an image's map at each stride, rounded up."""
    return [(-(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
