"""Vision Transformer (Dosovitskiy et al. 2021) and DeiT's distilled form (Touvron et al. 2021)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinkit.models.classifier import Classifier, drop_path_rates, make_head, run_blocks
from swinkit.models.config import ViTConfig, patch_grid
from swinkit.models.layers import Attention, Block, PatchEmbed, resize_grid


class ViT(Classifier):
    config: ViTConfig

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config)
        width = config.width
        self.feature_channels, self.feature_strides = (width,), (config.patch_size,)
        self.prefix = 2 if config.distilled else 1  # tokens before the patches

        self.patch_embed = PatchEmbed(config, norm=False)
        self.cls_token = _tokens(1, width)
        self.dist_token = _tokens(1, width) if config.distilled else None
        positions = self.prefix + math.prod(patch_grid(config))
        self.pos_embed = _tokens(positions, width) if config.position == "absolute" else None
        self.blocks = nn.ModuleList(
            Block(Attention(width, config.heads, config.qkv_bias), width, config, rate)
            for rate in drop_path_rates(config.drop_path, config.depth)
        )
        self.norm = nn.LayerNorm(width, config.norm_eps)
        self.head = make_head(width, config.num_classes)
        self.head_dist = make_head(width, config.num_classes) if config.distilled else None
        self._initialise()

    def features(self, x: Tensor) -> list[Tensor]:
        tokens, grid = self._encode(x)
        return [tokens[:, self.prefix :].unflatten(1, grid).permute(0, 3, 1, 2)]

    def embed(self, x: Tensor) -> Tensor:
        return self._encode(x)[0][:, : self.prefix].mean(1)

    def forward(self, x: Tensor, each_head: bool = False) -> Tensor:
        """Logits (B, classes). A distilled model averages its two heads; `each_head` gives (heads, B, classes)."""
        tokens = self._encode(x)[0]
        heads = [self.head] if self.head_dist is None else [self.head, self.head_dist]
        logits = torch.stack([head(tokens[:, index]) for index, head in enumerate(heads)])
        return logits if each_head else logits.mean(0)

    def _encode(self, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
        x = self.patch_embed(x)
        batch, rows, columns, _ = x.shape
        prefix = [token.expand(batch, -1, -1) for token in (self.cls_token, self.dist_token) if token is not None]
        x = torch.cat([*prefix, x.flatten(1, 2)], 1)  # (B, prefix + rows * columns, C)
        if self.pos_embed is not None:
            stored = self.pos_embed[0, self.prefix :].unflatten(0, patch_grid(self.config))
            resized = resize_grid(stored, (rows, columns), self.config.antialias).flatten(0, 1)
            x = x + torch.cat([self.pos_embed[0, : self.prefix], resized])
        x = F.dropout(x, self.config.dropout, self.training)
        return self.norm(run_blocks(self.blocks, x, self.checkpointing)), (rows, columns)


def _tokens(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(1, count, width), std=0.02))
