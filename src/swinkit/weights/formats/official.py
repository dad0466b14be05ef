"""The authors' repositories: Swin V1 and V2, their detection backbone, DeiT and DINOv2.

timm before 0.9 had these names.
"""

from dataclasses import replace

from swinkit.models import SwinConfig, ViTConfig
from swinkit.weights.checkpoint import Checkpoint
from swinkit.weights.formats import timm
from swinkit.weights.formats.base import Converted, Format, require_multiple, single_window
from swinkit.weights.state_dicts.dinov2 import DINOV2_BLOCK, DINOV2_RULES, Dinov2Layout
from swinkit.weights.state_dicts.layout import refuse, require_fields, same
from swinkit.weights.state_dicts.swin import SWIN_BLOCK, SWIN_RULES, SwinLayout, derived_buffers, merging_rules

SWIN = SwinLayout(
    library="official",
    rules=SWIN_RULES
    | {"pos_embed": "absolute_pos_embed", "output_norms.{s}": "norm{s}"}
    | merging_rules("layers.{before}.downsample"),
    block="layers.{s}.blocks.{b}",
    # Their SimMIM files have an older name for V2's bias network.
    block_rules=SWIN_BLOCK | {f"attn.cpb_mlp.{n}": f"attn.cpb_mlp.{n}|attn.rpe_mlp.{n}" for n in (0, 2)},
)
_DINOV2 = Dinov2Layout(
    library="official",
    rules=DINOV2_RULES | same("mask_token", "register_tokens"),
    block="blocks.{b}",
    block_rules=DINOV2_BLOCK,
)


def _write_swin(checkpoint: Checkpoint, config: SwinConfig) -> Converted:
    require_fields(config, position=["relative", "both"], keep_shift=False)
    arguments = timm.swin_arguments(config) | {"ape": config.position == "both", "patch_norm": config.patch_norm}
    arguments["window_size"] = single_window(config)
    for stage, (sides, window) in enumerate(zip(config.map_sizes(config.image_size), config.window, strict=True), 1):
        if any(side % window for side in sides) or min(sides) == window < max(sides):
            refuse(f"needs whole windows, and shifts both axes or neither: stage {stage} is {sides}, by {window}")
    require_multiple(config, config.feature_strides[-1])
    name = "swin_transformer_v2.SwinTransformerV2" if config.version == 2 else "swin_transformer.SwinTransformer"
    return Converted(SWIN.write(checkpoint, derived_buffers(config, masks=True)), f"models.{name}", arguments)


def _write_deit(checkpoint: Checkpoint, config: ViTConfig) -> Converted:
    """DeiT's classes extend timm's, so its files are also read as timm's."""
    name = "DistilledVisionTransformer" if config.distilled else "VisionTransformer"
    return replace(timm.write_vit(checkpoint, config), constructor=f"models.{name}", records={})


FORMAT = Format(layouts=[SWIN, _DINOV2], writers={"swin": _write_swin, "vit": _write_deit}, file_key="model")
