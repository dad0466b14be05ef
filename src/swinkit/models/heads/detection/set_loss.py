"""The set prediction loss (Carion et al. 2020), with focal classification: each object is matched to its own box."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou, generalized_box_iou_loss, sigmoid_focal_loss

from swinkit.models.heads.detection.boxes import Target

_CLASS_WEIGHT, _L1_WEIGHT, _GIOU_WEIGHT = 2, 5, 2  # in the matching and in the loss alike
_ALPHA, _GAMMA = 0.25, 2  # of the focal loss


def set_losses(
    logits: Tensor, boxes: Tensor, sizes: Tensor, targets: Sequence[Target], matches_per_object: Sequence[int]
) -> dict[str, Tensor]:
    """The sum over stages of each one's losses per match, for logits (stages, B, N, classes) and their boxes."""
    extents = sizes[:, [1, 0, 1, 0]]
    with torch.no_grad():
        costs = [
            matching_costs(logits[:, image], boxes[:, image], extents[image], target)
            for image, target in enumerate(targets)
        ]
    stages, images, proposals, objects = _match_batch(costs, matches_per_object)
    true_boxes, labels = (torch.cat([target[key] for target in targets])[objects] for key in ("boxes", "labels"))
    one_hot = torch.zeros_like(logits)
    one_hot[stages, images, proposals, labels] = 1
    matches = one_hot.sum((1, 2, 3)).clamp(min=1)
    matched = boxes[stages, images, proposals]
    focal = sigmoid_focal_loss(logits, one_hot, _ALPHA, _GAMMA).sum((1, 2, 3))
    l1 = ((matched - true_boxes) / extents[images]).abs().sum(1)
    return {
        "class": _CLASS_WEIGHT * (focal / matches).sum(),
        "l1": _L1_WEIGHT * (l1 / matches[stages]).sum(),
        "box": _GIOU_WEIGHT * (generalized_box_iou_loss(matched, true_boxes) / matches[stages]).sum(),
    }


def matching_costs(logits: Tensor, boxes: Tensor, extent: Tensor, target: Target) -> Tensor:
    """(stages, N, objects): what matching each pair would add to one image's loss, up to a constant."""
    logits = logits[..., target["labels"]]
    as_object = _ALPHA * (-logits).sigmoid() ** _GAMMA * F.softplus(-logits)
    as_background = (1 - _ALPHA) * logits.sigmoid() ** _GAMMA * F.softplus(logits)
    l1 = ((boxes[:, :, None] - target["boxes"]) / extent).abs().sum(3)
    giou = generalized_box_iou(boxes.flatten(0, 1), target["boxes"]).view_as(l1)
    return _CLASS_WEIGHT * (as_object - as_background) + _L1_WEIGHT * l1 - _GIOU_WEIGHT * giou


def match(costs: np.ndarray, per_object: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of the cheapest pairs in (proposals, objects), with no proposal used twice.

    An object gets several proposals only as far as half of them stay background.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import, and only training needs it

    proposals, objects = costs.shape
    copies = max(min(per_object, proposals // max(2 * objects, 1)), 1)
    rows, columns = linear_sum_assignment(costs.repeat(copies, axis=1))
    return rows, columns // copies


def _match_batch(costs: Sequence[Tensor], matches_per_object: Sequence[int]) -> Tensor:
    """(4, matches): each one's stage, image, proposal, and index among the whole batch's objects."""
    # One transfer for the whole step. An overflow must reach the loss, so that the loop skips the step.
    joined = torch.cat(list(costs), 2).nan_to_num(0, 0, 0).cpu().numpy()
    parts, first = [], 0
    for image, count in enumerate(own.shape[2] for own in costs):
        for stage, per_object in enumerate(matches_per_object):
            proposals, objects = match(joined[stage, :, first : first + count], per_object)
            parts.append(np.stack(np.broadcast_arrays(stage, image, proposals, first + objects)))
        first += count
    return torch.from_numpy(np.concatenate(parts, 1)).to(costs[0].device)
