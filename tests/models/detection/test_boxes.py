import pytest
import torch
from tiny_detectors import plain_iou, random_boxes
from torchvision.ops import box_iou

from swinkit.models.heads.detection.boxes import Detections, anchors_of, paired_iou, pool, select, suppress


def test_anchors_sit_on_cell_centres_row_by_row():
    anchors = anchors_of(torch.empty(1, 1, 2, 3), 8, 4, (0.25, 1))
    assert len(anchors) == 12
    assert anchors[:4].tolist() == [[-28, -4, 36, 12], [-12, -12, 20, 20], [-20, -4, 44, 12], [-4, -12, 28, 20]]
    assert anchors[-1].tolist() == [4, -4, 36, 28]


def test_paired_iou_is_the_diagonal_of_all_pairs():
    a, b = random_boxes(50, 40), random_boxes(50, 40)
    torch.testing.assert_close(paired_iou(a, b), box_iou(a, b).diag())


@pytest.mark.parametrize("exporting", [False, True])
@pytest.mark.parametrize(("count", "limit"), [(0, 5), (200, 7), (200, 200)])
def test_suppression_is_greedy_within_each_image_and_group(count, limit, exporting, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: exporting)
    boxes, scores = random_boxes(count, 30), torch.rand(count)
    groups, images = torch.randint(3, (2, count))
    expected, rows = [], list(zip(boxes.tolist(), groups.tolist(), images.tolist(), strict=True))
    for index in scores.argsort(descending=True).tolist():
        box, group, image = rows[index]
        own = [rows[other] for other in expected if rows[other][2] == image]
        if len(own) < limit and all(plain_iou(box, other) <= 0.4 for other, its, _ in own if its == group):
            expected.append(index)
    assert suppress(boxes, scores, groups, images, torch.full((3, 2), 82.0), 0.4, limit).tolist() == expected


@pytest.mark.parametrize("exporting", [False, True])
@pytest.mark.parametrize("min_score", [0, 0.6])
def test_box_voting_averages_overlapping_boxes_whatever_min_score_is(min_score, exporting, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: exporting)
    rows = [  # right edge, score, label, image
        (100, 0.8, 0, 0),
        (75, 0.4, 0, 0),  # it has a quarter of the first one's weight
        (55, 0.5, 0, 0),  # suppressed, but too far off to vote
        (90, 0.04, 0, 0),  # too unsure to vote
        (90, 0.7, 1, 0),
        (80, 0.65, 0, 1),
        (70, 0.01, 1, 1),  # no other box overlaps it with the same label
    ]
    right, *rest = (torch.tensor(column) for column in zip(*rows, strict=True))
    boxes = torch.tensor([0.0, 0, 0, 10]) + right[:, None] * torch.tensor([0, 0, 1, 0])
    found = select(Detections(boxes, *rest), torch.full((2, 2), 100.0), min_score, 0.5, 0.6, 10)
    assert found.boxes[:, 2].tolist() == pytest.approx([95, 90, 80, 70][: 3 if min_score else 4])


def test_pooling_reads_the_centre_of_each_bin_from_the_level_for_its_size():
    strides, levels = (4, 8, 16), []
    for stride in strides:  # each cell holds its centre's x and y, its stride and its image
        y, x = torch.meshgrid(*[(torch.arange(320 // stride) + 0.5) * stride] * 2, indexing="ij")
        levels.append(torch.stack([torch.stack((x, y, 0 * x + stride, 0 * x + image)) for image in range(2)]))
    boxes = torch.tensor([[20.0, 30, 244, 254], [10, 20, 50, 100], [20, 20, 132, 132], [20, 20, 131, 132]])
    pooled = pool(levels, strides, boxes, torch.tensor([0, 1, 1, 0]), 2, 14)
    torch.testing.assert_close(pooled[:, 2:, 0, 0], torch.tensor([[16.0, 0], [4, 1], [8, 1], [4, 0]]))
    torch.testing.assert_close(pooled[1, :2], torch.tensor([[[20.0, 40], [20, 40]], [[40, 40], [80, 80]]]))
