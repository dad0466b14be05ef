"""What each cell of one image should predict. The classes and the refined points are assigned as in ATSS."""

import torch
from torch import Tensor
from torchvision.ops import box_area

from swinkit.models.heads.reppoints.cells import Cells

OBJECT_CELLS = 4  # an object belongs to the coarsest level on which its side covers this many cells
_CORNER_IOU = 0.7  # a wrong corner is punished less if its box would still overlap the object this much


def assign_initial(cells: Cells, boxes: Tensor, count: int) -> Tensor:
    """For each cell, the object that its initial points should outline, or -1.

    An object takes the `count` cells of its level that are nearest to its centre, measured in its own sides.
    """
    sides, centres = boxes[:, 2:] - boxes[:, :2], (boxes[:, :2] + boxes[:, 2:]) / 2
    levels = (box_area(boxes)[:, None] >= (OBJECT_CELLS * cells.strides[1:]) ** 2).sum(1)
    distances = ((centres[:, None] - cells.centres) / sides[:, None]).norm(dim=2)
    distances = distances.where(cells.levels == levels[:, None], torch.inf)
    return _settle_claims(distances, distances.topk(min(count, len(cells.levels)), largest=False).indices)


def assign_corners(cells: Cells, boxes: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
    """For one corner (N, 2) of each box: each cell's heat, and its offset (cells, 2) to the corner, in strides.

    On every level, the cell nearest to a corner has a heat of 1, and only its offset counts. Around it lies a Gaussian.
    """
    if len(boxes) == 0:
        return torch.zeros_like(cells.centres[:, 0]), torch.zeros_like(cells.centres)
    distances, radii = (corners[:, None] - cells.centres).norm(dim=2), corner_radius(boxes)[:, None]
    sigmas = (2 * radii + 1) / 6
    heat = torch.exp(-0.5 * (distances / sigmas).square().clamp(max=9)).where(distances < radii, 0).amax(0)
    nearest = torch.stack([level.argmin(1) for level in distances.split(cells.counts, 1)], 1) + cells.starts
    objects = _settle_claims(distances, nearest)
    return heat.where(objects < 0, 1), (corners[objects] - cells.centres) / cells.strides[cells.levels, None]


def corner_radius(boxes: Tensor) -> Tensor:
    """How far both corners may move along each axis while the IoU stays at 0.7. Moving both inward is the worst."""
    half_perimeter = (boxes[:, 2:] - boxes[:, :2]).sum(1)
    return (half_perimeter - (half_perimeter.square() - 4 * (1 - _CORNER_IOU) * box_area(boxes)).sqrt()) / 4


def foreground_weights(cells: Cells, boxes: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """(cells, classes): one over the area of the smallest box of that class around the cell's centre, or 0.

    With these weights, a small object counts as much as a large one.
    """
    centres = cells.centres[:, None]
    weights = ((centres >= boxes[:, :2]) & (centres <= boxes[:, 2:])).all(2) / box_area(boxes)
    return weights.new_zeros(len(centres), num_classes).scatter_reduce(1, labels.expand_as(weights), weights, "amax")


def _settle_claims(distances: Tensor, claimed: Tensor) -> Tensor:
    """For each cell, the nearest of the objects that claim it, or -1. Both arguments have a row for each object."""
    if len(distances) == 0:
        return claimed.new_full(distances.shape[1:], -1)
    claims = torch.full_like(distances, torch.inf).scatter_(1, claimed, distances.gather(1, claimed))
    least, objects = claims.min(0)
    return objects.where(least.isfinite(), -1)
