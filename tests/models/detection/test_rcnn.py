import math

import pytest
import torch
from helpers import randomise
from tiny_detectors import random_boxes, scene, tiny_detector
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import box_iou

from swinkit.models.heads.detection.boxes import pool
from swinkit.models.heads.rcnn import Regions, jitter

LN2 = math.log(2)
SIZES = torch.tensor([[256.0, 256]])


def paper_head(head="cascade", **fields):
    return tiny_detector(head, light=False, **fields).head


def blank_levels():
    return [torch.zeros(1, 8, side, side) for side in (64, 32, 16, 8, 4)]


@torch.no_grad()
def fix(layer, *values):
    layer.weight.zero_()
    layer.bias.copy_(torch.tensor(values))


@pytest.mark.parametrize(
    ("stage", "expected"), [(0, [-1, 0, 0, 0, 1]), (1, [-1, -1, 0, 0, 1]), (2, [-1, -1, -1, 0, 1])]
)
def test_each_stage_asks_for_a_higher_iou(stage, expected):
    truth = torch.tensor([[0.0, 0, 100, 100], [0, 0, 100, 120]])
    boxes = torch.tensor([[0.0, 0, 100, bottom] for bottom in (49, 50, 65, 75, 115)])  # the last suits both
    assert paper_head().stages[stage].assign(boxes, truth).tolist() == expected


@pytest.mark.parametrize(("stage", "scale"), [(0, 10), (1, 20), (2, 30)])
def test_box_coding(stage, scale):
    # The centre moves by a quarter of the width and a tenth of the height; the width doubles and the height halves.
    box, moved = torch.tensor([[40.0, 20, 80, 120]]), torch.tensor([[30.0, 35, 110, 85]])
    deltas = torch.tensor([[0.25 * scale, -0.1 * scale, LN2 * scale / 2, -LN2 * scale / 2]])
    coder = paper_head().stages[stage].coder
    torch.testing.assert_close(coder.encode_single(moved, box), deltas)
    torch.testing.assert_close(coder.decode_single(deltas, box), moved)


@pytest.fixture
def fixed_cascade():
    """Its outputs ignore the image. The first stage favours class 1 after the background, and the second class 0."""
    head = paper_head()
    fix(head.stages[0].classes, 0, 3 * LN2, 6 * LN2)
    fix(head.stages[0].boxes, 9, 9, 9, 9, 2.5, 0, 0, 0)  # right by a quarter
    fix(head.stages[1].classes, 3 * LN2, 0, 0)
    fix(head.stages[1].boxes, 0, 0, 0, 10 * LN2, 9, 9, 9, 9)  # twice as tall
    fix(head.stages[2].classes, -3 * LN2, 0, 0)
    fix(head.stages[2].boxes, 0, 3, 0, 0, 0, 0, -15 * LN2, 0)  # down by a tenth, or half as wide
    return head


def test_each_stage_refines_the_boxes_of_the_one_before(fixed_cascade, monkeypatch):
    seen, original = [], fixed_cascade._pool_boxes
    monkeypatch.setattr(fixed_cascade, "_pool_boxes", lambda *args: seen.append(args[1][0]) or original(*args))
    boxes, scores = fixed_cascade.classify(
        blank_levels(), torch.tensor([[40.0, 20, 80, 120]]), torch.tensor([0]), SIZES
    )
    inputs = [[40.0, 20, 80, 120], [50, 20, 90, 120], [50, 0, 90, 170]]  # the top would be -30
    torch.testing.assert_close(torch.stack(seen), torch.tensor(inputs))
    torch.testing.assert_close(boxes, torch.tensor([[[50.0, 17, 90, 187], [60, 0, 80, 170]]]))
    torch.testing.assert_close(scores, torch.tensor([[1 / 7, 2 / 7]]))  # the mean logits are ln 1, ln 2 and ln 4


def test_each_stage_trains_on_the_boxes_of_the_one_before(fixed_cascade, monkeypatch):
    proposal, truth, seen = [40.0, 20, 80, 120], [50.0, 0, 90, 170], []
    monkeypatch.setattr(fixed_cascade.rpn, "propose", lambda *_: (torch.tensor([proposal]), torch.tensor([0])))
    for stage in fixed_cascade.stages:
        monkeypatch.setattr(stage, "losses", lambda regions, *_: seen.append(regions) or {"class": torch.tensor(1.0)})
    losses = fixed_cascade.losses(
        blank_levels(), SIZES, [{"boxes": torch.tensor([truth]), "labels": torch.tensor([1])}]
    )
    expected = [[proposal, truth], [[50, 20, 90, 120], truth], [truth, truth]]
    torch.testing.assert_close(torch.stack([regions.boxes for regions in seen]), torch.tensor(expected))
    assert [regions.labels.tolist() for regions in seen] == [[2, 1], [2, 1], [1, 1]]  # IoUs of 0.38, 0.59 and 1
    assert losses["class"] == 1 + 0.5 + 0.25


@pytest.mark.parametrize(("box_loss", "error"), [("l1", 10 * 0.5 + 5 * LN2), ("giou", 10 * 0.5)])
def test_the_losses_of_one_stage(box_loss, error):
    boxes = torch.tensor([[0.0, 0, 10, 10], [50, 50, 60, 60]])
    wanted = torch.tensor([[0.0, 0, 20, 10], [50, 50, 60, 60]])
    regions = Regions(boxes, torch.tensor([0, 0]), torch.tensor([0, -1]), torch.tensor([1, 2]), wanted)
    deltas = torch.ones(2, 2, 4)
    deltas[0, 1] = 0  # only the object's own class counts
    logits, iou = torch.tensor([[0, LN2, 0], [0, LN2, 0]]), torch.tensor([math.log(3), 9])
    losses = paper_head("rcnn", box_loss=box_loss).stages[0].losses(regions, logits, deltas, iou)
    expected = {"class": 3 * LN2 / 2, "box": error / 2, "iou": -(math.log(0.75) + math.log(0.25)) / 2}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected)


def test_sampling_respects_its_counts_and_keeps_images_apart():
    stage = paper_head("rcnn", box_samples=16).stages[0]
    targets = [{"boxes": random_boxes(count), "labels": torch.randint(2, (count,))} for count in (9, 0, 2)]
    regions, _ = stage.sample([random_boxes(50) + 200 for _ in targets], targets)
    assert regions.images.bincount().tolist() == [16, 16, 16]
    assert regions.images[regions.objects >= 0].bincount().tolist() == [4, 0, 2]
    for box, image, index, label, wanted in zip(*regions, strict=True):
        assert label == (targets[image]["labels"][index] if index >= 0 else 2)
        assert torch.equal(wanted, targets[image]["boxes"][index] if index >= 0 else box)


def test_jittered_boxes_run_from_tight_to_loose_inside_the_image():
    box = torch.tensor([[0.0, 10, 40, 100]])
    boxes = jitter(box, 500, torch.tensor([100.0, 60]))
    overlap = box_iou(boxes, box)
    assert overlap.min() < 0.5 < 0.95 < overlap.max() and (overlap >= 0.5).float().mean() > 0.8
    assert boxes.min() == 0 and boxes[:, 2].max() <= 60 and boxes[:, 3].max() == 100


@pytest.mark.parametrize(("refined", "left"), [(False, 40), (True, 50)])
def test_masks_train_on_regions_before_or_after_their_refinement(refined, left, monkeypatch):
    head, seen = paper_head("rcnn", masks=True, refined_masks=refined, class_boxes=False, mask_weight=2.0), []
    fix(head.stages[0].boxes, 2.5, 0, 0, 0)
    fix(head.mask_heads[0].logits, 0.0, 0.0)
    original = head._pool_masks
    monkeypatch.setattr(head, "_pool_masks", lambda *args: seen.append(args[1]) or original(*args))
    monkeypatch.setattr(head.rpn, "propose", lambda *_: (torch.zeros(0, 4), torch.zeros(0).long()))
    losses = head.losses(blank_levels(), SIZES, [scene([[40, 20, 80, 120]], [1], (256, 256))[1]])
    assert seen[0].tolist() == [[left, 20, left + 40, 120]]
    assert losses["mask"].item() == pytest.approx(2 * LN2)


def test_an_object_with_a_blank_mask_gives_no_mask_gradient():
    model, (image, target) = tiny_detector(masks=True), scene([[5, 5, 30, 40], [45, 10, 75, 50]], [0, 1])
    target["masks"][0] = 0
    model.losses([image], None, [target])["mask"].backward()
    assert (model.head.mask_heads[0].logits.bias.grad != 0).tolist() == [False, True]


@torch.no_grad()
def test_detections_and_masks_match_torchvision(monkeypatch):
    head, levels = randomise(paper_head("rcnn", masks=True)), [torch.randn_like(level) for level in blank_levels()]
    proposals, (stage,), (mask_head,) = random_boxes(60, 120, 130), head.stages, head.mask_heads
    monkeypatch.setattr(head.rpn, "propose", lambda *_: (proposals, torch.zeros(60, dtype=torch.int64)))
    found = head(levels, SIZES, 0.2, 25)

    def pooler(side):
        return lambda _, boxes, __: pool(
            levels[:4], (4, 8, 16, 32), boxes[0], torch.zeros(len(boxes[0])).long(), side, 14
        )

    mlp, predictor = TwoMLPHead(8 * 49, 32), FastRCNNPredictor(32, 3)
    convs, masker = MaskRCNNHeads(8, [8], 1), MaskRCNNPredictor(8, 8, 3)
    for theirs, ours, rows in [  # their background is the first class
        (mlp.fc6, stage.fcs[0][0], ...),
        (mlp.fc7, stage.fcs[1][0], ...),
        (predictor.cls_score, stage.classes, [2, 0, 1]),
        (predictor.bbox_pred, stage.boxes, [0] * 4 + list(range(8))),
        (convs[0][0], mask_head.convs[0][0], ...),
        (masker.conv5_mask, mask_head.upsample, ...),
        (masker.mask_fcn_logits, mask_head.logits, [0, 0, 1]),
    ]:
        theirs.load_state_dict({name: tensor[rows] for name, tensor in ours.state_dict().items()})
    peer = RoIHeads(pooler(7), mlp, predictor, 0.5, 0.5, 512, 0.25, None, 0.2, 0.5, 25, pooler(14), convs, masker)
    (expected,), _ = peer.eval()({}, [proposals], [(256, 256)])
    assert len(found.boxes) == 25
    torch.testing.assert_close(
        (found.boxes, found.scores, found.labels, found.masks),
        (expected["boxes"], expected["scores"], expected["labels"] - 1, expected["masks"][:, 0]),
    )
