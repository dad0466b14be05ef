import math

import pytest
import torch
from tiny_detectors import plain_iou, random_boxes, scene, tiny_detector
from torch import nn
from torchvision.models.detection._utils import BoxCoder

import swinkit
from swinkit._errors import UsageError
from swinkit.models import Preprocessing
from swinkit.models.heads.sparse_rcnn import DynamicConv, SelfAttention, move, overlap_with_better, spread_boxes
from swinkit.ops import cpu


def lively(**fields):
    """A fresh head's scores are all alike, and its boxes barely move."""
    model = tiny_detector("sparse-rcnn", **fields).eval().requires_grad_(False)
    for stage in model.head.stages:
        stage.classes.weight.normal_(std=stage.classes.in_features**-0.5)
        stage.classes.bias.zero_()
        stage.boxes.weight.normal_(std=0.05)
    return model


def test_attention_is_torchs():
    ours, theirs, x = SelfAttention(12, 3), nn.MultiheadAttention(12, 3, batch_first=True), torch.randn(2, 5, 12)
    theirs.in_proj_weight, theirs.in_proj_bias, theirs.out_proj = ours.qkv.weight, ours.qkv.bias, ours.proj
    torch.testing.assert_close(ours(x), theirs(x, x, x)[0])


def test_each_region_is_convolved_with_its_own_proposals_kernels():
    layer, vectors, regions = DynamicConv(6, 4), torch.randn(2, 3, 6), torch.randn(2, 3, 49, 6)
    first, second = layer.kernels(vectors[1, 2]).split(24)
    cells = [layer.inner_norm(cell @ first.view(6, 4)).relu() for cell in regions[1, 2]]
    cells = [layer.outer_norm(cell @ second.view(4, 6)).relu() for cell in cells]
    torch.testing.assert_close(
        layer(vectors, regions)[1, 2], layer.summary_norm(layer.summary(torch.cat(cells))).relu()
    )


def test_boxes_move_as_torchvision_decodes_them_but_shrink_no_faster_than_they_grow():
    boxes, deltas = random_boxes(20), torch.randn(20, 4)
    torch.testing.assert_close(move(boxes, deltas), BoxCoder((2, 2, 1, 1)).decode_single(deltas, boxes))
    moved = move(torch.tensor([-500.0, -8, 500, 8]), torch.tensor([0, 0, -99.0, 99]))
    assert moved.tolist() == pytest.approx([-8, -500, 8, 500])


def test_a_box_is_compared_with_the_better_ones_of_its_class():
    logits, boxes = torch.randn(2, 20, 2).round(), random_boxes(40, 40).view(2, 20, 4)  # with many ties
    for found, own_logits, own in zip(overlap_with_better(logits, boxes), logits, boxes.tolist(), strict=True):
        ranked, labels = own_logits.amax(1).argsort(descending=True, stable=True).tolist(), own_logits.argmax(1)
        for rank, at in enumerate(ranked):
            overlaps = [plain_iou(own[at], own[other]) for other in ranked[:rank] if labels[other] == labels[at]]
            assert found[at].item() == pytest.approx(max(overlaps, default=0), abs=1e-5)
    assert not overlap_with_better(logits, torch.zeros(2, 20, 4)).any()


@pytest.mark.parametrize(("start", "count"), [(0, 1), (0, 37), (0, 100), (100, 150), (0, 1000)])
def test_fresh_and_added_proposals_leave_no_gaps(start, count):
    centres, points = spread_boxes(count)[start:, :2], torch.rand(2000, 2)
    assert torch.cdist(points, centres).amin(1).max() < 1.4 / math.sqrt(count - start)


def test_proposals_are_shares_of_each_unpadded_image():
    head = tiny_detector("sparse-rcnn", proposals=1).head.requires_grad_(False)
    head.proposal_boxes[:] = torch.tensor([0.5, 0.25, -0.2, 0.5])  # training may push a side through zero
    head.stages[0].boxes.weight.zero_()
    levels = [torch.randn(2, 8, 128 // stride, 128 // stride) for stride in head.strides]
    _, boxes = head.stage_outputs(levels, torch.tensor([[40.0, 100], [128, 50]]))[0]
    torch.testing.assert_close(boxes[:, 0], torch.tensor([[40.0, 0, 60, 20], [20, 0, 30, 64]]))


def test_the_result_is_the_last_stages_best_pairs_of_a_box_and_a_class():
    model, x = lively(clip_boxes=False), torch.randn(1, 3, 50, 70)
    logits, boxes = model.head.stage_outputs(model.neck(model.features(x)), torch.tensor([[50.0, 70]]))[-1]
    pairs = sorted(((logits[0, at, label].item(), at, label) for at in range(30) for label in (0, 1)), reverse=True)[
        :30
    ]
    (found,) = model(x, min_score=0, max_detections=999)
    assert found["labels"].tolist() == [label for *_, label in pairs] and (found["boxes"] < 0).any()
    torch.testing.assert_close(found["boxes"], boxes[0, [at for _, at, _ in pairs]])


def test_a_stage_learns_only_its_own_step():
    model, (image, _) = tiny_detector("sparse-rcnn"), scene([], [])
    outputs = model.head.stage_outputs(model.neck(model.features(image[None])), torch.tensor([[64.0, 80]]))
    sum(part.sum() for part in outputs[-1]).backward()
    assert model.head.stages[0].boxes.weight.grad is None and model.head.proposal_boxes.grad is None
    assert model.head.stages[0].dynamic.kernels.weight.grad.any()


def test_an_overflow_in_the_head_alone_is_not_taken_for_an_empty_image():
    model = lively()
    model.head.stages[0].mlp[2].bias.fill_(torch.inf)
    assert model(torch.randn(1, 3, 40, 40))[0]["scores"].isnan().any()


def test_a_scene_is_seen_in_tiles_of_the_training_size():
    model, sizes = lively(), []
    model.preprocessing = Preprocessing(size=(64, 64), resize=None)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2:]))
    (result,) = swinkit.predict(model, torch.rand(3, 100, 100), resize=0, min_score=0.05)
    assert set(sizes) == {(64, 64)} and max(box.xyxy[2] for box in result.boxes) > 64


@pytest.mark.skipif(cpu.active_kernel() is None, reason="int8 needs the kernel")
def test_it_runs_in_int8():
    model, x = lively(width=32, mlp_width=32, duplicate_penalty=0), torch.randn(2, 3, 64, 80)
    for expected, found in zip(model(x), swinkit.optimize(model, precision="int8")(x), strict=True):
        torch.testing.assert_close(found["scores"], expected["scores"], atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"width": 9}, "multiple of its 2 attention_heads"), ({"proposals": 10**5}, "10000")],
)
def test_a_bad_config_is_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        tiny_detector("sparse-rcnn", **fields)
