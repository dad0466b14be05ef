"""Swin's state dicts: the names that most libraries share, the config that the shapes imply, and derived buffers."""

import re
from typing import Any

import torch
from torch import Tensor

from swinkit._validation import from_fields, to_tuple
from swinkit.models import SwinConfig
from swinkit.models.backbones.base import map_sizes
from swinkit.models.backbones.swin import MAX_STAGES, count_stages, log_offsets
from swinkit.ops import Window
from swinkit.ops.reference import relative_bias, shift_mask
from swinkit.weights.checkpoint import State, Unusable
from swinkit.weights.state_dicts.layout import BLOCK, Layout, same
from swinkit.weights.state_dicts.source import MissingTensor, Renamed, exact_sqrt, vote

_BUFFERS = ("attn.relative_position_index", "attn.relative_coords_table", "attn_mask")
_V2 = ("attn.logit_scale", "attn.q_bias", "attn.v_bias", "attn.cpb_mlp.0", "attn.cpb_mlp.2")

SWIN_RULES = same("patch_embed.proj", "patch_embed.norm", "norm", "head")
SWIN_BLOCK = BLOCK | same("attn.relative_position_bias_table", *_V2, *_BUFFERS)


def merging_rules(*spellings: str) -> dict[str, str]:
    """The rules for a patch merging that a library spells in these ways."""
    return {
        f"stages.{{s}}.downsample.{layer}": "|".join(f"{theirs}.{layer}" for theirs in spellings)
        for layer in ("norm", "reduction")
    }


class SwinLayout(Layout):
    our_block = "stages.{s}.blocks.{b}"
    max_stages = MAX_STAGES
    buffers = _BUFFERS

    def infer_config(self, renamed: Renamed) -> SwinConfig:
        state, metadata = renamed.state, renamed.source.metadata
        fields = _fields_from_shapes(renamed) | self.implied_fields | metadata.fields
        stages = count_stages(fields["depths"])
        if not fields["patch_norm"]:
            renamed.assumptions.append("that it was made with no norm after the patch embedding")
        if normed := self.normalised_stages(state, stages):
            fields["output_norms"] = sorted(stage for stage in normed if stage < stages)
            if "keep_shift" not in fields and renamed.source.overrides.keep_shift is None:
                renamed.assumptions.append("a backbone that shifts even where one window covers the map (keep_shift)")
            fields.setdefault("keep_shift", True)
        if "window" not in fields:
            fields |= _v2_windows(renamed, fields)
        if "pos_embed" in state and state["pos_embed"].ndim == 4:  # detection backbones keep them as an NCHW map
            fields["image_size"] = [side * fields["patch_size"] for side in state["pos_embed"].shape[2:]]
            state["pos_embed"] = state["pos_embed"].flatten(2).mT
        elif "pos_embed" in state and "image_size" not in metadata.fields:
            fields["image_size"] = renamed.size_from_positions(fields["patch_size"], prefix=0)
        if "image_size" not in fields:
            fields["image_size"] = (_image_side(fields, renamed.buffers),) * 2
        config = from_fields(SwinConfig, fields)
        _find_final_norm(renamed, config)
        return config

    def normalised_stages(self, state: State, stages: int) -> set[int]:
        """A detection backbone has a norm on each stage's output."""
        return {int(key.split(".")[1]) for key in state if key.startswith("output_norms.")}


class _OurLayout(SwinLayout):
    def normalised_stages(self, state: State, stages: int) -> set[int]:
        """The last stage's output norm is `norm`, which every model has."""
        found = super().normalised_stages(state, stages)
        return found and found | {stages - 1}


OUR_SWIN = _OurLayout(
    library="swinkit",
    rules=SWIN_RULES | same("pos_embed", "output_norms.{s}") | merging_rules("stages.{s}.downsample"),
    block=SwinLayout.our_block,
    block_rules=SWIN_BLOCK,
)


def _fields_from_shapes(renamed: Renamed) -> dict[str, Any]:
    """All but the image size and, for a V2 file without buffers, the windows."""
    state, buffers = renamed.state, renamed.buffers
    stages = range(renamed.count(r"stages\.(\d+)\."))
    v2 = any(re.search(r"logit_scale|cpb_mlp", key) for key in state)
    fields = renamed.transformer_fields(r"stages\.0\.")
    fields["version"] = 2 if v2 else 1
    fields["depths"] = tuple(max(1, renamed.count(rf"stages\.{stage}\.blocks\.(\d+)\.")) for stage in stages)
    fields["position"] = "both" if "pos_embed" in state else "relative"
    fields["patch_norm"] = any(key.startswith("patch_embed.norm.") for key in state)

    heads, windows, pretrained = [], [], []
    for stage in stages:
        attn, width = rf"stages\.{stage}\.blocks\.\d+\.attn\.", fields["width"] * 2**stage
        if v2:
            heads.append(vote(state, attn + r"(logit_scale|cpb_mlp\.2\.weight)", divides=width))
            windows.append(vote(buffers, attn + "relative_coords_table", lambda table: _window(table.numel() // 2)))
            pretrained.append(vote(buffers, attn + "relative_coords_table", _pretrained_window))
        else:
            table = attn + "relative_position_bias_table"
            heads.append(vote(state, table, lambda table: table.shape[-1], divides=width))
            windows.append(vote(state, table, lambda table: _window(len(table))))
        if not heads[-1] or not (v2 or windows[-1]):
            needed = "logit_scale" if v2 else "relative_position_bias_table"
            raise MissingTensor(f"stages.{stage}.blocks.0.attn.{needed}")
    fields["heads"] = tuple(heads)
    if all(windows):
        fields["window"] = tuple(windows)
        if v2 and pretrained != windows and all(pretrained):
            fields["pretrained_window"] = tuple(pretrained)
    return fields


def _window(offsets: int) -> int | None:
    """A window of M has (2M - 1)² offsets."""
    side = exact_sqrt(offsets)
    return (side + 1) // 2 if side and side % 2 else None


def _pretrained_window(coords: Tensor) -> int | None:
    """The largest coordinate is log8(1 + 8 (M - 1) / (P - 1)), for window M and pretraining window P."""
    window = _window(coords.numel() // 2)
    if not window or not 0.01 < (largest := float(coords.max())) < 8:
        return None
    return round(8 * (window - 1) / (8**largest - 1)) + 1


def _v2_windows(renamed: Renamed, fields: dict[str, Any]) -> dict[str, Any]:
    """V2's weights fit any window. With no buffers, the metadata or the user must give it, or else it is guessed."""
    stated, overrides, stages = renamed.source.metadata.window, renamed.source.overrides, len(fields["depths"])
    windows = to_tuple("window", stated or (8 if overrides.window is None else overrides.window), stages)
    usual = {12: 192, 24: 384}.get(windows[0], 256)
    size = fields["image_size"] if stated else (overrides.window and overrides.size) or (usual, usual)
    if len(set(windows)) == 1 and not fields.get("keep_shift"):  # the libraries cut it to each stage's map
        maps = map_sizes(size, [fields["patch_size"] * 2**stage for stage in range(stages)])
        if any(min(sides) < windows[0] and sides[0] != sides[1] for sides in maps):
            raise Unusable(f"at its size, {size}, some of its windows are not square.")
        windows = tuple(min(windows[0], *sides) for sides in maps)
    found = {"window": windows, "image_size": size}
    if pretrained := fields.get("pretrained_window"):  # the libraries write 0 for a stage that kept its window
        found["pretrained_window"] = [old or new for old, new in zip(pretrained, windows, strict=False)]
    if not stated:
        also = "" if overrides.pretrained_window else ", and pretrained with them"
        renamed.assumptions.append(f"that it was made with windows {windows}{also} (window, pretrained_window)")
    return found


def _image_side(fields: dict[str, Any], buffers: State) -> int:
    """By the stored shift masks, or else the side at which the last map is one window."""
    mask = buffers.get("stages.0.blocks.1.attn_mask")
    if mask is not None and mask.ndim == 3 and (windows_across := exact_sqrt(len(mask))):
        return windows_across * fields["window"][0] * fields["patch_size"]
    return fields["window"][-1] * fields["patch_size"] * 2 ** (len(fields["depths"]) - 1)


def _find_final_norm(renamed: Renamed, config: SwinConfig) -> None:
    """Our `norm` is the last stage's output norm. A backbone with neither gets one with plain weights."""
    state, last = renamed.state, f"output_norms.{len(config.depths) - 1}"
    for kind in ("weight", "bias"):
        if f"{last}.{kind}" in state:  # it replaces the unused `norm` that transformers keeps too
            state[f"norm.{kind}"] = state.pop(f"{last}.{kind}")
            renamed.original_keys[f"norm.{kind}"] = renamed.original_keys[f"{last}.{kind}"]
    if not config.num_classes and not any(key.startswith("norm.") for key in state):
        width = config.feature_channels[-1]
        state |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
        renamed.assumptions.append("a plain norm before pooling, since it has none (features() is not affected)")


def with_last_output_norm(state: State, config: SwinConfig) -> State:
    """With `norm` under the name that a detection backbone's rules know it by."""
    last = f"output_norms.{len(config.depths) - 1}"
    return {last + key.removeprefix("norm") if key.startswith("norm.") else key: t for key, t in state.items()}


def derived_buffers(config: SwinConfig, masks: bool) -> State:
    """What the authors' classes need in a file that they load strictly. torchvision's need all but the masks."""
    buffers: State = {}
    for stage, ((rows, columns), size) in enumerate(
        zip(config.map_sizes(config.image_size), config.window, strict=True)
    ):
        index = relative_bias(torch.arange((2 * size - 1) ** 2)[:, None], Window.square(size))[0]
        shared = {"attn.relative_position_index": index}
        if config.version == 2:
            shared["attn.relative_coords_table"] = log_offsets(
                size, (config.pretrained_window or config.window)[stage]
            )[None]
        shifted = dict(shared)
        if masks and min(rows, columns) > size:
            shifted["attn_mask"] = shift_mask(rows, columns, Window.square(size, size // 2, True), index.device)
        for block in range(config.depths[stage]):
            buffers |= {f"stages.{stage}.blocks.{block}.{k}": v for k, v in (shifted if block % 2 else shared).items()}
    return buffers
