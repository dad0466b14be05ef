"""What Swin and ViT have in common: config fields, initialisation, drop path and absolute positions."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from swinkit._log import log
from swinkit._validation import Rate, Width, require, to_tuple
from swinkit.models.backbones.base import Backbone, BackboneConfig, init_linear
from swinkit.models.resampling import resize_grid

PatchSize = Annotated[int, Field(ge=1, le=256)]
Epsilon = Annotated[float, Field(gt=0)]


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(BackboneConfig):
    input_layer = "patch_embed.proj"

    patch_size: PatchSize
    width: Width
    mlp_ratio: Annotated[float, Field(le=64)] = 4.0
    qkv_bias: bool = True
    dropout: Rate = 0.0
    drop_path: Rate = 0.0  # at the last block; it rises linearly from 0 at the first
    init: Literal["fixed", "fan_in"] = "fixed"  # std of initial weights: the papers' 0.02, or 0.7 / sqrt(fan_in)
    norm_eps: Epsilon

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.width * self.mlp_ratio >= 1, f"mlp_ratio must leave the MLP a channel, not be {self.mlp_ratio}")

    @property
    def patch_grid(self) -> tuple[int, int]:
        """The rows and columns of patches at `image_size`."""
        return self.map_sizes(self.image_size)[0]

    def block_multiply_adds(self, width: int, keys: int) -> int:
        """For one token that attends to `keys` tokens. As in the papers, only matrix products are counted."""
        return width * (4 * width + 2 * int(width * self.mlp_ratio) + 2 * keys)

    def adapt(self, state: dict[str, Tensor], overrides: Mapping[str, Any]) -> Self:
        overrides, own = dict(overrides), vars(self)
        if "heads" in overrides:  # only for reading a file that has no config; it cannot change a model
            heads = own["heads"] if isinstance(own["heads"], tuple) else (own["heads"],)
            message = f"This model was made with heads {own['heads']}, and weights cannot be adapted to others"
            require(to_tuple("heads", overrides.pop("heads"), len(heads)) == heads, message)
        config = super().adapt(state, overrides)
        old, new = self.patch_grid, config.patch_grid
        if "pos_embed" in state and old != new:
            tokens = state["pos_embed"][0].float()
            prefix = len(tokens) - old[0] * old[1]  # class and distillation tokens, which are not resized
            grid = self.resize_positions(tokens[prefix:], new)
            state["pos_embed"] = torch.cat([tokens[:prefix], grid.flatten(0, 1)])[None]
            log.warning(f"Resized the positions from a grid of {old[0]} x {old[1]} to {new[0]} x {new[1]}.")
        return config

    def resize_positions(self, positions: Tensor, grid: tuple[int, int]) -> Tensor:
        """The patches' position embeddings, (N, C), resized to (rows, columns, C)."""
        return resize_grid(positions.unflatten(0, self.patch_grid), grid)


class Transformer(Backbone):
    config: TransformerConfig
    no_weight_decay: ClassVar[tuple[str, ...]] = (
        "pos_embed",
        "cls_token",
        "dist_token",
        "relative_position_bias_table",
        "cpb_mlp",
        "logit_scale",
    )

    def init_weights(self) -> None:
        """A std of 0.02 suits widths near 1,000. In a narrow model the blocks would add little, so it uses `fan_in`."""
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                by_fan_in = self.config.init == "fan_in" and name not in self.config.head_layers
                init_linear(layer, 0.7 * layer.in_features**-0.5 if by_fan_in else 0.02)

    def set_drop_path(self, rate: float) -> None:
        """The rate rises linearly from 0 at the first block to `rate` at the last. Frozen blocks are never dropped."""
        blocks: list[Any] = list(chain.from_iterable(self.transformer_blocks()))
        for index, block in enumerate(blocks):
            is_trained = any(parameter.requires_grad for parameter in block.parameters())
            block.drop_path = rate * index / max(len(blocks) - 1, 1) if is_trained else 0.0
