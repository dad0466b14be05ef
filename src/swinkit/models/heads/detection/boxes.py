"""Anchors, NMS and pooling. Boxes are xyxy pixels in float32, whatever precision the layers run in.

At inference a batch's boxes travel in one tensor, beside one that says which image each belongs to. No Python
branches on a size or a count, so the same code exports.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from swinkit import ops

Target = dict[str, Tensor]

_MIN_VOTING_SCORE = 0.05  # that a box needs to take part in box voting
_VOTES_AT_ONCE = 256  # detections


class Detections(NamedTuple):
    """A batch's detections."""

    boxes: Tensor  # (N, 4)
    scores: Tensor
    labels: Tensor
    images: Tensor  # the index in the batch of each one's image
    masks: Tensor | None = None  # (N, 28, 28) probabilities over each box

    def take(self, rows: Tensor | slice) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], self.images[rows])


def level_of(stride: float, strides: Sequence[float]) -> int:
    """The index of the stride that is nearest by ratio: a ViT with patches of 14 has 7 where others have 8."""
    return min(range(len(strides)), key=lambda level: abs(math.log(strides[level] / stride)))


def anchors_of(
    level: Tensor, stride: float, scale: float | Sequence[float], ratios: Sequence[float] = (1,), offset: float = 0.5
) -> Tensor:
    """(rows * columns * ratios * scales, 4): for each cell, a box of each ratio of height to width and each scale.

    The boxes are centred `offset` strides from the cell's corner.
    torchvision's generator infers strides from the image's size, which is wrong unless the image is padded.
    """
    cells = (torch.arange(side, device=level.device, dtype=torch.float32) for side in level.shape[2:])
    y, x = torch.meshgrid(*((each + offset) * stride for each in cells), indexing="ij")
    sides = [stride * each for each in (scale if isinstance(scale, Sequence) else [scale])]
    halves = [(side / 2 / ratio**0.5, side / 2 * ratio**0.5) for ratio in ratios for side in sides]
    corners = torch.tensor([(-w, -h, w, h) for w, h in halves], device=level.device, dtype=torch.float32)
    return (torch.stack((x, y, x, y), -1)[:, :, None] + corners).flatten(0, 2)


def per_anchor(output: Tensor, values: int) -> Tensor:
    """A convolution's (B, ratios * values, H, W) as (B, anchors, values), in the order of `anchors_of`."""
    return output.permute(0, 2, 3, 1).reshape(output.shape[0], -1, values).float()


def at_least(least: int, count: int) -> int:
    """`max`, for a count that may be an input of an exported graph."""
    return cast(int, torch.sym_max(least, count))


def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `count` highest in each row of (B, N), or all N: their values, rows and columns, each flat."""
    values, columns = scores.topk(torch.sym_min(count, scores.shape[1]))
    rows = torch.arange(scores.shape[0], device=scores.device)[:, None].expand_as(columns)
    return values.flatten(), rows.flatten(), columns.flatten()


def parts_of(rows: Tensor, length: int) -> list[slice]:
    """Slices to work through, so that memory stays flat in a crowded image. An export cannot loop, and takes all."""
    if torch.compiler.is_exporting():
        return [slice(None)]
    return [slice(start, start + length) for start in range(0, max(len(rows), 1), length)]


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Boxes (..., 4) cut to the heights and widths in `sizes` (..., 2)."""
    return torch.minimum(boxes.clamp(min=0), sizes[..., [1, 0, 1, 0]])


def have_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] > 0.01) & (boxes[..., 3] - boxes[..., 1] > 0.01)


def suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor, images: Tensor, sizes: Tensor, iou: float, limit: int
) -> Tensor:
    """NMS within each image and group, of clipped boxes: the indices of up to `limit` for each image, best first."""
    if torch.compiler.is_exporting():  # batched_nms branches on the count; boxes set far apart need no branch
        offsets = torch.stack((groups, images, groups, images), 1) * (sizes.max() + 1)
        kept = _bounded(nms(boxes + offsets, scores, iou))
    else:
        kept = batched_nms(boxes, scores, (groups * len(sizes) + images).unique(return_inverse=True)[1], iou)
    own = images[kept][:, None] == torch.arange(sizes.shape[0], device=images.device)
    return kept[_bounded((own & (own.long().cumsum(0) <= limit)).nonzero()[:, 0])]


def _bounded(rows: Tensor) -> Tensor:
    """Export assumes that an unknown count can reach 2**63, and a multiple of that overflows int64."""
    torch._check(rows.shape[0] < 2**31)
    return rows


def select(
    candidates: Detections,
    sizes: Tensor,
    min_score: float | Tensor,
    iou: float,
    vote_iou: float | None,
    limit: int,
    keep_empty: bool = False,
) -> Detections:
    """The candidates that reach `min_score` and survive NMS. `vote_iou` refines their boxes by box voting."""
    boxes, scores, labels, images, _ = candidates
    valid = have_area(boxes)
    at = (scores >= min_score if keep_empty else valid & (scores >= min_score)).nonzero()[:, 0]
    kept = candidates.take(at[suppress(boxes[at], scores[at], labels[at], images[at], sizes, iou, limit)])
    if vote_iou is None:
        return kept
    voters = valid & (scores >= _MIN_VOTING_SCORE)  # not `min_score`, so that changing that never moves a box
    if torch.compiler.is_exporting():
        voted = _vote(kept, candidates.take(voters.nonzero()[:, 0]), vote_iou)
    else:  # an image at a time, so that memory does not grow with the square of the batch
        voted = torch.empty_like(kept.boxes)
        for image in range(len(sizes)):
            own, own_voters = (kept.images == image).nonzero()[:, 0], candidates.take(voters & (images == image))
            for part in parts_of(own, _VOTES_AT_ONCE):
                voted[own[part]] = _vote(kept.take(own[part]), own_voters, vote_iou)
    return kept._replace(boxes=clip(voted, sizes[kept.images]))


def _vote(kept: Detections, voters: Detections, iou: float) -> Tensor:
    """Each box as the mean, by squared score, of those of its class that overlap it (Gidaris and Komodakis 2015)."""
    alike = (kept.labels[:, None] == voters.labels) & (kept.images[:, None] == voters.images)
    weights = (alike & (paired_iou(kept.boxes[:, None], voters.boxes) > iou)).float() * voters.scores.square()
    sums = torch.stack([(weights * edge).sum(1) for edge in voters.boxes.unbind(1)], 1)  # autocast would round `@`
    total = weights.sum(1, keepdim=True)
    return torch.where(total > 0, sums / total, kept.boxes)


def pool(
    levels: Sequence[Tensor],
    strides: Sequence[float],
    boxes: Tensor,
    images: Tensor,
    side: int,
    cells: int,
    samples: int = 2,
) -> Tensor:
    """(N, C, side, side) by RoIAlign, each box from the coarsest level where its side covers that many `cells`.

    torchvision's MultiScaleRoIAlign is half a cell off: it cannot pass on `aligned`.
    """
    regions = torch.cat((images[:, None].float(), boxes), 1)
    area = _area(boxes[:, :2], boxes[:, 2:])
    chosen = torch.zeros_like(images)
    for stride in strides[1:]:
        chosen = chosen + (area >= (cells * stride) ** 2)
    pooled = boxes.new_zeros(boxes.shape[0], side, side, levels[0].shape[1])
    for index, (level, stride) in enumerate(zip(levels, strides, strict=True)):
        rows = (chosen == index).nonzero()[:, 0]
        pooled[rows] = ops.roi_align(level, regions[rows], side, 1 / stride, samples)
    return pooled.permute(0, 3, 1, 2).to(levels[0].dtype)


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """The IoU of each box of `a` with the one beside it in `b`. Their shapes (..., 4) broadcast."""
    shared = _area(torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:]))
    return shared / (_area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - shared)


def _area(starts: Tensor, ends: Tensor) -> Tensor:
    sides = (ends - starts).clamp(min=0)
    return sides[..., 0] * sides[..., 1]
