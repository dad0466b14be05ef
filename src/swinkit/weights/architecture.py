"""What a checkpoint's tensors, under our names, tell about its architecture.

Where many tensors tell the same thing, most of them decide. A misshapen one is then named as such, instead of making
all the others look wrong.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from swinkit.models import SwinConfig
from swinkit.weights.checkpoint import State


class Untold(Exception):
    """The tensor that would tell is missing or misshapen. The argument is its key."""


def shared_fields(state: State, first_stage: str) -> dict[str, Any]:
    stem = state.get("patch_embed.proj.weight")
    if stem is None or stem.ndim != 4 or not stem.numel():
        raise Untold("patch_embed.proj.weight")
    width = _vote(state, rf"{first_stage}blocks\.\d+\.(norm.\.\w+|attn\.proj\.bias)", len) or len(stem)
    # Half a unit keeps `int(width * ratio)` from falling short where the ratio has no exact float.
    hidden = _vote(state, rf"{first_stage}blocks\.\d+\.mlp\.fc1\.\w+", len) or 4 * width
    ratio = hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width
    return {
        "in_channels": stem.shape[1],
        "patch_size": stem.shape[2],
        "width": width,
        "mlp_ratio": ratio,
        "num_classes": _vote(state, r"head\.weight", len) or _vote(state, r"head(_dist)?\.\w+", len) or 0,
        "qkv_bias": any(re.search(r"\.attn\.(qkv|[qv])[._]bias$", key) for key in state),
    }


def vit_fields(state: State) -> dict[str, Any]:
    """All but the heads and the image size."""
    distilled = any(key.startswith(("dist_token", "head_dist.")) for key in state)
    return shared_fields(state, "") | {"depth": _count(state, r"blocks\.(\d+)\."), "distilled": distilled}


def swin_fields(state: State, buffers: State) -> dict[str, Any]:
    """All but the image size and, for V2 without its buffers, the windows."""
    stages = range(_count(state, r"stages\.(\d+)\."))
    blocks = [rf"stages\.{stage}\.blocks\.\d+\.attn\." for stage in stages]
    v2 = any(re.search(r"logit_scale|cpb_mlp", key) for key in state)
    fields = shared_fields(state, r"stages\.0\.")
    fields["version"] = 2 if v2 else 1
    fields["depths"] = tuple(max(1, _count(state, rf"stages\.{stage}\.blocks\.(\d+)\.")) for stage in stages)
    fields["position"] = "both" if "pos_embed" in state else "relative"
    fields["patch_norm"] = any(key.startswith("patch_embed.norm.") for key in state)

    heads, windows = [], []
    for stage, block in enumerate(blocks):
        width = fields["width"] * 2**stage
        if v2:
            heads.append(_vote(state, block + r"(logit_scale|cpb_mlp\.2\.weight)", len, divides=width))
            windows.append(_vote(buffers, block + "relative_coords_table", lambda table: _window(table.numel() // 2)))
        else:
            table = block + "relative_position_bias_table"
            heads.append(_vote(state, table, lambda table: table.shape[-1], divides=width))
            windows.append(_vote(state, table, lambda table: _window(len(table))))
        if not heads[-1] or not (v2 or windows[-1]):
            raise Untold(f"stages.{stage}.blocks.0.attn.{'logit_scale' if v2 else 'relative_position_bias_table'}")
    fields["heads"] = tuple(heads)
    if all(windows):
        fields["window"] = tuple(windows)
    if v2 and all(windows):
        pretrained = [_vote(buffers, block + "relative_coords_table", _pretrained_window) for block in blocks]
        if pretrained != windows and all(pretrained):
            fields["pretrained_window"] = tuple(pretrained)
    return fields


def swin_side(fields: dict[str, Any], buffers: State) -> int:
    """The side of the images that a Swin was made for: by its masks, or else the one whose last map is one window."""
    mask = buffers.get("stages.0.blocks.1.attn_mask")
    if mask is not None and mask.ndim == 3 and (side := square_root(len(mask))):
        return side * fields["window"][0] * fields["patch_size"]
    return fields["window"][-1] * fields["patch_size"] * 2 ** (len(fields["depths"]) - 1)


def map_sizes(size: tuple[int, int], patch_size: int, stages: int) -> list[tuple[int, int]]:
    """The rows and columns of tokens in each stage."""
    return [(-(-size[0] // stride), -(-size[1] // stride)) for stride in (patch_size << s for s in range(stages))]


def shifts_padded_map(config: SwinConfig) -> bool:
    """Whether, at the config's size, some shifted windows overhang their map: where the libraries differ."""
    maps = map_sizes(config.image_size, config.patch_size, len(config.depths))
    return any(
        depth > 1 and side % window and (side > window or config.keep_shift)
        for depth, window, sides in zip(config.depths, config.window, maps, strict=True)
        for side in sides
    )


def square_root(count: int) -> int | None:
    return math.isqrt(count) if count > 0 and math.isqrt(count) ** 2 == count else None


def _window(offsets: int) -> int | None:
    """A window of M has (2M - 1)² offsets."""
    side = square_root(offsets)
    return (side + 1) // 2 if side and side % 2 else None


def _pretrained_window(table: Tensor) -> int | None:
    """The largest coordinate is log8(1 + 8 (M - 1) / (P - 1)), for window M and pretraining window P."""
    window, largest = _window(table.numel() // 2), float(table.max())
    return round(8 * (window - 1) / (8**largest - 1)) + 1 if window and 0.01 < largest < 8 else None


def _count(state: State, pattern: str) -> int:
    return max((int(match[1]) + 1 for key in state if (match := re.match(pattern, key))), default=0)


def _vote(state: State, pattern: str, tell: Callable[[Tensor], int | None], divides: int = 0) -> int | None:
    told = (tell(tensor) for key, tensor in state.items() if re.fullmatch(pattern, key) and tensor.ndim)
    votes = Counter(value for value in told if value and divides % value == 0)
    return votes.most_common(1)[0][0] if votes else None
