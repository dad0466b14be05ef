"""A backbone, a feature pyramid and a head that finds objects."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from swinkit._validation import require
from swinkit.models.backbones.base import Backbone
from swinkit.models.backbones.layers import pad_to_multiple
from swinkit.models.heads.base import Count, DenseConfig, DenseNetwork
from swinkit.models.heads.detection.boxes import Detections, Target, have_area
from swinkit.models.heads.detection.masks import paste_masks
from swinkit.models.heads.detection.neck import FPN, FPNBackbone, Neck
from swinkit.models.heads.pyramid import Pyramid

Images = Tensor | Sequence[Tensor]
Sizes = Tensor | Sequence[Sequence[int]] | None

Iou = Annotated[float, Field(gt=0, lt=1)]
Score = Annotated[float, Field(ge=0, le=1)]

MIN_SCORE = 0.05


class DetectionHead(nn.Module, ABC):
    """Reads the neck's maps, `levels`. `sizes` is each image's height and width before padding, (B, 2)."""

    @abstractmethod
    def forward(self, levels: list[Tensor], sizes: Tensor, min_score: float | Tensor, limit: int) -> Detections:
        """Up to `limit` detections for each image. To export, it may not branch on a size or a count."""

    @abstractmethod
    def losses(self, levels: list[Tensor], sizes: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Weighted terms to sum. Every weight must get a gradient, even from a batch with no objects."""

    @abstractmethod
    def run_layers(self, levels: list[Tensor]) -> None:
        """See `DenseNetwork.run_layers`."""


@dataclass(frozen=True, kw_only=True)
class TrainingNeeds:
    """How a head's default training differs from R-CNN's."""

    length: float = 1  # multiplies the epochs, unless the head is already trained
    head_lr: float = 1  # multiplies the head's learning rate
    paper_lr: float = 2e-4  # of the head, if it has the paper's pyramid, with no norm layers
    options: Mapping[str, Any] = field(default_factory=dict)  # defaults for any other training options


@dataclass(frozen=True, kw_only=True)
class DetectorConfig(DenseConfig, ABC):
    """The fields that every detector has."""

    task = "detect"
    kind = "detector"
    row_outputs = ("boxes", "scores", "labels", "images")
    finds_masks: ClassVar[bool] = False
    learns_extra_levels: ClassVar[bool] = False  # levels beyond the backbone's are convolved, instead of subsampled
    training_needs: ClassVar[TrainingNeeds] = TrainingNeeds()

    head: str  # its name in `HEADS`
    masks: bool = False
    width: Annotated[int, Field(ge=2, le=16_384)] = 256  # of the neck and of every convolution after it
    norm: bool = False  # in the neck, mask heads and fully connected layers; box convolutions always have one
    min_stride: Count = 4  # the finest level that finds boxes
    max_stride: Count = 64  # levels are added to the backbone's until one is this coarse
    max_detections: Count = 100  # for each image, unless a call asks for another number
    min_score: Score = MIN_SCORE  # likewise
    pad_multiple: Annotated[int, Field(ge=1, le=1024)] = 1  # images get zeros at the right and bottom, to reach one

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.backbone == self.backbone.headless(), "a detector's Swin needs output_norms on every stage")
        require(self.finds_masks or not self.masks, f"the {self.head} head finds no masks; rcnn and cascade do")
        require(self.min_stride <= self.max_stride <= 1024, "max_stride must be from min_stride to 1024")

    def build(self, backbone: Backbone | None = None) -> "Detector":
        return Detector(self, backbone)

    def build_neck(self, pyramid: Pyramid) -> Neck:
        return FPN(pyramid, self.width, self.norm, (self.finest_stride, self.max_stride), self.learns_extra_levels)

    @abstractmethod
    def build_head(self, strides: Sequence[float]) -> DetectionHead:
        """The head, for levels with these strides."""

    @property
    def finest_stride(self) -> int:
        """Of any level that the head reads."""
        return self.min_stride

    @property
    def clips_boxes(self) -> bool:
        """If not, a box may reach beyond its image."""
        return True

    def with_room_for(self, objects: int) -> Self:
        """With its limits raised, if they are too low for an image with so many objects."""
        return replace(self, max_detections=max(self.max_detections, 2 * objects))


class Detector(DenseNetwork):
    """Takes a normalised NCHW batch or a list of CHW images. Classes count from 0, and boxes are xyxy pixels.

    `sizes` holds each image's height and width before it was padded, at the right and bottom, to fit the batch.
    """

    task = "detect"
    config: DetectorConfig

    def __init__(self, config: DetectorConfig, backbone: Backbone | None = None) -> None:
        super().__init__(config, backbone)
        self.neck = config.build_neck(self.pyramid)
        self.head = config.build_head(self.neck.strides)
        self.flat_outputs = (*config.row_outputs, *(("masks",) if config.masks else ()))
        # Layers that feed only unused pyramid levels get no gradient, so DistributedDataParallel needs them frozen.
        norms = [self.backbone.get_submodule(name) for name in self.backbone.feature_only_layers()]
        for layer in (self.pyramid.upsamplers() or norms)[: self.neck.skipped]:
            layer.requires_grad_(False)

    def fpn_backbone(self) -> FPNBackbone:
        """This model's backbone and feature pyramid, not a copy, in the form that torchvision's detectors take."""
        return FPNBackbone(self.backbone, self.pyramid, self.neck)

    def forward(
        self,
        x: Images,
        sizes: Sizes = None,
        *,
        min_score: float | None = None,
        max_detections: int | None = None,
        paste: bool = True,
    ) -> list[dict[str, Tensor]]:
        """For each image, best first: `boxes`, `scores`, `labels` and, from a model that has them, `masks`.

        Masks are bool (N, height, width) or, without `paste`, probabilities (N, 28, 28) over each box.
        An image whose features are not finite gives a detection that scores NaN, so that it does not look empty.
        """
        x, sizes = _batch(x, sizes)
        if not len(x):
            return []
        found = self._detect(x, sizes, min_score, max_detections)
        wanted = ~(found.scores < (min_score or 0))  # a head may have applied it to one factor of the score
        results = []
        for image, size in enumerate(sizes.long().tolist()):
            own = wanted & (found.images == image)
            result = {name: getattr(found, name)[own] for name in self.flat_outputs if name != "images"}
            if paste and self.config.masks:
                result["masks"] = paste_masks(result["masks"], result["boxes"], size)
            results.append(result)
        return results

    def flat(
        self, x: Tensor, *, min_score: float | Tensor | None = None, max_detections: int | Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """A whole batch's detections as the tensors that `flat_outputs` names, masks unpasted. This is what exports."""
        found = self._detect(x, _full_sizes(x), min_score, max_detections)
        return tuple(getattr(found, name) for name in self.flat_outputs)

    def losses(self, x: Images, sizes: Sizes, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Terms to sum. A target has `boxes` and `labels`, and may have `masks` (N, H, W), blank where unknown."""
        x, sizes = _batch(x, sizes)
        require(len(targets) == len(x), f"{len(x)} images need as many targets, not {len(targets)}")
        targets = [
            _checked_target(*pair, self.config.num_classes) for pair in zip(targets, sizes.tolist(), strict=True)
        ]
        return self.head.losses(self._levels(x), sizes, targets)

    def run_layers(self, maps: list[Tensor]) -> None:
        self.head.run_layers(self.neck(maps))

    def _levels(self, x: Tensor) -> list[Tensor]:
        if self.config.pad_multiple > 1:
            x = pad_to_multiple(x, self.config.pad_multiple, channels_last=False)
        return self.neck(self.features(x))

    def _detect(
        self, x: Tensor, sizes: Tensor, min_score: float | Tensor | None, max_detections: int | Tensor | None
    ) -> Detections:
        """During export, `min_score` and `max_detections` are inputs of the graph."""
        limit: Any = self.config.max_detections if max_detections is None else max_detections
        min_score = self.config.min_score if min_score is None else min_score
        if not isinstance(min_score, Tensor):
            require(0 <= min_score <= 1, f"min_score must be from 0 to 1, not {min_score}")
        if isinstance(limit, Tensor):
            limit = limit.long().item()
            torch._check(limit >= 1)
            torch._check(limit < 2**24)
        else:
            require(limit >= 1, f"max_detections must be at least 1, not {limit}")
        levels = self._levels(x)
        return _mark_overflows(self.head(levels, sizes, min_score, limit), levels[0])


def _mark_overflows(found: Detections, finest: Tensor) -> Detections:
    """Add a NaN detection for each image whose finest level, which is made from all the others, is not finite."""
    failed = (~finest.mean((1, 2, 3), dtype=torch.float32).isfinite()).nonzero()[:, 0]

    def extended(rows: Tensor, value: float = 0) -> Tensor:
        return torch.cat((rows, rows.new_full((failed.shape[0], *rows.shape[1:]), value)))

    boxes, scores, labels, images, masks = found
    masks = None if masks is None else extended(masks)
    return Detections(
        extended(boxes), extended(scores, torch.nan), extended(labels), torch.cat((images, failed)), masks
    )


def _batch(x: Images, sizes: Sizes) -> tuple[Tensor, Tensor]:
    if not isinstance(x, Tensor):
        require(len(x) > 0 and all(image.ndim == 3 for image in x), "a list must hold one or more CHW images")
        shapes = [image.shape[1:] for image in x]
        height, width = (max(sides) for sides in zip(*shapes, strict=True))
        x = torch.stack([F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in x])
        sizes = shapes if sizes is None else sizes
    require(x.ndim == 4, f"a batch must be NCHW, not of shape {tuple(x.shape)}")
    if sizes is None:
        return x, _full_sizes(x)
    sizes = torch.as_tensor(sizes, dtype=torch.float32, device=x.device)
    require(sizes.shape == (len(x), 2), f"sizes needs a height and a width for each of {len(x)} images")
    return x, sizes


def _full_sizes(x: Tensor) -> Tensor:
    """The sizes (B, 2) of images that fill their batch."""
    return torch.stack([x.new_full(x.shape[:1], side, dtype=torch.float32) for side in x.shape[2:]], 1)


def _checked_target(target: Target, size: list[float], num_classes: int) -> Target:
    """Boxes without area would make the losses NaN, and a label of `num_classes` would train as background."""
    boxes, labels = target["boxes"].as_subclass(Tensor).float().reshape(-1, 4), target["labels"].long()
    checked = {"boxes": boxes, "labels": labels}
    if "masks" in target and len(boxes):
        checked["masks"] = masks = target["masks"].as_subclass(Tensor)
        covers = masks.ndim == 3 and masks.shape[1] >= size[0] and masks.shape[2] >= size[1]
        require(covers, f"a target's masks must be (N, H, W) and as large as its image, not {tuple(masks.shape)}")
    require(all(len(rows) == len(boxes) for rows in checked.values()), "a target needs one label, or mask, a box")
    require(bool((have_area(boxes) & boxes.isfinite().all(1)).all()), "a target's boxes must be xyxy and have area")
    require(bool(((labels >= 0) & (labels < num_classes)).all()), f"labels must be from 0 to {num_classes - 1}")
    return checked
