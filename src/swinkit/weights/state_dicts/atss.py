"""ATSS in mmdet."""

from typing import TYPE_CHECKING, Any

import torch

from swinkit.models import BackboneConfig
from swinkit.weights.checkpoint import State
from swinkit.weights.state_dicts import detector
from swinkit.weights.state_dicts.head import count_layers, size_of
from swinkit.weights.state_dicts.layout import require_fields
from swinkit.weights.state_dicts.settings import Free, Settings

if TYPE_CHECKING:
    from swinkit.models.heads.atss import ATSSConfig

_SCALES = "head.scales"


class ATSSLayout(detector.DetectorLayout):
    heads = ("atss",)
    types = ("ATSS",)
    marker = "bbox_head.atss_cls."

    def infer_fields(self, tensors: State, model: Settings, backbone: BackboneConfig) -> dict[str, Any]:
        head, fields = model["bbox_head"], super().infer_fields(tensors, model, backbone)
        return fields | {
            "num_classes": size_of(tensors, "bbox_head.atss_cls.weight", 1),
            "box_convs": count_layers(tensors, "bbox_head.cls_convs"),
            "box_norm_groups": head.get("norm_cfg.num_groups", 32),
            "anchor_scale": min(detector.read_anchor_scales(head["anchor_generator"]), default=0),
            "anchor_offset": head.get("anchor_generator.center_offset", 0.0),
            "delta_stds": head.get("bbox_coder.target_stds", (0.1, 0.1, 0.2, 0.2)),
            "clamp_shrinking": True,
            "sqrt_scores": False,
            "level_candidates": model.get("test_cfg.nms_pre", 1000),
            **detector.read_selection(model["test_cfg"], nms_iou=0.6),
        }

    def rules(self, config: "ATSSConfig") -> dict[str, str]:
        rules = super().rules(config)
        for ours, theirs in (("class_convs", "cls_convs"), ("box_convs", "reg_convs")):
            for layer in range(config.box_convs):
                rules[f"head.{ours}.{layer}.0"] = f"bbox_head.{theirs}.{layer}.conv"
                rules[f"head.{ours}.{layer}.1"] = f"bbox_head.{theirs}.{layer}.gn"
        levels = range(len(detector.level_strides(config)))
        return rules | {
            "head.classes": "bbox_head.atss_cls",
            "head.boxes": "bbox_head.atss_reg",
            "head.quality": "bbox_head.atss_centerness",
            **{f"{_SCALES}.{level}": f"bbox_head.scales.{level}.scale" for level in levels},
        }

    def describe(self, config: "ATSSConfig") -> dict[str, Any]:
        pyramid = super().describe(config)
        require_fields(config, iou_scores=False, vote_iou=None, sqrt_scores=False)
        head = {
            "type": "ATSSHead",
            "num_classes": config.num_classes,
            "in_channels": config.width,
            "feat_channels": config.width,
            "stacked_convs": config.box_convs,
            "pred_kernel_size": 3,
            "norm_cfg": {"type": "GN", "num_groups": config.box_groups},
            "anchor_generator": detector.describe_anchors(config, [config.anchor_scale], [1.0]),
            "bbox_coder": detector.describe_coder(config.delta_stds),
            "loss_cls": {"type": Free("FocalLoss"), "use_sigmoid": True},
            "loss_bbox": Free({"type": "GIoULoss", "loss_weight": 2.0}),
        }
        test = {"nms_pre": config.level_candidates or 1000, "min_bbox_size": 0, **detector.describe_selection(config)}
        return {"type": "ATSS", **pyramid, "bbox_head": head, "test_cfg": test}

    def to_ours(self, state: State) -> State:
        scales = {key: tensor for key, tensor in state.items() if key.startswith(_SCALES)}
        others = {key: tensor for key, tensor in state.items() if key not in scales}
        return others | {_SCALES: torch.stack(list(scales.values()))}

    def to_theirs(self, state: State) -> State:
        """Each level's scale is a tensor of its own."""
        others = {key: tensor for key, tensor in state.items() if key != _SCALES}
        return others | {f"{_SCALES}.{level}": scale for level, scale in enumerate(state[_SCALES])}
