"""RepPointsV2's parts against loops that follow the papers, in Python's own floats."""

import collections
import itertools
import math
import statistics
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from exported_files import RUNTIMES
from helpers import tiny_dinov2, tiny_resnet
from tiny_detectors import plain_iou, random_boxes, scene, tiny_detector
from torchvision.ops import deform_conv2d

import swinkit
from swinkit.models import Preprocessing, SwinConfig
from swinkit.models.heads.detection.boxes import per_anchor
from swinkit.models.heads.reppoints.assigners import assign_corners, assign_initial, corner_radius, foreground_weights
from swinkit.models.heads.reppoints.cells import Cells
from swinkit.models.heads.reppoints.corners import corner_pool, snap_to_corners
from swinkit.weights.presets import PRESETS

STRIDES = (7, 14, 28, 56, 112)  # a ViT's, which are not powers of two
SIZE = (90, 130)
as_exported = pytest.mark.parametrize("exporting", [False, True])


def pyramid(channels=1, batch=1):
    maps = [torch.randn(batch, channels, *(math.ceil(side / stride) for side in SIZE)) for stride in STRIDES]
    return maps, Cells(maps, STRIDES), plain_cells(maps, STRIDES)


def plain_cells(maps, strides):
    """Each cell's level, stride and centre."""
    return [
        (level, stride, ((column + 0.5) * stride, (row + 0.5) * stride))
        for level, (x, stride) in enumerate(zip(maps, strides, strict=True))
        for row, column in itertools.product(*map(range, x.shape[2:]))
    ]


def lively(model):
    """Fresh scores are all alike, so rounding would decide their order."""
    for weight in model.head.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
    return model.eval()


def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def nearest_claims(claims, count):
    """Each cell's object, from claims of (distance, cell, object)."""
    objects = [-1] * count
    for _, cell, index in sorted(claims, reverse=True):
        objects[cell] = index
    return objects


def plain_initial(cells, boxes, count):
    claims = []
    for index, (left, top, right, bottom) in enumerate(boxes):
        width, height = right - left, bottom - top
        level = min(max(math.floor(math.log2(math.sqrt(width * height) / 4 / cells[0][1])), 0), cells[-1][0])
        claims += sorted(
            (math.hypot((x - (left + right) / 2) / width, (y - (top + bottom) / 2) / height), cell, index)
            for cell, (own, _, (x, y)) in enumerate(cells)
            if own == level
        )[:count]
    return nearest_claims(claims, len(cells))


def plain_radius(box):
    """By bisection: the most that the corners can move, in any of CornerNet's three ways."""
    low, high = 0, min(box[2] - box[0], box[3] - box[1]) / 2
    for _ in range(40):
        r = (low + high) / 2
        moved = [
            [a + r * b for a, b in zip(box, way, strict=True)] for way in ((1, 1, 1, 1), (1, 1, -1, -1), (-1, -1, 1, 1))
        ]
        low, high = (r, high) if min(plain_iou(box, other) for other in moved) >= 0.7 else (low, r)
    return low


def plain_corners(cells, boxes, kind):
    """Each cell's heat, and the offsets of the peaks by cell."""
    heat, claims, corners = [0.0] * len(cells), [], [box[2 * kind : 2 * kind + 2] for box in boxes]
    for index, (box, corner) in enumerate(zip(boxes, corners, strict=True)):
        radius, distances = plain_radius(box), [math.dist(corner, centre) for _, _, centre in cells]
        for cell, distance in enumerate(distances):
            if distance < radius:
                heat[cell] = max(heat[cell], math.exp(-(distance**2) / (2 * ((2 * radius + 1) / 6) ** 2)))
        for level in range(cells[-1][0] + 1):
            claims.append(min((distances[cell], cell, index) for cell in range(len(cells)) if cells[cell][0] == level))
    offsets = {}
    for cell, index in enumerate(nearest_claims(claims, len(cells))):
        if index >= 0:
            _, stride, centre = cells[cell]
            heat[cell], offsets[cell] = 1.0, [(corners[index][axis] - centre[axis]) / stride for axis in (0, 1)]
    return heat, offsets


def plain_foreground(cells, boxes, labels, classes):
    weights = [[0.0] * classes for _ in cells]
    for box, label in sorted(zip(boxes, labels, strict=True), key=lambda pair: -area(pair[0])):
        for cell, (_, _, (x, y)) in enumerate(cells):
            if box[0] <= x <= box[2] and box[1] <= y <= box[3]:
                weights[cell][label] = 1 / area(box)
    return weights


def plain_atss(cells, predicted, boxes):
    centres, claims = [((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in predicted], []
    for index, box in enumerate(boxes):
        centre, candidates = ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2), []
        for level in range(cells[-1][0] + 1):
            own = [cell for cell in range(len(cells)) if cells[cell][0] == level]
            candidates += sorted(own, key=lambda cell: math.dist(centres[cell], centre))[:9]
        overlaps = [plain_iou(box, predicted[cell]) for cell in candidates]
        threshold = statistics.mean(overlaps) + statistics.stdev(overlaps)
        for cell, overlap in zip(candidates, overlaps, strict=True):
            if overlap >= threshold and box[0] < centres[cell][0] < box[2] and box[1] < centres[cell][1] < box[3]:
                claims.append((-overlap, cell, index))
    return nearest_claims(claims, len(cells))


@as_exported
@pytest.mark.parametrize("shape", [(1, 1), (2, 17), (16, 5)])
def test_corner_pooling_takes_the_maxima_along_a_corners_edges(shape, exporting, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: exporting)
    a, b = torch.randn(2, 2, 3, *shape)
    top_left, bottom_right = corner_pool(a, b, top_left=True), corner_pool(a, b, top_left=False)
    for y, x in itertools.product(*map(range, shape)):
        assert torch.equal(top_left[..., y, x], a[..., y:, x].amax(2) + b[..., y, x:].amax(2))
        assert torch.equal(bottom_right[..., y, x], a[..., : y + 1, x].amax(2) + b[..., y, : x + 1].amax(2))


@as_exported
def test_sampling_and_its_gradients_match_torchvisions_deformable_convolution(exporting, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: exporting)
    maps, cells, _ = pyramid(channels=3, batch=2)
    points = [3 * torch.randn(2, 18, *x.shape[2:]) for x in maps]  # many leave the map
    weight, inputs = torch.randn(4, 3, 3, 3), [x.requires_grad_() for x in maps + points]
    taps = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2)).view(18, 1, 1)
    expected = [deform_conv2d(x, yx - taps, weight, padding=1) for x, yx in zip(maps, points, strict=True)]
    expected, features, points = (
        torch.cat([per_anchor(x, x.shape[1]) for x in each], 1) for each in (expected, maps, points)
    )
    images, at = (torch.rand(features.shape[:2]) < 0.8).nonzero().unbind(1)
    sampled = cells.sample(features, images, at, points[images, at].unflatten(1, (9, 2)).flip(2))
    results = F.linear(sampled, weight.permute(0, 2, 3, 1).flatten(1)), expected[images, at]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(results[0])
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in results), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 25])
def test_the_assigners_match_brute_force(count):
    _, cells, plain = pyramid()
    boxes = torch.cat((random_boxes(count, 80, 40), random_boxes(count // 4, 20, 400)))  # crowded, and on every level
    labels = torch.randint(3, (len(boxes),))
    for nearest in 1, 4, 1000:
        assert assign_initial(cells, boxes, nearest).tolist() == plain_initial(plain, boxes.tolist(), nearest)
    assert corner_radius(boxes).tolist() == pytest.approx([plain_radius(box) for box in boxes.tolist()], rel=1e-4)
    for kind in 0, 1:
        heat, offsets = assign_corners(cells, boxes, boxes[:, 2 * kind : 2 * kind + 2])
        true_heat, true_offsets = plain_corners(plain, boxes.tolist(), kind)
        assert heat.tolist() == pytest.approx(true_heat, abs=1e-4)
        torch.testing.assert_close(offsets[heat == 1], torch.tensor([*true_offsets.values()]).view(-1, 2))
    expected = torch.tensor(plain_foreground(plain, boxes.tolist(), labels.tolist(), 3))
    torch.testing.assert_close(foreground_weights(cells, boxes, labels, 3), expected, atol=0, rtol=1e-5)


def test_corners_snap_to_the_hottest_cell_around_them():
    _, cells, plain = pyramid()
    corners, boxes, images = torch.randn(2, len(plain), 2, 3), random_boxes(60, 50, 38), torch.randint(2, (60,))
    boxes[:10, :2], boxes[10:20, 2:] = 0, torch.tensor([130, 90])
    at = cells.starts.repeat(12)
    snapped = snap_to_corners(boxes, images, at, cells, corners)
    for box, image, own, found in zip(boxes.tolist(), images, at, snapped.tolist(), strict=True):
        source, expected = [None, 0, 0, 1, 1][plain[own][0]], []
        for kind in () if source is None else (0, 1):
            nearby = [
                (*corners[image, cell, kind].tolist(), x, y)
                for cell, (level, stride, (x, y)) in enumerate(plain)
                if level == source and max(abs(x - box[2 * kind]), abs(y - box[2 * kind + 1])) < stride
            ]
            _, across, down, x, y = max(nearby)
            expected += [x + across * STRIDES[source], y + down * STRIDES[source]]
        assert found == pytest.approx(expected or box, abs=1e-4)


def plain_giou_loss(a, b):
    overlap = plain_iou(a, b)
    union, hull = (area(a) + area(b)) / (1 + overlap), area([*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:])])
    return 1 - overlap + (hull - union) / hull


def smooth_l1(error):
    return 4.5 * error**2 if abs(error) < 1 / 9 else abs(error) - 1 / 18


@torch.no_grad()
def test_every_loss_matches_brute_force():
    model = tiny_detector("reppoints-v2", light=False, max_stride=32)
    for weight in model.head.parameters():
        weight += 0.1 * torch.randn_like(weight)
    boxes = [[[6.3, 8.1, 35.2, 52.7], [30.4, 20.9, 76.5, 58.2]], [[3.3, 1.2, 78.1, 62.6], [20.2, 9.4, 50.9, 41.1]]]
    pictures, targets = zip(scene(boxes[0], [0, 1]), scene([], []), scene(boxes[1], [1, 1]), strict=True)
    head, levels = model.head, model.neck(model.features(torch.stack(pictures)))
    cells, plain, outputs = Cells(levels, head.strides), plain_cells(levels, head.strides), head._outputs(levels)
    scores, every = head._class_logits(cells, outputs).sigmoid().tolist(), torch.arange(len(plain))
    terms = collections.defaultdict(list)
    for image, target in enumerate(targets):
        boxes, labels, initial = target["boxes"].tolist(), target["labels"].tolist(), []
        for (_, stride, centre), points in zip(plain, outputs.points[image, :, :2].tolist(), strict=True):
            first, second = ([centre[axis] + stride * point[axis] for axis in (0, 1)] for point in points)
            initial.append([*map(min, first, second), *map(max, first, second)])
        for cell, index in enumerate(plain_initial(plain, boxes, 1)):
            if index >= 0:
                terms["initial"].append(plain_giou_loss(initial[cell], boxes[index]))
        refined = head._refined_boxes(cells, outputs, torch.full_like(every, image), every).tolist()
        for cell, index in enumerate(plain_atss(plain, initial, boxes)):
            if index >= 0:
                terms["box"].append(plain_giou_loss(refined[cell], boxes[index]))
            for label, p in enumerate(scores[image][cell]):
                y = plain_iou(refined[cell], boxes[index]) if index >= 0 and labels[index] == label else 0
                terms["class"].append(-((y - p) ** 2) * (y * math.log(p) + (1 - y) * math.log(1 - p)))
        for kind in 0, 1:
            heat, offsets = plain_corners(plain, boxes, kind)
            for cell, (logit, *offset) in enumerate(outputs.corners[image, :, kind].tolist()):
                p = 1 / (1 + math.exp(-logit))
                if cell in offsets:
                    terms["heat", kind].append(-((1 - p) ** 2) * math.log(p))
                    terms["offset", kind].append(sum(smooth_l1(offset[axis] - offsets[cell][axis]) for axis in (0, 1)))
                else:
                    terms["heat", kind].append(-((1 - heat[cell]) ** 4) * p**2 * math.log(1 - p))
        weights = itertools.chain(*plain_foreground(plain, boxes, labels, 2))
        for weight, p in zip(weights, outputs.foreground[image].sigmoid().flatten().tolist(), strict=True):
            if weight:
                terms["weights"].append(weight)
                terms["inside"].append(-0.25 * weight * (1 - p) ** 2 * math.log(p))
            else:
                terms["outside"].append(-0.75 * p**2 * math.log(1 - p))

    total, count = ({name: reduce(values) for name, values in terms.items()} for reduce in (sum, len))
    expected = {
        "class": total["class"] / count["box"],
        "initial_box": total["initial"] / count["initial"],
        "box": 2 * total["box"] / count["box"],
        "corner": 0.25 * sum(total["heat", kind] / count["offset", kind] for kind in (0, 1)) / 2,
        "corner_offset": sum(total["offset", kind] / count["offset", kind] for kind in (0, 1)) / 2,
        "foreground": 0.1 * (total["inside"] / total["weights"] + total["outside"] / count["inside"]),
    }
    losses = model.losses(pictures, None, targets)
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, rel=1e-4)


def test_the_class_loss_reaches_the_points_at_a_tenth_of_its_strength(monkeypatch):
    model, (image, target), gradients = tiny_detector("reppoints-v2"), scene([[6, 8, 35, 52]], [0]), []
    for _ in range(2):
        gradients += torch.autograd.grad(model.losses([image], None, [target])["class"], model.head.initial.bias)
        monkeypatch.setattr("swinkit.models.heads.reppoints.head._POINT_GRADIENT", 1.0)
    assert gradients[0].any()
    torch.testing.assert_close(10 * gradients[0], gradients[1], atol=1e-8, rtol=1e-3)


@torch.no_grad()
def test_the_bifpn_follows_its_papers_graph():
    model = tiny_detector("reppoints-v2", min_stride=16)
    for weight in model.neck.parameters():
        weight += torch.randn_like(weight)
    maps, (only_pass,) = model.features(torch.randn(1, 3, 150, 100)), model.neck.passes

    def fuse(node, *inputs):
        shares = node.shares.clamp(min=0)
        x = sum(share * x for share, x in zip(shares, inputs, strict=True)) / (shares.sum() + 1e-4)
        return node.conv(x * x.sigmoid())

    def down(x):
        return F.max_pool2d(x, 3, 2, 1)

    p4, p5, p6 = (layer(x) for layer, x in zip(model.neck.laterals, (*maps[2:], down(maps[3])), strict=True))
    middle = fuse(only_pass.top_down[1], p5, F.interpolate(p6, (5, 4)))
    out4 = fuse(only_pass.top_down[0], p4, F.interpolate(middle, (10, 7)))
    out5 = fuse(only_pass.bottom_up[0], down(out4), middle, p5)
    out6 = fuse(only_pass.bottom_up[1], down(out5), p6)
    torch.testing.assert_close(model.neck(maps), [out4, out5, out6], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_working_in_parts_changes_nothing_and_snapping_moves_boxes(monkeypatch):
    model, x = lively(tiny_detector("reppoints-v2", snap_corners=True, vote_iou=None)), torch.randn(2, 3, 64, 80)
    expected = model.flat(x, min_score=0, max_detections=300)
    monkeypatch.setattr("swinkit.models.heads.reppoints.head._CELLS_AT_ONCE", 33)
    torch.testing.assert_close(model.flat(x, min_score=0, max_detections=300), expected, atol=1e-3, rtol=1e-4)
    model.head.config = replace(model.config, snap_corners=False)
    assert model.flat(x, min_score=0, max_detections=300)[0].sum() != expected[0].sum()


@pytest.mark.parametrize("backbone", [tiny_resnet, tiny_dinov2])
def test_it_trains_and_predicts_on_other_backbones(backbone):
    model = tiny_detector("reppoints-v2", backbone=backbone().config)
    image, target = scene([[6, 8, 35, 52]], [0], (61, 83))
    sum(model.losses([image], None, [target]).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
    assert len(model.eval()([image], min_score=0)[0]["boxes"]) == 10


def test_the_preset_has_the_published_number_of_parameters():
    assert round(PRESETS["reppoints_v2_swin_t"].recorded_costs.parameters / 1e6) == 45


@pytest.mark.slow
@torch.no_grad()
def test_an_exported_file_takes_any_size(tmp_path, monkeypatch):
    # Tracing is slow, so there is one level, and its maps are at most 32 cells a side.
    monkeypatch.setattr("swinkit.models.heads.reppoints.corners._EXPORTED_DOUBLINGS", 5)
    backbone = SwinConfig(width=8, patch_size=8, depths=(1,), heads=(1,), window=(4,))
    model = lively(tiny_detector("reppoints-v2", False, backbone, max_stride=8, box_convs=0, snap_corners=True))
    model.preprocessing = Preprocessing(size=(64, 96), resize=None)
    swinkit.export(model, tmp_path / "model.onnx")
    for runtime in RUNTIMES:
        exported = swinkit.load(tmp_path / "model.onnx", runtime=runtime)
        for x in torch.randn(2, 3, 250, 37), torch.randn(1, 3, 7, 19):
            torch.testing.assert_close(exported(x, min_score=0), model(x, min_score=0), atol=1e-3, rtol=1e-4)
