"""The config and the head.

Each cell predicts nine points, of which the first two are a box's corners. The features at those points give the
cell's class scores and refine the points. Corner heat maps and foreground maps, learned on the side, help both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from swinkit.models.heads import atss
from swinkit.models.heads.base import Count, Layers
from swinkit.models.heads.detection.boxes import (
    Detections,
    Target,
    at_least,
    clip,
    paired_iou,
    parts_of,
    per_anchor,
    select,
    top_k,
)
from swinkit.models.heads.detection.detector import DetectionHead, DetectorConfig, Iou, TrainingNeeds
from swinkit.models.heads.layers import convolutions, init_small_weights
from swinkit.models.heads.pyramid import Pyramid
from swinkit.models.heads.reppoints.assigners import OBJECT_CELLS, assign_corners, assign_initial, foreground_weights
from swinkit.models.heads.reppoints.bifpn import BiFPN, conv_norm
from swinkit.models.heads.reppoints.cells import Cells
from swinkit.models.heads.reppoints.corners import CornerBranch, snap_to_corners
from swinkit.models.heads.reppoints.losses import foreground_loss, gaussian_focal_loss, quality_focal_loss

_GRID = ((-1, -1), (1, 1), (0, -1), (1, -1), (-1, 0), (0, 0), (1, 0), (-1, 1), (0, 1))  # where the points start
_CORNER_CHANNELS = 6
_POINT_GRADIENT = 0.1  # the share of their gradient that the deformable convolutions pass on to the initial points
_CELLS_AT_ONCE = 8192
_CANDIDATES = 3000  # the boxes of an image that go into NMS, or ten times the limit if that is more


@dataclass(frozen=True, kw_only=True)
class RepPointsConfig(DetectorConfig):
    training_needs = TrainingNeeds(length=1.2, head_lr=2)  # the scores of a small, rare class are slow to rise

    head: Literal["reppoints-v2"] = "reppoints-v2"
    min_stride: Count = 8
    max_stride: Count = 128
    bifpn_passes: Annotated[int, Field(ge=1, le=64)] = 2
    box_convs: Layers = 3  # in each of the two towers
    corner_width: Annotated[int, Field(ge=2, le=16_384)] = 64  # channels in corner pooling
    initial_cells: Count = 1  # that learn each object's initial points
    snap_corners: bool = True  # move boxes' corners to the heat maps' peaks
    nms_iou: Iou = 0.6
    vote_iou: Iou | None = None  # box voting: a detection's box is the mean of its class's that overlap it this much

    @classmethod
    def defaults(cls, head: str, light: bool) -> dict[str, Any]:
        return _LIGHT if light else {}

    def build_neck(self, pyramid: Pyramid) -> BiFPN:
        return BiFPN(pyramid, self.width, (self.min_stride, self.max_stride), self.bifpn_passes)

    def build_head(self, strides: Sequence[float]) -> "RepPointsHead":
        return RepPointsHead(self, strides)


_LIGHT = {
    "width": 96,
    "norm": True,
    "max_stride": 64,
    "bifpn_passes": 1,
    "box_convs": 1,
    "corner_width": 32,
    "initial_cells": 4,
    "snap_corners": False,  # after a short run, the heat maps place a corner less well than the points do
    "vote_iou": 0.6,
}


class _Outputs(NamedTuple):
    """What the convolutions give, each (B, cells, ...)."""

    class_features: Tensor
    point_features: Tensor
    points: Tensor  # (9, 2): the initial points, as offsets in strides
    corners: Tensor  # (2, 3): for a top-left and a bottom-right corner, a logit and an offset
    foreground: Tensor  # a logit for each class


class RepPointsHead(DetectionHead):
    def __init__(self, config: RepPointsConfig, strides: Sequence[float]) -> None:
        super().__init__()
        self.config, self.strides = config, strides
        width, coordinates = config.width, 2 * len(_GRID)
        self.class_convs = convolutions(width, config.box_convs, norm=True)
        self.point_convs = convolutions(width, config.box_convs, norm=True)
        self.shared_conv = convolutions(width, 1, norm=True)
        self.foreground = nn.Conv2d(width, config.num_classes, 1)
        self.embedding = conv_norm(width, width, 1)
        self.corners = nn.ModuleList(CornerBranch(width, config.corner_width, top_left) for top_left in (True, False))
        self.initial_conv = convolutions(width, 1, config.norm)
        self.initial = nn.Conv2d(width, coordinates, 1)
        self.classes = _deformable_branch(width, config.num_classes, config.norm, prior=0.01)
        self.refinement = _deformable_branch(width, coordinates, config.norm, prior=0.5)
        init_small_weights(self.foreground, 0.01, prior=0.01)
        init_small_weights(self.initial, 0.01)
        # The paper starts all points at the centre. From a grid, boxes overlap their objects at the first step.
        self.initial.bias = nn.Parameter(torch.tensor(_GRID).flatten() * (OBJECT_CELLS / 2))

    def forward(self, levels: list[Tensor], sizes: Tensor, min_score: float | Tensor, limit: int) -> Detections:
        cells, outputs, classes = Cells(levels, self.strides), self._outputs(levels), self.config.num_classes
        scores = self._class_logits(cells, outputs).sigmoid()
        scores, images, at = top_k(scores.flatten(1), at_least(_CANDIDATES, 10 * limit))
        labels, at = at % classes, at // classes
        boxes = clip(self._refined_boxes(cells, outputs, images, at), sizes[images])
        if self.config.snap_corners:
            boxes = clip(snap_to_corners(boxes, images, at, cells, outputs.corners), sizes[images])
        candidates = Detections(boxes, scores, labels, images)
        return select(candidates, sizes, min_score, self.config.nms_iou, self.config.vote_iou, limit)

    def losses(self, levels: list[Tensor], sizes: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        cells, outputs = Cells(levels, self.strides), self._outputs(levels)
        return self._object_losses(cells, outputs, targets) | self._verification_losses(cells, outputs, targets)

    def run_layers(self, levels: list[Tensor]) -> None:
        cells, outputs = Cells(levels, self.strides), self._outputs(levels)
        logits = self._class_logits(cells, outputs)
        _, images, at = top_k(logits.flatten(1), at_least(_CANDIDATES, 10 * self.config.max_detections))
        self._refined_boxes(cells, outputs, images, at // self.config.num_classes)

    def _object_losses(self, cells: Cells, outputs: _Outputs, targets: Sequence[Target]) -> dict[str, Tensor]:
        initial = _boxes_of(
            cells.to_pixels(torch.arange(len(cells.levels), device=cells.levels.device), outputs.points)
        )
        matches = [assign_initial(cells, target["boxes"], self.config.initial_cells) for target in targets]
        images, at, true_boxes, _ = _positives(matches, targets)
        initial_loss = generalized_box_iou_loss(initial[images, at], true_boxes, "sum") / max(len(at), 1)

        pairs = zip(initial.detach(), targets, strict=True)
        matches = [atss.assign(own.split(cells.counts), target["boxes"]) for own, target in pairs]
        images, at, true_boxes, labels = _positives(matches, targets)
        boxes, logits = self._refined_boxes(cells, outputs, images, at), self._class_logits(cells, outputs)
        quality, total = torch.zeros_like(logits), max(len(at), 1)
        quality[images, at, labels] = paired_iou(boxes.detach(), true_boxes)
        return {
            "class": quality_focal_loss(logits, quality) / total,
            "initial_box": initial_loss,
            "box": 2 * generalized_box_iou_loss(boxes, true_boxes, "sum") / total,
        }

    def _verification_losses(self, cells: Cells, outputs: _Outputs, targets: Sequence[Target]) -> dict[str, Tensor]:
        heat_losses, offset_losses, all_boxes = [], [], [target["boxes"] for target in targets]
        for kind, predicted in enumerate(outputs.corners.unbind(2)):
            assigned = [assign_corners(cells, boxes, boxes[:, 2 * kind : 2 * kind + 2]) for boxes in all_boxes]
            heat, offsets = (torch.stack(each) for each in zip(*assigned, strict=True))
            is_peak = heat == 1
            total = is_peak.sum().clamp(min=1)
            heat_losses.append(gaussian_focal_loss(predicted[..., 0], heat) / total)
            errors = F.smooth_l1_loss(predicted[..., 1:], offsets, reduction="none", beta=1 / 9)
            offset_losses.append((errors * is_peak[..., None]).sum() / total)
        weights = [
            foreground_weights(cells, each["boxes"], each["labels"], self.config.num_classes) for each in targets
        ]
        return {
            "corner": 0.25 * torch.stack(heat_losses).mean(),
            "corner_offset": torch.stack(offset_losses).mean(),
            "foreground": 0.1 * foreground_loss(outputs.foreground, torch.stack(weights)),
        }

    def _outputs(self, levels: list[Tensor]) -> _Outputs:
        by_level = [[per_anchor(x, x.shape[1]) for x in self._convolve(level)] for level in levels]
        for_classes, for_points, points, corners, foreground = (
            torch.cat(maps, 1) for maps in zip(*by_level, strict=True)
        )
        for_classes, for_points = torch.cat((for_classes, corners), 2), torch.cat((for_points, corners), 2)
        return _Outputs(for_classes, for_points, points.unflatten(2, (-1, 2)), corners.unflatten(2, (2, 3)), foreground)

    def _convolve(self, level: Tensor) -> tuple[Tensor, ...]:
        """One level's NCHW maps, in the order of `_Outputs`."""
        for_classes, for_points = self.class_convs(level), self.point_convs(level)
        shared = self.shared_conv(for_points)
        foreground, embedding = self.foreground(shared), self.embedding(shared).relu()
        for_classes, for_points, shared = for_classes + embedding, for_points + embedding, shared + embedding
        corners = torch.cat([branch(shared) for branch in self.corners], 1)
        return for_classes, for_points, self.initial(self.initial_conv(for_points)), corners, foreground

    def _class_logits(self, cells: Cells, outputs: _Outputs) -> Tensor:
        """(B, cells, classes)"""
        shape, points = outputs.points.shape[:2], outputs.points.flatten(0, 1)
        images, at = torch.meshgrid([torch.arange(count, device=points.device) for count in shape], indexing="ij")
        logits = _deform(self.classes, cells, outputs.class_features, images.flatten(), at.flatten(), points)
        return logits.unflatten(0, shape)

    def _refined_boxes(self, cells: Cells, outputs: _Outputs, images: Tensor, at: Tensor) -> Tensor:
        """Only for the cells `at` of `images`: the others' boxes are neither trained nor reported."""
        points = outputs.points[images, at]
        shifts = _deform(self.refinement, cells, outputs.point_features, images, at, points)
        return _boxes_of(cells.to_pixels(at, points.detach() + shifts.unflatten(1, (len(_GRID), 2))))


def _deformable_branch(width: int, outputs: int, norm: bool, prior: float) -> nn.Sequential:
    """From the features at a cell's nine points to its outputs."""
    hidden, output = nn.Linear(len(_GRID) * (width + _CORNER_CHANNELS), width, bias=False), nn.Linear(width, outputs)
    init_small_weights(output, 0.01, prior)
    return nn.Sequential(hidden, nn.LayerNorm(width) if norm else nn.Identity(), nn.ReLU(), output)


def _deform(branch: nn.Module, cells: Cells, features: Tensor, images: Tensor, at: Tensor, points: Tensor) -> Tensor:
    if points.requires_grad:
        points = points.detach().lerp(points, _POINT_GRADIENT)
    parts = parts_of(at, _CELLS_AT_ONCE)
    return torch.cat([branch(cells.sample(features, images[part], at[part], points[part])) for part in parts]).float()


def _boxes_of(points: Tensor) -> Tensor:
    """(..., 4) from the first two of each cell's points, whichever way round they lie."""
    first, second = points[..., 0, :], points[..., 1, :]
    return torch.cat((torch.minimum(first, second), torch.maximum(first, second)), -1)


def _positives(matches: list[Tensor], targets: Sequence[Target]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The image, cell, true box and label of each cell that has an object."""
    images, at = (torch.stack(matches) >= 0).nonzero().unbind(1)
    starts = accumulate((len(target["boxes"]) for target in targets), initial=0)
    objects = torch.stack([own + start for own, start in zip(matches, starts, strict=False)])[images, at]
    boxes, labels = (torch.cat([target[key] for target in targets])[objects] for key in ("boxes", "labels"))
    return images, at, boxes, labels
