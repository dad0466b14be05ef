"""ATSS (Zhang et al. 2020): a one-stage detector with one anchor a cell, and an IoU threshold for each object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from swinkit.models.heads.base import Count, Layers
from swinkit.models.heads.detection.anchors import AnchorConfig, AnchorScale, DeltaCoder, Stds
from swinkit.models.heads.detection.boxes import (
    Detections,
    Target,
    anchors_of,
    at_least,
    clip,
    paired_iou,
    per_anchor,
    select,
    top_k,
)
from swinkit.models.heads.detection.detector import DetectionHead, Iou
from swinkit.models.heads.layers import convolutions, init_small_weights

_NEAREST = 9  # anchors of each level that an object considers
_CANDIDATES = 3000  # the boxes of an image that go into NMS, or ten times the limit if that is more


@dataclass(frozen=True, kw_only=True)
class ATSSConfig(AnchorConfig):
    learns_extra_levels = True

    head: Literal["atss"] = "atss"
    min_stride: Count = 8
    max_stride: Count = 128
    anchor_scale: AnchorScale = 8.0  # an anchor's side, in strides
    box_convs: Layers = 4  # in each of the two towers
    delta_stds: Stds = (0.1, 0.1, 0.2, 0.2)  # the unit of the deltas
    nms_iou: Iou = 0.6
    # A score is the square root of the class probability times the centredness, or the IoU with `iou_scores`.
    # Without the root, candidates are picked by their class probability alone.
    sqrt_scores: bool = True

    @classmethod
    def defaults(cls, head: str, light: bool) -> dict[str, Any]:
        return _LIGHT if light else {}

    def build_head(self, strides: Sequence[float]) -> "ATSSHead":
        return ATSSHead(self, strides)


_LIGHT = {"width": 96, "norm": True, "max_stride": 64, "box_convs": 3, "iou_scores": True, "vote_iou": 0.6}


class ATSSHead(DetectionHead):
    def __init__(self, config: ATSSConfig, strides: Sequence[float]) -> None:
        super().__init__()
        self.config, self.strides = config, strides
        self.coder = DeltaCoder(config.delta_stds, config.clamp_shrinking)
        self.class_convs = convolutions(config.width, config.box_convs, True, config.box_norm_layer)
        self.box_convs = convolutions(config.width, config.box_convs, True, config.box_norm_layer)
        self.classes = nn.Conv2d(config.width, config.num_classes, 3, padding=1)
        self.boxes = nn.Conv2d(config.width, 4, 3, padding=1)
        self.quality = nn.Conv2d(config.width, 1, 3, padding=1)  # a box's IoU, or its anchor's centredness
        self.scales = nn.Parameter(torch.ones(len(strides)))  # of each level's deltas
        init_small_weights(self.classes, 0.01, prior=0.01)
        init_small_weights(self.boxes, 0.01)
        init_small_weights(self.quality, 0.01)

    def forward(self, levels: list[Tensor], sizes: Tensor, min_score: float | Tensor, limit: int) -> Detections:
        anchors, logits, deltas, quality = self._outputs(levels)
        config, scores = self.config, logits.sigmoid()
        if config.sqrt_scores:
            scores = (scores * quality.sigmoid()[..., None]).sqrt()
        scores, images, at = self._candidates(scores, anchors, limit)
        labels, at = at % config.num_classes, at // config.num_classes
        boxes = clip(self.coder.decode_single(deltas[images, at], torch.cat(anchors)[at]), sizes[images])
        if not config.sqrt_scores:
            scores, min_score = (scores * quality[images, at].sigmoid()).where(scores >= min_score, -1), 0
        return select(
            Detections(boxes, scores, labels, images), sizes, min_score, config.nms_iou, config.vote_iou, limit
        )

    def _candidates(self, scores: Tensor, anchors: list[Tensor], limit: int) -> tuple[Tensor, ...]:
        """The best of (B, A, classes), as `top_k` gives them: over all levels, or of each."""
        if self.config.level_candidates is None:
            return top_k(scores.flatten(1), at_least(_CANDIDATES, 10 * limit))
        parts, start = [], 0
        for level in scores.split([each.shape[0] for each in anchors], 1):
            values, images, at = top_k(level.flatten(1), self.config.level_candidates)
            parts.append((values, images, at + start))
            start = start + level.shape[1] * level.shape[2]
        return tuple(torch.cat(column) for column in zip(*parts, strict=True))

    def losses(self, levels: list[Tensor], sizes: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        anchors, logits, deltas, quality = self._outputs(levels)
        matches = torch.stack([assign(anchors, target["boxes"]) for target in targets])
        images, at = (matches >= 0).nonzero().unbind(1)
        true_boxes, labels = (
            torch.cat([target[key][own[own >= 0]] for target, own in zip(targets, matches, strict=True)])
            for key in ("boxes", "labels")
        )
        one_hot = torch.zeros_like(logits)
        one_hot[images, at, labels] = 1
        chosen, total = torch.cat(anchors)[at], max(len(at), 1)
        boxes = self.coder.decode_single(deltas[images, at], chosen)
        weights = centredness(chosen, true_boxes)
        true_quality = paired_iou(boxes.detach(), true_boxes) if self.config.iou_scores else weights
        return {
            "class": sigmoid_focal_loss(logits, one_hot, reduction="sum") / total,
            "box": 2 * (generalized_box_iou_loss(boxes, true_boxes) * weights).sum() / weights.sum().clamp(min=1e-6),
            "quality": F.binary_cross_entropy_with_logits(quality[images, at], true_quality, reduction="sum") / total,
        }

    def run_layers(self, levels: list[Tensor]) -> None:
        self._outputs(levels)

    def _outputs(self, levels: list[Tensor]) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        """Each level's anchors; then class logits (B, A, classes), deltas (B, A, 4) and quality logits (B, A)."""
        anchors, logits, deltas, quality = [], [], [], []
        for level, stride, scale in zip(levels, self.strides, self.scales, strict=True):
            anchors.append(anchors_of(level, stride, self.config.anchor_scale, offset=self.config.anchor_offset))
            logits.append(per_anchor(self.classes(self.class_convs(level)), self.config.num_classes))
            x = self.box_convs(level)
            deltas.append(per_anchor(self.boxes(x), 4) * scale)
            quality.append(per_anchor(self.quality(x), 1)[..., 0])
        return anchors, torch.cat(logits, 1), torch.cat(deltas, 1), torch.cat(quality, 1)


def assign(levels: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """For each anchor of each level in turn, the index of its object, or -1 for background.

    An object considers the anchors nearest to it on each level. It takes those that are centred inside it and whose
    IoU reaches the mean plus the standard deviation of them all. An anchor taken twice goes to the higher IoU.
    An object too thin to take any, which the paper leaves unlearned, takes the one that suits it best.
    """
    anchors = torch.cat(list(levels))
    if len(boxes) == 0:
        return torch.full((len(anchors),), -1, device=anchors.device)
    centres, nearest, start = _centres(anchors), [], 0
    for level in levels:
        distances = (_centres(boxes)[:, None] - _centres(level)).square().sum(2)
        nearest.append(start + distances.topk(min(_NEAREST, len(level)), largest=False).indices)
        start += len(level)
    candidates = torch.cat(nearest, 1)  # (objects, candidates)
    overlap = box_iou(boxes, anchors).gather(1, candidates)
    inside = ((centres[candidates] > boxes[:, None, :2]) & (centres[candidates] < boxes[:, None, 2:])).all(2)
    spread = overlap.std(1, keepdim=True) if candidates.shape[1] > 1 else 0
    taken = inside & (overlap >= overlap.mean(1, keepdim=True) + spread)
    thin = (~taken.any(1)).nonzero()[:, 0]
    suited = overlap[thin] >= overlap[thin].amax(1, keepdim=True) * 0.999  # anchors that hold it whole all tie
    taken[thin, suited.int().argmax(1)] = True  # the first is the nearest
    claims = torch.full((len(boxes), len(anchors)), -1.0, device=anchors.device)
    strongest, objects = claims.scatter_(1, candidates, overlap.where(taken, -1)).max(0)
    return objects.where(strongest >= 0, -1)


def centredness(anchors: Tensor, boxes: Tensor) -> Tensor:
    """1 for an anchor at its box's centre, falling towards the edge. It never reaches 0, so every anchor counts."""
    before, after = _centres(anchors) - boxes[:, :2], boxes[:, 2:] - _centres(anchors)
    return (torch.minimum(before, after) / torch.maximum(before, after)).clamp(min=0.05).prod(1).sqrt()


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[:, :2] + boxes[:, 2:]) / 2
