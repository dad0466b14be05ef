"""OpenMMLab's Swin."""

from dataclasses import replace
from typing import Any

from swinkit.models import SwinConfig
from swinkit.weights.checkpoint import BACKBONE, Checkpoint, State
from swinkit.weights.formats import official
from swinkit.weights.state_dicts.layout import refuse, require_fields, same
from swinkit.weights.state_dicts.settings import Free
from swinkit.weights.state_dicts.swin import SwinLayout, derived_buffers, merging_rules, with_last_output_norm

_ATTENTION = ("qkv", "proj", "relative_position_bias_table", "relative_position_index", "logit_scale")


def _reorder_merging(state: State, shape: tuple[int, int, int] = (-1, 2, 2)) -> State:
    """A patch merging's inputs, from `nn.Unfold`'s order (channel, row, column) to ours (column, row, channel)."""
    return {
        key: tensor.unflatten(-1, shape).transpose(-1, -3).flatten(-3) if ".downsample." in key else tensor
        for key, tensor in state.items()
    }


SWIN = SwinLayout(
    library="OpenMMLab",
    rules=official.SWIN.rules
    | {"patch_embed.proj": "patch_embed.projection"}
    | merging_rules("stages.{before}.downsample"),
    block="stages.{s}.blocks.{b}",
    block_rules=same("norm1", "norm2")
    | {f"attn.{name}": f"attn.w_msa.{name}" for name in _ATTENTION}
    | {"mlp.fc1": "ffn.layers.0.0", "mlp.fc2": "ffn.layers.1"},
    to_ours=_reorder_merging,
    to_theirs=lambda state: _reorder_merging(state, (2, 2, -1)),
)


def describe(config: Any) -> dict[str, Any]:
    """The `backbone` in a config."""
    if not isinstance(config, SwinConfig) or config.version != 1:
        refuse("has no backbone like this one, only Swin V1")
    require_fields(config, position=["relative", "both"], patch_pool=False, norm_eps=1e-5, shift=True)
    if len(set(config.window)) > 1:
        refuse(f"has one window for all stages, and the model's are {config.window}")
    return {
        "type": "SwinTransformer",
        "in_channels": config.in_channels,
        "embed_dims": config.width,
        "patch_size": config.patch_size,
        "strides": (config.patch_size, *[2] * (len(config.depths) - 1)),
        "depths": config.depths,
        "num_heads": config.heads,
        "window_size": config.window[0],
        "mlp_ratio": Free(
            config.mlp_ratio if config.mlp_ratio % 1 else int(config.mlp_ratio)
        ),  # mmdet takes only an int
        "qkv_bias": config.qkv_bias,
        "patch_norm": config.patch_norm,
        "use_abs_pos_embed": config.position == "both",
        "out_indices": Free(tuple(range(len(config.depths)))),
        "act_cfg": {"type": "GELU"},
        "norm_cfg": {"type": "LN"},
    }


def write(backbone: Checkpoint) -> State:
    """Of a model with no head."""
    config = backbone.config
    assert isinstance(config, SwinConfig)
    require_fields(config, position="relative")  # mmdet and mmseg each store and resize absolute ones in their own way
    require_fields(config, mlp_ratio=int(config.mlp_ratio))
    renamed = replace(backbone, state=with_last_output_norm(backbone.state, config))
    return {BACKBONE + key: t for key, t in SWIN.write(renamed, derived_buffers(config, masks=False)).items()}
