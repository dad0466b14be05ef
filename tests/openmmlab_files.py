"""Small checkpoints in OpenMMLab's layout."""

import ast
from dataclasses import replace
from functools import cache
from tempfile import TemporaryDirectory

import torch
from helpers import randomise

import swinkit
from swinkit.models import SwinConfig
from swinkit.models.heads import dense_config
from swinkit.weights.presets import MMDET_COCO, MMSEG_ADE20K, PRESETS

SWIN = SwinConfig(width=4, depths=(1, 1, 1, 1), heads=(1, 1, 1, 1), window=(2, 2, 2, 2), image_size=(64, 64))
_SMALL = {"width": 8, "fc_width": 8, "proposals": 12, "max_detections": 6}
_HEADS = {
    "rcnn": PRESETS["mask_rcnn_swin_t_coco"].head_fields | _SMALL | {"mask_convs": 1},
    "cascade": PRESETS["cascade_mask_rcnn_swin_t_coco"].head_fields | _SMALL | {"mask_convs": 1, "box_convs": 1},
    "atss": {"width": 8, "box_convs": 1, "box_norm_groups": 8, "anchor_offset": 0, "level_candidates": 5}
    | {"sqrt_scores": False, "clamp_shrinking": True, "pad_multiple": 32},
    "upernet": {"width": 8, "auxiliary_width": 4, "resize_twice": True},
}


def model_of(head, num_classes=3, backbone=SWIN, **fields):
    """Random weights, under the conventions of the published models."""
    fields = _HEADS[head] | {"num_classes": num_classes} | fields
    model = randomise(dense_config(head, backbone.for_dense_preset(), **fields).build()).eval()
    sizes = {"size": (48, 80), "resize": 48, "max_side": 80 if head == "upernet" else None}
    model.preprocessing = replace(MMSEG_ADE20K if head == "upernet" else MMDET_COCO, **sizes)
    model.labels = ("red", "cat", "blue", *map(str, range(3, num_classes)))[:num_classes]
    model.palette = tuple((index, 200, 9) for index in range(num_classes))
    return model


@cache
def _converted(head):
    with TemporaryDirectory() as folder:
        return torch.load(swinkit.convert(model := model_of(head), f"{folder}/a.pth", to="openmmlab")), model


def source_model(head):
    """The model that `write` stores. It is shared, so do not change it."""
    return _converted(head)[1]


def write(path, head="rcnn", settings=(), tensors=dict, text=str, **meta):
    """`settings` are set in the config by their dotted paths, and `tensors` and `text` change those parts."""
    contents = _converted(head)[0]
    config = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(contents["meta"]["cfg"]).body}
    for dotted, value in dict(settings).items():
        *parents, last = (int(name) if name.isdecimal() else name for name in dotted.split("."))
        owner = config
        for name in parents:
            owner = owner[name]
        owner[last] = value
    cfg = text("".join(f"{name} = {value!r}\n" for name, value in config.items()))
    torch.save({"meta": contents["meta"] | {"cfg": cfg} | meta, "state_dict": tensors(contents["state_dict"])}, path)
    return path
