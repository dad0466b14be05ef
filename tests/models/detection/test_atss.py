import math
import statistics

import pytest
import torch
from tiny_detectors import plain_iou, random_boxes, tiny_detector

from swinkit.models.heads.atss import assign, centredness
from swinkit.models.heads.detection.boxes import anchors_of


def grid(side, strides, scale):
    return [anchors_of(torch.empty(1, 1, side // stride, side // stride), stride, scale) for stride in strides]


def test_an_object_takes_the_anchors_above_its_own_threshold():
    # Nine tiles of 10 pixels. IoUs: 0.5 twice and 0 seven times, so the threshold is 0.11 + 0.22.
    assert assign(grid(30, [10], 1), torch.tensor([[0.0, 10, 20, 20]])).tolist() == [-1, -1, -1, 0, 0, -1, -1, -1, -1]
    # IoUs: 0.625, 0.3 and 0 seven times, so it is 0.10 + 0.22, and the second anchor misses though it is inside.
    assert assign(grid(30, [10], 1), torch.tensor([[0.0, 10, 16, 20]])).tolist() == [-1, -1, -1, 0, -1, -1, -1, -1, -1]


def test_an_anchor_that_two_objects_take_goes_to_the_higher_iou():
    boxes = torch.tensor([[0.0, 10, 20, 20], [10, 10, 20, 21]])
    assert assign(grid(30, [10], 1), boxes).tolist() == [-1, -1, -1, 0, 1, -1, -1, -1, -1]


def test_an_object_that_contains_no_anchor_centre_takes_the_nearest_anchor():
    matches = assign(grid(64, [8, 16], 8), torch.tensor([[21.0, 29, 23, 31]]))
    assert (matches == 0).nonzero().flatten().tolist() == [3 * 8 + 2]


@pytest.mark.parametrize("seed", range(5))
def test_assignment_follows_the_papers_algorithm(seed):
    torch.manual_seed(seed)
    levels, boxes = grid(128, [8, 16, 32, 64], 4), random_boxes(6, 60, 45) + torch.tensor([0, 0, 16, 16])
    anchors, claims = torch.cat(levels).tolist(), {}
    centres = [((left + right) / 2, (top + bottom) / 2) for left, top, right, bottom in anchors]
    for index, box in enumerate(boxes.tolist()):
        centre, candidates, start = ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), [], 0
        for level in levels:
            candidates += sorted(range(start, start + len(level)), key=lambda at: math.dist(centres[at], centre))[:9]
            start += len(level)
        overlaps = [plain_iou(box, anchors[at]) for at in candidates]
        threshold = statistics.mean(overlaps) + statistics.stdev(overlaps)
        for at, overlap in zip(candidates, overlaps, strict=True):
            if overlap >= threshold and box[0] < centres[at][0] < box[2] and box[1] < centres[at][1] < box[3]:
                claims.setdefault(at, []).append((overlap, index))
    assert assign(levels, boxes).tolist() == [max(claims[at])[1] if at in claims else -1 for at in range(len(anchors))]


def test_centredness():
    anchors = torch.tensor([[0.0, 0, 10, 10]] * 2)
    boxes = torch.tensor([[2.0, 1, 8, 9], [4, 3, 9, 7]])  # the second has 1 to the left and 4 to the right
    assert centredness(anchors, boxes).tolist() == [1, 0.5]


@torch.no_grad()
def fixed_head(**fields):
    """One level of tiles, each of which gives its classes 0.2 and 0.8, a quality of 0.8, and twice its width."""
    head = tiny_detector("atss", anchor_scale=1.0, min_stride=32, max_stride=32, **fields).head
    four = math.log(4)
    for layer, bias in (
        (head.classes, [-four, four]),
        (head.quality, [four]),
        (head.boxes, [5, 0, 5 * math.log(2), 0]),
    ):
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(bias))
    return head


def test_decoding():
    found = fixed_head()([torch.zeros(1, 8, 1, 1)], torch.tensor([[30.0, 100]]), 0.3, 10)
    torch.testing.assert_close(found.boxes, torch.tensor([[0.0, 0, 64, 30]] * 2))
    assert found.labels.tolist() == [1, 0] and found.scores.tolist() == pytest.approx([0.8, 0.4])


@pytest.mark.parametrize(("iou_scores", "quality"), [(True, 0.5), (False, 1.0)])
def test_losses(iou_scores, quality):
    target = {"boxes": torch.tensor([[0.0, 0, 32, 32]]), "labels": torch.tensor([1])}
    losses = fixed_head(iou_scores=iou_scores).losses([torch.zeros(1, 8, 1, 1)], torch.tensor([[32, 32]]), [target])
    expected = {
        "class": -(0.25 + 0.75) * 0.2**2 * math.log(0.8),
        "box": 2 * (1 - 0.5),
        "quality": -quality * math.log(0.8) - (1 - quality) * math.log(0.2),
    }
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-5)
