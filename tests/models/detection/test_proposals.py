import math

import pytest
import torch
from helpers import randomise
from tiny_detectors import tiny_detector
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead

from swinkit.models.heads.detection.proposals import ScoredAnchors


@pytest.fixture
def rpn():
    return tiny_detector(light=False).head.rpn


def test_assignment(rpn):
    boxes = torch.tensor([[0.0, 0, 10, 10], [100, 100, 104, 104]])
    anchors = [
        [0, 0, 10, 10],  # IoU 1
        [0, 0, 10, 8],  # 0.8
        [0, 0, 10, 5],  # 0.5, neither object nor background
        [0, 0, 10, 2],  # 0.2
        [100, 100, 110, 110],  # 0.16, but the best that the second object has
        [100, 100, 120, 120],
    ]
    assert rpn.assign(torch.tensor(anchors).float(), boxes).tolist() == [0, 0, -2, -1, 1, -1]
    assert rpn.assign(torch.tensor(anchors).float(), boxes[:0]).tolist() == [-1] * 6


def test_losses(rpn):
    anchors = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [50, 50, 60, 60]])  # object, left out, background
    scored = ScoredAnchors(anchors, torch.tensor([[math.log(3), 9, 0]]), torch.zeros(1, 3, 4))
    losses = rpn.losses([scored], [{"boxes": torch.tensor([[0.0, 0, 12, 10]])}])
    assert losses["objectness"].item() == pytest.approx(-(math.log(0.75) + math.log(0.5)) / 2)
    assert losses["proposal"].item() == pytest.approx((0.1 + math.log(1.2)) / 2)


def test_proposals_match_torchvision(rpn):
    levels = [0.3 * torch.randn(2, 8, side, side) for side in (16, 8, 4, 2, 1)]
    scored, sizes = randomise(rpn)(levels), [(64, 50), (41, 64)]
    boxes, images = rpn.propose(scored, torch.tensor(sizes).float(), 40)

    head, count = RPNHead(8, 3), {"testing": 40}
    head.load_state_dict(rpn.state_dict())
    anchors = [torch.cat([level.anchors for level in scored])] * 2
    peer = RegionProposalNetwork(lambda *_: anchors, head, 0.7, 0.3, 256, 0.5, count, count, 0.7).eval()
    expected, _ = peer(ImageList(torch.empty(2, 3, 64, 64), sizes), dict(enumerate(levels)))
    for image in range(2):
        assert len(expected[image]) > 5
        torch.testing.assert_close(boxes[images == image], expected[image])
