"""mmdet and mmseg: the Swin backbone of any model, and a whole UperNet. They are read, and not written."""

from swinkit.weights.checkpoint import State
from swinkit.weights.formats import official
from swinkit.weights.formats.base import Format
from swinkit.weights.state_dicts.layout import same
from swinkit.weights.state_dicts.swin import SwinLayout, merging_rules
from swinkit.weights.state_dicts.upernet import UperNetLayout

_ATTENTION = ("qkv", "proj", "relative_position_bias_table", "relative_position_index", "logit_scale")


def _reorder_merging(state: State) -> State:
    """A patch merging's inputs, from `nn.Unfold`'s order (channel, row, column) to ours (column, row, channel)."""
    return {
        key: tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3) if ".downsample." in key else tensor
        for key, tensor in state.items()
    }


_SWIN = SwinLayout(
    library="OpenMMLab",
    rules=official.SWIN.rules
    | {"patch_embed.proj": "patch_embed.projection"}
    | merging_rules("stages.{before}.downsample"),
    block="stages.{s}.blocks.{b}",
    block_rules=same("norm1", "norm2")
    | {f"attn.{name}": f"attn.w_msa.{name}" for name in _ATTENTION}
    | {"mlp.fc1": "ffn.layers.0.0", "mlp.fc2": "ffn.layers.1"},
    to_ours=_reorder_merging,
)

FORMAT = Format(layouts=[_SWIN], head_layouts=[UperNetLayout.spelled(norm="bn", classifier="conv_seg")])
