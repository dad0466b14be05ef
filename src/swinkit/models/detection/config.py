"""Everything that decides a detector's shape and arithmetic. The defaults are the Swin paper's Faster R-CNN."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from swinkit.models.backbones.base import Backbone, BackboneConfig
from swinkit.models.network import Count, DenseConfig, DenseNetwork, as_backbone
from swinkit.models.validation import require

Layers = Annotated[int, Field(ge=0, le=64)]
Iou = Annotated[float, Field(gt=0, lt=1)]
Head = Literal["rcnn", "cascade", "atss"]
BoxLoss = Literal["l1", "giou"]


@dataclass(frozen=True, kw_only=True)
class DetectorConfig(DenseConfig):
    task = "detect"
    kind = "detector"

    head: Head = "rcnn"
    masks: bool = False
    width: Annotated[int, Field(ge=2, le=16_384)] = 256  # of the pyramid and of every convolution after it
    norm: bool = False  # in the pyramid, mask heads and fully connected layers; box convolutions always have one
    min_stride: Count = 4  # the finest level that finds boxes
    max_stride: Count = 64  # levels are added to the backbone's until one is this coarse
    anchor_scale: Annotated[float, Field(ge=1, le=10**5)] = 8.0  # an anchor's side, in strides
    box_convs: Layers = 0  # in each box head, or in each of ATSS's two towers
    iou_scores: bool = False  # weight a score by its box's predicted IoU; otherwise ATSS weights it by centredness
    vote_iou: Iou | None = None  # a detection's box is the mean of its class's that overlap it this much
    max_detections: Count = 100  # an image, unless a call asks for another number

    # The rest is for rcnn and cascade.
    anchor_iou: Iou = 0.7  # an anchor that overlaps an object this much learns to propose it
    proposals: Count = 1000  # an image
    jittered_boxes: Annotated[int, Field(ge=0, le=10**5)] = (
        0  # noisy copies of an image's true boxes, which join its proposals in training
    )
    box_samples: Count = 512  # regions of an image that each stage trains on
    positive_fraction: float = 0.25  # the most of them that are objects
    box_fcs: Annotated[int, Field(ge=1, le=64)] = 2
    fc_width: Count = 1024
    class_boxes: bool = True  # each class refines a region in its own way
    box_loss: BoxLoss = "l1"
    mask_stride: Count = 4  # the finest level that masks are read from
    mask_cells: Count = 14  # a mask is read from the coarsest level where its box is this many cells across
    mask_convs: Layers = 4
    mask_heads: Count = 1  # this many of the last stages train one, and their masks are averaged
    mask_samples: Count = 128  # the most regions of an image that a mask head trains on
    refined_masks: bool = False  # it trains on them as their stage has refined them, which is how it will see them
    mask_weight: Annotated[float, Field(gt=0, le=10**5)] = 1.0  # of its loss

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.backbone == as_backbone(self.backbone), "a detector's Swin needs output_norms on every stage")
        require(not (self.masks and self.head == "atss"), "the atss head finds no masks; rcnn and cascade do")
        require(self.min_stride <= self.max_stride <= 1024, "max_stride must be from min_stride to 1024")
        require(
            1 <= self.positive_fraction * self.box_samples < self.box_samples,
            f"positive_fraction must leave box_samples an object and a background, not be {self.positive_fraction}",
        )
        require(self.mask_heads <= self.stages, f"mask_heads must be at most {self.stages}, one a stage")

    def build(self, backbone: Backbone | None = None) -> DenseNetwork:
        from swinkit.models.detection.detector import Detector

        return Detector(self, backbone)

    @property
    def stages(self) -> int:
        return 3 if self.head == "cascade" else 1


def paper_config(
    backbone: BackboneConfig, num_classes: int, *, head: Head = "rcnn", masks: bool = False
) -> DetectorConfig:
    """The heads that the Swin paper trains on COCO."""
    config = DetectorConfig(backbone=as_backbone(backbone), num_classes=num_classes, head=head, masks=masks)
    if head == "cascade":
        return replace(config, box_convs=4, box_fcs=1, box_loss="giou", mask_heads=3)
    if head == "atss":
        return replace(config, min_stride=8, max_stride=128, box_convs=4)
    return config


def light_config(
    backbone: BackboneConfig, num_classes: int, *, head: Head = "rcnn", masks: bool = False
) -> DetectorConfig:
    """Heads that cost less than a Swin-T and learn in a few hundred small batches."""
    config = DetectorConfig(
        backbone=as_backbone(backbone),
        num_classes=num_classes,
        head=head,
        masks=masks,
        width=96,
        norm=True,
        min_stride=8,
        iou_scores=True,
        vote_iou=0.6,
    )
    if head == "atss":
        return replace(config, box_convs=3)
    return replace(
        config,
        anchor_scale=4.0,
        anchor_iou=0.5,
        proposals=200,
        jittered_boxes=24,
        box_samples=64,
        positive_fraction=0.5,
        box_convs=2 if head == "rcnn" else 1,
        box_fcs=1,
        fc_width=256,
        class_boxes=False,
        box_loss="giou",
        mask_cells=28,
        mask_samples=12,
        refined_masks=True,
        mask_weight=2.0,
    )
