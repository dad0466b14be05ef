"""torchvision's V1 and V2 blocks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from swinkit import ops
from swinkit.integrations.libraries.base import Adapter, Call, Layers, Size, pair
from swinkit.models.backbones.swin import bias_without_keys


class Torchvision(Adapter):
    library = "torchvision"
    layers = Layers(fc1="mlp.0", fc2="mlp.3")
    attributes = ("stochastic_depth", "attn.shift_size")

    def call(self, x: Tensor) -> Call:
        return Call(x, (x.shape[1], x.shape[2]), ops.Window(*self.window_size, *pair(self.attention.shift_size)))

    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        return (tokens(size),)

    def drop_paths(self) -> tuple[nn.Module, nn.Module]:
        return self.block.stochastic_depth, self.block.stochastic_depth

    def dropout_rates(self) -> list[float]:
        return [self.attention.dropout, self.attention.attention_dropout]

    def qkv(self, *layers: ops.Linear) -> ops.Linear:
        (layer,) = layers
        if layer.bias is None or not self.is_v2:
            return layer
        query, _, value = layer.bias.chunk(3)  # V2 stores a key bias and ignores it
        return ops.Linear(layer.weight, bias_without_keys(query, value))
