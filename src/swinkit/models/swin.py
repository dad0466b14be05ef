"""Swin Transformer V1 (Liu et al. 2021) and V2 (Liu et al. 2022). Tokens stay (B, H, W, C) throughout."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinkit import ops
from swinkit.models import fusion
from swinkit.models.classifier import Classifier, drop_path_rates, make_head, run_blocks
from swinkit.models.config import SwinConfig, patch_grid
from swinkit.models.fusion import Part
from swinkit.models.layers import Attention, Block, PatchEmbed, PooledPatchEmbed, pad_to_multiple, resize_grid


class WindowAttention(Attention):
    """V1: scaled dot products in shifted windows, plus a learned bias for each offset."""

    def __init__(self, config: SwinConfig, stage: int, shifted: bool) -> None:
        super().__init__(config.widths[stage], config.heads[stage], config.qkv_bias and config.version == 1)
        size = config.window[stage]
        self.window = ops.Window(size, size // 2 if shifted else 0, config.keep_shift)
        self.relative = config.position in ("relative", "both")
        if self.relative and config.version == 1:
            self.relative_position_bias_table = nn.Parameter(torch.empty((2 * size - 1) ** 2, self.heads))
            nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        # `qkv` may be wrapped or hooked, so the padding goes through it too, and it is called once.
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
        self.pretrained_window = (config.pretrained_window or config.window)[stage]
        self.logit_scale = nn.Parameter(torch.full((self.heads, 1, 1), math.log(10)))
        self.q_bias = nn.Parameter(torch.zeros(config.widths[stage])) if config.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(config.widths[stage])) if config.qkv_bias else None
        if self.relative:
            self.cpb_mlp = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, self.heads, bias=False))

    def _project(self, x: Tensor) -> Tensor:
        qkv, bias = self.qkv(x), self._qkv_bias()
        return qkv if bias is None else qkv + bias.to(qkv.dtype)

    def _qkv_bias(self) -> Tensor | None:
        if self.q_bias is None or self.v_bias is None:
            return None
        return torch.cat((self.q_bias, torch.zeros_like(self.q_bias), self.v_bias))

    def _table(self) -> Tensor | None:
        if not self.relative:
            return None
        size, like = self.window.size, self.logit_scale
        side = torch.arange(1 - size, size, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32))
        side = side * (8 / max(self.pretrained_window - 1, 1))
        side = side.sign() * (side.abs() + 1).log2() / 3
        offsets = torch.stack(torch.meshgrid(side, side, indexing="ij"), -1).flatten(0, 1)  # ((2M - 1)², 2)
        return 16 * self.cpb_mlp(offsets.to(like.dtype)).to(side.dtype).sigmoid()

    def _scale(self) -> Tensor:
        return self.logit_scale.flatten().clamp(max=math.log(100)).exp()


class PatchMerging(nn.Module):
    """Each 2 x 2 group of tokens becomes one of twice the width."""

    def __init__(self, width: int, config: SwinConfig) -> None:
        super().__init__()
        self.post_norm = config.version == 2
        self.norm = nn.LayerNorm(2 * width if self.post_norm else 4 * width, config.norm_eps)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = pad_to_multiple(x, 2).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        x = x.permute(0, 1, 3, 4, 2, 5).flatten(3)  # (B, H/2, W/2, 4C): top left, bottom left, top right, bottom right
        if steps := fusion.fused_steps(self, x, (Part("norm", nn.LayerNorm), Part("reduction", nn.Linear))):
            return steps.norm_linear(x, fusion.norm(self.norm), fusion.linear(self.reduction), self.post_norm)
        return self.norm(self.reduction(x)) if self.post_norm else self.reduction(self.norm(x))


class Stage(nn.Module):
    def __init__(self, config: SwinConfig, index: int) -> None:
        super().__init__()
        width, v2 = config.widths[index], config.version == 2
        attention = CosineWindowAttention if v2 else WindowAttention
        rates = drop_path_rates(config.drop_path, sum(config.depths))[sum(config.depths[:index]) :]
        self.downsample = PatchMerging(width // 2, config) if index else nn.Identity()
        self.blocks = nn.ModuleList(
            Block(attention(config, index, config.shift and i % 2 == 1), width, config, rates[i], post_norm=v2)
            for i in range(config.depths[index])
        )

    def forward(self, x: Tensor, checkpointing: bool = False) -> Tensor:
        return run_blocks(self.blocks, self.downsample(x), checkpointing)


class Swin(Classifier):
    config: SwinConfig

    def __init__(self, config: SwinConfig) -> None:
        super().__init__(config)
        stages = range(len(config.depths))
        self.feature_channels = config.widths
        self.feature_strides = tuple(config.patch_size * 2**stage for stage in stages)

        self.patch_embed = (PooledPatchEmbed if config.patch_pool else PatchEmbed)(config, config.patch_norm)
        self.pos_embed = None
        if config.position in ("absolute", "both"):
            self.pos_embed = nn.Parameter(torch.empty(1, math.prod(patch_grid(config)), config.width))
            nn.init.trunc_normal_(self.pos_embed, std=0.02)
        self.stages = nn.ModuleList(Stage(config, stage) for stage in stages)
        # The last stage's output norm is `norm`, which the head needs anyway.
        self.output_norms = nn.ModuleDict(
            {str(i): nn.LayerNorm(config.widths[i], config.norm_eps) for i in stages[:-1] if i in config.output_norms}
        )
        self.norm = nn.LayerNorm(config.widths[-1], config.norm_eps)
        self.head = make_head(config.widths[-1], config.num_classes)

        self._initialise()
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
            x = x + resize_grid(self.pos_embed[0].unflatten(0, patch_grid(self.config)), (x.shape[1], x.shape[2]))
        return F.dropout(x, self.config.dropout, self.training)


def has_bias_tables(model: nn.Module) -> bool:
    return any(name.endswith("relative_position_bias_table") for name, _ in model.named_parameters())
