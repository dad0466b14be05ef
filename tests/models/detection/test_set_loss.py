"""Matching and losses, against every possible assignment and against transformers' Deformable DETR."""

import itertools
import math

import numpy as np
import pytest
import torch
from tiny_detectors import plain_iou, random_boxes
from torchvision.ops import box_convert

from swinkit.models.heads.detection.set_loss import match, matching_costs, set_losses

SIZES = torch.tensor([[120.0, 160], [150, 90], [100, 100]])


def random_batch(stages, proposals, counts, classes=3):
    shape = stages, len(counts), proposals
    targets = [{"boxes": random_boxes(count, 40), "labels": torch.randint(classes, (count,))} for count in counts]
    return 2 * torch.randn(*shape, classes), random_boxes(math.prod(shape), 40).view(*shape, 4), targets


def plain_losses(logits, boxes, size, target, pairs):
    """One image's weighted class, L1 and GIoU losses in one stage, for these pairs of a proposal and an object."""
    truth, labels = target["boxes"].tolist(), target["labels"].tolist()
    positives, losses = {(proposal, labels[index]) for proposal, index in pairs}, np.zeros(3)
    for proposal, label in itertools.product(range(len(logits)), range(len(logits[0]))):
        p = 1 / (1 + math.exp(-logits[proposal][label]))
        is_object = (proposal, label) in positives
        losses[0] -= 2 * (0.25 * (1 - p) ** 2 * math.log(p) if is_object else 0.75 * p**2 * math.log(1 - p))
    for a, b in ((boxes[proposal], truth[index]) for proposal, index in pairs):
        losses[1] += 5 * sum(abs(a[edge] - b[edge]) / size[1 - edge % 2] for edge in range(4))
        iou = plain_iou(a, b)
        union = ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])) / (1 + iou)
        hull = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
        losses[2] += 2 * (1 - iou + (hull - union) / hull)
    return losses


def all_assignments(proposals, objects):
    """`objects` lists each one as often as it is to be matched."""
    count = min(proposals, len(objects))
    return {
        frozenset(zip(rows, columns, strict=True))
        for rows in itertools.combinations(range(proposals), count)
        for columns in itertools.permutations(objects, count)
    }


@pytest.mark.parametrize(
    ("proposals", "counts", "per_object"),
    [(5, (3, 0, 2), (1, 1)), (2, (4, 1, 2), (1, 1)), (8, (2, 1, 0), (2, 1)), (3, (0, 0, 0), (4, 1))],
)
def test_the_losses_are_the_lowest_that_any_assignment_gives(proposals, counts, per_object):
    logits, boxes, targets = random_batch(2, proposals, counts)
    expected = np.zeros(3)
    for stage, copies in enumerate(per_object):
        for image, target in enumerate(targets):
            given = logits[stage, image].tolist(), boxes[stage, image].tolist(), SIZES[image].tolist(), target
            choices = all_assignments(proposals, [*range(counts[image])] * copies)
            matches = sum(min(proposals, count * copies) for count in counts)
            expected += min((plain_losses(*given, pairs) for pairs in choices), key=sum) / max(matches, 1)
    losses = set_losses(logits, boxes, SIZES, targets, per_object)
    assert [losses[name].item() for name in ("class", "l1", "box")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_matches_losses_and_gradients_are_those_of_deformable_detr():
    """It measures L1 between centres and sides, and Sparse R-CNN between corners, so that term is given to it."""
    from transformers.loss import loss_deformable_detr as detr

    logits, boxes, targets = random_batch(1, 40, (7, 0, 12))
    logits.requires_grad_(), boxes.requires_grad_()
    extents = SIZES[:, [1, 0, 1, 0]]
    outputs = {"logits": logits[0], "pred_boxes": box_convert(boxes[0] / extents[:, None], "xyxy", "cxcywh")}
    theirs = [
        {"boxes": box_convert(target["boxes"] / extent, "xyxy", "cxcywh"), "class_labels": target["labels"]}
        for target, extent in zip(targets, extents, strict=True)
    ]
    matcher, cdist = detr.DeformableDetrHungarianMatcher(class_cost=2, bbox_cost=5, giou_cost=2), torch.cdist
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "cdist", lambda *pair, p: cdist(*map(detr.center_to_corners_format, pair), p=p))
        pairs = matcher(outputs, theirs)
        expected = detr.DeformableDetrImageLoss(matcher, 3, 0.25, ["labels", "boxes"])(outputs, theirs)
    for image, target in enumerate(targets):
        costs = matching_costs(logits[:, image], boxes[:, image], extents[image], target)
        np.testing.assert_array_equal(match(costs[0].detach().numpy(), 1), pairs[image])
    losses = set_losses(logits, boxes, SIZES, targets, [1])
    for ours, loss, source in (
        (losses["class"], expected["loss_ce"], logits),
        (losses["box"], expected["loss_giou"], boxes),
    ):
        torch.testing.assert_close(ours, 2 * loss)
        torch.testing.assert_close(torch.autograd.grad(ours, source), torch.autograd.grad(2 * loss, source))


@pytest.mark.parametrize(("objects", "each"), [(2, 4), (3, 3), (5, 2), (6, 1), (20, 1)])
def test_extra_matches_never_take_an_objects_only_proposal(objects, each):
    costs = np.random.default_rng(0).random((20, objects))
    costs[:, 0] += 100  # the cheapest pairs would leave this one out
    rows, columns = match(costs, 4)
    assert len(set(rows)) == len(rows) and np.bincount(columns).tolist() == [each] * objects


def test_an_overflow_gives_a_loss_that_is_not_finite_instead_of_an_error():
    logits, boxes, targets = random_batch(1, 5, (2, 2, 2))
    logits[0, 1], boxes[0, 1] = torch.nan, torch.inf
    assert not sum(set_losses(logits, boxes, SIZES, targets, [1]).values()).isfinite()
