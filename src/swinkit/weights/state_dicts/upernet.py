"""UperNet's state dicts. transformers took its names from mmseg, and changed two of them."""

from dataclasses import dataclass
from typing import Any

from swinkit._log import log
from swinkit.models import BackboneConfig
from swinkit.models.heads.upernet import UperNetConfig
from swinkit.weights.checkpoint import State
from swinkit.weights.state_dicts.head import HeadLayout, size_of
from swinkit.weights.state_dicts.layout import require_fields
from swinkit.weights.state_dicts.settings import BATCH_NORM, Free, OneOf, Settings

_CONV_BLOCKS = {
    "head.pools.{i}": "decode_head.psp_modules.{i}.1",
    "head.fuse_pools": "decode_head.bottleneck",
    "head.laterals.{i}": "decode_head.lateral_convs.{i}",
    "head.levels.{i}": "decode_head.fpn_convs.{i}",
    "head.fuse_levels": "decode_head.fpn_bottleneck",
    "auxiliary_head.block": "auxiliary_head.convs.0",
}
_AUXILIARY = "auxiliary_head."


@dataclass(frozen=True)
class UperNetLayout(HeadLayout):
    heads = ("upernet",)
    types = ("EncoderDecoder",)
    marker = "decode_head.fpn_bottleneck."

    norm: str = "bn"  # the library's name for a block's batch norm
    classifier: str = "conv_seg"  # and for a head's last layer

    def infer_fields(self, tensors: State, model: Settings, backbone: BackboneConfig) -> dict[str, Any]:
        return {
            "num_classes": size_of(tensors, f"decode_head.{self.classifier}.weight", 1),
            "width": size_of(tensors, "decode_head.fpn_bottleneck.conv.weight", 512),
            "pool_sizes": model.get("decode_head.pool_scales", UperNetConfig.pool_sizes),
            "auxiliary_width": self._auxiliary_width(tensors, backbone),
            "resize_twice": True,
        }

    def rules(self, config: UperNetConfig) -> dict[str, str]:
        rules = {f"{ours}.conv": f"{theirs}.conv" for ours, theirs in _CONV_BLOCKS.items()}
        rules |= {f"{ours}.norm": f"{theirs}.{self.norm}" for ours, theirs in _CONV_BLOCKS.items()}
        rules["head.classifier"] = f"decode_head.{self.classifier}"
        rules["auxiliary_head.classifier"] = f"auxiliary_head.{self.classifier}"
        indices = range(len(config.pool_sizes) + len(config.backbone.feature_channels))
        return {ours.format(i=i): theirs.format(i=i) for i in indices for ours, theirs in rules.items()}

    def describe(self, config: UperNetConfig) -> dict[str, Any]:
        require_fields(config, norm="batch")
        channels = config.backbone.feature_channels
        head = {
            "type": "UPerHead",
            "in_channels": list(channels),
            "in_index": list(range(len(channels))),
            "channels": config.width,
            "pool_scales": config.pool_sizes,
            "num_classes": config.num_classes,
            "out_channels": OneOf(None, config.num_classes),
            "threshold": Free(),  # for one output only
            "dropout_ratio": Free(config.dropout),
            "norm_cfg": BATCH_NORM,
            "act_cfg": {"type": "ReLU"},
            "align_corners": False,
        }
        level = _auxiliary_level(config.backbone)
        auxiliary = {"type": "FCNHead", "in_channels": channels[level], "in_index": level, "num_convs": 1}
        auxiliary |= {"channels": config.auxiliary_width, "concat_input": False, "num_classes": config.num_classes}
        return {
            "type": "EncoderDecoder",
            "decode_head": head,
            "auxiliary_head": Free(auxiliary | {"norm_cfg": {"type": "BN"}} if config.auxiliary_width else None),
            "test_cfg": {"mode": "whole", "crop_size": Free(), "stride": Free()},
        }

    def read(self, tensors: State, config: Any) -> State:
        if not config.auxiliary_width and any(key.startswith(_AUXILIARY) for key in tensors):
            log.warning("Left the auxiliary head, which is not one block on the third map. Only training uses it.")
            tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(_AUXILIARY)}
        return super().read(tensors, config)

    def _auxiliary_width(self, tensors: State, backbone: BackboneConfig) -> int:
        """0 unless the auxiliary head is like ours."""
        block = _CONV_BLOCKS["auxiliary_head.block"]
        modules = {key.rpartition(".")[0] for key in tensors if key.startswith(_AUXILIARY)}
        if modules != {f"{block}.conv", f"{block}.{self.norm}", _AUXILIARY + self.classifier}:
            return 0
        width, channels = (size_of(tensors, f"{block}.conv.weight", 0, axis) for axis in (0, 1))
        return width if channels == backbone.feature_channels[_auxiliary_level(backbone)] else 0


def _auxiliary_level(backbone: BackboneConfig) -> int:
    return min(2, len(backbone.feature_channels) - 1)
