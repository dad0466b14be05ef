"""The fields that OpenMMLab's checkpoints set, each against a plainer way to get its effect."""

import math

import pytest
import torch
import torch.nn.functional as F
from openmmlab_files import model_of

from swinkit.models.heads.detection.anchors import DeltaCoder
from swinkit.models.heads.detection.boxes import Detections, anchors_of, select

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def test_anchors_run_by_cell_then_ratio_then_scale():
    anchors = anchors_of(torch.empty(1, 1, 1, 2), 4, (1, 2), (1, 4), offset=0)
    shapes = torch.tensor([[-2.0, -2, 2, 2], [-4, -4, 4, 4], [-1, -4, 1, 4], [-2, -8, 2, 8]])
    assert torch.equal(anchors, torch.cat((shapes, shapes + torch.tensor([4, 0, 4, 0]))))


@pytest.mark.parametrize(("clamp", "side"), [(True, 16), (False, 1000 * math.exp(-8))])
def test_shrinking_is_clamped_only_if_asked(clamp, side):
    deltas = torch.tensor([[-90.0, 0, -40, -16] * 2])
    boxes = DeltaCoder((0.1, 0.1, 0.2, 0.5), clamp).decode_single(deltas, torch.tensor([[0.0, 0, 1000, 1000]]))
    expected = torch.tensor([[-8500 - side / 2, 500 - side / 2, -8500 + side / 2, 500 + side / 2] * 2])
    torch.testing.assert_close(boxes, expected)


def test_boxes_without_area_are_kept_only_if_asked():
    zeros = torch.zeros(2, dtype=torch.long)
    found = Detections(torch.tensor([[0.0, 0, 5, 5], [9, 0, 9, 5]]), torch.tensor([0.9, 0.8]), zeros, zeros)
    assert [len(select(found, torch.tensor([[9, 9]]), 0, 0.5, None, 9, keep).boxes) for keep in (False, True)] == [1, 2]


def test_padding_is_as_if_the_caller_had_padded():
    padding, plain, x = model_of("rcnn"), model_of("rcnn", pad_multiple=1), torch.randn(1, 3, 37, 50)
    plain.load_state_dict(padding.state_dict())
    torch.testing.assert_close(padding(x), plain(F.pad(x, (0, 14, 0, 27)), [(37, 50)]), atol=0, rtol=0)


def test_atss_without_the_root_picks_each_levels_candidates_by_class_probability():
    model, x = model_of("atss", nms_iou=0.9999, anchor_scale=1, min_score=0.5), torch.randn(1, 3, 128, 128)
    model.head.classes.bias.zero_()
    model.head.scales.zero_()  # each box is its anchor, so that NMS leaves them all
    anchors, logits, _, quality = model.head._outputs(model.neck(model.features(x)))
    expected, start = [], 0
    for level in anchors:
        cells = range(start, start := start + len(level))
        pairs = sorted(
            (float(p), float(quality[0, cell].sigmoid())) for cell in cells for p in logits[0, cell].sigmoid()
        )
        expected += [p * centredness for p, centredness in pairs[-5:] if p >= 0.5]
    assert model(x)[0]["scores"].tolist() == pytest.approx(sorted(expected, reverse=True)) and min(expected) < 0.5
    assert model(x, min_score=0.5)[0]["scores"].tolist() == pytest.approx(
        [s for s in sorted(expected)[::-1] if s >= 0.5]
    )
