"""Vision Transformer (Dosovitskiy et al. 2021) and DeiT's distilled form (Touvron et al. 2021)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinkit._validation import Positive, Width, require
from swinkit.models.backbones.base import MAX_BLOCKS, StageSummary, linear_head
from swinkit.models.backbones.layers import Attention, Block, PatchEmbed, run_blocks
from swinkit.models.backbones.transformer import Epsilon, PatchSize, Transformer, TransformerConfig
from swinkit.models.resampling import resize_grid


@dataclass(frozen=True, kw_only=True)
class ViTConfig(TransformerConfig):
    """The defaults are ViT-B/16's."""

    kind = "vit"
    is_hierarchical = False
    prefers_training_size = True  # its positions were learnt for one grid

    patch_size: PatchSize = 16
    width: Width = 768
    depth: Positive = 12
    heads: Positive = 12
    distilled: bool = False  # DeiT's second token and head
    position: Literal["none", "absolute"] = "absolute"
    antialias: bool = True  # when positions are resized: timm does, transformers does not
    norm_eps: Epsilon = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.depth <= MAX_BLOCKS, f"A model has at most {MAX_BLOCKS} blocks, not {self.depth}")
        require(self.width % self.heads == 0, f"heads: {self.heads} does not divide the width, {self.width}")

    def build(self) -> "ViT":
        return ViT(self)

    @property
    def feature_channels(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def feature_strides(self) -> tuple[int, ...]:
        return (self.patch_size,)

    @property
    def class_tokens(self) -> int:
        return 2 if self.distilled else 1

    @property
    def head_layers(self) -> tuple[str, ...]:
        return ("head", "head_dist") if self.distilled else ("head",)

    def stages(self, size: tuple[int, int]) -> list[StageSummary]:
        ((rows, columns),) = self.map_sizes(size)
        tokens = rows * columns + self.prefix
        embedding = rows * columns * self.in_channels * self.patch_size**2 * self.width
        cost = embedding + self.depth * tokens * self.block_multiply_adds(self.width, tokens)
        return [StageSummary((self.width, rows, columns), self.patch_size, self.depth, self.heads, None, cost)]

    def adapt(self, state: dict[str, Tensor], overrides: Mapping[str, Any]) -> Self:
        for name in ("window", "pretrained_window", "keep_shift"):
            require(name not in overrides, f"A ViT has no windows, so it takes no `{name}`")
        return super().adapt(state, overrides)

    def resize_positions(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        return resize_grid(positions.unflatten(0, self.patch_grid), grid, self.antialias)


class ViT(Transformer):
    config: ViTConfig

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        width = config.width
        self.patch_embed = PatchEmbed(config, norm=False)
        self.cls_token = learned_tokens(1, width)
        self.dist_token = learned_tokens(1, width) if config.distilled else None
        positions = config.class_tokens + math.prod(config.patch_grid)
        self.pos_embed = learned_tokens(positions, width) if config.position == "absolute" else None
        self.blocks = nn.ModuleList(self._new_block() for _ in range(config.depth))
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.head = linear_head(config.embedding_width, config.num_classes)
        self.head_dist = linear_head(width, config.num_classes) if config.distilled else None
        self.init_weights()
        self.set_drop_path(config.drop_path)

    def features(self, x: Tensor) -> list[Tensor]:
        tokens, grid = self._encode(x)
        return [tokens[:, self.config.prefix :].unflatten(1, grid).permute(0, 3, 1, 2)]

    def embed(self, x: Tensor) -> Tensor:
        return self._encode(x)[0][:, : self.config.class_tokens].mean(1)

    def forward(self, x: Tensor, each_head: bool = False) -> Tensor:
        """Logits (B, classes). A distilled model averages its two heads; `each_head` gives (heads, B, classes)."""
        tokens = self._encode(x)[0]
        heads = [self.head] if self.head_dist is None else [self.head, self.head_dist]
        logits = torch.stack([head(tokens[:, index]) for index, head in enumerate(heads)])
        return logits if each_head else logits.mean(0)

    def _new_block(self) -> Block:
        config = self.config
        return Block(Attention(config.width, config.heads, config.qkv_bias), config.width, config)

    def _leading_tokens(self) -> Tensor:
        """The tokens before the patches, with their positions added: (1, prefix, C)."""
        tokens = self.cls_token if self.dist_token is None else torch.cat([self.cls_token, self.dist_token], 1)
        return tokens if self.pos_embed is None else tokens + self.pos_embed[:, : self.config.class_tokens]

    def _encode(self, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
        x = self.patch_embed(x)
        batch, rows, columns, _ = x.shape
        if self.pos_embed is not None:
            x = x + self.config.resize_positions(self.pos_embed[0, self.config.class_tokens :], (rows, columns))
        x = torch.cat([self._leading_tokens().expand(batch, -1, -1), x.flatten(1, 2)], 1)
        x = F.dropout(x, self.config.dropout, self.training)  # (B, prefix + rows * columns, C)
        return self.norm(run_blocks(self.blocks, x, self.checkpointing)), (rows, columns)

    def stage_blocks(self) -> list[Sequence[nn.Module]]:
        """A ViT has no stages, so each quarter of its blocks counts as one."""
        blocks = list(self.blocks)
        return [blocks[len(blocks) * quarter // 4 : len(blocks) * (quarter + 1) // 4] for quarter in range(4)]

    def logits_by_head(self, x: Tensor) -> Tensor:
        return self(x, each_head=True)

    def transformer_blocks(self) -> list[nn.ModuleList]:
        return [self.blocks]

    def grad_cam_layer(self) -> nn.Module:
        """The head reads only the class token, so the patches last matter as the values of the last attention."""
        return cast(Block, self.blocks[-1]).attn.qkv

    def grad_cam_patches(self, output: Tensor) -> Tensor:
        return output.chunk(3, -1)[2][:, self.config.prefix :]


def learned_tokens(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(1, count, width), std=0.02))
