"""Saving, loading, adapting and creating segmenters and detectors."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_detectors import tiny_detector
from torch import nn

import swinkit
from swinkit import SwinkitError
from swinkit._errors import UsageError
from swinkit.models import ViTConfig
from swinkit.weights import PRESETS, pretrained_backbone

# The same five models in each format version. Users hold such folders, so these are never written again.
FORMAT_1, FROZEN = Path(__file__).with_name("format_1"), Path(__file__).with_name("format_2")
FORMAT_3 = Path(__file__).with_name("format_3")  # models with the fields, heads and backbones that it added
OUTPUTS = json.loads((FORMAT_1 / "outputs.json").read_text())
IMAGE = torch.sin(torch.arange(3 * 45 * 58, dtype=torch.float64) ** 2 % 101).float().view(1, 3, 45, 58)
TINY = {"width": 4, "depths": (1, 1), "heads": (1, 2), "head_width": 8}
CLASS_LAYERS = {
    "upernet": {"head.classifier", "auxiliary_head.classifier"},
    "upernet_vit": {"head.classifier"},
    "rcnn": {"head.stages.0.classes", "head.mask_heads.0.logits"},
    "cascade": {
        f"head.{layer.format(stage)}"
        for layer in ("stages.{}.classes", "stages.{}.boxes", "mask_heads.{}.logits")
        for stage in range(3)
    },
    "atss": {"head.classes"},
}


@torch.no_grad()
def outputs(model, x=IMAGE):
    if model.task == "segment":
        return {"logits": model(x)[0, :, ::22, ::28]}
    if model.task == "classify":
        return {"logits": model(x)[0]}
    found = model(x, paste=False)[0]
    return {key: rows[:3, ::13, ::13] if key == "masks" else rows[:3] for key, rows in found.items()}


def edited(tmp_path, name, change):
    folder = shutil.copytree(FROZEN / name, tmp_path / name)
    record = json.loads((folder / "config.json").read_bytes())
    change(record)
    (folder / "config.json").write_text(json.dumps(record))
    return folder


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", CLASS_LAYERS)
def test_every_format_version_opens(name, version):
    model = swinkit.load((FORMAT_1 if version == 1 else FROZEN) / name)
    assert model.config == swinkit.load(FROZEN / name).config
    expected = {key: torch.tensor(values) for key, values in OUTPUTS[name].items()}
    torch.testing.assert_close(outputs(model), expected, atol=2e-3, rtol=0)
    assert (model.labels, model.label_ids, model.training) == (("ant", "bée", "cat"), ("1", "7", "255"), False)
    assert (model.task, model.preprocessing.resize) == (("segment", 40) if "upernet" in name else ("detect", None))


@pytest.mark.parametrize("name", ["cascade", "atss", "upernet", "sparse-rcnn", "reppoints-v2", "resnet", "dinov2"])
def test_format_version_3_opens(name):
    model, expected = swinkit.load(FORMAT_3 / name), json.loads((FORMAT_3 / name / "outputs.json").read_text())
    expected = {key: torch.tensor(values) for key, values in expected.items()}
    torch.testing.assert_close(outputs(model), expected, atol=2e-3, rtol=0)
    if name == "upernet":
        assert (model.palette[2], model.preprocessing.max_side, model.config.resize_twice) == ((2, 200, 9), 80, True)


@pytest.mark.parametrize("name", CLASS_LAYERS)
def test_a_round_trip_changes_no_tensor(tmp_path, name):
    model = swinkit.load(FROZEN / name)
    swinkit.save(nn.DataParallel(model), tmp_path / "a")
    again = swinkit.load(swinkit.convert(tmp_path / "a", tmp_path / "b", to="swinkit"))
    torch.testing.assert_close(again.state_dict(), load_file(FROZEN / name / "model.safetensors"), atol=0, rtol=0)
    assert (again.config, again.labels, again.preprocessing) == (model.config, model.labels, model.preprocessing)


def test_atss_has_no_rcnn_fields_and_create_ignores_them_with_a_warning(caplog):
    config = swinkit.create("atss_swin_t", **TINY, proposals=10).config
    assert not hasattr(config, "proposals") and "proposals is a field of another head" in caplog.text


def test_a_model_with_synchronised_norms_in_bf16_is_saved(tmp_path):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(swinkit.load(FROZEN / "upernet")).bfloat16()
    model.head.fuse_pools.norm.momentum = 0.01
    swinkit.save(model, tmp_path)
    norm = swinkit.load(tmp_path).head.fuse_pools.norm
    assert (norm.running_var.dtype, int(norm.num_batches_tracked)) == (torch.float32, 2**40 + 1)
    assert torch.equal(norm.running_var, model.head.fuse_pools.norm.running_var.float())


def test_a_norm_that_no_head_reads_stays_frozen():
    frozen = {key for key, weight in swinkit.load(FROZEN / "atss").named_parameters() if not weight.requires_grad}
    assert frozen == {"backbone.output_norms.0.weight", "backbone.output_norms.0.bias"}


def test_a_replaced_layer_is_saved_or_refused(tmp_path):
    model = swinkit.load(FROZEN / "upernet")
    model.backbone.patch_embed.proj = nn.Conv2d(1, 4, 4, 4)
    model.preprocessing = replace(model.preprocessing, mean=(0.5,), std=(0.5,))
    swinkit.save(model, tmp_path / "a")
    torch.testing.assert_close(outputs(swinkit.load(tmp_path / "a"), IMAGE[:, :1]), outputs(model, IMAGE[:, :1]))
    model.head.classifier = nn.Conv2d(4, 9, 1)
    with pytest.raises(SwinkitError, match=r"`head\.classifier` was changed"):
        swinkit.save(model, tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(task="segment"), "architecture is 'detector', and this swinkit knows upernet"),
        (lambda r: r.update(task=["detect"]), "task takes text"),
        (lambda r: r["architecture"].pop("backbone"), "lacks 'backbone'"),
        (lambda r: r["architecture"].pop("masks"), "lacks masks"),
        (lambda r: r["architecture"].update(backbone="swin_t"), "backbone takes named values"),
        (lambda r: r["architecture"]["backbone"].update(type="upernet"), "backbone is 'upernet'"),
        (lambda r: r["architecture"]["backbone"].update(depths=[1, 10**9, 1]), "at most 256 blocks"),
        (lambda r: r["architecture"].update(head="yolo"), "one of rcnn, cascade, atss"),
        (lambda r: r["architecture"].update(box_convs=10**9), "box_convs is at most 64"),
        (lambda r: r["architecture"].update(proposals=10**9), "proposals is at most"),
        (lambda r: r["architecture"].update(box_samples=10**400), "box_samples"),
        (lambda r: r["architecture"].update(width=16000), "misshapen"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, change, message):
    with pytest.raises(SwinkitError, match=f"Cannot load {tmp_path}.*{message}"):
        swinkit.load(edited(tmp_path, "rcnn", change))


@pytest.mark.parametrize("name", CLASS_LAYERS)
@pytest.mark.parametrize("overrides", [{"num_classes": 1}, {"num_classes": 7}, {"new_head": True}])
def test_only_the_layers_that_score_classes_are_new(name, overrides):
    old, model = swinkit.load(FROZEN / name).state_dict(), swinkit.load(FROZEN / name, **overrides)
    new = {key for key, tensor in model.state_dict().items() if not torch.equal(tensor, old[key])}
    assert new == {f"{layer}.{kind}" for layer in CLASS_LAYERS[name] for kind in ("weight", "bias")}
    assert (model.config.num_classes, model.labels, model.label_ids) == (overrides.get("num_classes", 3), None, None)
    assert all(rows.isfinite().all() for rows in outputs(model).values())
    if name == "atss":  # it must start by finding nothing, as a fresh one does
        assert model.head.classes.bias.tolist() == pytest.approx([-math.log(99)] * model.config.num_classes)


@pytest.mark.parametrize("name", ["upernet", "upernet_vit", "cascade"])
def test_the_backbone_is_adapted_as_a_classifier_is(tmp_path, name):
    whole, backbone = swinkit.load(FROZEN / name), swinkit.load(FROZEN / name, num_classes=0)
    torch.testing.assert_close(backbone.features(IMAGE), whole.backbone.features(IMAGE))
    swinkit.save(backbone, tmp_path)
    overrides = {"in_channels": 5, "size": 64, "drop_path": 0.2} | ({} if "vit" in name else {"window": 3})
    model, alone = swinkit.load(FROZEN / name, num_classes=3, **overrides), swinkit.load(tmp_path, **overrides)
    torch.testing.assert_close(model.backbone.state_dict(), alone.state_dict())
    torch.testing.assert_close(model.head.state_dict(), whole.head.state_dict())
    assert (model.config.backbone, model.labels) == (alone.config, whole.labels)
    steps = model.preprocessing
    assert (steps.size, steps.resize, len(steps.mean)) == ((64, 64), None if name == "cascade" else 80, 5)


def test_create_separates_head_fields_from_backbone_fields():
    model = swinkit.create("upernet_swin_t", **TINY, num_classes=5, dropout=0.2, head_dropout=0.3, pool_sizes=[2])
    config = model.config
    assert (config.width, config.dropout, config.pool_sizes, config.num_classes) == (8, 0.3, (2,), 5)
    assert (config.backbone.width, config.backbone.dropout, config.backbone.output_norms) == (4, 0.2, (0, 1))
    assert model(IMAGE).shape == (1, 5, 45, 58)

    model = swinkit.create("mask_rcnn_swin_t", **TINY, head="atss", masks=False, size=(32, 64), in_channels=4)
    assert (model.config.head, model.config.backbone.heads, model.config.in_channels) == ("atss", (1, 2), 4)
    assert (model.preprocessing.size, model.preprocessing.resize, model.training) == ((32, 64), None, True)


def test_create_puts_a_head_on_another_backbone():
    model = swinkit.create("upernet_swin_t", backbone="vit_ti16", depth=1, head_width=8)
    assert model.config.backbone == ViTConfig(width=192, heads=3, depth=1, num_classes=0, image_size=(512, 512))
    assert model.preprocessing == replace(PRESETS["upernet_swin_t"].preprocessing, mean=(0.5,) * 3, std=(0.5,) * 3)
    backbone = swinkit.create("atss_swin_t", backbone="swinv2_t", **TINY).config.backbone
    assert (backbone.version, backbone.window, backbone.keep_shift) == (2, (8, 8), True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"head_widht": 8}, "Did you mean 'head_width'"),
        ({"masks": True}, "no field 'masks'"),
        ({"backbone": "swin_tiny"}, "Did you mean 'swin_t'"),
        ({"backbone": "atss_swin_t"}, "a classifier's preset"),
        ({"head_width": 10**9}, "head's width is at most"),
        ({"pool_sizes": [1] * 33}, "at most 32 values"),
        ({"num_classes": 0}, "from 1"),
    ],
)
def test_create_refuses(fields, message):
    with pytest.raises(UsageError, match=message):
        swinkit.create("upernet_swin_t", **fields)


@pytest.mark.parametrize("name", [name for name, preset in PRESETS.items() if preset.starts_from])
def test_a_preset_with_no_weights_says_how_to_train_it_from_a_backbone_that_fits(name):
    start = pretrained_backbone(name)
    with pytest.raises(UsageError, match=f"no published weights.*--model {name} .* from {start},"):
        swinkit.load(name)
    plain = {"num_classes": 1000, "image_size": (224, 224), "keep_shift": False, "output_norms": ()}
    assert replace(PRESETS[name].config.backbone, **plain) == PRESETS[start].config
    assert pretrained_backbone(start) is None


def test_a_library_with_no_detectors_is_refused(tmp_path):
    with pytest.raises(SwinkitError, match=r"Cannot convert the model to torchvision.*goes to swinkit or openmmlab\."):
        swinkit.convert(FROZEN / "rcnn", tmp_path / "a.pth", to="torchvision")
    with pytest.raises(SwinkitError, match=r"goes to swinkit\. To run it elsewhere"):
        swinkit.convert(tiny_detector("reppoints-v2", False), tmp_path / "a.pth", to="timm")
