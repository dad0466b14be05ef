"""Whole OpenMMLab checkpoints: what opens, what is refused, and writing them back."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from image_files import picture
from mask_files import write_scenes
from openmmlab_files import SWIN, model_of, source_model, write
from PIL import Image
from shapes import write_coco
from tiny_detectors import tiny_detector

import swinkit
from swinkit import SwinkitError
from swinkit.models.backbones.swin import Swin
from swinkit.training import report
from swinkit.weights import PRESETS

HEADS = ["rcnn", "cascade", "atss", "upernet"]
BOX, RPN, STEPS = "model.roi_head.bbox_head", "model.rpn_head", "test_dataloader.dataset.pipeline"
IMAGE = torch.randn(1, 3, 37, 50, generator=torch.Generator().manual_seed(0))


def assert_same_model(found, expected):
    for name in ("config", "preprocessing", "labels", "label_ids", "palette"):
        assert getattr(found, name) == getattr(expected, name)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "epoch_1.pth"


@pytest.mark.parametrize("head", HEADS)
def test_a_written_file_opens_as_the_same_model_and_so_does_its_saved_copy(path, head, caplog):
    model = swinkit.load(write(path, head))
    assert_same_model(model, source_model(head))
    assert not caplog.text
    swinkit.save(model, path.parent / "saved")
    assert_same_model(swinkit.load(path.parent / "saved"), model)


def test_settings_come_from_the_file(path):
    settings = {
        f"{RPN}.anchor_generator": {"type": "AnchorGenerator", "ratios": [2], "octave_base_scale": 4}
        | {"scales_per_octave": 3, "center_offset": 0.5},
        f"{BOX}.bbox_coder.target_stds": [1, 1, 2, 2],
        "model.roi_head.bbox_roi_extractor.roi_layer.sampling_ratio": 3,
        "model.roi_head.mask_roi_extractor.roi_layer.sampling_ratio": 3,
        "model.test_cfg.rcnn": {"score_thr": 0.3, "nms": {"type": "nms", "iou_threshold": 0.4}, "max_per_img": 7},
        "model.data_preprocessor.pad_size_divisor": 64,
        f"{STEPS}.1.scale": (100, 300),
    }
    model = swinkit.load(write(path, settings=settings))
    config = model.config
    assert config.anchor_scale == pytest.approx((4, 5.04, 6.35), abs=0.01)
    assert (config.anchor_ratios, config.anchor_offset, config.delta_stds) == ((2,), 0.5, ((1, 1, 2, 2),))
    assert (config.min_score, config.nms_iou, config.max_detections) == (0.3, 0.4, 7)
    assert (config.roi_samples, config.pad_multiple, model.preprocessing.size) == (3, 64, (100, 300))


OLD_STYLE = """
img_norm_cfg = dict(mean=[10, 20, 30], std=[51, 51, 102], to_rgb=%s)
model = dict(
    type='MaskRCNN', pretrained='swin.pth',
    backbone=dict(type='SwinTransformer', embed_dim=4, ape=False, qk_scale=None, use_checkpoint=True),
    roi_head=dict(type='StandardRoIHead', bbox_head=dict(type='Shared2FCBBoxHead', num_classes=3)))
test_cfg = dict(
    rpn=dict(nms_across_levels=False, nms_pre=40, nms_post=30, max_num=30, nms_thr=0.8, min_bbox_size=0),
    rcnn=dict(score_thr=0.1, nms=dict(type='nms', iou_thr=0.3), max_per_img=9, mask_thr_binary=0.5))
data = dict(test=dict(type='CocoDataset', pipeline=[
    dict(type='LoadImageFromFile'),
    dict(type='MultiScaleFlipAug', img_scale=[(90, 60)], flip=False, transforms=[
        dict(type='Resize', keep_ratio=True), dict(type='RandomFlip'), dict(type='Normalize', **img_norm_cfg),
        dict(type='Pad', size_divisor=16), dict(type='ImageToTensor', keys=['img']), dict(type='Collect')])]))
"""


def old_style(path, to_rgb):
    return swinkit.load(write(path, cfg=None, dataset_meta=None, config=OLD_STYLE % to_rgb, CLASSES=["a", "b ", "c"]))


def test_a_config_of_mmdet_2(path):
    model = old_style(path, to_rgb=True)
    config, preprocessing = model.config, model.preprocessing
    assert (config.level_candidates, config.proposals, config.proposal_nms_iou) == (40, 30, 0.8)
    assert (config.min_score, config.nms_iou, config.max_detections, config.pad_multiple) == (0.1, 0.3, 9, 16)
    assert (preprocessing.size, preprocessing.std, model.labels) == ((60, 90), (0.2, 0.2, 0.4), ("a", "b", "c"))


@torch.no_grad()
def test_weights_that_take_bgr_are_given_it(path):
    rgb, bgr, pixels = old_style(path, to_rgb=True), old_style(path, to_rgb=False), picture(60, 90)
    found = bgr.features(swinkit.transform(bgr)(pixels)[None])
    expected = rgb.features(swinkit.transform(rgb)(pixels[..., ::-1].copy())[None])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("head", "preset"),
    [
        ("rcnn", "mask_rcnn_swin_t_coco"),
        ("cascade", "cascade_mask_rcnn_swin_t_coco"),
        ("upernet", "upernet_swin_t_ade20k"),
    ],
)
def test_a_bare_file_gets_the_published_settings(path, head, preset, caplog):
    published = PRESETS[preset]
    sizes = ("backbone", "width", "fc_width", "box_convs", "mask_convs", "auxiliary_width")
    source = model_of(head, published.config.num_classes)
    torch.save(torch.load(swinkit.convert(source, path, to="openmmlab"))["state_dict"], path)
    model = swinkit.load(path)
    assert model.config == replace(published.config, **{k: v for k, v in vars(source.config).items() if k in sizes})
    assert model.preprocessing == published.preprocessing
    assert (model.labels[0], model.labels[-1]) in (("person", "toothbrush"), ("wall", "flag"))
    assert "holds no config" in caplog.text and "does not name its" in caplog.text


def test_a_config_that_inherits_gives_what_it_has(path, caplog):
    text = "_base_ = ['a.py']\nmodel = dict(test_cfg=dict(rcnn=dict(score_thr=0.2)), neck=dict(out_channels=8))"
    model = swinkit.load(write(path, cfg=text))
    assert (model.config.min_score, model.config.pad_multiple, model.preprocessing.size) == (0.2, 32, (800, 1333))
    assert "only a part of its config" in caplog.text


@pytest.mark.parametrize(
    "tensors",
    [
        lambda state: {f"module.{key}": tensor for key, tensor in state.items()},
        lambda state: state | {f"ema_{key.replace('.', '_')}": tensor + 1 for key, tensor in state.items()},
        lambda state: {key: tensor for key, tensor in state.items() if "tracked" not in key and "index" not in key},
    ],
)
def test_prefixes_and_derived_tensors_change_nothing(path, tensors):
    assert_same_model(swinkit.load(write(path, "cascade", tensors=tensors)), source_model("cascade"))


def test_mmengines_averaged_weights_are_those_under_state_dict(path):
    contents = torch.load(write(path))
    raw = {f"module.{key}": tensor + 1 for key, tensor in contents["state_dict"].items()}
    torch.save({"ema_state_dict": raw | {"steps": torch.tensor(5)}, **contents}, path)
    assert_same_model(swinkit.load(path), source_model("rcnn"))


@torch.no_grad()
def test_a_backbone_may_hand_over_only_the_maps_that_are_used(path):
    settings = {
        "model.backbone.out_indices": (1, 2, 3),
        "model.neck.in_channels": [8, 16, 32],
        "model.neck.start_level": 0,
    }
    write(path, "atss", settings, lambda state: {k: t for k, t in state.items() if "backbone.norm0" not in k})
    torch.testing.assert_close(swinkit.load(path)(IMAGE), source_model("atss")(IMAGE), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("names", "labels"),
    [("balloon", ("balloon", "1", "2")), (tuple("abcd"), None), (None, None), ([7, 8, 9], ("7", "8", "9"))],
)
def test_class_names_that_do_not_fit_the_head(path, names, labels):
    model = swinkit.load(write(path, dataset_meta={"classes": names, "palette": "random"}))
    assert (model.labels, model.palette) == (labels, None)


def test_masks_that_count_from_one_keep_their_values(path):
    model = swinkit.load(write(path, "upernet", dataset_meta={"classes": tuple("abc"), "reduce_zero_label": True}))
    assert model.label_ids == ("1", "2", "3")
    assert swinkit.load(swinkit.convert(model, path, to="openmmlab", overwrite=True)).label_ids == model.label_ids


LACKING_PARTS = [
    ("rcnn", "model.type", "HybridTaskCascade"),
    ("rcnn", "model.backbone.type", "mmpretrain.SwinTransformer"),
    ("rcnn", "model.backbone.qk_scale", 0.5),
    ("rcnn", "model.backbone.depths", (1, 1, 2, 1)),
    ("rcnn", "model.backbone.act_cfg.type", "ReLU"),
    ("rcnn", "model.neck.type", "PAFPN"),
    ("rcnn", "model.neck.upsample_cfg.mode", "bilinear"),
    ("rcnn", "model.neck.act_cfg", {"type": "ReLU"}),
    ("rcnn", "model.neck.a_forks_setting", 1),
    ("rcnn", f"{RPN}.anchor_generator.strides", (8, 16, 32, 64, 128)),
    ("rcnn", f"{RPN}.anchor_generator.base_sizes", (2, 4, 8, 16, 32)),
    ("rcnn", f"{RPN}.bbox_coder.target_stds", (0.1, 0.1, 0.2, 0.2)),
    ("rcnn", f"{BOX}.loss_cls.use_sigmoid", True),
    ("rcnn", f"{BOX}.bbox_coder.target_means", (1, 0, 0, 0)),
    ("rcnn", f"{BOX}.bbox_coder.clip_border", False),
    ("rcnn", "model.roi_head.bbox_roi_extractor.roi_layer.aligned", False),
    ("rcnn", "model.roi_head.bbox_roi_extractor.finest_scale", 28),
    ("rcnn", "model.roi_head.mask_roi_extractor.roi_layer.sampling_ratio", 2),
    ("rcnn", "model.roi_head.mask_head.class_agnostic", True),
    ("cascade", f"{BOX}.2.conv_cfg", {"type": "DCNv2"}),
    ("cascade", f"{BOX}.1.norm_cfg.eps", 0.001),
    ("cascade", "model.roi_head.num_stages", 2),
    ("atss", "model.neck.add_extra_convs", "on_lateral"),
    ("atss", "model.neck.relu_before_extra_convs", True),
    ("atss", "model.bbox_head.anchor_generator.ratios", (2.0,)),
    ("upernet", "model.decode_head.align_corners", True),
    ("upernet", "model.decode_head.type", "SegformerHead"),
    ("upernet", "model.neck", {"type": "MultiLevelNeck"}),
]
LACKING_STEPS = [
    ("rcnn", "model.test_cfg.rcnn.nms.type", "soft_nms"),
    ("rcnn", "model.test_cfg.rcnn.mask_thr_binary", 0.3),
    ("rcnn", "model.test_cfg.rpn.min_bbox_size", 16),
    ("rcnn", "model.data_preprocessor.pad_value", 114),
    ("rcnn", f"{STEPS}.1.keep_ratio", False),
    ("rcnn", f"{STEPS}.1.interpolation", "bicubic"),
    ("atss", f"{STEPS}.2.type", "Pad"),
    ("upernet", "model.test_cfg.mode", "slide"),
    ("upernet", "test_pipeline.2.type", "CLAHE"),
]


@pytest.mark.parametrize(("head", "setting", "value"), LACKING_PARTS + LACKING_STEPS)
def test_what_swinkit_lacks_is_refused_by_name(path, head, setting, value):
    with pytest.raises(SwinkitError, match=r"backbone alone, give keep_head=False") as error:
        swinkit.load(write(path, head, {setting: value}))
    assert f"its config has {setting}={value['type'] if isinstance(value, dict) else value!r}, which" in str(
        error.value
    )
    assert ("keep_head=True" in str(error.value)) == ((head, setting, value) in LACKING_STEPS)


def test_keep_head_overrules_only_what_the_weights_do_not_depend_on(path, caplog):
    write(path, "upernet", {"model.test_cfg": {"mode": "slide", "crop_size": (9, 9), "stride": (5, 5)}})
    assert_same_model(swinkit.load(path, keep_head=True), source_model("upernet"))
    assert "mode='slide'" in caplog.text
    with pytest.raises(SwinkitError, match="align_corners"):
        swinkit.load(write(path, "upernet", {"model.decode_head.align_corners": True}), keep_head=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": lambda text: text + "model['neck']['type'] = 'X'"}, "which swinkit does not run"),
        ({"text": lambda text: text.replace("0.05", "threshold()")}, r"score_thr .*threshold\(\)"),
        ({"text": lambda text: text[:-9]}, "not valid Python"),
        ({"settings": {"model.neck": [{"type": "FPN"}, {"type": "DyHead"}]}}, "neck.1.type='DyHead'"),
        ({"settings": {"model.test_cfg.rcnn.max_per_img": -1}}, "max_detections"),
        ({"cfg": None, "tensors": lambda s: s | {"neck.pafpn_convs.0.weight": torch.ones(1)}}, "unexpected neck.pafpn"),
        ({"tensors": lambda s: {k: t for k, t in s.items() if "fc_reg" not in k}}, "fc_reg|reg_class_agnostic"),
        (
            {"cfg": None, "tensors": lambda s: {k.replace("rpn_cls", "other"): t for k, t in s.items()}},
            "rpn_head.other",
        ),
    ],
)
def test_an_odd_file_is_refused_and_still_gives_its_backbone(path, changes, message):
    with pytest.raises(SwinkitError, match=message):
        swinkit.load(write(path, **changes))
    assert isinstance(swinkit.load(path, keep_head=False), Swin)


def test_a_damaged_backbone_is_not_offered_alone(path):
    write(path, tensors=lambda state: state | {"backbone.norm1.bias": torch.full((8,), torch.nan)})
    with pytest.raises(SwinkitError, match=r"infinite values in backbone\.norm1\.bias\.$"):
        swinkit.load(path)


@torch.no_grad()
def test_the_backbone_is_still_at_hand(path, tmp_path):
    whole, backbone = swinkit.load(write(path)), swinkit.load(path, keep_head=False)
    torch.testing.assert_close(whole.features(IMAGE), backbone.features(IMAGE), atol=0, rtol=0)
    assert swinkit.load(path, num_classes=0).preprocessing == backbone.preprocessing
    refused = write(tmp_path / "b.pth", settings={"model.neck.type": "PAFPN"})
    first, *others = (next(swinkit.embed(each, picture(40, 60))).vector for each in (backbone, whole, path, refused))
    assert all(np.array_equal(first, other) for other in others)


def test_pictures_have_the_files_colours(path, tmp_path):
    Image.fromarray(picture(40, 60)).save(tmp_path / "a.png")
    (result,) = swinkit.predict(write(path, "upernet"), tmp_path / "a.png", out=tmp_path / "masks")
    assert Image.open(result.mask).getpalette()[:6] == [0, 200, 9, 1, 200, 9]
    (result,) = swinkit.predict(write(path), tmp_path / "a.png", min_score=0.05, out=tmp_path / "boxes")
    drawn = {colour for _, colour in Image.open(next((tmp_path / "boxes").glob("*.png"))).getcolors(2**24)}
    assert (result.boxes[0].index, 200, 9) in drawn


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny_detector(backbone=SWIN), "norm=True"),
        (lambda: model_of("rcnn", vote_iou=0.5), "vote_iou=0.5"),
        (lambda: model_of("cascade", mask_heads=1), "mask_heads=1"),
        (lambda: model_of("atss", sqrt_scores=True), "sqrt_scores=True"),
        (lambda: model_of("upernet", norm="group"), "norm='group'"),
        (lambda: model_of("upernet", backbone=replace(SWIN, version=2)), "only Swin V1"),
    ],
)
def test_a_model_that_openmmlab_cannot_express_is_not_written(path, make, message):
    with pytest.raises(SwinkitError, match=message):
        swinkit.convert(make(), path, to="openmmlab")
    assert not path.exists()


@torch.no_grad()
def test_our_own_paper_head_keeps_its_conventions_in_the_file(path):
    model = tiny_detector(masks=True, backbone=SWIN.for_dense_preset(), light=False).eval()
    loaded = swinkit.load(swinkit.convert(model, path, to="openmmlab"))
    torch.testing.assert_close(loaded(IMAGE), model(IMAGE))
    with pytest.raises(SwinkitError, match=r"a\.pth"):
        swinkit.convert(model, path.with_name("a.safetensors"), to="openmmlab")


@torch.no_grad()
def test_a_classifier_is_written_as_a_backbone(path):
    model = replace(SWIN, output_norms=(3,), keep_shift=True).build().eval()
    loaded = swinkit.load(swinkit.convert(model, path, to="openmmlab"))
    torch.testing.assert_close(loaded.features(IMAGE), model.features(IMAGE), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["cascade", "atss"])
def test_fine_tuning_keeps_the_rows_of_classes_with_the_same_name(path, tmp_path, head, monkeypatch):
    monkeypatch.setattr(report, "render", lambda *args: "")
    data = write_coco(tmp_path / "data", train=2, val=1)
    swinkit.train(data, tmp_path / "run", model=write(path, head), epochs=1, lr=1e-9, head_lr=1e-9, workers=0)
    old, new = source_model(head), swinkit.load(tmp_path / "run")
    key = "head.classes.weight" if head == "atss" else "head.stages.2.classes.weight"
    before, after = (dict(zip(each.labels, each.state_dict()[key], strict=False)) for each in (old, new))
    assert [name for name in after if any(torch.allclose(after[name], row, atol=1e-5) for row in before.values())] == [
        name for name in after if name in ("red", "blue")
    ]
    torch.testing.assert_close(after["blue"], before["blue"])
    assert (new.config.anchor_offset, new.config.pad_multiple, new.preprocessing.interpolation) == (0, 32, "opencv")
    assert swinkit.load(swinkit.convert(new, tmp_path / "back.pth", to="openmmlab")).labels == new.labels


@pytest.mark.slow
def test_a_run_starts_from_the_backbone_of_a_file_whose_head_is_refused(path, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(report, "render", lambda *args: "")
    write(path, "upernet", {"model.decode_head.type": "PSPHead"})
    swinkit.train(write_scenes(tmp_path / "data"), tmp_path / "run", model=path, epochs=1, head_width=8, ignore_index=9)
    assert "Only the backbone" in caplog.text and "PSPHead" in caplog.text


def test_a_large_image_is_resized_as_the_file_says_and_not_tiled():
    model, pixels = source_model("rcnn"), picture(300, 410)
    (result,) = swinkit.predict(model, pixels, min_score=0.05, max_detections=6)
    expected = model(swinkit.transform(model)(pixels)[None], min_score=0.05)[0]["scores"].tolist()
    assert expected and [box.score for box in result.boxes] == pytest.approx(expected, abs=1e-4)
