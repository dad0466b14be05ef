"""DINOv2 (Oquab et al. 2024): a ViT with layer scale and, optionally, registers (Darcet et al. 2024)."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from swinkit import ops
from swinkit._validation import Positive, Width, require
from swinkit.models import fusion
from swinkit.models.backbones.base import Side
from swinkit.models.backbones.layers import Attention, Block, Mlp
from swinkit.models.backbones.transformer import PatchSize
from swinkit.models.backbones.vit import ViT, ViTConfig, learned_tokens
from swinkit.models.packing import is_plain


@dataclass(frozen=True, kw_only=True)
class Dinov2Config(ViTConfig):
    """The defaults are DINOv2-S's."""

    kind = "dinov2"
    fine_tuning_rate = 0.2  # self-supervised features are easily lost at the usual rate

    num_classes: Annotated[int, Field(ge=0, le=10**7)] = 0
    image_size: tuple[Side, Side] = (518, 518)
    patch_size: PatchSize = 14
    width: Width = 384
    heads: Positive = 6
    antialias: bool = False
    registers: Annotated[int, Field(ge=0, le=256)] = 0  # tokens that follow the class token, and that nothing reads
    pooling: Literal["token", "token_and_mean"] = "token"  # the second joins the patches' mean to the class token

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.distilled, "DINOv2 has no distillation token")

    def build(self) -> "Dinov2":
        return Dinov2(self)

    @property
    def prefix(self) -> int:
        return 1 + self.registers

    @property
    def embedding_width(self) -> int:
        return self.width if self.pooling == "token" else 2 * self.width


class ScaledAttention(Attention):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config.width, config.heads, config.qkv_bias)
        self.layer_scale = nn.Parameter(torch.ones(config.width))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.layer_scale


class ScaledMlp(Mlp):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config.width, config)
        self.layer_scale = nn.Parameter(torch.ones(config.width))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.layer_scale


class ScaledBlock(Block):
    attn: ScaledAttention
    mlp: ScaledMlp

    def __init__(self, config: ViTConfig) -> None:
        super().__init__(ScaledAttention(config), config.width, config)
        self.mlp = ScaledMlp(config)
        self.parts = fusion.parts_of(self)

    def layer_scales(self) -> ops.LayerScales:
        return self.attn.layer_scale, self.mlp.layer_scale

    def operands_to_pack(self) -> ops.Block | None:
        """The weight and bias of the MLP's norm are folded into fc1, so that int8 rounds what they have not yet scaled.

        In the first block one channel enters that norm far out, which no weight shows, and also gets its largest gain.
        """
        if not is_plain(self, ScaledBlock, self.parts):
            return None
        block = self.operands()
        norm, fc1 = block.norm2, block.fc1
        return block._replace(
            norm2=ops.Norm(torch.ones_like(norm.weight), torch.zeros_like(norm.bias), norm.eps),
            fc1=ops.Linear(fc1.weight * norm.weight, F.linear(norm.bias, *fc1)),
        )


class Dinov2(ViT):
    config: Dinov2Config
    no_weight_decay = (*ViT.no_weight_decay, "register_tokens")

    def __init__(self, config: Dinov2Config) -> None:
        super().__init__(config)
        self.register_tokens = learned_tokens(config.registers, config.width) if config.registers else None

    def embed(self, x: Tensor) -> Tensor:
        tokens = self._encode(x)[0]
        if self.config.pooling == "token":
            return tokens[:, 0]
        return torch.cat([tokens[:, 0], tokens[:, self.config.prefix :].mean(1)], 1)

    def forward(self, x: Tensor, each_head: bool = False) -> Tensor:
        logits = self.head(self.embed(x))
        return logits[None] if each_head else logits

    def _new_block(self) -> Block:
        return ScaledBlock(self.config)

    def _leading_tokens(self) -> Tensor:
        """Registers have no positions."""
        token = super()._leading_tokens()
        return token if self.register_tokens is None else torch.cat([token, self.register_tokens], 1)

    def grad_cam_layer(self) -> nn.Module:
        return super().grad_cam_layer() if self.config.pooling == "token" else self.norm

    def grad_cam_patches(self, output: Tensor) -> Tensor:
        return super().grad_cam_patches(output) if self.config.pooling == "token" else output[:, self.config.prefix :]
