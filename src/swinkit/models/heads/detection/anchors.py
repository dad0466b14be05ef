"""What the heads with anchors share: their settings, and the coding of a box as deltas from another."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxCoder

from swinkit._validation import require
from swinkit.models.heads.base import Count, Layers
from swinkit.models.heads.detection.detector import DetectorConfig, Iou
from swinkit.models.heads.layers import GroupNorm, usual_groups

AnchorScale = Annotated[float, Field(ge=1, le=100_000)]
Std = Annotated[float, Field(ge=1e-6, le=1e6)]
Stds = tuple[Std, Std, Std, Std]  # of the deltas of x, y, width and height


@dataclass(frozen=True, kw_only=True)
class AnchorConfig(DetectorConfig):
    anchor_offset: Annotated[float, Field(ge=0, le=1)] = 0.5  # of an anchor's centre from its cell's corner, in strides
    # This many of each level's best anchors go into NMS. With None, the number grows with the detection limit.
    level_candidates: Count | None = None
    clamp_shrinking: bool = False  # a delta shrinks a side at most 62.5-fold, as much as it can enlarge it
    box_convs: Layers = 0
    box_norm_groups: Count | None = None  # of the box convolutions' group norms. None follows the width
    nms_iou: Iou = 0.5
    iou_scores: bool = False  # weight a score by its box's predicted IoU
    vote_iou: Iou | None = None  # box voting: a detection's box is the mean of its class's that overlap it this much

    def __post_init__(self) -> None:
        super().__post_init__()
        groups = self.box_groups
        require(self.width % groups == 0, f"box_norm_groups must divide the width, {self.width}, not be {groups}")

    @property
    def box_groups(self) -> int:
        return self.box_norm_groups or usual_groups(self.width)

    def box_norm_layer(self, width: int) -> nn.Module:
        return GroupNorm(self.box_groups, width)

    def with_room_for(self, objects: int) -> Self:
        candidates = self.level_candidates and max(self.level_candidates, 10 * objects)
        return replace(super().with_room_for(objects), level_candidates=candidates)


class DeltaCoder(BoxCoder):
    def __init__(self, stds: Stds, clamp_shrinking: bool) -> None:
        super().__init__(tuple(1 / std for std in stds))
        self.clamp_shrinking = clamp_shrinking

    def decode_single(self, rel_codes: Tensor, boxes: Tensor) -> Tensor:
        """Boxes (N, 4) moved by each of their K sets of deltas, (N, 4 K)."""
        if self.clamp_shrinking:
            lowest = [-math.inf, -math.inf, *(-self.bbox_xform_clip * weight for weight in self.weights[2:])]
            rel_codes = rel_codes.maximum(rel_codes.new_tensor(lowest * (rel_codes.shape[1] // 4)))
        return super().decode_single(rel_codes, boxes)
