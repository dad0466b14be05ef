"""Sparse R-CNN (Sun et al. 2021): stages refine a fixed set of learned proposals, with no anchors and no NMS."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from swinkit._validation import Width, require
from swinkit.models.heads.base import Count, Layers
from swinkit.models.heads.detection.boxes import Detections, Target, clip, have_area, paired_iou, pool, top_k
from swinkit.models.heads.detection.detector import DetectionHead, DetectorConfig, TrainingNeeds
from swinkit.models.heads.detection.set_loss import set_losses
from swinkit.models.heads.layers import init_small_weights

REGION_SIDE = 7  # of the grid that a region is pooled to

_MOST_PROPOSALS = 10_000  # attention and matching grow with their square
_CENTRE_STEP = 0.5  # the share of its side by which a delta of 1 moves a box
_MOST_GROWTH = math.log(1000 / 16)  # of a side, in one stage


@dataclass(frozen=True, kw_only=True)
class SparseRCNNConfig(DetectorConfig):
    scales_with_input = True
    # Weight decay would pull the learned boxes towards the image's top left corner.
    training_needs = TrainingNeeds(length=2, paper_lr=2.5e-5, options={"clip": 1.0, "head_weight_decay": 1e-4})

    head: Literal["sparse-rcnn"] = "sparse-rcnn"
    max_stride: Count = 32
    proposals: Annotated[int, Field(ge=1, le=_MOST_PROPOSALS)] = 300  # the most objects that one pass can find
    stages: Annotated[Layers, Field(ge=1)] = 6
    attention_heads: Count = 8
    dynamic_width: Width = 64  # between the two dynamic convolutions
    mlp_width: Count = 2048
    class_layers: Layers = 1  # hidden ones, before the class logits
    box_layers: Layers = 3
    fast_init: bool = False  # fresh proposals tile the image, and are judged by their regions instead of their vectors
    early_matches: Count = 1  # the proposals that learn each object in every stage but the last, where one does
    # The last stage's logits lose this times the squared IoU of their box with a better one, in training too.
    duplicate_penalty: Annotated[float, Field(ge=0, le=100)] = 0.0
    clip_boxes: bool = True  # to the image

    def __post_init__(self) -> None:
        super().__post_init__()
        heads = self.attention_heads
        require(self.width % heads == 0, f"The head's width must be a multiple of its {heads} attention_heads")

    @classmethod
    def defaults(cls, head: str, light: bool) -> dict[str, Any]:
        return _LIGHT if light else {}

    def build_head(self, strides: Sequence[float]) -> "SparseRCNNHead":
        return SparseRCNNHead(self, strides)

    @property
    def clips_boxes(self) -> bool:
        return self.clip_boxes

    def with_room_for(self, objects: int) -> Self:
        proposals = max(self.proposals, min(3 * objects, _MOST_PROPOSALS))
        return replace(super().with_room_for(objects), proposals=proposals)


_LIGHT = {
    "width": 96,
    "norm": True,
    "min_stride": 8,
    "proposals": 100,
    "stages": 3,
    "dynamic_width": 16,
    "mlp_width": 256,
    "box_layers": 1,
    "fast_init": True,
    "early_matches": 4,
    "duplicate_penalty": 8.0,
}


class SparseRCNNHead(DetectionHead):
    def __init__(self, config: SparseRCNNConfig, strides: Sequence[float]) -> None:
        super().__init__()
        self.config, self.strides = config, strides
        count = config.proposals
        if config.fast_init:  # with one vector for all, what any proposal learns serves the others
            boxes, vectors = spread_boxes(count), torch.randn(config.width).repeat(count, 1)
        else:
            boxes, vectors = torch.tensor([0.5, 0.5, 1, 1]).repeat(count, 1), torch.randn(count, config.width)
        self.proposal_boxes = nn.Parameter(boxes)  # centre x, centre y, width and height, as shares of the image
        self.proposal_vectors = nn.Parameter(vectors)
        self.stages = nn.ModuleList(Stage(config) for _ in range(config.stages))

    def forward(self, levels: list[Tensor], sizes: Tensor, min_score: float | Tensor, limit: int) -> Detections:
        logits, boxes = self.stage_outputs(levels, sizes)[-1]
        if self.config.clip_boxes:
            boxes = clip(boxes, sizes[:, None])
        # A NaN passes both tests, so that an overflow does not look like an empty image.
        scores = logits.sigmoid().where(have_area(boxes)[..., None] | logits.isnan(), -1)
        # A higher limit finds no more objects than there are proposals, only more labels for the same boxes.
        limit = cast(int, torch.sym_min(limit, max(self.config.proposals, self.config.max_detections)))
        scores, images, at = top_k(scores.flatten(1), limit)
        proposals, labels = at // self.config.num_classes, at % self.config.num_classes
        kept = (~(scores < min_score)).nonzero()[:, 0]
        return Detections(boxes[images, proposals], scores, labels, images).take(kept)

    def losses(self, levels: list[Tensor], sizes: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        logits, boxes = map(torch.stack, zip(*self.stage_outputs(levels, sizes), strict=True))
        return set_losses(logits, boxes, sizes, targets, [self.config.early_matches] * (len(self.stages) - 1) + [1])

    def run_layers(self, levels: list[Tensor]) -> None:
        regions = levels[0].new_empty(1, self.config.proposals, REGION_SIDE**2, self.config.width)
        for stage in self.stages:
            stage(regions[:, :, 0], regions)

    def stage_outputs(self, levels: list[Tensor], sizes: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each stage's class logits (B, proposals, classes) and boxes (B, proposals, 4)."""
        extents = sizes[:, None, [1, 0]]
        boxes = _corners(self.proposal_boxes[:, :2] * extents, self.proposal_boxes[:, 2:].abs() * extents)
        vectors = self.proposal_vectors.expand(sizes.shape[0], -1, -1)
        outputs = []
        for stage in self.stages:
            vectors, logits, deltas = stage(vectors, self._pool(levels, boxes))
            boxes = move(boxes, deltas)
            if self.config.duplicate_penalty and stage is self.stages[-1]:
                logits = logits - self.config.duplicate_penalty * overlap_with_better(logits, boxes)[..., None] ** 2
            outputs.append((logits, boxes))
            boxes = boxes.detach()  # each stage learns only its own step
        return outputs

    def _pool(self, levels: list[Tensor], boxes: Tensor) -> Tensor:
        """(B, proposals, cells, C)."""
        images = torch.arange(boxes.shape[0], device=boxes.device)[:, None].expand(boxes.shape[:2])
        regions = boxes.detach().flatten(0, 1).nan_to_num(0, 0, 0)  # given NaN, RoIAlign reads outside the map
        pooled = pool(levels, self.strides, regions, images.flatten(), REGION_SIDE, 2 * REGION_SIDE)
        return pooled.permute(0, 2, 3, 1).reshape(-1, self.config.proposals, REGION_SIDE**2, self.config.width)


class Stage(nn.Module):
    """Updates each proposal's vector from the other proposals and from its own region, and reads it out."""

    def __init__(self, config: SparseRCNNConfig) -> None:
        super().__init__()
        width = config.width
        self.attention, self.attention_norm = SelfAttention(width, config.attention_heads), nn.LayerNorm(width)
        self.dynamic, self.dynamic_norm = DynamicConv(width, config.dynamic_width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, config.mlp_width), nn.ReLU(), nn.Linear(config.mlp_width, width))
        self.mlp_norm = nn.LayerNorm(width)
        self.class_layers = _hidden_layers(width, config.class_layers)
        self.box_layers = _hidden_layers(width, config.box_layers)
        self.classes, self.boxes = nn.Linear(width, config.num_classes), nn.Linear(width, 4)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)
        # With smaller weights, the box losses would drown the classes' in the layers that both share.
        init_small_weights(self.classes, width**-0.5, prior=0.01)
        if config.fast_init:
            self._start_as_plain_box_head()

    def forward(self, x: Tensor, regions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new vectors (B, N, C), class logits and box deltas, from the old vectors and regions (B, N, cells, C)."""
        x = self.attention_norm(x + self.attention(x))
        x = self.dynamic_norm(x + self.dynamic(x, regions))
        x = self.mlp_norm(x + self.mlp(x))
        return x, self.classes(self.class_layers(x)).float(), self.boxes(self.box_layers(x)).float()

    @torch.no_grad()
    def _start_as_plain_box_head(self) -> None:
        """Make the output depend mostly on the region at first. What all proposals share would otherwise drown it."""
        self.attention.proj.weight.zero_()
        self.mlp.get_parameter("2.weight").zero_()
        self.attention_norm.weight.fill_(0.2)
        self.dynamic.kernels.bias.normal_()  # the same kernels for every proposal
        self.dynamic.summary.weight.mul_(3)  # its norm cancels the scale, so this only slows its drift
        init_small_weights(self.boxes, 0.001)


class SelfAttention(nn.Module):
    """Unlike nn.MultiheadAttention, it calls its linear layers, so that `optimize` can replace them."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class DynamicConv(nn.Module):
    """Two 1 x 1 convolutions of a proposal's region, whose weights come from its vector; then a summary."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.width = width
        self.kernels = nn.Linear(width, 2 * width * inner_width)
        self.inner_norm, self.outer_norm = nn.LayerNorm(inner_width), nn.LayerNorm(width)
        self.summary, self.summary_norm = nn.Linear(REGION_SIDE**2 * width, width), nn.LayerNorm(width)

    def forward(self, vectors: Tensor, regions: Tensor) -> Tensor:
        first, second = self.kernels(vectors).chunk(2, dim=2)
        x = F.relu(self.inner_norm(regions @ first.unflatten(2, (self.width, -1))))
        x = F.relu(self.outer_norm(x @ second.unflatten(2, (-1, self.width))))
        return F.relu(self.summary_norm(self.summary(x.flatten(2))))


def _hidden_layers(width: int, count: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width, bias=False), nn.LayerNorm(width), nn.ReLU()) for _ in range(count))
    )


def spread_boxes(count: int) -> Tensor:
    """Centres and sides of boxes that cover the unit square, with some overlap.

    The centres follow the R2 sequence. Unlike a grid, any run of it is evenly spread, so proposals can be added.
    """
    plastic_ratio = 1.324717957244746
    centres = (0.5 + torch.arange(count)[:, None] / torch.tensor([plastic_ratio, plastic_ratio**2])) % 1
    return torch.cat((centres, torch.full_like(centres, min(1.3 / math.sqrt(count), 1))), 1)


def move(boxes: Tensor, deltas: Tensor) -> Tensor:
    starts, ends = boxes[..., :2], boxes[..., 2:]
    centres = (starts + ends) / 2 + _CENTRE_STEP * deltas[..., :2] * (ends - starts)
    return _corners(centres, (ends - starts) * deltas[..., 2:].clamp(-_MOST_GROWTH, _MOST_GROWTH).exp())


def overlap_with_better(logits: Tensor, boxes: Tensor) -> Tensor:
    """(B, N): each box's highest IoU with one of its class that scores more, or as much and comes first.

    Attention sees no positions, and takes many thousands of steps to learn which proposals are duplicates.
    """
    (scores, labels), boxes = logits.detach().max(2, keepdim=True), boxes.detach()
    order = torch.arange(boxes.shape[1], device=boxes.device)
    is_better = (scores.mT > scores) | ((scores.mT == scores) & (order < order[:, None]))  # bf16 gives many ties
    overlaps = paired_iou(boxes[:, :, None], boxes[:, None])
    return overlaps.where(is_better & (labels.mT == labels) & (overlaps > 0), 0).amax(2)  # empty boxes give NaN


def _corners(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat((centres - sides / 2, centres + sides / 2), -1)
