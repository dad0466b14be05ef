"""Sparse R-CNN in mmdet."""

from typing import TYPE_CHECKING, Any

from swinkit.models import BackboneConfig
from swinkit.weights.checkpoint import State
from swinkit.weights.state_dicts import detector
from swinkit.weights.state_dicts.head import count_layers, size_of
from swinkit.weights.state_dicts.layout import require_fields
from swinkit.weights.state_dicts.settings import Free, Settings

if TYPE_CHECKING:
    from swinkit.models.heads.sparse_rcnn import SparseRCNNConfig

_STAGES = "roi_head.bbox_head"
_STAGE_RULES = {
    "attention.qkv.weight": "attention.attn.in_proj_weight",
    "attention.qkv.bias": "attention.attn.in_proj_bias",
    "attention.proj": "attention.attn.out_proj",
    "attention_norm": "attention_norm",
    "dynamic.kernels": "instance_interactive_conv.dynamic_layer",
    "dynamic.inner_norm": "instance_interactive_conv.norm_in",
    "dynamic.outer_norm": "instance_interactive_conv.norm_out",
    "dynamic.summary": "instance_interactive_conv.fc_layer",
    "dynamic.summary_norm": "instance_interactive_conv.fc_norm",
    "dynamic_norm": "instance_interactive_conv_norm",
    "mlp.0": "ffn.layers.0.0",
    "mlp.2": "ffn.layers.1",
    "mlp_norm": "ffn_norm",
    "classes": "fc_cls",
    "boxes": "fc_reg",
}
_MODULES_A_LAYER = 3  # mmdet numbers a hidden layer's linear layer, norm and ReLU in one list


class SparseRCNNLayout(detector.DetectorLayout):
    heads = ("sparse-rcnn",)
    types = ("SparseRCNN",)
    marker = "rpn_head.init_proposal_bboxes."
    levels = 4

    def infer_fields(self, tensors: State, model: Settings, backbone: BackboneConfig) -> dict[str, Any]:
        first, proposals = f"{_STAGES}.0", size_of(tensors, "rpn_head.init_proposal_bboxes.weight", 100)
        return super().infer_fields(tensors, model, backbone) | {
            "num_classes": size_of(tensors, f"{first}.fc_cls.weight", 1),
            "proposals": proposals,
            "stages": max(count_layers(tensors, _STAGES), 1),
            "attention_heads": model.get(f"{first}.num_heads", 8),
            "dynamic_width": size_of(tensors, f"{first}.instance_interactive_conv.norm_in.weight", 64),
            "mlp_width": size_of(tensors, f"{first}.ffn.layers.0.0.weight", 2048),
            "class_layers": -(-count_layers(tensors, f"{first}.cls_fcs") // _MODULES_A_LAYER),
            "box_layers": -(-count_layers(tensors, f"{first}.reg_fcs") // _MODULES_A_LAYER),
            "clip_boxes": False,
            "min_score": 0.0,
            "max_detections": model.get("test_cfg.rcnn.max_per_img", proposals),
        }

    def rules(self, config: "SparseRCNNConfig") -> dict[str, str]:
        in_stage = dict(_STAGE_RULES)
        for ours, theirs in (("class_layers", "cls_fcs"), ("box_layers", "reg_fcs")):
            for layer in range(getattr(config, ours)):
                in_stage |= {f"{ours}.{layer}.{part}": f"{theirs}.{_MODULES_A_LAYER * layer + part}" for part in (0, 1)}
        return super().rules(config) | {
            "head.proposal_boxes": "rpn_head.init_proposal_bboxes.weight",
            "head.proposal_vectors": "rpn_head.init_proposal_features.weight",
            **{
                f"head.stages.{stage}.{ours}": f"{_STAGES}.{stage}.{theirs}"
                for stage in range(config.stages)
                for ours, theirs in in_stage.items()
            },
        }

    def describe(self, config: "SparseRCNNConfig") -> dict[str, Any]:
        pyramid = super().describe(config)
        require_fields(config, duplicate_penalty=0)
        stages, width = config.stages, config.width
        extractor = detector.describe_extractor(config, 7, 2) | {"featmap_strides": detector.level_strides(config)}
        return {
            "type": "SparseRCNN",
            **pyramid,
            "rpn_head": {
                "type": "EmbeddingRPNHead",
                "num_proposals": config.proposals,
                "proposal_feature_channel": width,
            },
            "roi_head": {
                "type": "SparseRoIHead",
                "num_stages": stages,
                "stage_loss_weights": Free([1] * stages),
                "proposal_feature_channel": width,
                "bbox_roi_extractor": extractor,
                "bbox_head": [_describe_stage(config)] * stages,
            },
            "test_cfg": {
                "rpn": None,
                "rcnn": {"max_per_img": min(config.max_detections, config.proposals * config.num_classes)},
            },
        }


def _describe_stage(config: "SparseRCNNConfig") -> dict[str, Any]:
    return {
        "type": "DIIHead",
        "num_classes": config.num_classes,
        "in_channels": config.width,
        "num_heads": config.attention_heads,
        "dynamic_conv_cfg": {
            "type": "DynamicConv",
            "in_channels": config.width,
            "feat_channels": config.dynamic_width,
            "out_channels": config.width,
            "input_feat_shape": 7,
            "with_proj": Free(),
            "act_cfg": {"type": "ReLU"},
            "norm_cfg": {"type": "LN"},
        },
        "num_ffn_fcs": 2,
        "feedforward_channels": config.mlp_width,
        "ffn_act_cfg": {"type": "ReLU"},
        "num_cls_fcs": config.class_layers,
        "num_reg_fcs": config.box_layers,
        "bbox_coder": detector.describe_coder([0.5, 0.5, 1.0, 1.0]) | {"clip_border": False},
        "loss_cls": {"type": Free("FocalLoss"), "use_sigmoid": True, "loss_weight": Free(2.0)},
        "loss_bbox": Free({"type": "L1Loss", "loss_weight": 5.0}),
    }
