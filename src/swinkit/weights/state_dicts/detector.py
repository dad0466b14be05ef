"""What mmdet's detectors share: the feature pyramid, anchors, box coders, RoI extractors and NMS."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from swinkit.models import BackboneConfig
from swinkit.weights.checkpoint import State
from swinkit.weights.state_dicts.head import HeadLayout, count_layers, size_of
from swinkit.weights.state_dicts.layout import require_fields
from swinkit.weights.state_dicts.settings import Free, Settings

if TYPE_CHECKING:
    from swinkit.models.heads.detection.detector import DetectorConfig

_Few = Annotated[int, Field(ge=1, le=32)]


class DetectorLayout(HeadLayout):
    """Its methods cover the feature pyramid, and a head's layout extends each. The reader sets `pad_multiple`."""

    levels = 5  # of the published model's pyramid

    def infer_fields(self, tensors: State, model: Settings, backbone: BackboneConfig) -> dict[str, Any]:
        strides = backbone.feature_strides
        finest = strides[-min(count_layers(tensors, "neck.lateral_convs"), len(strides))]
        return {
            "width": size_of(tensors, "neck.lateral_convs.0.conv.weight", 256),
            "min_stride": finest,
            "max_stride": finest * 2 ** (model.get("neck.num_outs", self.levels, _Few) - 1),
        }

    def rules(self, config: Any) -> dict[str, str]:
        own, rules = len(backbone_strides(config)), {}
        for level in range(own):
            rules[f"neck.fpn.inner_blocks.{level}.0"] = f"neck.lateral_convs.{level}.conv"
            rules[f"neck.fpn.layer_blocks.{level}.0"] = f"neck.fpn_convs.{level}.conv"
        extra = range(own, len(level_strides(config)))
        return rules | {f"neck.extra_levels.{level - own}": f"neck.fpn_convs.{level}.conv" for level in extra}

    def describe(self, config: Any) -> dict[str, Any]:
        require_fields(config, norm=False)
        channels, own, levels = config.backbone.feature_channels, backbone_strides(config), level_strides(config)
        neck = {
            "type": "FPN",
            "in_channels": Free(list(channels)),  # a backbone may hand over only the maps that are used
            "start_level": Free(len(channels) - len(own)),
            "out_channels": config.width,
            "num_outs": len(levels),
            "add_extra_convs": Free() if levels == own else config.learns_extra_levels and "on_output",
            "upsample_cfg": {"mode": "nearest"},
        }
        return {"neck": neck}


def backbone_strides(config: "DetectorConfig") -> list[int]:
    """Of the backbone's maps that the pyramid reads."""
    return [stride for stride in config.backbone.feature_strides if stride >= config.finest_stride]


def level_strides(config: "DetectorConfig") -> list[int]:
    """Of all the pyramid's levels."""
    strides = backbone_strides(config)
    while strides[-1] < config.max_stride:
        strides.append(2 * strides[-1])
    return strides


def read_anchor_scales(anchors: Settings) -> tuple[float, ...]:
    """They are listed, or spread over an octave."""
    base, count = anchors.get("octave_base_scale", 8.0), anchors.get("scales_per_octave", 1, _Few)
    return anchors.get("scales", tuple(base * 2 ** (step / count) for step in range(count)), tuple[float, ...])


def describe_anchors(config: Any, scales: Sequence[float], ratios: Sequence[float]) -> dict[str, Any]:
    return {
        "type": "AnchorGenerator",
        "strides": level_strides(config),
        "scales": list(scales),
        "octave_base_scale": Free(),
        "scales_per_octave": Free(),
        "ratios": list(ratios),
        "center_offset": config.anchor_offset,
    }


def describe_coder(stds: Sequence[float]) -> dict[str, Any]:
    return {"type": "DeltaXYWHBBoxCoder", "target_means": [0.0] * 4, "target_stds": list(stds)}


def describe_extractor(config: "DetectorConfig", side: int, samples: int, cells: int = 14) -> dict[str, Any]:
    """The arguments are those of `pool`, which reads the levels up to stride 32."""
    strides = [stride for stride in level_strides(config) if stride <= 32]
    return {
        "type": "SingleRoIExtractor",
        "roi_layer": {"type": "RoIAlign", "output_size": side, "sampling_ratio": samples},
        "out_channels": config.width,
        "featmap_strides": strides,
        "finest_scale": cells * config.finest_stride,
    }


def read_selection(test: Settings, nms_iou: float) -> dict[str, Any]:
    """The fields that pick the last detections, from a `test_cfg`. `nms_iou` is the published value."""
    return {
        "min_score": test.get("score_thr", 0.05),
        "nms_iou": test.get("nms.iou_threshold", nms_iou),
        "max_detections": test.get("max_per_img", 100),
    }


def describe_selection(config: Any) -> dict[str, Any]:
    nms = {"type": "nms", "iou_threshold": config.nms_iou}
    return {"score_thr": config.min_score, "nms": nms, "max_per_img": config.max_detections}
