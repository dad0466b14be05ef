"""Swin Transformer V1 (Liu et al. 2021) and V2 (Liu et al. 2022). Tokens stay (B, H, W, C) throughout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from swinkit import ops
from swinkit._log import log
from swinkit._validation import Positive, Width, from_fields, require, to_tuple, validate
from swinkit.models import fusion
from swinkit.models.backbones.base import MAX_BLOCKS, StageSummary, linear_head
from swinkit.models.backbones.layers import Attention, Block, PatchEmbed, PooledPatchEmbed, pad_to_multiple, run_blocks
from swinkit.models.backbones.transformer import Epsilon, PatchSize, Transformer, TransformerConfig
from swinkit.models.fusion import Part
from swinkit.models.packing import Packable, Packer, is_plain
from swinkit.models.resampling import resize_grid

MAX_STAGES = 8

Windows = tuple[Annotated[int, Field(ge=1, le=256)], ...]


@dataclass(frozen=True, kw_only=True)
class SwinConfig(TransformerConfig):
    """The defaults are Swin-T's."""

    kind = "swin"
    google_22k_sizes = (21_841, 21_843)

    version: Literal[1, 2] = 1
    patch_size: PatchSize = 4
    width: Width = 96  # of the first stage; each later one doubles it
    depths: tuple[Positive, ...] = (2, 2, 6, 2)
    heads: tuple[Positive, ...] = (3, 6, 12, 24)
    window: Windows = (7, 7, 7, 7)
    pretrained_window: Windows | None = None  # V2 scales its offsets by this; None is `window`
    shift: bool = True
    keep_shift: bool = False  # shift even along an axis that one window covers, as detection backbones do
    position: Literal["none", "absolute", "relative", "both"] = "relative"
    patch_norm: bool = True
    patch_pool: bool = False  # embed patches by a 3 x 3 convolution and max pooling
    output_norms: tuple[int, ...] = ()  # stages whose map in `features` is normalised
    norm_eps: Epsilon = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        stages = count_stages(self.depths)
        require(sum(self.depths) <= MAX_BLOCKS, f"A model has at most {MAX_BLOCKS} blocks, not {sum(self.depths)}")
        for name in ("heads", "window", "pretrained_window"):
            value = getattr(self, name)
            require(value is None or len(value) == stages, f"{name} needs {stages} values, one a stage, not {value}")
        require(set(self.output_norms) <= set(range(stages)), f"output_norms must name stages 0 to {stages - 1}")
        for width, heads in zip(self.feature_channels, self.heads, strict=True):
            require(width % heads == 0, f"heads: {heads} does not divide a stage's width, {width}")

    def build(self) -> "Swin":
        return Swin(self)

    @property
    def feature_channels(self) -> tuple[int, ...]:
        return tuple(self.width * 2**stage for stage in range(len(self.depths)))

    @property
    def feature_strides(self) -> tuple[int, ...]:
        return tuple(self.patch_size * 2**stage for stage in range(len(self.depths)))

    @property
    def windows(self) -> tuple[int, ...]:
        return self.window

    @property
    def crop_multiple(self) -> int:
        return self.feature_strides[-1] * self.window[-1]

    def stages(self, size: tuple[int, int]) -> list[StageSummary]:
        """Padded tokens are not counted, as in the paper."""
        summaries = []
        for stage, (rows, columns) in enumerate(self.map_sizes(size)):
            width, depth, window = self.feature_channels[stage], self.depths[stage], self.window[stage]
            patch_inputs = self.in_channels * self.patch_size**2 * (9 if self.patch_pool else 1)
            inputs = 2 * width if stage else patch_inputs  # of the merging or the embedding that starts the stage
            per_token = inputs * width + depth * self.block_multiply_adds(width, window**2)
            shape, stride, cost = (width, rows, columns), self.feature_strides[stage], rows * columns * per_token
            summaries.append(StageSummary(shape, stride, depth, self.heads[stage], window, cost))
        return summaries

    def headless(self) -> Self:
        return replace(self, num_classes=0, output_norms=tuple(range(len(self.depths))))

    def for_dense_preset(self) -> Self:
        return replace(self.headless(), keep_shift=True)

    def with_fields(self, fields: Mapping[str, Any]) -> Self:
        """With fewer `depths`, the first stages keep their heads and windows. One number may stand for all stages."""
        fields = dict(fields)
        window, pretrained = fields.pop("window", None), fields.pop("pretrained_window", None)
        stages = count_stages(fields.get("depths", self.depths))
        if "heads" in fields:
            fields["heads"] = to_tuple("heads", fields["heads"], stages)
        inherited = {
            "heads": self.heads[:stages],
            "window": (self.window + self.window[-1:] * stages)[:stages],
            "pretrained_window": self.pretrained_window if window is None and stages == len(self.depths) else None,
            "output_norms": tuple(range(stages)) if self == self.headless() else self.output_norms,
        }
        config = from_fields(type(self), vars(self) | inherited | fields)
        if window is not None:
            config = replace(config, window=config._fit_windows(window, fields.get("image_size")))
        return config._with_pretrained_window(pretrained)

    def adapt(self, state: dict[str, Tensor], overrides: Mapping[str, Any]) -> Self:
        others = {name: value for name, value in overrides.items() if name not in ("window", "pretrained_window")}
        config = super().adapt(state, others)
        if "window" in overrides:
            window, size = overrides["window"], overrides.get("image_size")
            windows = self._fit_windows(window, size)
            is_own_window = size is None and not hasattr(window, "__len__") and windows[0] == max(self.window)
            if windows != self.window and not is_own_window:
                config = config._with_windows(state, windows)
        return config._with_pretrained_window(overrides.get("pretrained_window"))

    def _fit_windows(self, window: Any, size: tuple[int, int] | None) -> tuple[int, ...]:
        """Given with a size, one number for all stages is cut to each stage's map, as in the authors' classifier."""
        windows = to_tuple("window", window, len(self.depths))
        if size is None or self.keep_shift or hasattr(window, "__len__"):
            return windows
        return tuple(min(windows[0], *sides) for sides in self.map_sizes(size))

    def _with_windows(self, state: dict[str, Tensor], windows: tuple[int, ...]) -> Self:
        config = replace(self, window=windows)
        if self.version == 2:
            log.warning(f"Changed the windows from {self.window} to {windows}. V2's bias network is kept as it is.")
            return replace(config, pretrained_window=self.pretrained_window or self.window)
        for key in [key for key in state if key.endswith("relative_position_bias_table")]:
            stage = int(key.split(".")[1])
            old, new = 2 * self.window[stage] - 1, 2 * windows[stage] - 1
            state[key] = resize_grid(state[key].float().unflatten(0, (old, old)), (new, new)).flatten(0, 1)
        log.warning(f"Resized the bias tables from windows {self.window} to {windows}.")
        return config

    def _with_pretrained_window(self, window: Any) -> Self:
        """One number shrinks with each stage's own window: 12 with (16, 16, 16, 8) means (12, 12, 12, 6)."""
        if window is None:
            return self
        require(self.version == 2, "Only Swin V2 takes a `pretrained_window`")
        windows = to_tuple("pretrained_window", window, len(self.depths))
        if not hasattr(window, "__len__"):
            windows = tuple(max(1, windows[0] * own // max(self.window)) for own in self.window)
        return replace(self, pretrained_window=windows)


def count_stages(depths: Any) -> int:
    """Checked before anything else uses it, since each stage doubles the width."""
    stages = len(validate("depths", depths, tuple[int, ...]))
    require(stages > 0, "depths must name at least one stage")
    require(stages <= MAX_STAGES, f"A model has at most {MAX_STAGES} stages, not {stages}")
    return stages


class WindowAttention(Attention):
    """V1: scaled dot products in shifted windows, plus a learned bias for each offset."""

    def __init__(self, config: SwinConfig, stage: int, shifted: bool) -> None:
        width, size = config.feature_channels[stage], config.window[stage]
        super().__init__(width, config.heads[stage], config.qkv_bias and config.version == 1)
        self.window = ops.Window.square(size, size // 2 if shifted else 0, config.keep_shift)
        self.relative = config.position in ("relative", "both")
        if self.relative and config.version == 1:
            self.relative_position_bias_table = nn.Parameter(torch.empty((2 * size - 1) ** 2, self.heads))
            nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        # Pad before `qkv`, which may be wrapped or hooked, so that one call covers the padding too.
        _, height, width, _ = x.shape
        qkv = self._project(pad_to_multiple(x, self.window.size))
        x = ops.window_attention(qkv, None, self._table(), self._scale(), self.heads, self.window)
        return self.proj(x[:, :height, :width])

    def operands(self) -> tuple[ops.Linear, ops.Window, Tensor | None, Tensor | None]:
        return ops.Linear(self.qkv.weight, self._qkv_bias()), self.window, self._table(), self._scale()

    def _project(self, x: Tensor) -> Tensor:
        return self.qkv(x)

    def _qkv_bias(self) -> Tensor | None:
        return self.qkv.bias

    def _table(self) -> Tensor | None:
        return self.relative_position_bias_table if self.relative else None

    def _scale(self) -> Tensor | None:
        return None


class CosineWindowAttention(WindowAttention):
    """V2: scaled cosines, no key bias, and a small network in place of the bias table."""

    def __init__(self, config: SwinConfig, stage: int, shifted: bool) -> None:
        super().__init__(config, stage, shifted)
        width = config.feature_channels[stage]
        self.pretrained_window = (config.pretrained_window or config.window)[stage]
        self.logit_scale = nn.Parameter(torch.full((self.heads, 1, 1), math.log(10)))
        self.q_bias = nn.Parameter(torch.zeros(width)) if config.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(width)) if config.qkv_bias else None
        if self.relative:
            self.cpb_mlp = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, self.heads, bias=False))

    def _project(self, x: Tensor) -> Tensor:
        qkv, bias = self.qkv(x), self._qkv_bias()
        return qkv if bias is None else qkv + bias.to(qkv.dtype)

    def _qkv_bias(self) -> Tensor | None:
        if self.q_bias is None or self.v_bias is None:
            return None
        return bias_without_keys(self.q_bias, self.v_bias)

    def _table(self) -> Tensor | None:
        if not self.relative:
            return None
        like = self.logit_scale
        exact = torch.promote_types(like.dtype, torch.float32)
        offsets = log_offsets(self.window.size, self.pretrained_window, like.device, exact).flatten(0, 1)
        return 16 * self.cpb_mlp(offsets.to(like.dtype)).to(exact).sigmoid()

    def _scale(self) -> Tensor:
        return cosine_scale(self.logit_scale)


def cosine_scale(logit_scale: Tensor) -> Tensor:
    """V2's factor on each head's cosines, which is at most 100."""
    return logit_scale.flatten().clamp(max=math.log(100)).exp()


def bias_without_keys(query: Tensor, value: Tensor) -> Tensor:
    """The bias of V2's qkv layer."""
    return torch.cat((query, torch.zeros_like(query), value))


def log_offsets(
    size: int, pretrained: int, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """V2's log-spaced coordinates of each offset within a window of M: (2M - 1, 2M - 1, 2)."""
    side = torch.arange(1.0 - size, size, device=device, dtype=dtype) * (8 / max(pretrained - 1, 1))
    side = side.sign() * (side.abs() + 1).log2() / 3
    return torch.stack(torch.meshgrid(side, side, indexing="ij"), -1)


class PatchMerging(Packable):
    """Each 2 x 2 group of tokens becomes one of twice the width."""

    parts = (Part("norm", nn.LayerNorm), Part("reduction", nn.Linear))

    def __init__(self, width: int, config: SwinConfig) -> None:
        super().__init__()
        self.post_norm = config.version == 2
        self.norm = nn.LayerNorm(2 * width if self.post_norm else 4 * width, config.norm_eps)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = gather_patches(x)
        if steps := fusion.fused_steps(self, x, self.parts):
            return steps.norm_linear(x, fusion.norm(self.norm), fusion.linear(self.reduction), self.post_norm)
        return self.norm(self.reduction(x)) if self.post_norm else self.reduction(self.norm(x))

    def packed(self, packer: Packer) -> nn.Module | None:
        if not is_plain(self, PatchMerging, self.parts):
            return None
        return packer.patch_merging(fusion.norm(self.norm), fusion.linear(self.reduction), self.post_norm)


def gather_patches(x: Tensor) -> Tensor:
    """(B, H, W, C) to (B, H/2, W/2, 4C): top left, bottom left, top right, bottom right."""
    x = pad_to_multiple(x, 2).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    return x.permute(0, 1, 3, 4, 2, 5).flatten(3)


class Stage(nn.Module):
    def __init__(self, config: SwinConfig, index: int) -> None:
        super().__init__()
        width, v2 = config.feature_channels[index], config.version == 2
        attention = CosineWindowAttention if v2 else WindowAttention
        self.downsample = PatchMerging(width // 2, config) if index else nn.Identity()
        self.blocks = nn.ModuleList(
            Block(attention(config, index, config.shift and i % 2 == 1), width, config, post_norm=v2)
            for i in range(config.depths[index])
        )

    def forward(self, x: Tensor, checkpointing: bool = False) -> Tensor:
        return run_blocks(self.blocks, self.downsample(x), checkpointing)


class Swin(Transformer):
    config: SwinConfig

    def __init__(self, config: SwinConfig) -> None:
        super().__init__(config)
        stages, widths = range(len(config.depths)), config.feature_channels
        self.patch_embed = (PooledPatchEmbed if config.patch_pool else PatchEmbed)(config, config.patch_norm)
        self.pos_embed = None
        if config.position in ("absolute", "both"):
            self.pos_embed = nn.Parameter(torch.empty(1, math.prod(config.patch_grid), config.width))
            nn.init.trunc_normal_(self.pos_embed, std=0.02)
        self.stages = nn.ModuleList(Stage(config, stage) for stage in stages)
        # The last stage's output norm is `norm`, which the head needs anyway.
        self.output_norms = nn.ModuleDict(
            {str(i): nn.LayerNorm(widths[i], config.norm_eps) for i in stages[:-1] if i in config.output_norms}
        )
        self.norm = nn.LayerNorm(widths[-1], config.norm_eps)
        self.head = linear_head(widths[-1], config.num_classes)

        self.init_weights()
        self.set_drop_path(config.drop_path)
        for module in self.modules():
            if isinstance(module, Block) and module.post_norm:  # V2 starts each block as the identity
                nn.init.zeros_(module.norm1.weight)
                nn.init.zeros_(module.norm2.weight)

    def features(self, x: Tensor) -> list[Tensor]:
        x, maps = self._tokens(x), []
        for index, stage in enumerate(self.stages):
            x = out = stage(x, self.checkpointing)
            if index in self.config.output_norms:
                out = (self.norm if index == len(self.stages) - 1 else self.output_norms[str(index)])(x)
            maps.append(out.permute(0, 3, 1, 2))
        return maps

    def embed(self, x: Tensor) -> Tensor:
        x = self._tokens(x)
        for stage in self.stages:
            x = stage(x, self.checkpointing)
        return self.norm(x).mean((1, 2))

    def _tokens(self, x: Tensor) -> Tensor:
        x = self.patch_embed(x)
        if self.pos_embed is not None:
            x = x + self.config.resize_positions(self.pos_embed[0], (x.shape[1], x.shape[2]))
        return F.dropout(x, self.config.dropout, self.training)

    def stage_blocks(self) -> list[Sequence[nn.Module]]:
        return [list(blocks) for blocks in self.transformer_blocks()]

    def feature_only_layers(self) -> list[str]:
        return [f"output_norms.{stage}" for stage in self.output_norms]

    def bias_tables(self) -> list[nn.Parameter]:
        return [table for name, table in self.named_parameters() if name.endswith("relative_position_bias_table")]

    def transformer_blocks(self) -> list[nn.ModuleList]:
        return [cast(Stage, stage).blocks for stage in self.stages]

    def grad_cam_layer(self) -> nn.Module:
        return self.norm

    def grad_cam_patches(self, output: Tensor) -> Tensor:
        return output.flatten(1, 2)
