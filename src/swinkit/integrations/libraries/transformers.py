"""transformers' blocks: swin, swinv2, donut_swin, maskformer_swin and swin2sr."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from swinkit import ops
from swinkit.integrations.libraries.base import Adapter, Call, Layers, Size, pair, signature_of
from swinkit.ops.contract import MASK


class _Transformers(Adapter):
    library = "transformers"
    attributes = ("window_size", "shift_size", "drop_path")
    parameters = ("input_dimensions",)

    def call(self, x: Tensor, *args: Any, **kwargs: Any) -> Call | None:
        block, given = self.block, signature_of(self.block).bind(self.block, x, *args, **kwargs).arguments
        if self._wants_attentions(given | kwargs) or given.get("head_mask") is not None:
            return None
        size = pair(tuple(given["input_dimensions"]))
        if hasattr(block, "set_shift_and_window_size") and not given.get("always_partition"):
            block.set_shift_and_window_size(size)  # on a small map, this ends the block's shift for good
        window = ops.Window.square(int(block.window_size), int(block.shift_size), keep_shift=True)
        return Call(x, size, window._replace(mask=2 * MASK) if self.is_v2 else window)  # V2 adds its mask twice

    def example(self, size: Size, tokens: Callable[[Size], Tensor]) -> tuple[Any, ...]:
        return tokens(size).flatten(1, 2), size

    def drop_paths(self) -> tuple[nn.Module, nn.Module | None]:
        return self.block.drop_path, self.block.drop_path if self.is_v2 else None

    def uses_checkpointing(self) -> bool:
        return self.block.training and getattr(self.block, "gradient_checkpointing", False)

    def qkv(self, *layers: ops.Linear) -> ops.Linear:
        weight = torch.cat([layer.weight for layer in layers])
        if all(layer.bias is None for layer in layers):
            return ops.Linear(weight, None)
        biases = [weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
        return ops.Linear(weight, torch.cat(biases))

    def _wants_attentions(self, given: dict[str, Any]) -> bool:
        return bool(given.get("output_attentions"))


class Transformers(_Transformers):
    """The layout that the library is moving its models to."""

    layers = Layers(
        norm1="layernorm_before",
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        proj="attention.o_proj",
        norm2="layernorm_after",
    )
    attention_path = "attention.relative_position_bias"

    def result(self, tokens: Tensor) -> tuple[Tensor, None]:
        return tokens, None

    def dropout_rates(self) -> list[float]:
        return [self.block.attention.attention_dropout]

    def _wants_attentions(self, given: dict[str, Any]) -> bool:
        return bool(given.get("output_attentions", self.block.attention.config.output_attentions))


class TransformersSelfAttention(_Transformers):
    """The older layout, named after BERT's."""

    layers = Layers(
        norm1="layernorm_before",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        proj="attention.output.dense",
        norm2="layernorm_after",
        fc1="intermediate.dense",
        fc2="output.dense",
    )
    attention_path = "attention.self"

    def result(self, tokens: Tensor) -> tuple[Tensor]:
        return (tokens,)

    def table(self) -> Tensor:
        attention = self.attention
        if not self.is_v2:
            return attention.relative_position_bias_table
        return 16 * attention.continuous_position_bias_mlp(attention.relative_coords_table).flatten(0, -2).sigmoid()
