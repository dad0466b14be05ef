import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny_detectors import KINDS, SWIN, scene, tiny_detector
from torchvision.ops import box_iou

import swinkit
from swinkit._errors import UsageError
from swinkit.models import SwinConfig, ViTConfig
from swinkit.tasks import TASKS
from swinkit.tasks.options import read_config
from swinkit.training.defaults import check_task

ROOT = Path(__file__).parents[3]
OBJECTS = [[6, 8, 30, 52], [40, 20, 76, 48]], [0, 1]
BACKBONES = {
    "v2": replace(SWIN, version=2),
    "one stage": SwinConfig(width=8, depths=(1,), heads=(1,), window=(4,)),
    "five stages": SwinConfig(width=4, patch_size=2, depths=(1,) * 5, heads=(1,) * 5, window=(2,) * 5),
    "vit": ViTConfig(width=16, depth=1, heads=2, image_size=(32, 32)),
    "vit 14": ViTConfig(width=16, depth=1, heads=2, patch_size=14, image_size=(28, 28)),
}
each_kind = pytest.mark.parametrize(("head", "masks"), KINDS)


def check_step(model, images, targets):
    model.zero_grad()
    losses = model.losses(images, None, targets)
    sum(losses.values()).backward()
    assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in losses.values())
    learning = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert [name for name, grad in learning.items() if grad is None or not grad.isfinite().all()] == []
    return losses


@each_kind
@pytest.mark.parametrize("light", [True, False])
def test_every_weight_gets_a_gradient_whatever_the_batch_holds(head, masks, light):
    model = tiny_detector(head, masks, light=light)
    assert not list(model.buffers())  # no running statistics, so small batches are safe
    (image, full), (blank, empty) = scene(*OBJECTS), scene([], [], (9, 5))
    assert check_step(model, [image, blank], [full, empty])["box"] > 0
    for batch in ([blank], [empty]), ([image], [{"boxes": full["boxes"], "labels": full["labels"]}]):
        assert check_step(model, *batch).get("mask", 0) == 0
        assert not any(weight.grad.any() for name, weight in model.named_parameters() if "mask_heads" in name)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize(
    ("head", "masks"), [("rcnn", True), ("atss", False), ("reppoints-v2", False), ("sparse-rcnn", False)]
)
def test_any_backbone(backbone, head, masks):
    model, (image, target) = tiny_detector(head, masks, BACKBONES[backbone]), scene(*OBJECTS, (61, 83))
    check_step(model, [image], [target])
    levels = model.fpn_backbone()(image[None]).values()
    assert [level.shape[2:] for level in levels] == [(-(-61 // s), -(-83 // s)) for s in model.neck.strides]
    assert model.neck.strides[-1] / model.config.max_stride in (7 / 8, 1)
    assert len(model.eval()([image], min_score=0)[0]["boxes"]) == 10


@each_kind
def test_autocast_keeps_boxes_in_float32(head, masks):
    model, (image, target) = tiny_detector(head, masks), scene(*OBJECTS)
    with torch.autocast("cpu"):
        check_step(model, [image], [target])
        (found,) = model.eval()([image], min_score=0)
    assert found["boxes"].dtype == found["scores"].dtype == torch.float32
    assert not torch.equal(found["boxes"], found["boxes"].bfloat16().float())


@each_kind
@torch.no_grad()
def test_outputs_are_sorted_clipped_and_independent_of_the_batch(head, masks):
    model, x = tiny_detector(head, masks).eval(), torch.randn(2, 3, 64, 80)
    for found, (height, width) in zip(model(x, [(64, 50), (33, 80)], min_score=0), [(64, 50), (33, 80)], strict=True):
        assert list(found) == ["boxes", "scores", "labels", "masks"][: 3 + masks]
        assert len(found["boxes"]) == 10 and (found["scores"].diff() <= 0).all()
        assert (found["boxes"] >= 0).all() and (found["boxes"] <= torch.tensor([width, height] * 2)).all()
        assert not masks or (found["masks"].shape, found["masks"].dtype) == ((10, height, width), torch.bool)

    together = model(x, min_score=0, paste=False)
    flat = dict(zip(model.flat_outputs, model.flat(x, min_score=0), strict=True))
    torch.testing.assert_close({name: flat[name][flat["images"] == 1] for name in together[1]}, together[1])
    torch.testing.assert_close(model(x[1:], min_score=0, paste=False)[0]["scores"], together[1]["scores"])
    assert len(model(x, min_score=together[0]["scores"][3].item())[0]["scores"]) == 4
    assert [tuple(rows.shape) for rows in model(x, min_score=1)[0].values()] == [(0, 4), (0,), (0,), (0, 64, 80)][
        : 3 + masks
    ]


@pytest.mark.parametrize("head", ["rcnn", "atss", "reppoints-v2"])
@torch.no_grad()
def test_max_detections_may_exceed_the_configured_proposal_count(head):
    model = tiny_detector(head).eval()
    assert len(model(torch.randn(1, 3, 256, 320), min_score=0, max_detections=150)[0]["boxes"]) == 150


@each_kind
@torch.no_grad()
def test_an_overflow_gives_nan_scores_instead_of_no_detections(head, masks):
    x = torch.randn(2, 3, 40, 40)
    x[1, 0, 0, 0] = torch.inf
    good, bad = tiny_detector(head, masks).eval()(x)
    assert good["scores"].isfinite().all() and bad["scores"].isnan().any()


def test_the_global_seed_decides_the_losses():
    model, (image, target), totals = tiny_detector("cascade", True), scene(*OBJECTS), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        totals.append(sum(model.losses([image], None, [target]).values()).item())
    assert totals[0] == totals[1] != totals[2]


@pytest.mark.slow
@pytest.mark.parametrize(("head", "masks"), KINDS[1:])
def test_it_learns_two_images(head, masks):
    backbone = SwinConfig(width=16, depths=(1, 1), heads=(1, 2), window=(4, 4))
    fields = {"proposals": 12} if head == "sparse-rcnn" else {"box_convs": 1} | ({"box_samples": 24} if masks else {})
    model = tiny_detector(head, masks, backbone, width=16, max_stride=32, **fields)
    images, targets = zip(scene(*OBJECTS), scene([[10, 30, 44, 60], [50, 4, 72, 40]], [1, 0]), strict=True)
    optimizer = torch.optim.AdamW(model.parameters(), 8e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    for _ in range(120):
        optimizer.zero_grad()
        sum(model.losses(images, None, targets).values()).backward()
        optimizer.step()
        schedule.step()
    for found, target in zip(model.eval()(images, max_detections=2), targets, strict=True):
        overlap, nearest = box_iou(target["boxes"], found["boxes"]).max(1)
        assert overlap.min() > 0.75 and torch.equal(found["labels"][nearest], target["labels"])
        if masks:
            ours, true = found["masks"][nearest], target["masks"].bool()
            assert (ours & true).sum() / (ours | true).sum() > 0.85  # a filled box would give 0.79


def run_example(index, monkeypatch, *changes, width=8):
    """Run a code block of docs/detectors.md on a small Swin in place of Swin-T, and return its variables."""
    small, create = {"width": 8, "depths": (1,) * 4, "heads": (1,) * 4}, swinkit.create
    monkeypatch.setattr(swinkit, "create", lambda name, **fields: create(name, head_width=width, **small, **fields))
    monkeypatch.setattr(swinkit, "load", lambda name, **fields: create(name, **small, **fields))
    code, names = re.findall(r"```python\n(.*?)```", (ROOT / "docs/detectors.md").read_text(), re.DOTALL)[index], {}
    for old, new in changes:
        code = code.replace(old, new)
    exec(code, names)
    return names


def test_the_example_in_the_docs_runs(monkeypatch):
    names = run_example(0, monkeypatch)
    assert names["found"][1]["masks"].shape[1:] == (150, 100)
    assert names["model"].backbone.patch_embed.proj.weight.grad.any()


@pytest.mark.parametrize("peer", ["MaskRCNN", "FasterRCNN", "RetinaNet", "FCOS"])
def test_the_torchvision_example_in_the_docs_runs(peer, monkeypatch):
    preset = "mask_rcnn" if "RCNN" in peer else "atss"
    changes = (
        ("MaskRCNN", peer),
        ("mask_rcnn", preset),
        ("=320", "=64, box_detections_per_img=2, rpn_post_nms_top_n_train=4"),
    )
    names = run_example(1, monkeypatch, *changes, width=64 if peer == "FCOS" else 8)  # FCOS has 32 groups
    assert names["found"][0]["boxes"].shape[1] == 4
    backbone, (image, target) = names["swin"].backbone, scene(*OBJECTS)
    assert torch.equal(backbone.patch_embed.proj.weight, names["imagenet"].patch_embed.proj.weight)
    sum(names["model"].train()([image], [target | {"labels": target["labels"] + 1}]).values()).backward()
    assert all(weight.grad.any() for weight in backbone.parameters() if weight.ndim == 4)


@pytest.mark.parametrize("name", ["coco_1x", "coco_3x"])
def test_the_coco_recipes_are_valid_and_use_the_size_of_their_preset(name):
    options = read_config(ROOT / f"recipes/{name}.toml")
    check_task(options, TASKS["detect"])
    with torch.device("meta"):
        assert swinkit.create(options.model).preprocessing.size == options.size


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"head": "yolo"}, "head must be one of rcnn, cascade, atss"),
        ({"head": "atss", "masks": True}, "finds no masks"),
        ({"mask_heads": 2}, "at most 1"),
        ({"positive_fraction": 1.0}, "positive_fraction"),
        ({"max_stride": 2}, "max_stride"),
        ({"max_detections": 0}, "max_detections"),
        ({"output_norms": ()}, "output_norms"),
    ],
)
def test_a_bad_config_is_refused(fields, message):
    with pytest.raises(UsageError, match=message):
        swinkit.create("mask_rcnn_swin_t", **fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([1, 2])}, "labels must be from 0 to 1"),
        ({"labels": torch.tensor([1])}, "one label"),
        ({"boxes": torch.tensor([[5, 5, 5, 9], [1, 1, 9, 9]])}, "have area"),
        ({"masks": torch.ones(2, 28, 28)}, "as large as its image"),
    ],
)
def test_a_bad_target_is_refused(change, message):
    image, target = scene(*OBJECTS)
    with pytest.raises(UsageError, match=message):
        tiny_detector(masks=True).losses([image], None, [target | change])


def test_a_batch_of_no_images_gives_no_results():
    assert tiny_detector().eval()(torch.zeros(0, 3, 64, 64)) == []


@pytest.mark.parametrize(("head", "masks"), [("cascade", True), ("atss", False)])
def test_working_in_parts_and_a_tensor_as_the_limit_change_nothing(head, masks, monkeypatch):
    torch.manual_seed(0)
    model, x = tiny_detector(head, masks).eval(), torch.randn(2, 3, 64, 80)
    with torch.no_grad():
        expected = model.flat(x, min_score=0, max_detections=40)
        for name in ("rcnn._BOXES_AT_ONCE", "rcnn._MASKS_AT_ONCE", "detection.boxes._VOTES_AT_ONCE"):
            monkeypatch.setattr(f"swinkit.models.heads.{name}", 33)
        found = model.flat(x, min_score=0, max_detections=torch.tensor(40.0))
    assert len(expected[0]) > 33
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
