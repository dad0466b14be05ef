"""Faster R-CNN, Mask R-CNN and Cascade R-CNN in mmdet."""

from typing import TYPE_CHECKING, Any

from swinkit.models import BackboneConfig
from swinkit.weights.checkpoint import State
from swinkit.weights.presets import MMDET_CASCADE_STDS, MMDET_RCNN
from swinkit.weights.state_dicts import detector
from swinkit.weights.state_dicts.head import count_layers, size_of
from swinkit.weights.state_dicts.layout import require_fields
from swinkit.weights.state_dicts.settings import BATCH_NORM, Free, OneOf, Settings

if TYPE_CHECKING:
    from swinkit.models.heads.rcnn import RCNNConfig

_NORM_NAMES = {"batch": "bn", "group": "gn", "none": ""}


class RCNNLayout(detector.DetectorLayout):
    heads = ("rcnn", "cascade")
    types = ("MaskRCNN", "FasterRCNN", "CascadeRCNN", "TwoStageDetector")
    marker = "rpn_head.rpn_cls."

    def infer_fields(self, tensors: State, model: Settings, backbone: BackboneConfig) -> dict[str, Any]:
        stages = 3 if count_layers(tensors, "roi_head.bbox_head") else 1
        box, mask = (_module(part, 0, stages) for part in ("bbox_head", "mask_head"))
        fields, roi = super().infer_fields(tensors, model, backbone) | MMDET_RCNN, model["roi_head"]
        classes = max(size_of(tensors, f"{box}.fc_cls.weight", 2) - 1, 1)
        norms = (ours for ours, theirs in _NORM_NAMES.items() if f"{box}.shared_convs.0.{theirs}.weight" in tensors)
        norm, has_masks = next(norms, "none"), any(key.startswith(mask) for key in tensors)
        return fields | {
            "head": "cascade" if stages > 1 else "rcnn",
            "num_classes": classes,
            **_read_proposals(model),
            "roi_samples": roi.get("bbox_roi_extractor.roi_layer.sampling_ratio", fields["roi_samples"]),
            "box_convs": count_layers(tensors, f"{box}.shared_convs"),
            "box_norm": norm,
            "box_norm_groups": roi.get("bbox_head.norm_cfg.num_groups", 32) if norm == "group" else None,
            "box_fcs": count_layers(tensors, f"{box}.shared_fcs") or 1,
            "fc_width": size_of(tensors, f"{box}.fc_cls.weight", 1024, axis=1),
            "class_boxes": size_of(tensors, f"{box}.fc_reg.weight", 4) != 4
            or (classes == 1 and not roi.get("bbox_head.reg_class_agnostic", False)),
            "box_loss": "giou" if "IoU" in roi.get("bbox_head.loss_bbox.type", "GIoU" * (stages > 1)) else "l1",
            "delta_stds": [
                roi.get(f"bbox_head.{stage}.bbox_coder.target_stds", MMDET_CASCADE_STDS[stage])
                for stage in range(stages)
            ],
            "masks": has_masks,
            "mask_stride": fields["min_stride"],
            "mask_convs": count_layers(tensors, f"{mask}.convs") if has_masks else 4,
            "mask_heads": stages,
            **detector.read_selection(model["test_cfg.rcnn"], nms_iou=0.5),
        }

    def rules(self, config: "RCNNConfig") -> dict[str, str]:
        rules = super().rules(config) | {
            "head.rpn.conv.0.0": "rpn_head.rpn_conv",
            "head.rpn.cls_logits": "rpn_head.rpn_cls",
            "head.rpn.bbox_pred": "rpn_head.rpn_reg",
        }
        box = {"classes": "fc_cls", "boxes": "fc_reg"}
        box |= {f"fcs.{layer}.0": f"shared_fcs.{layer}" for layer in range(config.box_fcs)}
        for layer in range(config.box_convs):
            box[f"convs.{layer}.0"] = f"shared_convs.{layer}.conv"
            box[f"convs.{layer}.1"] = f"shared_convs.{layer}.{_NORM_NAMES[config.box_norm]}"
        mask = {"upsample": "upsample", "logits": "conv_logits"}
        mask |= {f"convs.{layer}.0": f"convs.{layer}.conv" for layer in range(config.mask_convs)}
        for stage in range(config.stages):
            for ours, theirs, layers in (("stages", "bbox_head", box), ("mask_heads", "mask_head", mask)):
                module = _module(theirs, stage, config.stages)
                rules |= {f"head.{ours}.{stage}.{own}": f"{module}.{name}" for own, name in layers.items()}
        return rules

    def describe(self, config: "RCNNConfig") -> dict[str, Any]:
        pyramid = super().describe(config)
        require_fields(config, iou_scores=False, vote_iou=None)
        rpn = {
            "type": "RPNHead",
            "num_classes": 1,
            "num_convs": 1,
            "in_channels": config.width,
            "feat_channels": config.width,
            "anchor_generator": detector.describe_anchors(config, config.anchor_scales, config.anchor_ratios),
            "bbox_coder": detector.describe_coder([1.0] * 4),
            "loss_cls": {"type": Free("CrossEntropyLoss"), "use_sigmoid": True},
        }
        boxes = [_describe_box_head(config, stage) for stage in range(config.stages)]
        roi: dict[str, Any] = {"type": "StandardRoIHead", "bbox_head": boxes[0]}
        if config.stages > 1:
            weights = Free([1, 0.5, 0.25])
            roi = {"type": "CascadeRoIHead", "num_stages": 3, "stage_loss_weights": weights, "bbox_head": boxes}
        roi |= {"bbox_roi_extractor": detector.describe_extractor(config, 7, config.roi_samples)}
        proposals = {
            "nms_pre": config.level_candidates or config.proposals,
            "max_per_img": config.proposals,
            "nms": {"type": "nms", "iou_threshold": config.proposal_nms_iou},
            "min_bbox_size": 0,
        }
        selection = detector.describe_selection(config) | {"mask_thr_binary": 0.5 if config.masks else Free()}
        kind = "CascadeRCNN" if config.stages > 1 else "MaskRCNN" if config.masks else "FasterRCNN"
        return {
            "type": OneOf(kind, *self.types),
            **pyramid,
            "rpn_head": rpn,
            "roi_head": roi | _describe_masks(config),
            "test_cfg": {"rpn": proposals, "rcnn": selection},
        }


def _module(part: str, stage: int, stages: int) -> str:
    return f"roi_head.{part}.{stage}" if stages > 1 else f"roi_head.{part}"


def _read_proposals(model: Settings) -> dict[str, Any]:
    anchors, test = model["rpn_head.anchor_generator"], model["test_cfg.rpn"]
    scales = detector.read_anchor_scales(anchors)
    return {
        "anchor_scale": scales[0] if len(scales) == 1 else scales,
        "anchor_ratios": anchors.get("ratios", (0.5, 1.0, 2.0)),
        "anchor_offset": anchors.get("center_offset", MMDET_RCNN["anchor_offset"]),
        "level_candidates": test.get("nms_pre", MMDET_RCNN["level_candidates"]),
        "proposals": test.get("max_per_img", 1000),
        "proposal_nms_iou": test.get("nms.iou_threshold", 0.7),
    }


def _describe_box_head(config: "RCNNConfig", stage: int) -> dict[str, Any]:
    norm = {"batch": BATCH_NORM, "group": {"type": "GN", "num_groups": config.box_groups}, "none": None}
    is_giou = config.box_loss == "giou"
    return {
        "type": OneOf("ConvFCBBoxHead", "Shared2FCBBoxHead", "Shared4Conv1FCBBoxHead"),
        "num_classes": config.num_classes,
        "in_channels": config.width,
        "roi_feat_size": 7,
        "num_shared_convs": config.box_convs,
        "conv_out_channels": config.width if config.box_convs else Free(),
        "norm_cfg": norm[config.box_norm] if config.box_convs else Free(),
        "num_shared_fcs": config.box_fcs,
        "fc_out_channels": config.fc_width,
        **dict.fromkeys(("num_cls_convs", "num_cls_fcs", "num_reg_convs", "num_reg_fcs"), 0),
        "reg_class_agnostic": not config.class_boxes,
        "bbox_coder": detector.describe_coder(config.delta_stds[stage]),
        "loss_cls": {"type": "CrossEntropyLoss", "use_sigmoid": False},  # other losses bring their own scoring
        "reg_decoded_bbox": Free(is_giou),
        "loss_bbox": Free({"type": "GIoULoss", "loss_weight": 10.0} if is_giou else {"type": "L1Loss"}),
    }


def _describe_masks(config: "RCNNConfig") -> dict[str, Any]:
    if not config.masks:
        return {"mask_roi_extractor": Free()}
    require_fields(config, mask_stride=config.min_stride, mask_heads=config.stages)
    head = {
        "type": "FCNMaskHead",
        "num_classes": config.num_classes,
        "in_channels": config.width,
        "roi_feat_size": 14,
        "num_convs": config.mask_convs,
        "conv_kernel_size": 3,
        "conv_out_channels": config.width,
        "upsample_cfg": {"type": "deconv", "scale_factor": 2},
    }
    extractor = detector.describe_extractor(config, 14, config.roi_samples, config.mask_cells)
    return {"mask_roi_extractor": extractor, "mask_head": head}
