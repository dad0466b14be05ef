"""Faster R-CNN (Ren et al. 2015) and Cascade R-CNN (Cai and Vasconcelos 2018): one head, of one stage or three."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler
from torchvision.ops import box_iou, generalized_box_iou_loss

from swinkit._validation import require
from swinkit.models.heads.base import Count, CountOrZero, Layers
from swinkit.models.heads.detection.anchors import DeltaCoder, Stds
from swinkit.models.heads.detection.boxes import (
    Detections,
    Target,
    at_least,
    clip,
    have_area,
    level_of,
    paired_iou,
    parts_of,
    pool,
    select,
)
from swinkit.models.heads.detection.detector import DetectionHead
from swinkit.models.heads.detection.masks import MASK_SIDE, MaskHead, crop_masks
from swinkit.models.heads.detection.proposals import ProposalConfig, ProposalNetwork
from swinkit.models.heads.layers import convolutions, init_small_weights

BOX_SIDE = 7  # of the grid that a region is pooled to for its box

# For each stage: the IoU that makes a region an object, and the weight of its losses.
_STAGES = ((0.5, 1.0), (0.6, 0.5), (0.7, 0.25))
_DELTA_STDS = tuple((1 / scale, 1 / scale, 2 / scale, 2 / scale) for scale in (10, 20, 30))
_COARSEST_POOLED = 32
_BOXES_AT_ONCE, _MASKS_AT_ONCE = 4096, 512
_JITTER = 0.2  # the largest standard deviation of a jittered box's edges, as a fraction of its side


@dataclass(frozen=True, kw_only=True)
class RCNNConfig(ProposalConfig):
    finds_masks = True

    head: Literal["rcnn", "cascade"] = "rcnn"
    jittered_boxes: CountOrZero = 0  # noisy copies of an image's true boxes, added to its proposals in training
    box_samples: Count = 512  # the regions of an image that each stage trains on
    positive_fraction: float = 0.25  # the largest share of those that are objects
    roi_samples: Layers = 2  # that RoIAlign takes along each side of a bin. 0 takes one for each cell that it spans
    box_norm: Literal["group", "batch", "none"] = "group"  # after each of a box head's `box_convs`
    box_fcs: Annotated[Layers, Field(ge=1)] = 2  # its fully connected layers
    fc_width: Count = 1024
    class_boxes: bool = True  # each class has its own box regression
    box_loss: Literal["l1", "giou"] = "l1"
    delta_stds: tuple[Stds, ...] = _DELTA_STDS  # for each stage, the unit of its deltas
    keep_empty_boxes: bool = False  # give a detection even if clipping has left it no area
    mask_stride: Count = 4  # the finest level that masks are pooled from
    mask_cells: Count = 14  # a mask is pooled from the coarsest level where its box is this many cells across
    mask_convs: Layers = 4
    mask_heads: Count = 1  # this many of the last stages train one, and their masks are averaged
    mask_samples: Count = 128  # the most regions of an image that a mask head trains on
    refined_masks: bool = False  # masks train on refined boxes, which are what they get at inference
    mask_weight: Annotated[float, Field(gt=0, le=100_000)] = 1.0  # of the mask loss

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            1 <= self.positive_fraction * self.box_samples < self.box_samples,
            f"positive_fraction must leave box_samples an object and a background, not be {self.positive_fraction}",
        )
        require(self.mask_heads <= self.stages, f"mask_heads must be at most {self.stages}, one a stage")
        require(len(self.delta_stds) >= self.stages, f"delta_stds needs four values for each of {self.stages} stages")

    @classmethod
    def defaults(cls, head: str, light: bool) -> dict[str, Any]:
        if light:
            return _LIGHT | {"head": head, "box_convs": 1 if head == "cascade" else 2}
        return _CASCADE if head == "cascade" else {}

    def build_head(self, strides: Sequence[float]) -> "RCNNHead":
        return RCNNHead(self, strides)

    def box_norm_layer(self, width: int) -> nn.Module:
        return nn.BatchNorm2d(width) if self.box_norm == "batch" else super().box_norm_layer(width)

    @property
    def stages(self) -> int:
        return 3 if self.head == "cascade" else 1

    @property
    def finest_stride(self) -> int:
        return min(self.min_stride, self.mask_stride) if self.masks else self.min_stride

    def with_room_for(self, objects: int) -> Self:
        proposals, samples = max(self.proposals, 4 * objects), max(self.box_samples, min(4 * objects, 512))
        return replace(super().with_room_for(objects), proposals=proposals, box_samples=samples)


_CASCADE = {"head": "cascade", "box_convs": 4, "box_fcs": 1, "box_loss": "giou", "mask_heads": 3}
_LIGHT = {
    "width": 96,
    "norm": True,
    "min_stride": 8,
    "anchor_scale": 4.0,
    "anchor_iou": 0.5,
    "proposals": 200,
    "jittered_boxes": 24,
    "box_samples": 64,
    "positive_fraction": 0.5,
    "box_fcs": 1,
    "fc_width": 256,
    "class_boxes": False,
    "box_loss": "giou",
    "iou_scores": True,
    "vote_iou": 0.6,
    "mask_cells": 28,
    "mask_samples": 12,
    "refined_masks": True,
    "mask_weight": 2.0,
}


class Regions(NamedTuple):
    """What a stage trains on."""

    boxes: Tensor
    images: Tensor
    objects: Tensor  # each one's index among its image's objects, or -1 for background
    labels: Tensor  # num_classes for background
    true_boxes: Tensor  # its object's box, or its own for background


class BoxStage(nn.Module):
    """Classifies regions and moves them towards their objects. The background is the last class."""

    def __init__(self, config: RCNNConfig, index: int) -> None:
        super().__init__()
        self.config = config
        self.min_iou, self.loss_weight = _STAGES[index]
        self.coder = DeltaCoder(config.delta_stds[index], config.clamp_shrinking)
        self.sampler = BalancedPositiveNegativeSampler(config.box_samples, config.positive_fraction)
        self.convs = convolutions(config.width, config.box_convs, config.box_norm != "none", config.box_norm_layer)
        self.fcs = nn.Sequential()
        for layer in range(config.box_fcs):
            linear = nn.Linear(config.fc_width if layer else config.width * BOX_SIDE**2, config.fc_width)
            nn.init.xavier_uniform_(linear.weight)
            norm = nn.LayerNorm(config.fc_width) if config.norm else nn.Identity()
            self.fcs.append(nn.Sequential(linear, norm, nn.ReLU()))
        self.classes = nn.Linear(config.fc_width, config.num_classes + 1)
        self.boxes = nn.Linear(config.fc_width, 4 * config.num_classes if config.class_boxes else 4)
        init_small_weights(self.classes, 0.01)
        init_small_weights(self.boxes, 0.001)
        self.iou = None
        if config.iou_scores and index == config.stages - 1:
            self.iou = nn.Linear(config.fc_width, 1)
            init_small_weights(self.iou, 0.01)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Class logits (N, classes + 1), deltas (N, classes, 4), and the logit (N,) of the refined box's IoU."""
        x = self.fcs(self.convs(pooled).flatten(1))
        deltas = self.boxes(x).float().unflatten(1, (-1, 4)).expand(-1, self.config.num_classes, 4)
        return self.classes(x).float(), deltas, None if self.iou is None else self.iou(x)[:, 0].float()

    def refine(self, boxes: Tensor, logits: Tensor, deltas: Tensor, sizes: Tensor) -> Tensor:
        """Each box as moved by its likeliest class other than the background."""
        rows = torch.arange(boxes.shape[0], device=boxes.device)
        return clip(self.coder.decode_single(deltas[rows, logits[:, :-1].argmax(1)], boxes), sizes)

    def assign(self, boxes: Tensor, truth: Tensor) -> Tensor:
        """For each box, the index of the object that it overlaps most, or -1 if that is too little."""
        if len(truth) == 0:
            return torch.full((len(boxes),), -1, device=boxes.device)
        overlap, objects = box_iou(boxes, truth).max(1)
        return objects.where(overlap >= self.min_iou, -1)

    def sample(self, proposals: Sequence[Tensor], targets: Sequence[Target]) -> tuple[Regions, Tensor]:
        """Regions from each image's proposals and true boxes, and which of them are proposals."""
        parts = []
        for image, (own, target) in enumerate(zip(proposals, targets, strict=True)):
            boxes = torch.cat((own, target["boxes"]))
            objects = self.assign(boxes, target["boxes"])
            (positive,), (negative,) = self.sampler([objects + 1])
            at = (positive | negative).nonzero()[:, 0]
            boxes, objects = boxes[at], objects[at]
            labels, true_boxes, found = torch.full_like(at, self.config.num_classes), boxes.clone(), objects >= 0
            labels[found], true_boxes[found] = target["labels"][objects[found]], target["boxes"][objects[found]]
            parts.append((boxes, torch.full_like(at, image), objects, labels, true_boxes, at < len(own)))
        *columns, proposed = (torch.cat(column) for column in zip(*parts, strict=True))
        return Regions(*columns), proposed

    def losses(self, regions: Regions, logits: Tensor, deltas: Tensor, iou: Tensor | None) -> dict[str, Tensor]:
        at, total = (regions.objects >= 0).nonzero()[:, 0], max(len(logits), 1)
        boxes, true_boxes, deltas = regions.boxes[at], regions.true_boxes[at], deltas[at, regions.labels[at]]
        refined = self.coder.decode_single(deltas, boxes)
        if self.config.box_loss == "giou":
            error = 10 * generalized_box_iou_loss(refined, true_boxes, "sum")
        else:
            error = (deltas - self.coder.encode_single(true_boxes, boxes)).abs().sum()
        # The published weights are for a quarter of the regions being objects.
        losses = {
            "class": F.cross_entropy(logits, regions.labels, reduction="sum") / total,
            "box": error / total * 0.25 / self.config.positive_fraction,
        }
        if iou is not None:
            true_iou = paired_iou(refined.detach(), true_boxes)
            losses["iou"] = F.binary_cross_entropy_with_logits(iou[at], true_iou, reduction="sum") / max(len(at), 1)
        return losses


class RCNNHead(DetectionHead):
    def __init__(self, config: RCNNConfig, strides: Sequence[float]) -> None:
        super().__init__()
        self.config, self.strides = config, strides
        first, last = level_of(config.min_stride, strides), level_of(_COARSEST_POOLED, strides)
        first_mask = level_of(config.mask_stride, strides)
        self.box_levels = slice(first, max(first, last) + 1)
        self.mask_levels = slice(first_mask, max(first_mask, last) + 1)
        self.rpn = ProposalNetwork(config, strides[first:])
        self.stages = nn.ModuleList(BoxStage(config, index) for index in range(config.stages))
        self.mask_heads = nn.ModuleList(
            MaskHead(config.width, config.mask_convs, config.norm, config.num_classes)
            for _ in range(config.mask_heads if config.masks else 0)
        )

    def forward(self, levels: list[Tensor], sizes: Tensor, min_score: float | Tensor, limit: int) -> Detections:
        config, scored = self.config, self.rpn(levels[self.box_levels.start :])
        boxes, images = self.rpn.propose(scored, sizes, self._proposal_count(limit))
        parts = [self.classify(levels, boxes[part], images[part], sizes) for part in parts_of(boxes, _BOXES_AT_ONCE)]
        boxes, scores = map(torch.cat, zip(*parts, strict=True))
        labels = torch.arange(config.num_classes, device=images.device).expand_as(scores)
        images = images[:, None].expand_as(scores)
        candidates = Detections(boxes.flatten(0, 1), scores.flatten(), labels.flatten(), images.flatten())
        found = select(candidates, sizes, min_score, config.nms_iou, config.vote_iou, limit, config.keep_empty_boxes)
        if not self.mask_heads:
            return found
        masks = [self._masks(levels, found.take(part)) for part in parts_of(found.boxes, _MASKS_AT_ONCE)]
        return found._replace(masks=torch.cat(masks))

    def classify(self, levels: list[Tensor], boxes: Tensor, images: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """For each proposal and class, the last stage's box (N, classes, 4) and all stages' score (N, classes)."""
        boxes, images, votes = _with_dummy_row(boxes), _with_dummy_row(images), []
        for stage in self._stages():
            logits, deltas, iou = stage(self._pool_boxes(levels, boxes, images))
            votes.append(logits)
            if stage is not self.stages[-1]:
                boxes = stage.refine(boxes, logits, deltas, sizes[images])
        boxes = stage.coder.decode_single(deltas.flatten(1), boxes).unflatten(1, (-1, 4))
        scores = torch.stack(votes).mean(0).softmax(1)[:, :-1]
        if iou is not None:
            scores = scores * iou.sigmoid()[:, None]
        return clip(boxes, sizes[images][:, None])[:-1], scores[:-1]

    def losses(self, levels: list[Tensor], sizes: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        scored = self.rpn(levels[self.box_levels.start :])
        losses = self.rpn.losses(scored, targets)
        boxes, images = self.rpn.propose(scored, sizes, self.config.proposals)
        proposals = [
            torch.cat((boxes[images == image], jitter(target["boxes"], self.config.jittered_boxes, sizes[image])))
            for image, target in enumerate(targets)
        ]
        mask_heads = [None] * (len(self.stages) - len(self.mask_heads)) + list(self.mask_heads)
        for stage, mask_head in zip(self._stages(), mask_heads, strict=True):
            regions, proposed = stage.sample(proposals, targets)
            logits, deltas, iou = stage(self._pool_boxes(levels, regions.boxes, regions.images))
            own = stage.losses(regions, logits, deltas, iou)
            boxes = stage.refine(regions.boxes, logits, deltas.detach(), sizes[regions.images])
            if mask_head is not None:
                mask_regions = regions._replace(boxes=boxes) if self.config.refined_masks else regions
                own["mask"] = self.config.mask_weight * self._mask_loss(mask_head, levels, mask_regions, targets)
            for name, loss in own.items():  # a mask head or an IoU that no other stage has counts in full
                shared = name in ("class", "box") or (name == "mask" and len(self.mask_heads) > 1)
                losses[name] = losses.get(name, 0) + loss * (stage.loss_weight if shared else 1)
            proposed &= have_area(boxes)  # the next stage adds the true boxes afresh
            proposals = [boxes[proposed & (regions.images == image)] for image in range(len(targets))]
        return losses

    def run_layers(self, levels: list[Tensor]) -> None:
        """As if all proposals were scored, and the image gave the most masks that it can."""
        config, like = self.config, levels[0]
        self.rpn(levels[self.box_levels.start :])
        for stage in self.stages:
            stage(like.new_empty(self._proposal_count(config.max_detections), config.width, BOX_SIDE, BOX_SIDE))
        for head in self.mask_heads:
            pooled = like.new_empty(config.max_detections, config.width, MASK_SIDE // 2, MASK_SIDE // 2)
            head(pooled, like.new_empty(config.max_detections, dtype=torch.long))

    def _proposal_count(self, limit: int) -> int:
        return self.config.proposals if self.config.level_candidates else at_least(self.config.proposals, 2 * limit)

    def _masks(self, levels: list[Tensor], found: Detections) -> Tensor:
        boxes, images, labels = (
            _with_dummy_row(found.boxes),
            _with_dummy_row(found.images),
            _with_dummy_row(found.labels),
        )
        pooled = self._pool_masks(levels, boxes, images)
        return torch.stack([head(pooled, labels).sigmoid() for head in self.mask_heads]).mean(0)[:-1]

    def _mask_loss(self, head: nn.Module, levels: list[Tensor], regions: Regions, targets: Sequence[Target]) -> Tensor:
        chosen, true_masks = [regions.images[:0]], [regions.boxes.new_zeros(0, MASK_SIDE, MASK_SIDE)]
        for image, target in enumerate(targets):
            if "masks" in target:
                at = ((regions.images == image) & (regions.objects >= 0) & have_area(regions.boxes)).nonzero()[:, 0]
                at = at[target["masks"].flatten(1).any(1).bool()[regions.objects[at]]]  # a blank mask is no mask
                at = at[torch.randperm(len(at), device=at.device)[: self.config.mask_samples]]
                chosen.append(at)
                true_masks.append(crop_masks(target["masks"], regions.objects[at], regions.boxes[at]))
        at = torch.cat(chosen)
        pooled = self._pool_masks(levels, regions.boxes[at], regions.images[at])
        logits = head(pooled, regions.labels[at])  # even with no regions, so that every weight has a gradient
        return F.binary_cross_entropy_with_logits(logits, torch.cat(true_masks), reduction="sum") / max(
            logits.numel(), 1
        )

    def _pool_boxes(self, levels: list[Tensor], boxes: Tensor, images: Tensor) -> Tensor:
        which, samples = self.box_levels, self.config.roi_samples
        return pool(levels[which], self.strides[which], boxes, images, BOX_SIDE, 2 * BOX_SIDE, samples)

    def _pool_masks(self, levels: list[Tensor], boxes: Tensor, images: Tensor) -> Tensor:
        which, samples = self.mask_levels, self.config.roi_samples
        return pool(levels[which], self.strides[which], boxes, images, MASK_SIDE // 2, self.config.mask_cells, samples)

    def _stages(self) -> list[BoxStage]:
        return list(self.stages)  # type: ignore[arg-type]


def jitter(boxes: Tensor, count: int, size: Tensor) -> Tensor:
    """Up to `count` boxes, from tight to loose around these, so that a stage has objects to learn from at once."""
    if len(boxes) == 0:
        return boxes
    boxes = boxes[torch.randint(len(boxes), (count,), device=boxes.device)]
    spread = torch.rand_like(boxes[:, :1]) * _JITTER * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    boxes = clip(boxes + torch.randn_like(boxes) * spread, size)
    return boxes[have_area(boxes)]


def _with_dummy_row(rows: Tensor) -> Tensor:
    """Add a row of zeros, to be dropped later: ONNX runtimes fail on layers that are given no rows."""
    return torch.cat((rows, rows.new_zeros(1, *rows.shape[1:])))
