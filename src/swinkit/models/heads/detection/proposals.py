"""The region proposal network (Ren et al. 2015), from torchvision's head, matcher, sampler and box coder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import box_iou

from swinkit.models.heads.base import Count
from swinkit.models.heads.detection.anchors import AnchorConfig, AnchorScale, DeltaCoder
from swinkit.models.heads.detection.boxes import Target, anchors_of, clip, have_area, per_anchor, suppress, top_k
from swinkit.models.heads.detection.detector import Iou

_BACKGROUND_IOU = 0.3
_FEW = Field(min_length=1, max_length=32)


@dataclass(frozen=True, kw_only=True)
class ProposalConfig(AnchorConfig):
    anchor_scale: AnchorScale | Annotated[tuple[AnchorScale, ...], _FEW] = 8.0  # an anchor's side, in strides
    anchor_ratios: Annotated[tuple[Annotated[float, Field(gt=0)], ...], _FEW] = (0.5, 1.0, 2.0)  # height over width
    anchor_iou: Iou = 0.7  # an anchor that overlaps an object this much learns to propose it
    proposals: Count = 1000  # for each image
    proposal_nms_iou: Iou = 0.7

    @property
    def anchor_scales(self) -> tuple[float, ...]:
        return self.anchor_scale if isinstance(self.anchor_scale, tuple) else (self.anchor_scale,)


class ScoredAnchors(NamedTuple):
    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 4)


class ProposalNetwork(RPNHead):
    def __init__(self, config: ProposalConfig, strides: Sequence[float]) -> None:
        super().__init__(config.width, len(config.anchor_ratios) * len(config.anchor_scales))
        self.config, self.strides = config, strides
        self.coder = DeltaCoder((1, 1, 1, 1), config.clamp_shrinking)
        self.matcher = Matcher(config.anchor_iou, min(config.anchor_iou, _BACKGROUND_IOU), True)
        self.sampler = BalancedPositiveNegativeSampler(256, 0.5)

    def forward(self, levels: list[Tensor]) -> list[ScoredAnchors]:
        shapes = self.config.anchor_scales, self.config.anchor_ratios, self.config.anchor_offset
        return [
            ScoredAnchors(anchors_of(x, stride, *shapes), per_anchor(x, 1)[..., 0], per_anchor(deltas, 4))
            for stride, x, deltas in zip(self.strides, *super().forward(levels), strict=True)
        ]

    def propose(self, scored: list[ScoredAnchors], sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` boxes for each image, from the best of each level; and each box's image."""
        parts = []
        for level, (anchors, logits, deltas) in enumerate(scored):
            scores, images, at = top_k(logits.detach(), self.config.level_candidates or count)
            boxes = self.coder.decode_single(deltas.detach()[images, at], anchors[at])
            parts.append((clip(boxes, sizes[images]), scores, torch.full_like(images, level), images))
        boxes, scores, groups, images = (torch.cat(column) for column in zip(*parts, strict=True))
        at = have_area(boxes).nonzero()[:, 0]
        at = at[suppress(boxes[at], scores[at], groups[at], images[at], sizes, self.config.proposal_nms_iou, count)]
        return boxes[at], images[at]

    def assign(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        """For each anchor, the index of its object, -1 for background, or -2 if it is left out of the loss."""
        if len(boxes) == 0:
            return torch.full((len(anchors),), -1, device=anchors.device)
        return self.matcher(box_iou(boxes, anchors))

    def losses(self, scored: list[ScoredAnchors], targets: Sequence[Target]) -> dict[str, Tensor]:
        anchors = torch.cat([level.anchors for level in scored])
        logits = torch.cat([level.logits for level in scored], 1)
        deltas = torch.cat([level.deltas for level in scored], 1)
        matches = torch.stack([self.assign(anchors, target["boxes"]) for target in targets])
        positive, negative = (torch.stack(masks).bool() for masks in self.sampler(list(matches + 1)))
        sampled = positive | negative
        objects = torch.cat([target["boxes"][matches[i, positive[i]]] for i, target in enumerate(targets)])
        wanted = self.coder.encode_single(objects, anchors[positive.nonzero()[:, 1]])
        total = sampled.sum().clamp(min=1)
        scores = F.binary_cross_entropy_with_logits(logits[sampled], positive[sampled].float(), reduction="sum")
        return {"objectness": scores / total, "proposal": (deltas[positive] - wanted).abs().sum() / total}
