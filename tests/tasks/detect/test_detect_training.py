"""Short runs of tiny detectors."""

import itertools
import json
import signal
import sys

import pytest
import torch
from helpers import tiny_vit
from object_files import read_objects
from shapes import edit_coco, save_backbone, write_coco
from tiny_detectors import tiny_detector
from training_helpers import (
    assert_same_run,
    before_call,
    history_of,
    loopback,
    same,
    start_process,
    train_as_rank,
    weights_of,
)

import swinkit
from swinkit import SwinkitError
from swinkit.tasks.detect.training import Training
from swinkit.tasks.options import FlatOptions, read_config
from swinkit.training import report
from swinkit.training.defaults import before_data

RENDER = report.render


@pytest.fixture(autouse=True, scope="module")
def one_thread_and_no_report():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "render", lambda *args: "")
        yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("masks") / "data", train=4, val=1)


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("boxes") / "data", masks=False, train=4, val=1)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    backbone = save_backbone(tmp_path_factory.mktemp("backbone"))
    return {"model": backbone, "size": 64, "head_width": 8, "epochs": 1, "device": "cpu", "workers": 0}


@pytest.fixture(scope="module")
def fit(data, tiny, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()
    return lambda data=data, out=None, **options: swinkit.train(
        data, out or folder / str(next(numbers)), **tiny | options
    )


@pytest.fixture(scope="module")
def plain(fit):
    return fit().out


@pytest.fixture(scope="module")
def plain_boxes(fit, boxes):
    return fit(boxes).out


def initial_model(data, **options):
    options = before_data(FlatOptions.parse({"task": "detect", "device": "cpu"} | options))
    return Training(read_objects(data)).new_model(options)


@pytest.mark.slow
def test_it_learns_and_eval_predict_and_the_report_agree(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", RENDER)
    data = write_coco(tmp_path / "data", names=("red", "blue"), train=20, val=6)
    for split in "train", "val":
        edit_coco(data, split, lambda content: content["categories"][0].update(name="<b>$\\red$"))
    edit_coco(data, "val", lambda content: content["annotations"].pop())  # so that there is an error to show
    result = fit(data, epochs=4, head_width=16, head_lr=4e-3, lr=2e-3, freeze=0)
    assert min(result.metrics["box_ap50"], result.metrics["mask_ap50"]) > 0.6

    scores = swinkit.evaluate(result.out, data, out=tmp_path / "results.json", batch_size=1)
    assert {name: scores[name] for name in result.metrics} == pytest.approx(result.metrics, abs=1e-3)
    best = json.loads((tmp_path / "results.json").read_text())[0]
    box = next(swinkit.predict(result.out, data / "val" / "val0.png", min_score=0.05)).boxes[0]
    assert [*box.xyxy[:2], box.score] == pytest.approx([*best["bbox"][:2], best["score"]], abs=0.01)
    assert box.mask == best["segmentation"]

    page = (result.out / "report.html").read_text()
    assert all(text in page for text in ("Precision and recall", "Mask AP", "val5.png", "&lt;b&gt;$\\red$"))
    assert "<b>" not in page


@pytest.mark.parametrize(
    "option",
    [{"scales": (1, 1)}, {"crop_scale": 0.3}, {"rand_augment": 0}, {"augment": "aerial"}, {"head_lr": 1e-5}],
    ids=str,
)
def test_each_option_changes_the_trained_weights(fit, boxes, plain_boxes, option):
    assert not same(weights_of(fit(boxes, **option).out), weights_of(plain_boxes))


def test_the_written_options_repeat_the_run(boxes, plain_boxes, tmp_path):
    assert_same_run(swinkit.train(boxes, tmp_path, config=plain_boxes / "config.toml").out, plain_boxes)


@pytest.mark.parametrize(("head", "masks"), [("cascade", True), ("atss", False)])
def test_cascade_and_atss_heads_can_be_trained(fit, head, masks, caplog):
    result = fit(head=head, head_width=12, size=(48, 80), metric="box_ap50")
    model = swinkit.load(result.out)
    assert (model.config.head, model.config.width, model.config.masks) == (head, 12, masks)
    assert (model.preprocessing.size, model.preprocessing.resize) == ((48, 80), None)
    assert ("mask_ap" in result.metrics) == masks != ("finds no masks" in caplog.text)


def test_boxes_alone_give_a_model_with_no_masks(fit, boxes, plain_boxes):
    assert not swinkit.load(plain_boxes).config.masks
    assert swinkit.evaluate(plain_boxes, boxes)["mask_ap"] is None
    with pytest.raises(SwinkitError, match="metric must be one of box_ap, box_ap50, box_ap75"):
        fit(boxes, metric="mask_ap")


def test_a_vit_backbone(fit, boxes):
    assert history_of(fit(boxes, model=tiny_vit(depth=4)).out)[0]["loss"] > 0


def test_the_backbone_is_pretrained_unless_from_scratch(data, tiny):
    key, pretrained = "stages.1.blocks.0.attn.qkv.weight", swinkit.load(tiny["model"]).state_dict()
    assert torch.equal(initial_model(data, **tiny).backbone.state_dict()[key], pretrained[key])
    assert not torch.equal(initial_model(data, **tiny, scratch=True).backbone.state_dict()[key], pretrained[key])


def test_fine_tuning_a_detector_keeps_all_its_weights_and_lowers_the_head_rate(fit, data, plain):
    assert same(initial_model(data, model=plain).state_dict(), weights_of(plain, "best"))
    again = read_config(fit(model=plain, size=None, head_width=None).out / "config.toml")
    assert (again.size, again.head_width) == ((64, 64), 8)
    assert again.head_lr < read_config(plain / "config.toml").head_lr


def test_pretrained_head_rows_are_reused_by_class_name(tmp_path):
    old = swinkit.create("mask_rcnn_swin_t", num_classes=3, head_width=8, fc_width=8, width=24, depths=(1, 1), size=64)
    old.labels = ("Green", "other", "red")
    new = initial_model(write_coco(tmp_path / "data", train=2, val=1), model=old)
    before, after = old.state_dict(), new.state_dict()
    red, green, blue = map(new.labels.index, ("red", "green", "blue"))
    for key, rows in [("stages.0.classes", 1), ("stages.0.boxes", 4), ("mask_heads.0.logits", 1)]:
        theirs, ours = (state[f"head.{key}.weight"].split(rows) for state in (before, after))
        assert torch.equal(ours[red], theirs[2]) and torch.equal(ours[green], theirs[0])
        assert not any(torch.equal(ours[blue], part) for part in theirs)
    assert torch.equal(after["head.stages.0.classes.weight"][3], before["head.stages.0.classes.weight"][3])

    fewer = initial_model(write_coco(tmp_path / "red", names=["red"], train=2, val=1), model=old)
    assert torch.equal(fewer.head.stages[0].classes.weight, old.head.stages[0].classes.weight[2:])


def test_crowded_data_adds_proposals_to_a_trained_sparse_rcnn(boxes):
    old = tiny_detector("sparse-rcnn", proposals=4)
    new = initial_model(boxes, model=old)
    assert new.config.proposals == 6  # three for each of an image's two objects
    for name in "proposal_boxes", "proposal_vectors":
        assert torch.equal(getattr(new.head, name)[:4], getattr(old.head, name))


def test_sparse_rcnn_trains_and_resumes_bit_for_bit(fit, boxes, tmp_path, monkeypatch):
    options = {"head": "sparse-rcnn", "save_minutes": 0, "resume": True}
    whole = fit(boxes, **options).out
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_call(patch, Training, "loss", 2, lambda: 1 / 0)
        fit(boxes, tmp_path, **options)
    assert_same_run(fit(boxes, tmp_path, **options).out, whole)


def test_masks_can_be_added_to_a_detector_or_left_out(data, boxes, plain, plain_boxes):
    for source, target in (plain_boxes, data), (plain, boxes):
        old, new = swinkit.load(source), initial_model(target, model=source)
        assert new.config.masks != old.config.masks
        x = torch.randn(1, 3, 48, 64)
        (before,), (after,) = old(x, min_score=0), new.eval()(x, min_score=0)
        assert len(before["boxes"]) and torch.equal(before["boxes"], after["boxes"])


def test_another_head_keeps_the_backbone_and_the_pyramid(boxes, plain_boxes, caplog):
    old, new = swinkit.load(plain_boxes), initial_model(boxes, model=plain_boxes, head="atss")
    assert new.config.head == "atss" and "starts fresh" in caplog.text
    assert same(new.backbone.state_dict(), old.backbone.state_dict())
    assert same(new.neck.fpn.state_dict(), old.neck.fpn.state_dict())


@pytest.mark.parametrize("head", ["rcnn", "reppoints-v2"])
def test_resuming_repeats_a_run_bit_for_bit(fit, head, tmp_path, monkeypatch):
    options = {"epochs": 2, "augment": "aerial", "drop_path": 0.2, "ema": 0.9, "save_minutes": 0, "resume": True}
    options["head"] = head
    whole = fit(**options).out
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_call(patch, Training, "loss", 4, lambda: 1 / 0)
        fit(out=tmp_path, **options)
    losses = before_call(monkeypatch, Training, "loss", 0, None)
    assert_same_run(fit(out=tmp_path, **options | {"workers": 1}).out, whole)
    assert len(losses) == 1


def test_moving_a_box_changes_the_data_fingerprint(tmp_path):
    data = write_coco(tmp_path / "data", train=2, val=1)
    before = Training(read_objects(data)).fingerprint(2)
    edit_coco(data, "train", lambda content: content["annotations"][0].update(bbox=[1, 1, 9, 9]))
    assert Training(read_objects(data)).fingerprint(2) != before


def awkward(root):
    """Five training images: empty, only a crowd, boxes with no masks, an unreadable file, and an ordinary one."""

    def change(content):
        objects = content["annotations"]
        objects[3]["iscrowd"] = 1
        del objects[4]["segmentation"], objects[5]["segmentation"], objects[:3]

    edit_coco(write_coco(root, train=5, val=2), "train", change)
    (root / "train" / "train3.png").write_bytes(b"not an image")
    return root


def test_empty_crowd_maskless_and_unreadable_images_do_not_break_training(fit, tmp_path, monkeypatch):
    counts, loss = [], Training.loss
    monkeypatch.setattr(Training, "loss", lambda *args: counts.append(len(args[2][2][0]["boxes"])) or loss(*args))
    line = fit(awkward(tmp_path / "data"), batch_size=1, augment="none").history[0]
    assert (line["images"], line["skipped_steps"], sorted(counts)) == (4, 0, [0, 0, 2, 2])


def test_training_data_with_no_objects_is_refused(fit, tmp_path):
    data = write_coco(tmp_path / "data", train=2, val=1)
    edit_coco(data, "train", lambda content: content.update(annotations=[]))
    with pytest.raises(SwinkitError, match="no objects to learn from"):
        fit(data)


def test_a_validation_split_with_no_objects(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render", RENDER)
    data = write_coco(tmp_path / "data", masks=False, train=2, val=1)
    edit_coco(data, "val", lambda content: content.update(annotations=[]))
    result = fit(data, epochs=2)
    assert (result.metrics["box_ap"], result.best_epoch) == (None, 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback interface, lo")
def test_two_processes_match_one(fit, tiny, tmp_path):
    data, address = awkward(tmp_path / "data"), loopback()
    options = tiny | {"batch_size": 1, "freeze": 0}
    processes = [
        start_process(train_as_rank, rank, address, data, tmp_path / "two", options, "loss", 0, signal.SIGTERM)
        for rank in (0, 1)
    ]
    for process in processes:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    one = fit(data, accumulate=2, **options).out
    (found,), (expected,) = history_of(tmp_path / "two"), history_of(one)
    assert found.pop("interval") == pytest.approx(expected.pop("interval"), abs=1e-3)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)
